//! A chain whose incremental backups can be read in any order, and whose full backup may not.

use std::io::{self, ErrorKind::NotFound};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberSink, send_bytes};
use pgbase_core::check::Checklist;
use pgbase_core::{Archive, Context, Error, ErrorKind, Result, Tablespace, names};
use pgbase_format::manifest::FileList;
use pgbase_format::{WalRange, WalSegment, WalSegmentSize};

use super::archive::{self, FullBackupCheck, Wanted};
use super::merge::{Merger, Waiting};
use super::output::Output;
use crate::combine::CombineError;
use crate::combine::chain::{Chain, ChainBackup, newest};
use crate::combine::layout::Modes;
use crate::combine::metadata::{ChainMetadata, Metadata};
use crate::combine::spool::Spool;
use crate::combine::stream::Archives;
use crate::combine::tree::{Tree, check_complete, incremental_name, is_not_copied, whole_name};
use crate::combine::wal::OwnWal;
use crate::combine::{pages, skeleton};
use crate::{StoredBackup, lock, now};

pub(super) struct OpenChain {
    check: Arc<FullBackupCheck>,
    /// Those of the full backup, unless it is plain.
    archives: Option<Archives>,
    /// `None` for a tar backup alone, whose members are passed on as they come.
    chain: Option<Arc<Chain>>,
}

/// What is known of the combined backup before its files are sent.
pub(super) struct Contents {
    /// `None` for a tar backup alone.
    tree: Option<Tree>,
    /// Those with links. One that is in place stays in the data directory's archive.
    pub tablespaces: Vec<Tablespace>,
    pub modes: Modes,
    pub owner: (u64, u64),
    pub has_wal: bool,
    pub wal_segment_size: WalSegmentSize,
    pub major_version: u32,
    pub system_identifier: Option<u64>,
    pub estimated_bytes: u64,
}

impl OpenChain {
    /// Spools the `wanted` files of the incremental tar backups, and checks that the chain fits as
    /// far as that is known.
    pub fn open(
        stored: &[StoredBackup],
        wanted: &Wanted,
        spool_directory: &Path,
        context: &Context,
    ) -> Result<Self> {
        let cancel = context.cancel_token();
        let mut backups = ChainBackup::load_all(stored, cancel)?;
        if newest(&backups).manifest.is_none() {
            let problem = "it has no manifest to say where it ends, so it can only be combined into \
                           a plain directory, unchanged and without a manifest";
            return Err(CombineError::invalid(&newest(&backups).root, problem));
        }
        pages::warn_of_missing_checksums(&backups, context);
        let last = backups.len() - 1;
        for index in (0..=last).filter(|_| last > 0) {
            if !backups[index].is_plain {
                backups[index].spool = Some(Spool::create(spool_directory)?);
            }
        }
        backups[0].is_streamed = !backups[0].is_plain;
        let backups: Arc<[ChainBackup]> = backups.into();
        (1..=last).try_for_each(|index| spool(&backups, index, wanted, context))?;

        let full = &backups[0];
        let archives = full.is_streamed.then(|| Archives::list(full, cancel)).transpose()?;
        let has_changes = |files: &FileList| files.iter().any(|it| whole_name(it.path()).is_some());
        if full.manifest.as_ref().is_some_and(|manifest| has_changes(manifest.files())) {
            return Err(CombineError::FirstIsIncremental { backup: full.root.clone() }.into());
        }
        let metadata = ChainMetadata::open(&backups, cancel)?;
        let (mut chain, mut seen) = (None, None);
        if last == 0 && full.is_streamed {
            seen = full.manifest.as_ref().map(|it| Checklist::new(it.files()));
        } else {
            chain = Some(Arc::new(Chain {
                has_page_checksums: pages::have_checksums(&metadata, &backups),
                metadata: metadata.metadata(&backups, last)?,
                backups: Arc::clone(&backups),
            }));
        }
        let check = Arc::new(FullBackupCheck { backups, metadata: Mutex::new(metadata), seen });
        Ok(Self { check, archives, chain })
    }

    pub fn newest(&self) -> &ChainBackup {
        newest(&self.check.backups)
    }

    pub fn wal_ranges(&self) -> &[WalRange] {
        self.newest().manifest.as_ref().map_or(&[], |manifest| manifest.wal_ranges())
    }

    /// The ranges in which the newest backup starts and ends.
    pub fn first_and_last_range(&self) -> Result<(WalRange, WalRange)> {
        let ranges = || self.wal_ranges().iter().copied();
        let ends = ranges().min_by_key(|it| it.timeline).zip(ranges().max_by_key(|it| it.timeline));
        ends.ok_or_else(|| {
            CombineError::invalid(self.newest().root.join(names::MANIFEST), "it lists no WAL")
        })
    }

