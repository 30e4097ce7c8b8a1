//! Where backups go.

mod blackhole;
mod delta;
mod directory;
mod layout;
mod mapping;
mod output;
mod stream;
mod tar;
mod unpack;

use std::fs::File;
use std::path::{Path, PathBuf};

use astreamer::{ByteSink, Codec, Error, ErrorKind, MemberSink, Result};

pub use blackhole::BlackholeTarget;
pub use delta::DeltaTarget;
pub use directory::DirectoryTarget;
pub use mapping::TablespaceMapping;
pub use stream::StreamTarget;
pub use tar::TarTarget;

use crate::{Archive, BackupInfo, Context, Receipt};

/// How a backup is kept, which decides how its tablespaces are found again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackupFormat {
    /// As a data directory with links to its tablespaces. It never gets a `tablespace_map`.
    Plain,
    /// As separate archives, with a `tablespace_map` that says where they came from.
    Tar,
}

/// Takes the archives and manifest of one backup, and keeps all of it or nothing.
///
/// The driver calls [`prepare`](Self::prepare) and [`begin`](Self::begin), opens a sink for each
/// archive (from several threads, since WAL arrives beside the data) and then for the manifest, and
/// calls [`commit`](Self::commit). After a failure at any point, in `prepare` or `commit` too, it
/// drops all sinks and calls [`abort`](Self::abort). Every method may block.
///
/// A wrapper that does not forward [`tar`](Self::tar) and [`more_members`](Self::more_members) is
/// correct, but slower. To take clones, it forwards `more_members`, [`can_clone`](Self::can_clone)
/// and [`read_back`](Self::read_back); without them, a backup that asks for clones is refused.
/// Around a target that updates a directory, it forwards [`has_existing`](Self::has_existing),
/// [`existing`](Self::existing), [`make_room`](Self::make_room) and [`inventory`](Self::inventory).
pub trait Target: Send + Sync {
    /// How the backup is kept.
    fn format(&self) -> BackupFormat;

    /// Reserves the destination, before the source does any work. Keep `context` if anything will
    /// wait.
    fn prepare(&mut self, context: &Context) -> Result<()>;

    /// Learns what is coming, and may still refuse it.
    fn begin(&mut self, info: &BackupInfo) -> Result<()>;

    /// Begins `archive` as members.
    ///
    /// Those of [`Archive::Wal`] may come before `pg_wal` has come in the base archive. Paths are
    /// not checked, so refuse absolute ones and `..`, or write through an [`Extractor`](astreamer::Extractor).
    fn members(&self, archive: Archive) -> Result<Box<dyn MemberSink>>;

    /// Gives one more sink for an archive that was begun with [`members`](Self::members), or `None`,
    /// the default, if the archive takes its members in one stream.
    ///
    /// Such a sink gets only regular files, below directories that the first sink was given. It is
    /// used beside the first, on another thread, and is finished before it.
    fn more_members(&self, archive: Archive) -> Result<Option<Box<dyn MemberSink>>> {
        let _ = archive;
        Ok(None)
    }

    /// Whether the target can keep clones. If a backup then [asks for them](BackupInfo::clones), the
    /// sinks from [`more_members`](Self::more_members) clone each file that comes by `data_from`, cut
    /// or padded to its member's size, and [`read_back`](Self::read_back) opens it.
    ///
    /// Checksums are taken from what `read_back` gives, so a wrapper that changes the contents of
    /// files, or keeps a second copy of them, must leave this at the default of `false`.
    fn can_clone(&self) -> bool {
        false
    }

    /// Opens the cloned member `path` of `archive`, once its sink is finished.
    fn read_back(&self, archive: Archive, path: &Path) -> Result<File> {
        let _ = archive;
        Err(Error::file("read back", path, std::io::ErrorKind::Unsupported))
    }

    /// Whether the target holds an earlier copy that it brings up to date, so that
    /// [`existing`](Self::existing) is worth asking. The answer never changes.
    fn has_existing(&self) -> bool {
        false
    }

    /// Opens for reading the regular file that the target holds at `path` of `archive`, if there is
    /// one. The target is still given every file whole. See [`Intake::existing`](crate::Intake::existing).
    fn existing(&self, archive: Archive, path: &Path) -> Result<Option<File>> {
        let _ = (archive, path);
        Ok(None)
    }

