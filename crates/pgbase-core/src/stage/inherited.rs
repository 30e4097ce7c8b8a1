//! Finds the settings in a source's configuration files that would misdirect a standby made from it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberKind, MemberSink, Result, Tee, read_range};

use crate::names::as_path;
use crate::{lock, names};

pub(super) const SLOT: &str = "primary_slot_name";
const MAIN_FILE: &str = "postgresql.conf";
/// Each with its default. With a recovery target the standby would stop following, or not start.
const SETTINGS: [(&str, &str); 7] = [
    (SLOT, ""),
    ("recovery_target", ""),
    ("recovery_target_lsn", ""),
    ("recovery_target_name", ""),
    ("recovery_target_time", ""),
    ("recovery_target_xid", ""),
    ("recovery_target_timeline", "latest"),
];
const INCLUDES: [&str; 3] = ["include", "include_if_exists", "include_dir"];
/// Enough of a line for a name and a path.
const LINE_LIMIT: usize = 8 << 10;
/// Lines that matter, in all files. Past this, a file counts as one that could not be read.
const DIRECTIVE_LIMIT: usize = 4096;
/// A server refuses includes that are nested more deeply.
const DEPTH_LIMIT: usize = 10;

#[derive(Debug)]
struct Directive {
    /// As it was spelled.
    name: String,
    value: Vec<u8>,
}

impl Directive {
    /// `None` for a line that does not matter here.
    fn parse(line: &[u8]) -> Option<Self> {
        let line = line.trim_ascii_start();
        let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.".contains(byte);
        let (name, rest) = line.split_at(line.iter().position(|byte| !is_in_name(byte))?);
        let name = str::from_utf8(name).ok()?;
        let mut known = SETTINGS.iter().map(|(name, _)| *name).chain(INCLUDES);
        known.find(|known| known.eq_ignore_ascii_case(name))?;
        let rest = rest.trim_ascii_start();
        let value = match rest.strip_prefix(b"=").unwrap_or(rest).trim_ascii_start() {
            [b'\'', quoted @ ..] => unquote(quoted),
            bare => {
                let is_in_value = |byte: &&u8| !byte.is_ascii_whitespace() && **byte != b'#';
                bare.iter().take_while(is_in_value).copied().collect()
            }
        };
        Some(Self { name: name.into(), value })
    }
}

/// What comes before the closing quote.
fn unquote(text: &[u8]) -> Vec<u8> {
    let (mut value, mut bytes) = (Vec::new(), text.iter().copied().peekable());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => value.extend(bytes.next()),
            b'\'' if bytes.next_if_eq(&b'\'').is_none() => break,
            byte => value.push(byte),
        }
    }
    value
}

#[derive(Debug, Default)]
struct Files {
    /// Of the files that have any, by their paths in the data directory.
    directives: BTreeMap<PathBuf, Vec<Directive>>,
    count: usize,
    has_main_file: bool,
    is_standby: bool,
}

/// What the `*.conf` files of one backup say, whichever of its sinks they pass through.
#[derive(Debug, Clone, Default)]
pub(crate) struct Inherited(Arc<Mutex<Files>>);

impl Inherited {
    /// Reads the files of the base archive on their way to `next`.
    pub fn watch(&self, next: Box<dyn MemberSink>) -> Box<dyn MemberSink> {
        let reader = Reader { files: self.clone(), path: None, line: Vec::new() };
        let reader: Box<dyn MemberSink> = Box::new(reader);
        Box::new(Tee::new(reader, next))
    }

    /// The names and values that put the inherited settings back to their defaults.
    ///
    /// Nothing is overridden without need, since `postgresql.auto.conf` would then also override
    /// what the user goes on to write in another file.
    pub(super) fn overrides(&self) -> Vec<(String, &'static str)> {
        let files = lock(&self.0);
        let mut walk = Walk {
            files: &files,
            set: BTreeMap::new(),
            visited: BTreeSet::new(),
            // A standby's configuration that lies elsewhere is apt to be copied along.
            has_gap: files.count > DIRECTIVE_LIMIT || (files.is_standby && !files.has_main_file),
        };
        walk.file(Path::new(MAIN_FILE), 0);
        walk.file(Path::new(names::AUTO_CONFIGURATION), 0);
        let mut overrides = Vec::new();
        for (name, default) in SETTINGS {
            // A server drops an earlier line only for a later one of the same spelling, and takes
            // even an empty recovery target for a second one.
            let spellings = walk.set.iter().filter(|(it, _)| it.eq_ignore_ascii_case(name));
            let differing = spellings.filter(|(_, value)| **value != default.as_bytes());
            overrides.extend(differing.map(|(spelling, _)| (spelling.to_string(), default)));
        }
        if walk.has_gap && !overrides.iter().any(|(name, _)| name == SLOT) {
            overrides.push((SLOT.into(), ""));
        }
        overrides
    }
}

/// Goes through the files as a server does.
struct Walk<'a> {
    files: &'a Files,
    /// The last value under each spelling of a name.
    set: BTreeMap<&'a str, &'a [u8]>,
    visited: BTreeSet<&'a Path>,
    /// Whether a file is included that was not read, or whose place in the order is not known.
    has_gap: bool,
}

