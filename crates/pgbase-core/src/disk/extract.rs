//! Unpacks one tar archive, durably or not at all.

use std::collections::HashSet;
use std::fmt;
use std::fs::{self, DirBuilder, File};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

use astreamer::{Error, Extractor, Member, MemberSink, Result, SyncMethod, TarParser};

use super::claim::remove_entry;
use super::occupant::Occupant;
use super::places::{directories_above, refuse_url};
use super::{DiskOptions, direct, temporary_name};
use crate::support::{lock, resolve};
use crate::{CancelToken, Context, Event, Receipt, Task, names};

/// The topmost paths below the root that did not exist before the run.
type Created = Arc<Mutex<HashSet<PathBuf>>>;

/// Unpacks one tar archive into a directory, finding its compression from its content.
///
/// The directory is created if need be and may hold other files, but none is replaced and nothing is
/// written outside it. `global/pg_control` gets its name last, so that half a cluster cannot boot.
/// After a failure, what was created is removed.
#[must_use = "an extraction does nothing until it is run or spawned"]
pub struct Extract {
    archive: Box<dyn Read + Send>,
    directory: PathBuf,
    disk: DiskOptions,
    context: Context,
}

impl Extract {
    /// Describes the extraction of `archive` into `directory`. Nothing is read or created yet.
    pub fn new(archive: impl Read + Send + 'static, directory: impl Into<PathBuf>) -> Self {
        let (archive, directory) = (Box::new(archive), directory.into());
        Self { archive, directory, disk: DiskOptions::new(), context: Context::new() }
    }

    /// Sets how files are written and synced.
    pub fn disk(self, disk: DiskOptions) -> Self {
        Self { disk, ..self }
    }

    /// Sets the function that receives warnings. The extraction waits for it, so it must not panic
    /// or wait for the extraction.
    pub fn observer(self, observer: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { context: self.context.with_observer(observer), ..self }
    }

    /// Makes `cancel` stop the extraction, though not in the middle of a read of the archive.
    pub fn cancel_token(self, cancel: &CancelToken) -> Self {
        Self { context: self.context.with_cancel_token(cancel), ..self }
    }

    /// Extracts, blocking until the files are durable or have been removed. Needs no runtime.
    ///
    /// Fails with the variant of [`Error`] for a damaged archive, an unsafe member, a failed read
    /// or write, or a cancellation.
    pub fn run(self) -> Result<Receipt> {
        extract(self.archive, &self.directory, &self.disk, &self.context)
    }

    /// Starts [`run`](Self::run) on a thread of its own, and returns it as a future. Does not block.
    pub fn spawn(self) -> Task<Receipt> {
        Task::spawn(self.context.cancel_token().clone(), move || self.run())
    }
}

impl fmt::Debug for Extract {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Extract")
            .field("directory", &self.directory)
            .field("disk", &self.disk)
            .finish_non_exhaustive()
    }
}

fn extract(
    archive: impl Read,
    directory: &Path,
    options: &DiskOptions,
    context: &Context,
) -> Result<Receipt> {
    refuse_backups_around(directory)?;
    let root = direct(directory)?;
    let created = Created::default();
    // Innermost first. Others may come to use these too, so they are removed only if empty.
    let missing: Vec<_> =
        root.ancestors().take_while(|it| it.symlink_metadata().is_err()).collect();
    let outcome = unpack(archive, &root, &missing, &created, options, context);
    if outcome.is_err() && !options.keep_on_failure {
        lock(&created)
            .iter()
            .filter_map(|path| remove_entry(path).err())
            .for_each(|error| context.warn(error));
        let _in_use_by_others = missing.iter().try_for_each(fs::remove_dir);
    }
    outcome
}

/// Fails if `directory` belongs to a backup that the archive would spoil.
fn refuse_backups_around(directory: &Path) -> Result<()> {
    refuse_url(directory)?;
    let resolved = resolve(directory)?;
    for above in [resolved.clone()].into_iter().chain(directories_above(directory)?) {
        match Occupant::of(&above) {
            Some(Occupant::Plain(backup)) if awaits_archive(&backup, &resolved) => {}
            Some(occupant) => return Err(occupant.refusal(directory).into()),
            None => {}
        }
    }
    Ok(())
}

