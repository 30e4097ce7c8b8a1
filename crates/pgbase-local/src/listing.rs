//! Finds what belongs in a backup: the files and directories that a server would send, and what
//! a cluster needs behind the links that a server would skip.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use astreamer::Member;
use pgbase_core::names::as_path;
use pgbase_core::{Archive, Context, Error, Result, Tablespace, names, needed};
use pgbase_format::{Fork, RelationFile};

use crate::LocalError;
use crate::data_dir::inode;

/// Directories that a starting server empties. These names count at any depth.
const EMPTIED: [&str; 7] = [
    "pg_dynshmem",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat_tmp",
    "pg_subtrans",
];

/// So do these.
const OMITTED: [&str; 8] = [
    ".DS_Store",
    names::LABEL,
    names::MANIFEST,
    "current_logfiles.tmp",
    "postgresql.auto.conf.tmp",
    "postmaster.opts",
    "postmaster.pid",
    names::TABLESPACE_MAP,
];
const OMITTED_PREFIXES: [&str; 2] = ["pg_internal.init", "pgsql_tmp"];

const TAR_BLOCK: u64 = 512;

/// `member` with the mode, owner and time of a file on disk.
pub(crate) fn described(member: Member, status: &Metadata) -> Member {
    let (uid, gid) = (status.uid().into(), status.gid().into());
    member.with_mode(status.mode()).with_owner(uid, gid).with_mtime(status.mtime())
}

/// `None` for what the server has removed meanwhile, which recovery will remove too.
pub(crate) fn unless_gone<T>(
    outcome: io::Result<T>,
    action: &'static str,
    path: &Path,
) -> Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some).map_err(|cause| Error::file(action, path, cause)),
    }
}

/// The tablespaces of a data directory, in place or linked.
pub(crate) fn tablespaces(data_dir: &Path) -> Result<Vec<Tablespace>> {
    let directory = data_dir.join(names::TABLESPACE_DIRECTORY);
    let unreadable = |cause| Error::file("read directory", &directory, cause);
    let mut found = Vec::new();
    for entry in fs::read_dir(&directory).map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let Some(oid) = oid_named(entry.file_name().as_bytes()) else { continue };
        let location = match fs::read_link(entry.path()) {
            Err(cause) if cause.kind() == ErrorKind::InvalidInput => {
                let status = unless_gone(entry.metadata(), "examine", &entry.path())?;
                let is_directory = status.is_some_and(|status| status.is_dir());
                is_directory.then(|| format!("{}/{oid}", names::TABLESPACE_DIRECTORY).into())
            }
            target => unless_gone(target, "read the link", &entry.path())?,
        };
        found.extend(location.map(|location| Tablespace::new(oid, location)));
    }
    found.sort_by_key(Tablespace::oid);
    Ok(found)
}

/// Whether a link at `path` is taken as what it leads to.
pub(crate) fn follows_link(path: &[u8]) -> bool {
    let is_beside_tablespaces =
        names::below(names::TABLESPACE_DIRECTORY, path).is_some_and(|rest| !rest.contains(&b'/'));
    needed::is_needed(path) && !is_beside_tablespaces
}

/// What the link at `path` leads to. `None` if the link itself is gone.
fn follow(path: &Path, followed: &mut HashSet<(u64, u64)>) -> Result<Option<Metadata>> {
    let status = match path.metadata() {
        Ok(status) => status,
        Err(_) if !path.is_symlink() => return Ok(None),
        Err(cause) => return Err(Error::file("follow the link", path, cause)),
    };
    if status.is_dir() && !followed.insert(inode(&status)) {
        return Err(LocalError::LinkLoop { path: path.into() }.into());
    }
    Ok(Some(status))
}

fn oid_named(name: &[u8]) -> Option<u32> {
    let is_canonical = matches!(name.first(), Some(b'1'..=b'9'));
    str::from_utf8(name).ok().filter(|_| is_canonical)?.parse().ok()
}

const DROP_PAUSE: std::time::Duration = std::time::Duration::from_secs(1);

pub(crate) struct ListedFile {
    /// From the top of the data directory, as a manifest has it.
    pub path: Box<[u8]>,
    /// At the time of listing.
    pub size: u64,
}

/// The contents of one archive, in about 80 bytes a file.
pub(crate) struct Listing {
    pub archive: Archive,
    /// Parents come first.
    pub directories: Vec<Member>,
    pub files: Vec<ListedFile>,
}

impl Listing {
    /// The size of it all as a tar archive.
    pub fn estimate(&self) -> u64 {
        let contents = self.files.iter().map(|file| file.size.next_multiple_of(TAR_BLOCK));
        (self.directories.len() + self.files.len()) as u64 * TAR_BLOCK + contents.sum::<u64>()
    }
}

pub(crate) struct Lister<'a> {
    pub data_dir: &'a Path,
    pub context: &'a Context,
    pub major_version: u32,
    /// This cluster's directory in each tablespace, such as `PG_18_202506291`.
    pub version_directory: String,
    pub directory_mode: u32,
    /// Directories that are listed without contents wherever they turn up.
    pub emptied: HashSet<(u64, u64)>,
}