impl Walk<'_> {
    fn file(&mut self, path: &Path, depth: usize) {
        let Some((path, directives)) = self.files.directives.get_key_value(path) else { return };
        if depth > DEPTH_LIMIT || !self.visited.insert(path) {
            self.has_gap = true;
            return;
        }
        for Directive { name, value } in directives {
            if !INCLUDES.iter().any(|include| include.eq_ignore_ascii_case(name)) {
                self.set.insert(name, value);
                continue;
            }
            let is_directory = name.eq_ignore_ascii_case("include_dir");
            match within_data_directory(&path.with_file_name(as_path(value))) {
                Some(directory) if is_directory => {
                    let paths = self.files.directives.keys();
                    for path in paths.filter(|path| path.parent() == Some(&directory)) {
                        self.file(path, depth + 1);
                    }
                }
                Some(file) if is_configuration(&file) => self.file(&file, depth + 1),
                _ => self.has_gap = true,
            }
        }
    }
}

/// `path` without `.` and `..`, unless it is absolute or leads out.
fn within_data_directory(path: &Path) -> Option<PathBuf> {
    let mut inside = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => inside.push(name),
            Component::CurDir => {}
            Component::ParentDir if inside.pop() => {}
            _ => return None,
        }
    }
    Some(inside)
}

fn is_configuration(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "conf")
}

struct Reader {
    files: Inherited,
    /// Set while a configuration file passes.
    path: Option<PathBuf>,
    line: Vec<u8>,
}

impl Reader {
    fn end_line(&mut self) {
        if let Some((path, directive)) = self.path.as_ref().zip(Directive::parse(&self.line)) {
            let mut files = lock(&self.files.0);
            files.count += 1;
            if files.count <= DIRECTIVE_LIMIT {
                files.directives.entry(path.clone()).or_default().push(directive);
            }
        }
        self.line.clear();
    }
}

impl MemberSink for Reader {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let path = member.as_path();
        if member.kind() == MemberKind::File && is_configuration(path) {
            self.path = Some(path.into());
        }
        if path == Path::new(MAIN_FILE) {
            lock(&self.files.0).has_main_file = true;
        } else if path == Path::new(names::STANDBY_SIGNAL) {
            lock(&self.files.0).is_standby = true;
        }
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        if self.path.is_none() {
            return Ok(());
        }
        for &byte in bytes {
            if byte == b'\n' {
                self.end_line();
            } else if self.line.len() < LINE_LIMIT {
                self.line.push(byte);
            }
        }
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        if self.path.is_some() { read_range(file, range, |bytes| self.data(bytes)) } else { Ok(()) }
    }

    fn end(&mut self) -> Result<()> {
        self.end_line();
        self.path = None;
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use astreamer::{Blackhole, send_bytes};

    use super::*;

    fn overrides(files: &[(&str, &str)]) -> String {
        let inherited = Inherited::default();
        let mut sink = inherited.watch(Box::new(Blackhole));
        for (path, text) in files {
            let member = Member::file(*path, text.len() as u64);
            send_bytes(&mut *sink, &member, text.as_bytes()).unwrap();
        }
        let lines =
            inherited.overrides().into_iter().map(|(name, value)| format!("{name}={value}"));
        lines.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_setting_is_found_however_it_is_written() {
        for (text, expected) in [
            ("primary_slot_name = 'a'", "primary_slot_name="),
            ("\t primary_slot_name a# note\r\n", "primary_slot_name="),
            ("Primary_Slot_Name='a'\n", "Primary_Slot_Name="),
            ("#primary_slot_name = 'a'\nmy.primary_slot_name = 'a'", ""),
            ("primary_slot_name = 'a'\nprimary_slot_name = '' # 'b'\r\n", ""),
            ("recovery_target_timeline = latest\nrecovery_target_action = 'promote'", ""),
            ("recovery_target_timeline 2", "recovery_target_timeline=latest"),
            ("recovery_target_name = '''x'", "recovery_target_name="),
        ] {
            assert_eq!(overrides(&[(MAIN_FILE, text)]), expected, "{text}");
        }
    }

    #[test]
    fn includes_are_followed_and_those_out_of_sight_may_name_a_slot() {
        let other = ("conf.d/it's.conf", "recovery_target = immediate");
        for (text, expected) in [
            ("", ""),
            ("include_if_exists 'absent.conf'", ""),
            ("include 'conf.d/it''s.conf'", "recovery_target="),
            ("INCLUDE_DIR = './x/../conf.d/'", "recovery_target="),
            ("include_dir 'conf.d'\nrecovery_target = ''", ""),
            ("include '/etc/shared.conf'", "primary_slot_name="),
            ("include_dir '../shared'", "primary_slot_name="),
            ("include 'settings.txt'", "primary_slot_name="),
            ("include 'postgresql.conf'", "primary_slot_name="),
        ] {
            assert_eq!(overrides(&[other, (MAIN_FILE, text)]), expected, "{text}");
        }
        assert_eq!(overrides(&[]), "");
        assert_eq!(overrides(&[(names::STANDBY_SIGNAL, "")]), "primary_slot_name=");
    }
}