    pub fn contents(&self, context: &Context) -> Result<Contents> {
        let (newest, cancel) = (self.newest(), context.cancel_token());
        let Some(chain) = &self.chain else { return self.contents_of_archives(context) };
        let tree = Tree::scan(&chain.backups, &chain.metadata, context)?;
        let oid = |link: &Path| link.file_name()?.to_str()?.parse().ok();
        let linked = tree.tablespaces.iter();
        let linked = linked.filter_map(|it| Some(Tablespace::new(oid(&it.link)?, &it.location)));
        let owner = match &newest.spool {
            Some(spool) => spool.with_index(|index| index.owner),
            None => {
                let path = newest.root.join(names::CONTROL_FILE);
                let status =
                    path.metadata().map_err(|cause| Error::file("inspect", path, cause))?;
                (status.uid().into(), status.gid().into())
            }
        };
        let version = newest.read(names::VERSION_FILE, skeleton::MAX_VERSION_FILE, cancel)?;
        Ok(Contents {
            tablespaces: linked.collect(),
            modes: tree.modes,
            owner,
            has_wal: !matches!(tree.wal(newest), OwnWal::Absent),
            wal_segment_size: chain.metadata.control.wal_segment_size(),
            major_version: skeleton::major_version(&version, &newest.root)?,
            system_identifier: Some(chain.metadata.control.system_identifier()),
            estimated_bytes: tree.estimated_bytes(),
            tree: Some(tree),
        })
    }

    fn contents_of_archives(&self, context: &Context) -> Result<Contents> {
        let reader = self.newest().stored.open(context.cancel_token())?;
        let wal_segment_size = reader.wal_segment_size()?;
        let (first, _) = self.first_and_last_range()?;
        let segment = WalSegment::containing(first.timeline, first.start, wal_segment_size);
        let has_wal = reader.archives().contains(&Archive::Wal)
            || match reader.read_file(format!("{}/{segment}", names::WAL_DIRECTORY), io::sink()) {
                Err(error) if error.kind() == ErrorKind::NotFound => false,
                read => read.map(|()| true)?,
            };
        let mut tablespaces = reader.tablespaces()?;
        tablespaces.retain(|space| !space.is_in_place());
        Ok(Contents {
            tree: None,
            tablespaces,
            modes: Modes { group_access: reader.has_group_access()? },
            owner: reader.owner()?,
            has_wal,
            wal_segment_size,
            major_version: reader.major_version()?,
            system_identifier: reader.manifest().and_then(|manifest| manifest.system_identifier()),
            estimated_bytes: reader
                .files()?
                .iter()
                .fold(0, |sum, it| sum.saturating_add(it.size())),
        })
    }

    /// Sends the directories and files whose paths are `in_part`, but for the label and control file.
    pub fn send_files(
        &self,
        contents: &Contents,
        in_part: &dyn Fn(&[u8]) -> bool,
        output: &Output,
        context: &Context,
    ) -> Result<()> {
        let Some((chain, tree)) = self.chain.as_ref().zip(contents.tree.as_ref()) else {
            // These two pass in their places, as nothing of them changes.
            let is_metadata =
                |path: &[u8]| ChainMetadata::FILES.iter().any(|it| it.0.as_bytes() == path);
            let wanted: Wanted = Arc::new(move |path| is_metadata(path) || !is_not_copied(path));
            return self.read_archives(in_part, &wanted, || Box::new(output.clone()), context);
        };
        for directory in &tree.directories {
            if in_part(&[directory.as_os_str().as_bytes(), b"/"].concat()) {
                output.add_directory(directory, tree.mode_of(directory))?;
            }
        }
        let files = tree.files.iter().map(|file| file.path()).filter(|path| in_part(path));
        self.merge(chain, files, in_part(b""), output, context)
    }

    /// Sends the file at `path` of the combined backup, and finishes the chain's checks.
    pub fn send_file(&self, path: &[u8], output: &Output, context: &Context) -> Result<()> {
        let lacks = || Error::file("find", self.newest().path(path), NotFound);
        let chain = self.chain.as_ref().ok_or_else(lacks)?;
        let mut stored = None;
        if path == names::LABEL.as_bytes() {
            self.send_label(&mut output.clone())?;
        } else if self.newest().has(&incremental_name(path)) {
            stored = Some(incremental_name(path));
        } else if self.newest().holds(path) && whole_name(path).is_none() {
            stored = Some(path.into());
        } else {
            return Err(lacks());
        }
        self.merge(chain, stored.as_deref().into_iter(), true, output, context)?;
        self.metadata(context).map(drop)
    }

