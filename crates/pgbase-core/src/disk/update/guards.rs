//! Decides whether directories that hold something may be overwritten. Nothing here writes.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use astreamer::{CancelToken, Result};
use pgbase_format::ControlFile;

use super::Destinations;
use super::servers::Servers;
use super::tree::Tree;
use crate::disk::marker::{FoundMarker, is_marker};
use crate::disk::{Inode, entries, inode, try_inode};
use crate::{Archive, BackupInfo, TargetError, names, resolve_path};

/// Where the first page of a WAL segment has the system identifier.
const IDENTIFIER_IN_SEGMENT: usize = 24;

/// The system identifier of the cluster in the data directory `path`, or `None` if there is nothing
/// to lose. Fails if a server uses it, or if it holds anything else.
pub(super) fn check_root(path: &Path, servers: &Servers<'_>) -> Result<Option<u64>> {
    servers.refuse_overlap(path)?;
    let Some(tree) = Tree::open(path)? else { return Ok(None) };
    servers.refuse_lock_file(&tree)?;
    if let Some(identifier) = cluster_in(&tree)? {
        return Ok(Some(identifier));
    }
    match contents(&tree)?.into_iter().next() {
        Some(entry) => Err(TargetError::NotACluster { path: path.into(), entry }.into()),
        None => Ok(None),
    }
}

/// Fails unless every one of `destinations` may take its part of the backup that `info` describes.
/// Gives that backup's system identifier.
pub(super) fn check_all(
    destinations: &Destinations,
    info: &BackupInfo,
    cancel: &CancelToken,
) -> Result<u64> {
    if info.is_incremental() {
        return Err(TargetError::CannotUpdate {
            reason: "an incremental backup lacks whole files",
        }
        .into());
    }
    let reason = "the source does not say which cluster it is of";
    let expected = info.system_identifier().ok_or(TargetError::CannotUpdate { reason })?;
    let require_same = |path: &Path, found: Option<u64>| match found {
        Some(actual) if actual != expected => {
            Err(TargetError::OtherCluster { path: path.into(), expected, actual })
        }
        _ => Ok(()),
    };
    let (root, servers) = (&destinations.root, Servers::find(info.lock_file(), cancel));
    require_same(root, check_root(root, &servers)?)?;

    let mut links = None;
    for (archive, path) in &destinations.others {
        servers.refuse_overlap(path)?;
        let Some(tree) = Tree::open(path)? else { continue };
        let contents = contents(&tree)?;
        if contents.is_empty() {
            continue;
        }
        let links = match &mut links {
            Some(links) => links,
            None => links.insert(Links::of(root)?),
        };
        links.require_sole(*archive, path)?;
        match archive {
            Archive::Wal => require_same(path, cluster_of_wal(&tree, &contents)?)?,
            _ => require_one_tablespace(path, contents, info)?,
        }
    }
    Ok(expected)
}

fn contents(tree: &Tree) -> Result<Vec<OsString>> {
    let mut names = tree.names()?;
    names.retain(|name| !is_marker(name));
    names.sort();
    Ok(names)
}

/// A marker may be a file that the cluster's own source had, so the control file comes first.
fn cluster_in(tree: &Tree) -> Result<Option<u64>> {
    let read = |name: &str| -> Result<Option<u64>> {
        let control = tree.read(name)?.and_then(|bytes| ControlFile::parse(&bytes).ok());
        Ok(control.map(|control| control.system_identifier()))
    };
    let marked = || FoundMarker::find(tree.path())?.cluster();
    match read(names::CONTROL_FILE)?.or_else(marked) {
        Some(identifier) => Ok(Some(identifier)),
        // A run that is killed at its first step has only renamed the control file.
        None => read(&names::unfinished(names::CONTROL_FILE)),
    }
}

