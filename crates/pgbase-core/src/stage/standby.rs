//! Makes a backup start as a standby.

use std::fmt;
use std::fs::File;
use std::ops::Range;

use astreamer::{Error, Member, MemberKind, MemberSink, Result, read_range, send_bytes};

use super::inherited::{Inherited, SLOT};
use crate::{BackupInfo, StageError, names};

/// The file is held in memory, since what is added to it depends on the files that follow.
const CONFIGURATION_LIMIT: u64 = 16 << 20;

/// The server that a standby streams from. Its `Debug` form leaves out the connection string.
#[derive(Clone, PartialEq, Eq)]
pub struct Upstream {
    conninfo: Vec<u8>,
    slot: Option<String>,
}

impl Upstream {
    /// The server that libpq reaches with `conninfo`, which is not quoted for a configuration file.
    /// An empty one leaves `primary_conninfo` as the backup has it.
    pub fn new(conninfo: impl Into<Vec<u8>>) -> Self {
        Self { conninfo: conninfo.into(), slot: None }
    }

    /// Sets the replication slot that the standby uses there.
    pub fn with_slot(self, slot: Option<String>) -> Self {
        Self { slot, ..self }
    }

    /// The connection string, which may hold a password.
    pub fn conninfo(&self) -> &[u8] {
        &self.conninfo
    }

    /// The replication slot, if there is one.
    pub fn slot(&self) -> Option<&str> {
        self.slot.as_deref()
    }

    fn settings(&self) -> Result<Vec<u8>, StageError> {
        let mut lines = Vec::new();
        if !self.conninfo.is_empty() {
            lines = setting("primary_conninfo", &self.conninfo)?;
        }
        if let Some(slot) = &self.slot {
            lines.extend(setting(SLOT, slot.as_bytes())?);
        }
        Ok(lines)
    }
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upstream").field("slot", &self.slot).finish_non_exhaustive()
    }
}

/// A line of a configuration file.
fn setting(name: &'static str, value: &[u8]) -> Result<Vec<u8>, StageError> {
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

/// What makes a backup start as a standby. See [`Backup::standby`](crate::Backup::standby).
///
/// The backup gets an empty `standby.signal`, and `primary_conninfo` and perhaps
/// `primary_slot_name` at the end of `postgresql.auto.conf`, which may be 16 MiB at most. A slot
/// or a recovery target that the source's configuration names is put back to its default there.
#[derive(Debug, Clone, Default)]
pub struct StandbyConfig {
    upstream: Option<Upstream>,
}

impl StandbyConfig {
    /// A standby of the server that is backed up, as the source reached it: with its password,
    /// and with its slot unless that is temporary.
    pub fn new() -> Self {
        Self::default()
    }

    /// Streams from `upstream` instead.
    pub fn upstream(self, upstream: Upstream) -> Self {
        Self { upstream: Some(upstream) }
    }

    pub(crate) fn needs_sources_upstream(&self) -> bool {
        self.upstream.is_none()
    }

    fn resolve<'a>(&'a self, info: &'a BackupInfo) -> Result<&'a Upstream, StageError> {
        self.upstream.as_ref().or(info.upstream()).ok_or(StageError::NoUpstream)
    }

    /// Fails now if the stage would, since the base archive may come hours later.
    pub(crate) fn validate(&self, info: &BackupInfo) -> Result<(), StageError> {
        self.resolve(info)?.settings().map(drop)
    }

    /// The stage for the base archive.
    pub(crate) fn stage(
        &self,
        info: &BackupInfo,
        inherited: &Inherited,
        next: Box<dyn MemberSink>,
    ) -> Result<Box<dyn MemberSink>> {
        Ok(Box::new(Configurer {
            settings: self.resolve(info)?.settings()?,
            inherited: inherited.clone(),
            file_mode: info.file_mode(),
            first: None,
            configuration: None,
            current: Current::Passing,
            next,
        }))
    }
}

enum Current {
    Passing,
    /// The source's own signal file, which ours replaces.
    Dropped,
    Configuration,
}

struct Configurer {
    settings: Vec<u8>,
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
        let (member, mut contents) =
            own.unwrap_or_else(|| (self.new_file(names::AUTO_CONFIGURATION), Vec::new()));
        if contents.last().is_some_and(|last| *last != b'\n') {
            contents.push(b'\n');
        }
        // These come first, so that the upstream's own slot has the last word.
        for (name, value) in self.inherited.overrides() {
            contents.extend(format!("{name} = '{value}'\n").as_bytes());
        }
        contents.extend(&self.settings);
        send_bytes(&mut *self.next, &member.with_size(contents.len() as u64), &contents)
    }
}

impl MemberSink for Configurer {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.first.get_or_insert_with(|| member.clone());
        let is_signal = member.path() == names::STANDBY_SIGNAL.as_bytes();
        if !is_signal && member.path() != names::AUTO_CONFIGURATION.as_bytes() {
            return self.next.begin(member);
        }
        if member.kind() != MemberKind::File || member.size() > CONFIGURATION_LIMIT {
            let cause = std::io::Error::other("it is not a regular file of at most 16 MiB");
            return Err(Error::file("set up the standby in", member.as_path(), cause));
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
        let signal = self.new_file(names::STANDBY_SIGNAL);
        send_bytes(&mut *self.next, &signal, &[])?;
        self.next.finish()
    }
}
