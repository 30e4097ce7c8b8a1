//! Reads a stored backup, whatever its layout.

mod entries;
mod metadata;

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use astreamer::{ErrorKind, Member, MemberKind, MemberSink, TarReader, read_range};
use pgbase_core::check::{FileCheck, Mismatch, is_exempt};
use pgbase_core::names::{self, as_path};
use pgbase_core::{Archive, BackupFormat, CancelToken, Error, Result};
use pgbase_format::manifest::{Checksum, FileList};
use pgbase_format::{BackupLabel, ControlFile};

pub(crate) use entries::{Contents, Entry, EntryKind, Walk};
pub(crate) use metadata::{MAX_TABLESPACE_MAP, SMALL_FILES, directory_has_group_access};

use crate::index::{MAX_MEMORY, ManifestIndex};
use crate::members::is_inside;
use crate::seekable::{FETCH_THREADS, Fetcher, FramedBackup, Prefetch};
use crate::stored::{Listing, Object, is_malformed, open_regular};
use crate::{CombineError, StoredBackup};

/// An open backup: its metadata, its files and its WAL, whether it is plain or tar, compressed,
/// encrypted, in a store or in a repository. Get one from [`StoredBackup::open`].
///
/// The manifest is already in memory. Everything else is fetched when it is first asked for, by the
/// cheapest means that the layout allows, and is checked against the manifest. So any method that
/// returns a `Result` may block, and stops when the token given to `open` is set.
///
/// ```no_run
/// use pgbase_core::CancelToken;
/// use pgbase_restore::StoredBackup;
///
/// let backup = StoredBackup::directory("/backups/tuesday").open(&CancelToken::new())?;
/// match backup.label()?.incremental_from() {
///     Some((_, start)) => println!("it builds on the backup that starts at {start}"),
///     None => println!("it is a full backup of {} files", backup.files()?.len()),
/// }
/// # Ok::<(), pgbase_core::Error>(())
/// ```
pub struct BackupReader {
    stored: StoredBackup,
    format: BackupFormat,
    cancel: CancelToken,
    manifest: Option<ManifestIndex>,
    /// Empty for a plain backup.
    listing: Listing,
    frames: Option<Arc<FramedBackup>>,
    /// The contents of the [`SMALL_FILES`] that have been read and checked.
    small_files: [OnceLock<Vec<u8>>; SMALL_FILES.len()],
    first_member: OnceLock<Option<Member>>,
    label: OnceLock<BackupLabel>,
    control_file: OnceLock<ControlFile>,
    /// The files of a backup that has no manifest.
    found_files: OnceLock<FileList>,
}

/// The value in `cell`, which is fetched if it is not there yet.
fn cached<T>(cell: &OnceLock<T>, fetch: impl FnOnce() -> Result<T>) -> Result<&T> {
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let value = fetch()?;
    Ok(cell.get_or_init(|| value))
}

/// The bytes of `path`, which a user has given, if it is relative and stays inside a backup.
pub(crate) fn path_in_backup(path: &Path) -> Result<Vec<u8>> {
    let plain: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
    let plain = plain.into_os_string().into_encoded_bytes();
    if !is_inside(&plain) {
        return Err(Error::file("look in a backup for", path, io::ErrorKind::InvalidInput));
    }
    Ok(plain)
}

impl BackupReader {
    pub(crate) fn new(
        stored: &StoredBackup,
        format: BackupFormat,
        manifest: Option<ManifestIndex>,
        fetcher: &Arc<Fetcher>,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let frames =
            stored.layout().map(|it| FramedBackup::open(it, fetcher, cancel)).transpose()?;
        let mut listing = Listing::default();
        if let Some(frames) = &frames {
            listing.archives.extend(frames.archives.iter().map(|it| (*it, it.file_name(None))));
            listing.archives.sort_by(|one, other| one.1.cmp(&other.1));
        } else if format == BackupFormat::Tar {
            listing = stored.list(cancel)?;
        }
        Ok(Self {
            stored: stored.clone(),
            format,
            cancel: cancel.clone(),
            manifest,
            listing,
            frames,
            small_files: Default::default(),
            first_member: OnceLock::new(),
            label: OnceLock::new(),
            control_file: OnceLock::new(),
            found_files: OnceLock::new(),
        })
    }

    /// Where the backup is kept.
    pub fn stored(&self) -> &StoredBackup {
        &self.stored
    }

    /// Whether it is a plain backup or a set of archives.
    pub fn format(&self) -> BackupFormat {
        self.format
    }

