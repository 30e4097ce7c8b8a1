//! The steps that need whole files of the output, and so read them back once all are written.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Mutex;

use astreamer::ReadBuffer;
use pgbase_core::checksum::Checksummer;
use pgbase_core::names::as_path;
use pgbase_core::{CancelToken, Result, workers};
use pgbase_format::manifest::{Checksum, FileList};
use pgbase_format::{Fork, RelationFile};

use super::Restore;
use crate::combine::assemble::BUFFER_SIZE;
use crate::combine::chain::{ChainBackup, newest};
use crate::combine::contents::{Contents, Origins};
use crate::combine::input::Input;
use crate::combine::metadata::Metadata;
use crate::combine::tree::{exists, incremental_name};
use crate::combine::{pages, visibility};
use crate::lock;

static UNCHANGED: Origins = Origins::UNCHANGED;

/// What is noted, as the backups pass, of the files to come back to.
#[derive(Default)]
pub(super) struct Review {
    /// Of the visibility maps that may be stale, and of their tables.
    origins: Mutex<HashMap<Vec<u8>, Origins>>,
    /// The files with blocks for which no manifest has a checksum.
    unvouched: Mutex<BTreeSet<Vec<u8>>>,
    /// The files whose checksums must be taken from the output.
    unsummed: Mutex<FileList>,
}

impl Review {
    /// Lets `note` record where blocks of the file at `path` come from, if that will matter.
    pub fn note_origins(
        &self,
        backups: &[ChainBackup],
        path: &[u8],
        note: impl FnOnce(&mut Origins),
    ) {
        let file = RelationFile::parse(path);
        if !file.is_some_and(|file| matches!(file.fork, Fork::Main | Fork::Visibility)) {
            return;
        }
        let map = incremental_name(&[visibility::stem(path), b"_vm"].concat());
        let manifest = newest(backups).manifest();
        if manifest.is_none_or(|it| it.files().starting_with(&map).next().is_some()) {
            note(lock(&self.origins).entry(path.into()).or_default());
        }
    }

    pub fn note_unvouched(&self, path: &[u8]) {
        if pages::holds_data(path) {
            lock(&self.unvouched).insert(path.into());
        }
    }

    pub fn note_unsummed(&self, path: &[u8], size: u64) {
        lock(&self.unsummed).push(path, size, 0, &Checksum::NONE);
    }

    /// Whether the file at `path` is a visibility map that may yet be mended.
    pub fn may_change(&self, path: &[u8]) -> bool {
        visibility::is_map(path) && lock(&self.origins).contains_key(path)
    }

    /// Does nothing in a dry run.
    pub fn run(&self, restore: &Restore, metadata: &Metadata) -> Result<()> {
        let Some(root) = restore.output.root() else { return Ok(()) };
        if pages::have_checksums(&restore.backups) && !restore.combine.skip_check {
            self.check_pages(restore, root, metadata)?;
        }
        self.mend_maps(restore, root, metadata)?;
        self.take_checksums(restore, root)
    }

    fn check_pages(&self, restore: &Restore, root: &Path, metadata: &Metadata) -> Result<()> {
        let (paths, cancel) = (lock(&self.unvouched), restore.cancel_token());
        let new_buffer = || ReadBuffer::new(BUFFER_SIZE);
        workers::for_each(restore.jobs(), cancel, paths.iter(), new_buffer, |buffer, path| {
            pages::check(path, &Written::open(root, path, &UNCHANGED, cancel)?, metadata, buffer)
        })
    }

    fn mend_maps(&self, restore: &Restore, root: &Path, metadata: &Metadata) -> Result<()> {
        let (all, cancel) = (&*lock(&self.origins), restore.cancel_token());
        let open = |path: &[u8]| {
            if !exists(&root.join(as_path(path)))? {
                return Ok(None);
            }
            Written::open(root, path, all.get(path).unwrap_or(&UNCHANGED), cancel).map(Some)
        };
        let mend = |(): &mut (), (path, origins): (&Vec<u8>, &Origins)| {
            let (map, last) =
                (Written::open(root, path, origins, cancel)?, restore.backups.len() - 1);
            let mended = visibility::mend(path, &map, last, &metadata.control, open)?;
            if !mended.is_empty()
                && let Some(mut scatter) =
                    restore.output.scatter(path, map.input.mode, true, None)?
            {
                mended.iter().try_for_each(|(offset, page)| scatter.write(*offset, page, true))?;
                scatter.close()?;
            }
            Ok(())
        };
        let maps = all.iter().filter(|(path, _)| visibility::is_map(path));
        workers::for_each(restore.jobs(), cancel, maps, || (), mend)?;
        restore.output.drain()
    }

    fn take_checksums(&self, restore: &Restore, root: &Path) -> Result<()> {
        let (files, cancel) = (&*lock(&self.unsummed), restore.cancel_token());
        let new_buffer = || ReadBuffer::new(BUFFER_SIZE);
        workers::for_each(restore.jobs(), cancel, files.iter(), new_buffer, |buffer, file| {
            let mut checksummer = Checksummer::new(restore.listing.algorithm_for(file.path()));
            let mut input = Input::open(root.join(as_path(file.path())), None, cancel)?;
            input.scan(0..file.size(), buffer, |_, bytes| checksummer.update(bytes))?;
            restore.listing.add(file.path(), file.size(), &checksummer.finish());
            Ok(())
        })
    }
}

struct Written<'a> {
    input: Input,
    origins: &'a Origins,
}

impl<'a> Written<'a> {
    fn open(root: &Path, path: &[u8], origins: &'a Origins, cancel: &CancelToken) -> Result<Self> {
        Ok(Self { input: Input::open(root.join(as_path(path)), None, cancel)?, origins })
    }
}

impl Contents for Written<'_> {
    fn size(&self) -> u64 {
        self.input.size
    }

    fn peek(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.input.peek(offset, buffer)
    }

    fn origins(&self) -> &Origins {
        self.origins
    }
}
