//! Points a base archive's tablespaces away from the source's directories.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use astreamer::{Error, Member, MemberKind, Result};
use pgbase_format::tablespace_map;

use crate::disk::occupant::Occupant;
use crate::disk::places::Places;
use crate::names::as_path;
use crate::{Context, TablespaceMapping, TargetError, names, resolve_path};

/// A link of the output that leads out of it.
pub(super) struct Link {
    pub location: PathBuf,
    /// An entry of the location, unless that is absent or empty.
    occupied_by: Option<OsString>,
}

impl Link {
    pub fn is_filled(&self) -> bool {
        self.occupied_by.is_some()
    }

    pub fn require_empty(&self) -> Result<(), TargetError> {
        match self.occupied_by.clone() {
            Some(entry) => Err(TargetError::NotEmpty { path: self.location.clone(), entry }),
            None => Ok(()),
        }
    }
}

pub(super) struct Links {
    root: PathBuf,
    /// Each with whether it was used.
    mappings: Vec<(TablespaceMapping, bool)>,
    places: Places,
    /// By their paths in the output.
    links: BTreeMap<PathBuf, Link>,
}

impl Links {
    pub fn new(root: &Path, mappings: Vec<TablespaceMapping>) -> Result<Self> {
        for mapping in &mappings {
            let mut places = Places::default();
            places.add(root)?;
            places.check(mapping.new_location())?;
        }
        let mut places = Places::default();
        places.add(root)?;
        let mappings = mappings.into_iter().map(|mapping| (mapping, false)).collect();
        Ok(Self { root: root.into(), mappings, places, links: BTreeMap::new() })
    }

    /// Takes `member` if it is a link through which a server would write to the source's files.
    pub fn take_member(&mut self, member: &Member) -> Result<bool> {
        let path = member.as_path();
        let is_written_through = path.ends_with(names::WAL_DIRECTORY)
            || path.ends_with(names::TABLESPACE_DIRECTORY)
            || path.parent().is_some_and(|parent| parent.ends_with(names::TABLESPACE_DIRECTORY));
        if member.kind() != MemberKind::Symlink || !is_written_through {
            return Ok(false);
        }
        let target = as_path(member.link_target());
        let location = self.locate(path, target)?;
        if target.is_relative() && location.starts_with(resolve_path(&self.root)?) {
            return Ok(false);
        }
        self.add(path, &location).map(|()| true)
    }

    /// Takes the tablespaces of a `tablespace_map`.
    pub fn take_map(&mut self, text: &[u8]) -> Result<()> {
        for entry in
            parse_map(text).map_err(|cause| Error::new(crate::ErrorKind::Corrupt, cause))?
        {
            let path = Path::new(names::TABLESPACE_DIRECTORY).join(entry.oid().to_string());
            self.add(&path, &self.locate(&path, as_path(entry.path()))?)?;
        }
        Ok(())
    }

    /// Where the link at `path` of the output would lead, if it were created as it is.
    fn locate(&self, path: &Path, target: &Path) -> Result<PathBuf> {
        if target.is_absolute() {
            return Ok(target.into());
        }
        resolve_path(&self.root.join(path).with_file_name(target))
    }

    fn add(&mut self, path: &Path, old: &Path) -> Result<()> {
        // An archive may name a tablespace both in its map and by a link.
        if self.links.contains_key(path) {
            return Ok(());
        }
        let Some((mapping, used)) = self.mappings.iter_mut().find(|(it, _)| it.matches(old)) else {
            let (link, location) = (path.into(), old.into());
            return Err(TargetError::UnmappedTablespace { link, location }.into());
        };
        *used = true;
        let location = mapping.new_location();
        self.places.admit(location)?;
        let link = Link { location: location.into(), occupied_by: first_entry(location)? };
        // An idle source's tablespace, or another copy's, could pass for what the manifest lists.
        let resolved = resolve_path(location)?;
        if resolved == resolve_path(old)? || Occupant::of(&resolved).is_some() {
            link.require_empty()?;
        }
        self.links.insert(path.into(), link);
        Ok(())
    }

    pub fn finish(self, context: &Context) -> BTreeMap<PathBuf, Link> {
        for (mapping, _) in self.mappings.iter().filter(|(_, used)| !used) {
            let old = mapping.old_location();
            context.warn(format_args!("no tablespace is at {old:?}, so its mapping is not used"));
        }
        self.links
    }
}

/// The server's version, which decides how a backslash is written, comes later in the archive.
/// PostgreSQL 13 leaves one as it is, which later versions never do.
fn parse_map(text: &[u8]) -> pgbase_format::Result<Vec<tablespace_map::Entry>> {
    let entries = tablespace_map::parse(text, 14)?;
    if tablespace_map::encode(&entries, 14)? == text {
        return Ok(entries);
    }
    tablespace_map::parse(text, 13)
}

fn first_entry(directory: &Path) -> Result<Option<OsString>> {
    match fs::read_dir(directory).and_then(|mut entries| entries.next().transpose()) {
        Ok(entry) => Ok(entry.map(|entry| entry.file_name())),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::file("read directory", directory, cause)),
    }
}