    /// Whether any file can be reached without reading those before it. If not, looking for a file
    /// costs a pass over its archive, so read each archive once with
    /// [`read_archive`](Self::read_archive).
    pub fn can_seek(&self) -> Result<bool> {
        for (_, name) in self.listing.archives.iter().filter(|_| self.frames.is_none()) {
            if self.stored.seeking_reader(name, &self.cancel)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The manifest, if the backup has one.
    pub fn manifest(&self) -> Option<&ManifestIndex> {
        self.manifest.as_ref()
    }

    /// The files as they are stored, with their sizes, ordered by their paths in the data directory.
    /// They are the manifest's, which leaves out the WAL. Without one, the backup is looked through.
    pub fn files(&self) -> Result<&FileList> {
        if let Some(manifest) = &self.manifest {
            return Ok(manifest.files());
        }
        cached(&self.found_files, || {
            let mut files = FileList::new();
            for archive in self.archives().into_iter().filter(|it| *it != Archive::Wal) {
                self.for_each_file(archive, |path, size| {
                    if files.memory() > MAX_MEMORY {
                        return Err(CombineError::invalid(
                            self.stored.name(),
                            "it has too many files to list",
                        ));
                    }
                    if Archive::Base.segment_name(path).is_none() {
                        files.push(path, size, 0, &Checksum::NONE);
                    }
                    Ok(())
                })?;
            }
            files.sort().map_err(|path| self.mismatch(Mismatch::Duplicate, path))?;
            Ok(files)
        })
    }

    fn for_each_file(
        &self,
        archive: Archive,
        mut visit: impl FnMut(&[u8], u64) -> Result<()>,
    ) -> Result<()> {
        let mut visit_all = |entries: &mut dyn Iterator<Item = Result<Entry>>| {
            for entry in entries {
                let Entry { path, kind } = entry?;
                let failed = |cause| Error::file("read", self.path_of(&path), cause);
                match kind {
                    EntryKind::File(contents) => visit(&path, contents.size().map_err(failed)?)?,
                    EntryKind::Unreadable(cause) => return Err(failed(cause)),
                    _ => {}
                }
            }
            Ok(())
        };
        match self.root() {
            Some(root) => visit_all(&mut Walk::new(root, |_| false, &self.cancel)?),
            None => {
                self.with_object(archive, |(_, name)| visit_all(&mut self.entries(archive, name)?))
            }
        }
    }

    /// The archives, the data directory's first. A plain backup counts as that one archive, with
    /// its tablespaces and WAL in it.
    pub fn archives(&self) -> Vec<Archive> {
        let mut archives = vec![Archive::Base];
        let stored = self.listing.archives.iter().map(|(archive, _)| *archive);
        archives.extend(stored.filter(|archive| *archive != Archive::Base));
        archives.dedup();
        archives
    }

    /// Sends the members of `archive` to `sink` as they are stored, and finishes it. They are not
    /// compared with the manifest. The links in a plain backup are followed.
    pub fn read_archive(&self, archive: Archive, mut sink: Box<dyn MemberSink>) -> Result<()> {
        let Some(root) = self.root().filter(|_| archive == Archive::Base) else {
            return self.with_object(archive, |object| self.stream(object, sink));
        };
        for entry in Walk::new(root, |path| path == names::MANIFEST.as_bytes(), &self.cancel)? {
            let Entry { path, kind } = entry?;
            let full_path = self.path_of(&path);
            let failed = |cause| Error::file("read", &full_path, cause);
            let file = match kind {
                EntryKind::Directory => None,
                EntryKind::Unreadable(cause) => return Err(failed(cause)),
                _ => Some(open_regular(&full_path)?),
            };
            let status = file.as_ref().map_or_else(|| full_path.metadata(), File::metadata);
            let status = status.map_err(failed)?;
            let member =
                if file.is_some() { Member::file(path, 0) } else { Member::directory(path) };
            let member = member.with_size(status.len()).with_mode(status.mode());
            sink.begin(&member.with_mtime(status.mtime()))?;
            file.map_or(Ok(()), |file| sink.data_from(&file, 0..status.len()))?;
            sink.end()?;
        }
        sink.finish()
    }

    /// Writes the stored file at `path`, relative to the data directory, to `output`. A WAL segment
    /// is found below `pg_wal`. An archive is read no further than to that file.
    ///
    /// Fails with [`ErrorKind::NotFound`] if there is no such file, and after the last byte with
    /// [`ErrorKind::Corrupt`] if it is not as the manifest says.
    pub fn read_file(&self, path: impl AsRef<Path>, mut output: impl Write) -> Result<()> {
        let write = |bytes: &[u8]| output.write_all(bytes).map_err(|it| Error::io("write out", it));
        self.read_checked(&path_in_backup(path.as_ref())?, u64::MAX, write)
    }

    fn read_checked(
        &self,
        path: &[u8],
        limit: u64,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let manifest = self.manifest.as_ref().filter(|_| !is_exempt(path));
        let listed = manifest.and_then(|manifest| manifest.find(path));
        let mut check;
        let begin = |size| {
            if size > limit {
                return Err(CombineError::too_large(self.path_of(path), limit));
            }
            FileCheck::new(listed, size).map_err(|mismatch| self.mismatch(mismatch, path))
        };
        let mut take = |check: &mut FileCheck, bytes: &[u8]| {
            self.cancel.check()?;
            check.update(bytes);
            consume(bytes)
        };
        if self.root().is_some() {
            let full_path = self.path_of(path);
            let file = open_regular(&full_path)?;
            let size = file.metadata().map_err(|it| Error::file("inspect", full_path, it))?.len();
            check = begin(size)?;
            read_range(&file, 0..size, |bytes| take(&mut check, bytes))?;
        } else if let Some(frames) = &self.frames {
            let file = frames.file(path)?.ok_or_else(|| self.lacks(as_path(path).display()))?;
            check = begin(file.entry.size)?;
            frames.fetcher.with_threads(file.pieces.len().min(FETCH_THREADS), || {
                file.read_all(Prefetch::of_whole(&file), |bytes| take(&mut check, bytes))
            })?;
        } else {
            let has_it = |archive: &Archive| path.starts_with(archive.path_prefix().as_bytes());
            let archive = self.archives().into_iter().rfind(has_it).unwrap_or(Archive::Base);
            let name = &path[archive.path_prefix().len()..];
            let is_it =
                |member: &Member| member.kind() == MemberKind::File && member.path() == name;
            let Some((member, mut tar)) = self.read_up_to(archive, is_it)? else {
                return Err(self.lacks(as_path(path).display()));
            };
            check = begin(member.size())?;
            self.with_object(archive, |_| tar.read_contents(|bytes| take(&mut check, bytes)))?;
        }
        check.finish().map_err(|mismatch| self.mismatch(mismatch, path))
    }

    /// The first member of `archive` that `is_wanted`.
    fn find_member(
        &self,
        archive: Archive,
        is_wanted: impl FnMut(&Member) -> bool,
    ) -> Result<Option<Member>> {
        match &self.frames {
            Some(frames) => Ok(frames.members(archive).find(is_wanted)),
            None => Ok(self.read_up_to(archive, is_wanted)?.map(|(member, _)| member)),
        }
    }

    /// Reads a tar `archive` up to the header of the first member that `is_wanted`.
    fn read_up_to(
        &self,
        archive: Archive,
        mut is_wanted: impl FnMut(&Member) -> bool,
    ) -> Result<Option<(Member, TarReader)>> {
        self.with_object(archive, |(_, name)| {
            let mut tar = self.stored.tar_reader(name, &self.cancel)?;
            while let Some(member) = tar.next_member()? {
                if is_wanted(&member) {
                    return Ok(Some((member, tar)));
                }
            }
            Ok(None)
        })
    }

    /// Gives `read` the one object that holds `archive`, and names it in a decoder's errors.
    pub(crate) fn with_object<T>(
        &self,
        archive: Archive,
        read: impl FnOnce(&Object) -> Result<T>,
    ) -> Result<T> {
        let mut objects = self.listing.archives.iter().filter(|it| it.0 == archive);
        let object = objects.next().ok_or_else(|| self.lacks(archive.file_name(None)))?;
        let path = self.stored.name().join(&object.1);
        if let Some((_, other)) = objects.next() {
            return Err(CombineError::invalid(path, format_args!("the backup also has {other:?}")));
        }
        read(object)
            .map_err(|it| if is_malformed(&it) { CombineError::invalid(path, it) } else { it })
    }

    /// Sends the members of `object` to `sink`, and finishes it. A decoder's errors do not name it.
    pub(crate) fn stream(&self, (archive, name): &Object, sink: Box<dyn MemberSink>) -> Result<()> {
        match &self.frames {
            Some(frames) => frames.stream(*archive, sink),
            None => self.stored.stream(name, sink, &self.cancel),
        }
    }

    pub(crate) fn listing(&self) -> &Listing {
        &self.listing
    }

    pub(crate) fn frames(&self) -> Option<&Arc<FramedBackup>> {
        self.frames.as_ref()
    }

    /// The directory of a plain backup.
    pub(crate) fn root(&self) -> Option<&Path> {
        (self.format == BackupFormat::Plain).then(|| self.stored.name())
    }

    pub(crate) fn path_of(&self, path: &[u8]) -> PathBuf {
        self.stored.name().join(as_path(path))
    }

    fn lacks(&self, what: impl fmt::Display) -> Error {
        Error::new(ErrorKind::NotFound, format!("{:?} has no {what}", self.stored.name()))
    }

    fn mismatch(&self, mismatch: Mismatch, path: &[u8]) -> Error {
        CombineError::mismatch(self.path_of(path), mismatch)
    }
}

impl fmt::Debug for BackupReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackupReader").field("stored", &self.stored).finish_non_exhaustive()
    }
}
