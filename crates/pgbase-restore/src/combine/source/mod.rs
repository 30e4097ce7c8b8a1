//! A chain of stored backups as a [`Source`].

mod archive;
mod merge;
mod open_chain;
mod output;

use std::fmt;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use astreamer::{Member, MemberSink, send_bytes};
use pgbase_core::{
    Archive, BackupEnd, BackupFormat, BackupInfo, CancelToken, Context, Error, Intake, Result,
    Source, SourceRequest, Tablespace, TablespaceMapping, WalDelivery, names,
};

use self::archive::Wanted;
use self::open_chain::{Contents, OpenChain};
use self::output::{FileContents, Output};
use super::layout::{Modes, input_directories};
use super::tree::whole_name;
use super::wal::{NeededWal, OwnWal};
use super::{CombineError, skeleton, visibility};
use crate::StoredBackup;

/// A full backup and the incrementals on top of it, read as the one full backup that they stand for.
///
/// With it a restore is a [`Backup`](pgbase_core::Backup) like any other: it takes stages,
/// exclusions and a standby's settings, and goes to any [`Target`](pgbase_core::Target). It checks
/// and mends what a [`Combine`](crate::Combine) does, which is the faster way to a plain directory.
///
/// The backups may be of any layout. Incremental tar backups are first copied to a nameless,
/// encrypted temporary file. The full backup never is. The newest needs a manifest.
///
/// ```no_run
/// use pgbase_core::{Backup, DirectoryStore, Exclusion, TarTarget};
/// use pgbase_restore::ChainSource;
///
/// let chain = ChainSource::new(["/backups/sunday", "/backups/monday"]);
/// Backup::new(chain, TarTarget::new(DirectoryStore::new("/backups/merged")))
///     .exclude(Exclusion::new("log/*")?)
///     .run()?;
/// # Ok::<(), pgbase_core::Error>(())
/// ```
#[must_use]
pub struct ChainSource {
    backups: Vec<StoredBackup>,
    mappings: Vec<TablespaceMapping>,
    requires_mappings: bool,
    spool_directory: PathBuf,
    wal_directory: Option<PathBuf>,
    running: Option<(OpenChain, Contents, BackupInfo)>,
}

impl ChainSource {
    /// A source for `backups`, oldest first. A full backup alone is a chain too. Nothing is opened yet.
    pub fn new(backups: impl IntoIterator<Item = impl Into<StoredBackup>>) -> Self {
        Self {
            backups: backups.into_iter().map(Into::into).collect(),
            mappings: Vec::new(),
            requires_mappings: false,
            spool_directory: std::env::temp_dir(),
            wal_directory: None,
            running: None,
        }
    }

    /// Gives a tablespace another location, to which a directory target then writes and which a tar
    /// target's map then names. The old one is as for [`Combine::map_tablespace`](crate::Combine::map_tablespace).
    pub fn map_tablespace(mut self, mapping: TablespaceMapping) -> Self {
        self.mappings.push(mapping);
        self
    }

    /// Refuses a plain target while a tablespace has no [mapping](Self::map_tablespace) here.
    /// Otherwise that is left to the target, which may have mappings of its own.
    pub fn require_mappings(self, requires_mappings: bool) -> Self {
        Self { requires_mappings, ..self }
    }

    /// Sets where incremental tar backups wait. The default is the system's temporary directory.
    pub fn spool_directory(self, path: impl Into<PathBuf>) -> Self {
        Self { spool_directory: path.into(), ..self }
    }

    /// Names a directory of segments in which the newest backup's WAL is checked, if the backup has
    /// none of its own. The segments are not sent.
    pub fn wal_directory(self, path: impl Into<PathBuf>) -> Self {
        Self { wal_directory: Some(path.into()), ..self }
    }

    /// Writes one file of the combined backup to `output`. `path` is relative to the data directory.
    /// Blocks, and needs no target.
    ///
    /// Fails with [`ErrorKind::NotFound`](pgbase_core::ErrorKind::NotFound) if there is no such
    /// file. Damage may show only after the last byte.
    pub fn read_file(
        &self,
        path: impl AsRef<Path>,
        output: impl Write + Send + 'static,
        cancel: &CancelToken,
    ) -> Result<()> {
        let name: PathBuf =
            path.as_ref().components().filter(|it| *it != Component::CurDir).collect();
        if !name.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::file(
                "look in a backup for",
                name,
                std::io::ErrorKind::InvalidInput,
            ));
        }
        if let [full] = &self.backups[..] {
            let reader = full.open(cancel)?;
            if reader.is_incremental()? {
                return Err(CombineError::FirstIsIncremental { backup: full.name().into() }.into());
            }
            return reader.read_file(name, output);
        }
        let (context, path) =
            (Context::new().with_cancel_token(cancel), name.as_os_str().as_bytes());
        // Mending a visibility map reads its table too.
        let stem = if visibility::is_map(path) { visibility::stem(path) } else { path }.to_vec();
        let wanted: Wanted = Arc::new(move |stored| {
            whole_name(stored).as_deref().unwrap_or(stored).starts_with(&stem)
        });
        let chain = OpenChain::open(&self.backups, &wanted, &self.spool_directory, &context)?;
        let sinks = vec![(Archive::Base, Box::new(FileContents(output)) as Box<dyn MemberSink>)];
        let output = Output::new(sinks, Modes { group_access: false }, (0, 0));
        chain.send_file(path, &output, &context)?;
        output.close()
    }

    fn mapped(
        &self,
        spaces: &[Tablespace],
        needs_all: bool,
        context: &Context,
    ) -> Result<Vec<Tablespace>> {
        for mapping in &self.mappings {
            if !spaces.iter().any(|space| mapping.matches(space.location())) {
                let old = mapping.old_location();
                context
                    .warn(format_args!("no tablespace is at {old:?}, so its mapping is not used"));
            }
        }
        let map = |space: &Tablespace| match self
            .mappings
            .iter()
            .find(|mapping| mapping.matches(space.location()))
        {
            Some(mapping) => Ok(Tablespace::new(space.oid(), mapping.new_location())),
            None if !needs_all => Ok(space.clone()),
            None => {
                let (link, location) = (link_of(space).into(), space.location().into());
                Err(CombineError::UnmappedTablespace { link, location }.into())
            }
        };
        spaces.iter().map(map).collect()
    }
}

