//! Gives tablespaces the form that a target needs, and notices one that came without anything.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};

use astreamer::{Error, Filter, Member, MemberKind, MemberSink, Result, send_bytes};
use pgbase_format::tablespace_map;

use crate::{Archive, BackupInfo, CheckError, Tablespace, lock, names};

/// The tablespaces whose archives were opened and have had no member yet.
#[derive(Default)]
pub(super) struct EmptyTablespaces(Arc<Mutex<HashSet<u32>>>);

impl EmptyTablespaces {
    pub fn watch(&self, archive: Archive, next: Box<dyn MemberSink>) -> Box<dyn MemberSink> {
        let Archive::Tablespace(oid) = archive else { return next };
        lock(&self.0).insert(oid);
        let mut empty = Some(Arc::clone(&self.0));
        let note = move |_: &Member| {
            if let Some(empty) = empty.take() {
                lock(&empty).remove(&oid);
            }
            true
        };
        Box::new(Filter::new(note, next))
    }

    /// Even a tablespace without tables has its version directory. A server that cannot find that
    /// sends an empty archive, and says nothing.
    pub fn require_none(&self, info: &BackupInfo) -> Result<(), CheckError> {
        let empty = lock(&self.0);
        match linked(info).find(|space| empty.contains(&space.oid())) {
            Some(space) => Err(CheckError::EmptyTablespace {
                oid: space.oid(),
                location: space.location().into(),
            }),
            None => Ok(()),
        }
    }
}

fn linked(info: &BackupInfo) -> impl Iterator<Item = &Tablespace> {
    info.tablespaces().iter().filter(|space| !space.is_in_place())
}

/// Drops the links in `pg_tblspc`, and puts a map of them behind the label, where a server would.
pub(super) fn links_to_map(
    info: &BackupInfo,
    next: Box<dyn MemberSink>,
) -> Result<Box<dyn MemberSink>> {
    let writer = MapWriter { map: Some(info.tablespace_map()?), label: None, next };
    let keep = |member: &Member| {
        let name = names::below(names::TABLESPACE_DIRECTORY, member.path());
        member.kind() != MemberKind::Symlink || name.is_none_or(|name| name.contains(&b'/'))
    };
    Ok(Box::new(Filter::new(keep, Box::new(writer))))
}

impl BackupInfo {
    /// The contents of a `tablespace_map` for the tablespaces that have archives and are links.
    ///
    /// Fails for a location that this version's map cannot hold.
    pub fn tablespace_map(&self) -> Result<Vec<u8>> {
        let entry = |space: &Tablespace| {
            tablespace_map::Entry::new(space.oid(), space.location().as_os_str().as_bytes())
        };
        let entries = linked(self).map(entry).collect::<Result<Vec<_>, _>>();
        let major_version = self.major_version().unwrap_or(u32::MAX);
        entries.and_then(|all| tablespace_map::encode(&all, major_version)).map_err(Error::other)
    }
}

struct MapWriter {
    map: Option<Vec<u8>>,
    /// The open member, if it is the label. The map gets its owner, mode and time.
    label: Option<Member>,
    next: Box<dyn MemberSink>,
}

impl MemberSink for MapWriter {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.label = (member.path() == names::LABEL.as_bytes()).then(|| member.clone());
        self.next.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.next.data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.next.data_from(file, range)
    }

    fn end(&mut self) -> Result<()> {
        self.next.end()?;
        let Some(label) = self.label.take() else { return Ok(()) };
        let Some(map) = self.map.take() else { return Ok(()) };
        let member = label.with_path(names::TABLESPACE_MAP).with_size(map.len() as u64);
        send_bytes(&mut *self.next, &member, &map)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        if self.map.is_some() {
            return Err(CheckError::Missing { path: names::LABEL.into() }.into());
        }
        self.next.finish()
    }
}