/// Whether the plain `backup` may be a tar backup that is being unpacked, with more to come at `resolved`.
fn awaits_archive(backup: &Path, resolved: &Path) -> bool {
    let leads_there = |path: PathBuf| resolve(&path).is_ok_and(|it| it == resolved);
    let tablespaces = backup.join(names::TABLESPACE_DIRECTORY);
    let mut links = fs::read_dir(&tablespaces).into_iter().flatten().flatten();
    let is_tablespace =
        resolved.parent() == Some(&tablespaces) || links.any(|link| leads_there(link.path()));
    let is_empty = fs::read_dir(resolved).into_iter().flatten().next().is_none();
    !backup.join(names::MANIFEST).exists()
        || leads_there(backup.join(names::WAL_DIRECTORY))
        || (is_tablespace && is_empty)
}

fn unpack(
    archive: impl Read,
    root: &Path,
    missing: &[&Path],
    created: &Created,
    options: &DiskOptions,
    context: &Context,
) -> Result<Receipt> {
    let cancel = context.cancel_token();
    let ring = options.ring(cancel)?;
    let made = DirBuilder::new().recursive(true).mode(0o700).create(root);
    made.map_err(|cause| Error::file("create directory", root, cause))?;
    let extractor = Extractor::new(root, Arc::new(ring.clone()))?.preserve_mtime(true);
    let control_file = Arc::default();
    let tracker = Tracker {
        root: root.into(),
        created: Arc::clone(created),
        control_file: Arc::clone(&control_file),
        context: context.clone(),
        extractor,
    };
    let mut chain = astreamer::decompress_any(Box::new(TarParser::new(Box::new(tracker))));
    astreamer::pump(archive, &mut *chain, cancel)?;
    chain.finish()?;
    ring.drain()?;

    if options.synced_by() == Some(SyncMethod::Fsync) {
        let created = lock(created);
        let is_directory = |path: &&PathBuf| path.symlink_metadata().is_ok_and(|it| it.is_dir());
        created
            .iter()
            .filter(is_directory)
            .try_for_each(|path| astreamer::sync_directories(path, cancel))?;
        let new = created.iter().map(PathBuf::as_path).chain(missing.iter().copied());
        let parents: HashSet<_> = new.filter_map(Path::parent).collect();
        parents.into_iter().try_for_each(astreamer::sync_path)?;
    } else if let Some(method) = options.synced_by() {
        astreamer::sync_tree(root, method, cancel)?;
    }
    cancel.check()?;
    if let Some(temporary) = &*lock(&control_file) {
        let (from, to) = (root.join(temporary), root.join(names::CONTROL_FILE));
        fs::rename(&from, &to).map_err(|cause| Error::file("rename", from, cause))?;
        lock(created).insert(to.clone());
        to.parent()
            .filter(|_| options.synced_by().is_some())
            .map_or(Ok(()), astreamer::sync_path)?;
    }
    Ok(options.receipt(&ring))
}

struct Tracker {
    root: PathBuf,
    created: Created,
    control_file: Arc<Mutex<Option<String>>>,
    context: Context,
    extractor: Extractor,
}

impl Tracker {
    /// Notes the first part of `member` that does not exist yet, without following a link.
    fn note_new(&self, member: &Path) {
        let mut created = lock(&self.created);
        let mut path = self.root.clone();
        for component in member.components() {
            let Component::Normal(name) = component else { return };
            path.push(name);
            if created.contains(&path) {
                return;
            }
            match path.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => {}
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                    created.insert(path);
                    return;
                }
                _ => return,
            }
        }
    }
}

impl MemberSink for Tracker {
    fn begin(&mut self, member: &Member) -> Result<()> {
        if member.path() == names::TABLESPACE_MAP.as_bytes() && member.size() > 0 {
            self.context.warn(
                "the archive has a tablespace_map: a server started here will use the source's tablespace \
                 directories unless you edit that file",
            );
        }
        if member.path() != names::CONTROL_FILE.as_bytes() {
            self.note_new(member.as_path());
            return self.extractor.begin(member);
        }
        let control_file = self.root.join(names::CONTROL_FILE);
        if control_file.symlink_metadata().is_ok() {
            return Err(Error::file("create", control_file, std::io::ErrorKind::AlreadyExists));
        }
        let temporary = temporary_name(&self.root, names::CONTROL_FILE);
        *lock(&self.control_file) = Some(temporary.clone());
        self.begin(&member.clone().with_path(temporary))
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.extractor.data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.extractor.data_from(file, range)
    }

    fn end(&mut self) -> Result<()> {
        self.extractor.end()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Box::new(self.extractor).finish()
    }
}