fn cluster_of_wal(tree: &Tree, contents: &[OsString]) -> Result<Option<u64>> {
    let is_segment =
        |name: &&OsString| Archive::Wal.segment_name(name.as_encoded_bytes()).is_some();
    for name in contents.iter().filter(is_segment) {
        let page = tree.read(name)?.unwrap_or_default();
        let field = page.get(IDENTIFIER_IN_SEGMENT..).and_then(<[u8]>::first_chunk);
        // A segment that was made ahead of its time holds zeros.
        if let Some(identifier) = field.map(|it| u64::from_ne_bytes(*it)).filter(|it| *it != 0) {
            return Ok(Some(identifier));
        }
    }
    Ok(None)
}

/// A tablespace's location may be shared with a cluster of another version, or with anything else.
fn require_one_tablespace(
    path: &Path,
    mut contents: Vec<OsString>,
    info: &BackupInfo,
) -> Result<()> {
    let start = info.major_version().map_or("PG_".into(), |major| format!("PG_{major}_"));
    let is_own = |name: &OsString| name.as_encoded_bytes().starts_with(start.as_bytes());
    if let Some(own) = contents.iter().position(is_own) {
        contents.remove(own);
    }
    match contents.into_iter().next() {
        Some(entry) => Err(TargetError::SharedTablespace { path: path.into(), entry }.into()),
        None => Ok(()),
    }
}

/// Which data directories link to which directories. Nothing in a tablespace says whose it is.
struct Links<'a> {
    root: &'a Path,
    own_wal: Option<Inode>,
    own_tablespaces: HashSet<Inode>,
    /// What the data directories in `searched` link to, apart from the root.
    others: HashMap<Inode, PathBuf>,
    searched: HashSet<PathBuf>,
}

impl<'a> Links<'a> {
    fn of(root: &'a Path) -> Result<Self> {
        let own_wal = try_inode(&root.join(names::WAL_DIRECTORY))?;
        let (directory, mut own_tablespaces) =
            (root.join(names::TABLESPACE_DIRECTORY), HashSet::new());
        if let Some(tree) = Tree::open(&directory)? {
            for name in tree.names()? {
                own_tablespaces.extend(try_inode(&directory.join(name))?);
            }
        }
        Ok(Self {
            root,
            own_wal,
            own_tablespaces,
            others: HashMap::new(),
            searched: HashSet::new(),
        })
    }

    /// Fails unless the root links to `path`, and no data directory near either does. A copy of a
    /// data directory has the links of its original.
    fn require_sole(&mut self, archive: Archive, path: &Path) -> Result<()> {
        let is_own = |it: &Inode| match archive {
            Archive::Wal => self.own_wal == Some(*it),
            _ => self.own_tablespaces.contains(it),
        };
        let Some(wanted) = try_inode(path)?.filter(is_own) else {
            return Err(TargetError::NotLinked { path: path.into(), from: self.root.into() }.into());
        };
        let own = try_inode(self.root)?;
        for near in [resolve_path(self.root)?, resolve_path(path)?] {
            near.ancestors().skip(1).take(2).for_each(|directory| self.search(directory, own));
        }
        match self.others.get(&wanted) {
            Some(by) => Err(TargetError::AlsoLinked { path: path.into(), from: by.clone() }.into()),
            None => Ok(()),
        }
    }

    fn search(&mut self, directory: &Path, own: Option<Inode>) {
        if !self.searched.insert(directory.into()) {
            return;
        }
        for other in entries(directory).map(|entry| entry.path()) {
            if other.join(names::VERSION_FILE).exists()
                && inode(&other).is_some_and(|it| Some(it) != own)
            {
                self.others.extend(linked_from(&other).map(|it| (it, other.clone())));
            }
        }
    }
}

/// The directories of a cluster's WAL and tablespaces, as far as they can be seen.
fn linked_from(data_directory: &Path) -> impl Iterator<Item = Inode> + use<> {
    let tablespaces =
        entries(&data_directory.join(names::TABLESPACE_DIRECTORY)).map(|it| it.path());
    tablespaces.chain([data_directory.join(names::WAL_DIRECTORY)]).filter_map(|link| inode(&link))
}
