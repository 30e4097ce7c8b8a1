//! A plain backup into a directory that already holds a copy of the cluster.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use astreamer::{ByteSink, MemberSink, Result};

use super::layout::Layout;
use super::unpack::BaseRouter;
use super::{BackupFormat, TablespaceMapping, Target};
use crate::disk::{Destinations, Inventory, Update};
use crate::{Archive, BackupInfo, Context, DiskOptions, Receipt, Tablespace, TargetError, names};

/// Makes a directory equal to what a [`DirectoryTarget`](super::DirectoryTarget) would write, and
/// writes only what differs. **All that the backup does not have is removed.**
///
/// It takes any source that gives its system identifier. One that asks for the
/// [existing](crate::Intake::existing) files also fetches only what differs.
///
/// The directory must be absent, empty, a copy of the same cluster, or an unfinished backup of it.
/// Anything else is refused untouched with a [`TargetError`], as is a directory that a server uses.
/// Every tablespace needs a [mapping](Self::map_tablespace). Its directory, and the WAL's, must be
/// absent, empty, or the one that the copy links to.
///
/// From the first change until commit the directory cannot start. A failed run keeps its work, and
/// the next goes on from there. No symbolic link is followed, and a file with a second hard link is
/// replaced. When root runs it, everything gets the directory's owner.
#[derive(Debug)]
#[must_use]
pub struct DeltaTarget {
    layout: Layout,
    options: DiskOptions,
    context: Context,
    update: Option<Update>,
    /// Takes the place of `update` in a dry run.
    surveyed: Inventory,
    announced: Vec<Tablespace>,
    file_mode: u32,
}

impl DeltaTarget {
    /// A target at `path`. Nothing is opened or created yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            layout: Layout::new(path.into()),
            options: DiskOptions::new(),
            context: Context::new(),
            update: None,
            surveyed: Inventory::default(),
            announced: Vec::new(),
            file_mode: 0o600,
        }
    }

    /// Sets how files are written and synced.
    pub fn disk(self, options: DiskOptions) -> Self {
        Self { options, ..self }
    }

    /// Says where a tablespace goes, which may be where the source has it on another host. The first
    /// mapping that matches counts; one that matches nothing is a warning.
    pub fn map_tablespace(mut self, mapping: TablespaceMapping) -> Self {
        self.layout.mappings.push(mapping);
        self
    }

    /// Puts the WAL in `path`, and makes `pg_wal` a link to it. Otherwise `pg_wal` becomes a directory.
    pub fn wal_directory(mut self, path: impl Into<PathBuf>) -> Self {
        self.layout.wal_directory = Some(path.into());
        self
    }

    fn update(&self) -> Result<&Update, TargetError> {
        self.update.as_ref().ok_or(TargetError::NotBegun)
    }

    fn destinations(&self, info: &BackupInfo, context: &Context) -> Result<Destinations> {
        self.layout.warn_of_unused(info, context);
        let mut places = vec![(Archive::Wal, self.layout.wal_directory.as_deref())];
        for space in info.tablespaces() {
            let (oid, location) = (space.oid(), space.location().to_owned());
            let elsewhere = match self.layout.mapped(space) {
                _ if space.is_in_place() => None,
                Some(path) => Some(path),
                None if location.is_absolute() => {
                    return Err(TargetError::NeedsMapping { oid, location }.into());
                }
                None => return Err(TargetError::RelativeTablespace { oid, location }.into()),
            };
            places.push((Archive::Tablespace(oid), elsewhere));
        }
        Destinations::new(&self.layout.path, places)
    }
}

impl Target for DeltaTarget {
    fn format(&self) -> BackupFormat {
        BackupFormat::Plain
    }

    fn prepare(&mut self, context: &Context) -> Result<()> {
        self.context = context.clone();
        self.layout.check_paths()?;
        self.update = Some(Update::claim(&self.layout.path, &self.options, context)?);
        Ok(())
    }

    fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        let destinations = self.destinations(info, &self.context)?;
        self.file_mode = info.file_mode();
        self.announced = info.tablespaces().into();
        self.update.as_mut().ok_or(TargetError::NotBegun)?.begin(&destinations, info)
    }

    fn members(&self, archive: Archive) -> Result<Box<dyn MemberSink>> {
        let update = self.update()?;
        let data = Box::new(update.sink(archive)?);
        if archive != Archive::Base {
            return Ok(data);
        }
        let (wal, root) = (Box::new(update.sink(Archive::Wal)?), Arc::clone(update.root()?));
        let withhold = Box::new(move |name| root.withhold(name));
        Ok(Box::new(BaseRouter::new(data, wal, withhold, &self.announced, &self.context)))
    }

    fn more_members(&self, archive: Archive) -> Result<Option<Box<dyn MemberSink>>> {
        self.members(archive).map(Some)
    }

    fn has_existing(&self) -> bool {
        true
    }

    fn existing(&self, archive: Archive, path: &Path) -> Result<Option<File>> {
        self.update.as_ref().map_or(&self.surveyed, Update::inventory).existing(archive, path)
    }

    fn make_room(&self, archive: Archive, is_coming: &dyn Fn(&Path) -> bool) -> Result<()> {
        self.update()?.inventory().make_room(archive, is_coming)
    }

    fn inventory(&mut self, info: &BackupInfo, context: &Context) -> Result<Vec<PathBuf>> {
        self.layout.check_paths()?;
        let destinations = self.destinations(info, context)?;
        let (surveyed, listed) = Inventory::dry_run(&destinations, info, context.cancel_token())?;
        self.surveyed = surveyed;
        Ok(listed)
    }

    fn directories(&self) -> Vec<PathBuf> {
        self.layout.directories()
    }

    fn manifest(&self, size: u64) -> Result<Box<dyn ByteSink>> {
        self.update()?.create_withheld(names::MANIFEST, self.file_mode, size)
    }

    fn commit(&mut self) -> Result<Receipt> {
        let receipt = self.update.as_mut().ok_or(TargetError::NotBegun)?.commit()?;
        self.update = None;
        Ok(receipt)
    }

    /// Keeps the work so far, for the next run to go on from.
    fn abort(&mut self) -> Result<()> {
        self.update.take().map_or(Ok(()), Update::abort)
    }
}