impl Lister<'_> {
    /// Notes a directory that may lie inside the data directory, but is not part of its archive.
    pub fn leave_empty(&mut self, path: &Path) {
        self.emptied.extend(self.data_dir.join(path).metadata().as_ref().map(inode));
    }

    pub fn list(&self, archive: Archive) -> Result<Listing> {
        let mut listing = Listing { archive, directories: Vec::new(), files: Vec::new() };
        let prefix = archive.path_prefix();
        let (mut pending, mut followed) = (Vec::new(), HashSet::new());
        if archive == Archive::Base {
            pending.push(Vec::new());
        } else {
            // Other clusters may keep theirs beside it.
            let top = format!("{prefix}{}", self.version_directory);
            let full = self.data_dir.join(&top);
            if let Some(status) = unless_gone(full.metadata(), "examine", &full)? {
                let member = Member::directory(&*self.version_directory);
                listing.directories.push(described(member, &status));
                pending.push(format!("{top}/").into_bytes());
            } else {
                // A drop removes the link right after the directory. A link that stays leads to a
                // volume that the server can see and this process cannot.
                self.context.cancel_token().sleep(DROP_PAUSE)?;
                if self.data_dir.join(prefix.trim_end_matches('/')).is_symlink() {
                    return Err(LocalError::UnreachableTablespace { path: full }.into());
                }
            }
        }
        while let Some(directory) = pending.pop() {
            self.context.cancel_token().check()?;
            let first = listing.files.len();
            self.read_directory(
                &directory,
                prefix.len(),
                &mut listing,
                &mut pending,
                &mut followed,
            )?;
            drop_unlogged(&mut listing.files, first);
        }
        // Whoever reads the archive takes the cluster's modes from its first member.
        if let Some(at) = listing.directories.iter().position(|it| it.path() == b"global") {
            let global = listing.directories.remove(at);
            let mode = global.mode() & (self.directory_mode | 0o7000);
            listing.directories.insert(0, global.with_mode(mode));
        }
        Ok(listing)
    }

    /// `directory` is empty or ends in a slash.
    fn read_directory(
        &self,
        directory: &[u8],
        prefix_length: usize,
        listing: &mut Listing,
        pending: &mut Vec<Vec<u8>>,
        followed: &mut HashSet<(u64, u64)>,
    ) -> Result<()> {
        let full = self.data_dir.join(as_path(directory));
        let entries = unless_gone(fs::read_dir(&full), "read directory", &full)?;
        for entry in entries.into_iter().flatten() {
            let Some(entry) = unless_gone(entry, "read directory", &full)? else { break };
            let name = entry.file_name().into_vec();
            let path = [directory, &name].concat();
            if is_omitted(&name, &path) {
                continue;
            }
            let status = match entry.metadata() {
                Ok(status) => Some(status),
                failed => unless_gone(failed, "examine", &entry.path())?,
            };
            let Some(mut status) = status else { continue };
            let is_wal = path == names::WAL_DIRECTORY.as_bytes();
            let stays_empty = is_wal || EMPTIED.iter().any(|emptied| emptied.as_bytes() == name);
            if status.is_symlink() && !stays_empty && follows_link(&path) {
                let Some(target) = follow(&entry.path(), followed)? else { continue };
                status = target;
            }
            if status.is_file() {
                listing.files.push(ListedFile { path: path.into(), size: status.len() });
                continue;
            }
            let mut member = described(Member::directory(&path[prefix_length..]), &status);
            if status.is_symlink() && stays_empty {
                member = member.with_mode(self.directory_mode);
            } else if !status.is_dir() {
                let path: PathBuf = as_path(&path).into();
                self.context.warn(format_args!("skipping special file {path:?}"));
                continue;
            }
            listing.directories.push(member.clone());
            if is_wal {
                let inner = ["archive_status", "summaries"];
                let inner = &inner[..if self.major_version >= 17 { 2 } else { 1 }];
                let named = |name| member.clone().with_path(format!("pg_wal/{name}"));
                listing.directories.extend(inner.iter().map(named));
            } else if !stays_empty && !self.emptied.contains(&inode(&status)) {
                pending.push([&path[..], b"/"].concat());
            }
        }
        Ok(())
    }
}

/// The control file and the tablespaces are not left out, but are sent apart.
fn is_omitted(name: &[u8], path: &[u8]) -> bool {
    OMITTED.iter().any(|omitted| omitted.as_bytes() == name)
        || OMITTED_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
        || path == names::CONTROL_FILE.as_bytes()
        || names::below(names::TABLESPACE_DIRECTORY, path).and_then(oid_named).is_some()
        || RelationFile::is_temporary(path)
}

/// Of an unlogged relation among `files[first..]`, keeps only the fork that it is reset to.
fn drop_unlogged(files: &mut Vec<ListedFile>, first: usize) {
    let parsed = files[first..].iter().filter_map(|file| RelationFile::parse(&file.path));
    let unlogged: HashSet<_> =
        parsed.filter(|file| file.fork == Fork::Init).map(|file| file.relation).collect();
    let is_reset = |file: &mut ListedFile| {
        RelationFile::parse(&file.path)
            .is_some_and(|file| file.fork != Fork::Init && unlogged.contains(&file.relation))
    };
    files.extract_if(first.., is_reset).for_each(drop);
}