    /// Learns, before the files of `archive` come, which regular files the source has there. A target
    /// that holds an earlier copy may remove the others now, so that the disk need not hold both.
    fn make_room(&self, archive: Archive, is_coming: &dyn Fn(&Path) -> bool) -> Result<()> {
        let _ = (archive, is_coming);
        Ok(())
    }

    /// For a [dry run](crate::Backup::dry_run): refuses what `prepare` and `begin` would, changes
    /// nothing, and lists all that would be removed if the source did not send it, by its path in the
    /// data directory. Only [`existing`](Self::existing) is called afterwards.
    fn inventory(&mut self, info: &BackupInfo, context: &Context) -> Result<Vec<PathBuf>> {
        let _ = (info, context);
        Err(Error::new(ErrorKind::Unsupported, "this target cannot make a dry run"))
    }

    /// The local directories that it was told to write in. None may lie inside the source's.
    fn directories(&self) -> Vec<PathBuf>;

    /// Offers `archive` as the source's own tar stream, compressed with `codec`. On `None`, the
    /// default, it comes through [`members`](Self::members).
    fn tar(&self, archive: Archive, codec: Option<Codec>) -> Result<Option<Box<dyn ByteSink>>> {
        let _ = (archive, codec);
        Ok(None)
    }

    /// Begins the manifest, of `size` bytes, once all archives are finished and checked.
    fn manifest(&self, size: u64) -> Result<Box<dyn ByteSink>>;

    /// Makes the backup durable and only then usable. The driver does not look at the cancel token
    /// meanwhile, and calls [`abort`](Self::abort) after an error.
    fn commit(&mut self) -> Result<Receipt>;

    /// Removes what this run created and nothing else. A target that updates a directory may keep its
    /// work instead, in a state that cannot start.
    ///
    /// It can come without `prepare`, or after one that refused the destination, whose contents must
    /// then stay. Its error only becomes a warning.
    fn abort(&mut self) -> Result<()>;

    /// Whether anything is kept. Only a target that says no can stand in when archives go elsewhere,
    /// as they do when a server writes its own backup. See [`Intake::sent_elsewhere`](crate::Intake::sent_elsewhere).
    fn keeps_data(&self) -> bool {
        true
    }
}

/// For a target that is chosen at run time.
#[deny(clippy::missing_trait_methods)]
impl<T: Target + ?Sized> Target for Box<T> {
    fn format(&self) -> BackupFormat {
        T::format(self)
    }

    fn prepare(&mut self, context: &Context) -> Result<()> {
        T::prepare(self, context)
    }

    fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        T::begin(self, info)
    }

    fn members(&self, archive: Archive) -> Result<Box<dyn MemberSink>> {
        T::members(self, archive)
    }

    fn more_members(&self, archive: Archive) -> Result<Option<Box<dyn MemberSink>>> {
        T::more_members(self, archive)
    }

    fn can_clone(&self) -> bool {
        T::can_clone(self)
    }

    fn read_back(&self, archive: Archive, path: &Path) -> Result<File> {
        T::read_back(self, archive, path)
    }

    fn has_existing(&self) -> bool {
        T::has_existing(self)
    }

    fn existing(&self, archive: Archive, path: &Path) -> Result<Option<File>> {
        T::existing(self, archive, path)
    }

    fn make_room(&self, archive: Archive, is_coming: &dyn Fn(&Path) -> bool) -> Result<()> {
        T::make_room(self, archive, is_coming)
    }

    fn inventory(&mut self, info: &BackupInfo, context: &Context) -> Result<Vec<PathBuf>> {
        T::inventory(self, info, context)
    }

    fn directories(&self) -> Vec<PathBuf> {
        T::directories(self)
    }

    fn tar(&self, archive: Archive, codec: Option<Codec>) -> Result<Option<Box<dyn ByteSink>>> {
        T::tar(self, archive, codec)
    }

    fn manifest(&self, size: u64) -> Result<Box<dyn ByteSink>> {
        T::manifest(self, size)
    }

    fn commit(&mut self) -> Result<Receipt> {
        T::commit(self)
    }

    fn abort(&mut self) -> Result<()> {
        T::abort(self)
    }

    fn keeps_data(&self) -> bool {
        T::keeps_data(self)
    }
}