fn link_of(space: &Tablespace) -> String {
    format!("{}/{}", names::TABLESPACE_DIRECTORY, space.oid())
}

impl Source for ChainSource {
    fn directories(&self) -> Vec<PathBuf> {
        input_directories(&self.backups).collect()
    }

    fn start(&mut self, request: &SourceRequest, context: &Context) -> Result<BackupInfo> {
        let all: Wanted = Arc::new(|_| true);
        let chain = OpenChain::open(&self.backups, &all, &self.spool_directory, context)?;
        let contents = chain.contents(context)?;
        let is_plain = request.format() == BackupFormat::Plain;
        let spaces =
            self.mapped(&contents.tablespaces, is_plain && self.requires_mappings, context)?;
        let (first, _) = chain.first_and_last_range()?;
        let wal = if contents.has_wal { WalDelivery::Stream } else { WalDelivery::None };
        let info = BackupInfo::new(first.start, first.timeline)
            .with_major_version(contents.major_version)
            .with_wal(wal, contents.wal_segment_size)
            .with_group_access(contents.modes.group_access)
            .with_tablespaces(spaces)
            .with_base_estimated_bytes(Some(contents.estimated_bytes))
            .with_links_for_map(!is_plain);
        let info =
            contents.system_identifier.into_iter().fold(info, BackupInfo::with_system_identifier);
        self.running = Some((chain, contents, info.clone()));
        Ok(info)
    }

    fn send(self: Box<Self>, intake: &Intake<'_>) -> Result<BackupEnd> {
        let Self { running, wal_directory, .. } = *self;
        let (chain, contents, info) =
            running.ok_or_else(|| Error::other("the source was not started"))?;
        let context = intake.context();
        let open = |archives: &[Archive]| {
            let sinks = archives.iter().map(|&archive| Ok((archive, intake.members(archive)?)));
            Ok::<_, Error>(Output::new(
                sinks.collect::<Result<_>>()?,
                contents.modes,
                contents.owner,
            ))
        };
        let is_in_tablespace = |path: &[u8]| {
            let prefix = |space: &Tablespace| Archive::Tablespace(space.oid()).path_prefix();
            info.tablespaces().iter().any(|space| path.starts_with(prefix(space).as_bytes()))
        };

        // The data directory goes first, since an archive that cannot seek has its control file.
        let wal = contents.has_wal.then_some(Archive::Wal);
        let mut output = open(&[Archive::Base].into_iter().chain(wal).collect::<Vec<_>>())?;
        chain.send_label(&mut output)?;
        chain.send_files(&contents, &|path| !is_in_tablespace(path), &output, context)?;
        let metadata = chain.metadata(context)?;
        let skeleton_of = |directories: &[PathBuf]| {
            skeleton::directories(directories.iter(), contents.major_version, &metadata.control)
        };
        for directory in skeleton_of(&output.directories()) {
            output.add_directory(&directory, info.directory_mode())?;
        }
        for space in info.tablespaces() {
            let link = Member::symlink(link_of(space), space.location().as_os_str().as_bytes());
            send_bytes(&mut output, &link, &[])?;
        }
        chain.send_control_file(&mut output)?;
        output.close()?;

        // An open tar archive holds buffers and a compressor, so these go one at a time.
        for space in info.tablespaces() {
            let archive = Archive::Tablespace(space.oid());
            let (output, prefix) = (open(&[archive])?, archive.path_prefix());
            chain.send_files(
                &contents,
                &|path| path.starts_with(prefix.as_bytes()),
                &output,
                context,
            )?;
            let version = skeleton_of(&[link_of(space).into()]).pop().unwrap_or_default();
            output.add_directory(&version, info.directory_mode())?;
            output.close()?;
        }

        chain.check_complete()?;
        if !contents.has_wal {
            let (newest, wal_directory) = (chain.newest(), wal_directory.as_deref());
            NeededWal { context, skip_check: false, wal_directory, newest, metadata: &metadata }
                .check(OwnWal::Absent)?;
        }
        let (_, last) = chain.first_and_last_range()?;
        Ok(BackupEnd::new(last.end, last.timeline).with_wal_ranges(chain.wal_ranges().to_vec()))
    }
}

impl fmt::Debug for ChainSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChainSource").field("backups", &self.backups).finish_non_exhaustive()
    }
}
