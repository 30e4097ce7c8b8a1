//! Writes settings and a signal file into a backup.

use std::fs::File;
use std::ops::Range;

use astreamer::{Error, Member, MemberKind, MemberSink, Result, read_range, send_bytes};

use super::inherited::Inherited;
use crate::{BackupInfo, StageError, names};

/// The file is held in memory, since what is added to it depends on the files that follow.
const CONFIGURATION_LIMIT: u64 = 16 << 20;

/// A line of a configuration file.
pub(super) fn setting(name: &'static str, value: &[u8]) -> Result<Vec<u8>, StageError> {
    let mut line = format!("{name} = '").into_bytes();
    for &byte in value {
        match byte {
            0 => return Err(StageError::InvalidSetting { name }),
            b'\'' => line.extend(b"''"),
            b'\\' => line.extend(br"\\"),
            b'\n' => line.extend(br"\n"),
            b'\r' => line.extend(br"\r"),
            other => line.push(other),
        }
    }
    line.extend(b"'\n");
    Ok(line)
}

pub(super) struct Changes {
    /// The settings whose lines leave `postgresql.auto.conf`.
    pub replaced: Vec<&'static str>,
    /// What is added at its end.
    pub lines: Vec<u8>,
    pub signal: &'static str,
}

impl Changes {
    fn replaces(&self, line: &[u8]) -> bool {
        let ends_name = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"_.".contains(byte);
        let name = line.trim_ascii_start().split(ends_name).next().unwrap_or_default();
        self.replaced.iter().any(|replaced| replaced.as_bytes().eq_ignore_ascii_case(name))
    }

    /// The stage for the first sink of the base archive.
    pub fn stage(
        self,
        info: &BackupInfo,
        inherited: &Inherited,
        next: Box<dyn MemberSink>,
    ) -> Box<dyn MemberSink> {
        Box::new(Configurer {
            changes: self,
            inherited: inherited.clone(),
            file_mode: info.file_mode(),
            first: None,
            configuration: None,
            current: Current::Passing,
            next,
        })
    }
}

enum Current {
    Passing,
    /// The source's own signal file, which ours replaces.
    Dropped,
    Configuration,
}

struct Configurer {
    changes: Changes,
    inherited: Inherited,
    file_mode: u32,
    /// Its owner becomes that of new files, so that a server can read what root unpacked.
    first: Option<Member>,
    configuration: Option<(Member, Vec<u8>)>,
    current: Current,
    next: Box<dyn MemberSink>,
}

impl Configurer {
    fn new_file(&self, name: &str) -> Member {
        let member = Member::file(name, 0).with_mode(self.file_mode).with_current_mtime();
        match &self.first {
            Some(it) => {
                member.with_owner(it.uid(), it.gid()).with_owner_names(it.user(), it.group())
            }
            None => member,
        }
    }

    fn send_configuration(&mut self) -> Result<()> {
        let own = self.configuration.take();
        let (member, contents) =
            own.unwrap_or_else(|| (self.new_file(names::AUTO_CONFIGURATION), Vec::new()));
        let lines = contents.split_inclusive(|byte| *byte == b'\n');
        let mut contents: Vec<u8> =
            lines.filter(|line| !self.changes.replaces(line)).flatten().copied().collect();
        if contents.last().is_some_and(|last| *last != b'\n') {
            contents.push(b'\n');
        }
        // These come first, so that the upstream's own slot has the last word.
        for (name, value) in self.inherited.overrides() {
            contents.extend(format!("{name} = '{value}'\n").as_bytes());
        }
        contents.extend(&self.changes.lines);
        send_bytes(&mut *self.next, &member.with_size(contents.len() as u64), &contents)
    }
}

impl MemberSink for Configurer {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.first.get_or_insert_with(|| member.clone());
        let signals = [names::STANDBY_SIGNAL, self.changes.signal];
        let is_signal = signals.iter().any(|name| member.path() == name.as_bytes());
        if !is_signal && member.path() != names::AUTO_CONFIGURATION.as_bytes() {
            return self.next.begin(member);
        }
        if member.kind() != MemberKind::File || member.size() > CONFIGURATION_LIMIT {
            let cause = std::io::Error::other("it is not a regular file of at most 16 MiB");
            return Err(Error::file("set up recovery in", member.as_path(), cause));
        }
        self.current = if is_signal {
            Current::Dropped
        } else {
            self.configuration = Some((member.clone(), Vec::new()));
            Current::Configuration
        };
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        match (&self.current, &mut self.configuration) {
            (Current::Passing, _) => self.next.data(bytes)?,
            (Current::Configuration, Some((_, contents))) => contents.extend_from_slice(bytes),
            _ => {}
        }
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        match self.current {
            Current::Passing => self.next.data_from(file, range),
            _ => read_range(file, range, |bytes| self.data(bytes)),
        }
    }

    fn end(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.current, Current::Passing) {
            Current::Passing => self.next.end(),
            Current::Dropped | Current::Configuration => Ok(()),
        }
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.send_configuration()?;
        let signal = self.new_file(self.changes.signal);
        send_bytes(&mut *self.next, &signal, &[])?;
        self.next.finish()
    }
}