    /// With `needs_base`, the full backup's base archive is read even if no file waits for it.
    fn merge<'a>(
        &self,
        chain: &Arc<Chain>,
        mut files: impl Iterator<Item = &'a [u8]>,
        needs_base: bool,
        output: &Output,
        context: &Context,
    ) -> Result<()> {
        let waiting = Waiting::default();
        let new_merger = || Merger::new(chain, output, &waiting, context.cancel_token());
        let mut merger = new_merger();
        files.try_for_each(|stored| merger.send(stored))?;

        let is_awaited = |prefix: &[u8]| {
            if prefix.is_empty() {
                return needs_base;
            }
            let waiting = lock(&waiting);
            waiting.range(prefix.to_vec()..).next().is_some_and(|path| path.starts_with(prefix))
        };
        let shared = Arc::clone(&waiting);
        let wanted: Wanted = Arc::new(move |path| lock(&shared).contains(path));
        self.read_archives(&is_awaited, &wanted, || Box::new(new_merger()), context)?;
        let (full, next) = (&chain.backups[0], chain.backups.get(1));
        match lock(&waiting).first().zip(next) {
            Some((path, _)) if full.listed(path).is_some() => {
                Err(CombineError::Missing { path: full.path(path) }.into())
            }
            Some((path, next)) => Err(CombineError::missing_base(full, next, path)),
            None => Ok(()),
        }
    }

    /// Reads the full backup's archives whose path prefixes are `needed`.
    fn read_archives(
        &self,
        needed: &dyn Fn(&[u8]) -> bool,
        wanted: &Wanted,
        new_sink: impl Fn() -> Box<dyn MemberSink>,
        context: &Context,
    ) -> Result<()> {
        for object in self.archives.iter().flat_map(Archives::iter) {
            if needed(object.0.path_prefix().as_bytes()) {
                let (full, check) = (&self.check.backups[0], Some(&self.check));
                archive::read(full, object, wanted, check, new_sink(), context)?;
            }
        }
        Ok(())
    }

    pub fn send_label(&self, output: &mut Output) -> Result<()> {
        self.send_from_memory(names::LABEL, output)
    }

    pub fn send_control_file(&self, output: &mut Output) -> Result<()> {
        self.send_from_memory(names::CONTROL_FILE, output)
    }

    fn send_from_memory(&self, name: &str, output: &mut Output) -> Result<()> {
        let files = self.chain.iter().flat_map(|chain| chain.metadata.files());
        for (_, bytes) in files.filter(|file| file.0 == name) {
            let mtime = self.newest().listed(name.as_bytes()).map_or_else(now, |it| it.mtime());
            let member = Member::file(name, bytes.len() as u64).with_mode(0o640).with_mtime(mtime);
            send_bytes(output, &member, &bytes)?;
        }
        Ok(())
    }

    /// The newest backup's, once the full backup's base archive has been read. Checks the chain's fit.
    pub fn metadata(&self, context: &Context) -> Result<Metadata> {
        lock(&self.check.metadata).close(&self.check.backups, false, context)
    }

    /// Fails if a tar backup alone has lacked a file.
    pub fn check_complete(&self) -> Result<()> {
        self.check.seen.iter().try_for_each(|seen| check_complete(self.newest(), seen))
    }
}

/// Fills the spool of the incremental backup at `index`, if it has one. Of an older backup, only
/// files that the newest has changes to can matter.
fn spool(
    backups: &Arc<[ChainBackup]>,
    index: usize,
    wanted: &Wanted,
    context: &Context,
) -> Result<()> {
    let backup = &backups[index];
    let Some(spool) = &backup.spool else { return Ok(()) };
    let (is_newest, all, wanted) =
        (index + 1 == backups.len(), Arc::clone(backups), Arc::clone(wanted));
    let matters: Wanted = Arc::new(move |stored| {
        let has_changes = || {
            let whole = whole_name(stored);
            newest(&all).has(&incremental_name(whole.as_deref().unwrap_or(stored)))
        };
        ChainMetadata::FILES.iter().any(|(name, _)| name.as_bytes() == stored)
            || (wanted(stored) && (is_newest || has_changes()))
    });
    for object in Archives::list(backup, context.cancel_token())?.iter() {
        if is_newest || object.0 != Archive::Wal {
            archive::read(backup, object, &matters, None, Box::new(spool.writer()), context)?;
        }
    }
    Ok(())
}
