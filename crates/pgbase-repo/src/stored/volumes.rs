//! The volumes of one backup, read frame by frame.

use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::SystemTime;

use astreamer::{Member, decompress_frame, lock};
use pgbase_core::{Archive, CancelToken, Context, Error, ErrorKind, Result, names};
use pgbase_restore::{Frame, FrameRun, Piece, SeekableBackup};

use super::index::{Index, IndexedPiece, Volume};
use super::rebuild::rebuild;
use super::run::{Fetched, VolumeRun};
use crate::volume::{self, FrameEntry, INDEX};
use crate::{BackupRecord, Repository, RepositoryError};

/// Learns of each frame that is read.
pub(crate) trait FrameWatcher: Send + Sync {
    /// `outcome` is the length that the volume was found to have.
    fn saw(&self, position: u64, volume: &Volume, frame: &FrameEntry, outcome: &Result<u64>);
}

/// Clones share the index, which is loaded when it is first needed.
#[derive(Clone)]
pub(crate) struct StoredVolumes {
    shared: Arc<Shared>,
    watcher: Option<Arc<dyn FrameWatcher>>,
}

struct Shared {
    repository: Repository,
    record: BackupRecord,
    context: Context,
    index: OnceLock<Index>,
    /// Held while the index is loaded.
    loading: Mutex<()>,
    /// Why the stored index could not be used.
    index_fault: OnceLock<RepositoryError>,
}

impl StoredVolumes {
    pub fn new(repository: &Repository, record: &BackupRecord, context: &Context) -> Self {
        let (repository, record, context) = (repository.clone(), record.clone(), context.clone());
        let (index, loading, index_fault) = Default::default();
        let shared = Arc::new(Shared { repository, record, context, index, loading, index_fault });
        Self { shared, watcher: None }
    }

    pub fn watched_by(self, watcher: Arc<dyn FrameWatcher>) -> Self {
        Self { watcher: Some(watcher), ..self }
    }

    /// The stored index, or if that is lost one that is made from the volumes.
    pub fn index(&self, cancel: &CancelToken) -> Result<&Index> {
        let Shared { repository, record, context, index, loading, index_fault } = &*self.shared;
        let _loading = lock(loading);
        if let Some(index) = index.get() {
            return Ok(index);
        }
        let stored = repository.open_hashed(record, INDEX, cancel);
        let loaded = match stored.and_then(|input| Index::read(input, &record.objects, cancel)) {
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                let fault = index_fault.get_or_init(|| self.blame(INDEX, &error));
                context.warn(format_args!("{fault}; reading all volumes to make the index again"));
                rebuild(repository, record, cancel)?
            }
            loaded => loaded?,
        };
        Ok(index.get_or_init(|| loaded))
    }

    /// What is wrong with the stored index, once that has been asked for.
    pub fn index_fault(&self) -> Option<&RepositoryError> {
        self.shared.index_fault.get()
    }

    /// Says that the object `name` is damaged, as `error` shows.
    pub fn blame(&self, name: &str, error: &Error) -> RepositoryError {
        let object = self.shared.repository.describe_object(&self.shared.record.id, name);
        let named = error.downcast_ref::<RepositoryError>().cloned();
        named.unwrap_or_else(|| RepositoryError::Damaged { object, reason: error.to_string() })
    }

    pub(super) fn loaded_index(&self) -> Result<&Index> {
        self.shared.index.get().ok_or_else(|| Error::other("the backup's members were not listed"))
    }

    /// Fills `stored` from `offset` in the volume `name`, and returns the volume's length.
    pub(super) fn read_stored(
        &self,
        name: &str,
        offset: u64,
        stored: &mut [u8],
        cancel: &CancelToken,
    ) -> Result<u64> {
        let Shared { repository, record, .. } = &*self.shared;
        let range = offset..offset + stored.len() as u64;
        let mut input = repository.open_object(&record.id, name, range.clone(), cancel)?;
        if input.object_size() < range.end {
            return Err(damaged(offset, "is cut short"));
        }
        let failed = |cause| Error::io("read a volume", cause);
        input.read_exact(stored).map_err(failed)?;
        // Only a read past the end shows whether an encrypted volume ends as it should.
        if input.read(&mut [0]).map_err(failed)? > 0 {
            return Err(damaged(offset, MISMATCH));
        }
        Ok(input.object_size())
    }

    /// Fills `plain` with a frame's bytes, from `fetched` if that has them, and tells the watcher.
    pub(super) fn read_checked(
        &self,
        frame: Frame,
        fetched: Option<&Fetched>,
        plain: &mut [u8],
        cancel: &CancelToken,
    ) -> Result<()> {
        let (volume, entry) = self.loaded_index()?.frame(frame.number)?;
        let outcome = self.decode(volume, &entry, fetched, plain, cancel);
        let outcome = outcome.map_err(|error| match error.kind() {
            ErrorKind::Corrupt => self.blame(&volume.name, &error).into(),
            _ => error,
        });
        if let Some(watcher) = &self.watcher {
            watcher.saw(frame.number, volume, &entry, &outcome);
        }
        outcome.map(drop)
    }

    /// Returns the length of the frame's volume.
    fn decode(
        &self,
        volume: &Volume,
        frame: &FrameEntry,
        fetched: Option<&Fetched>,
        plain: &mut [u8],
        cancel: &CancelToken,
    ) -> Result<u64> {
        let check = |stored: &[u8]| {
            if volume::digest(stored) != frame.digest {
                return Err(damaged(frame.offset, MISMATCH));
            }
            Ok(())
        };
        let Some(compression) = self.shared.repository.settings().compression() else {
            let volume_size = self.read_stored(&volume.name, frame.offset, plain, cancel)?;
            return check(plain).map(|()| volume_size);
        };
        let range = frame.offset..frame.offset + u64::from(frame.stored_size);
        let mut own;
        let (stored, volume_size) =
            match fetched.and_then(|it| Some((it.get(&range)?, it.volume_size))) {
                Some(at_hand) => at_hand,
                None => {
                    own = vec![0; frame.stored_size as usize];
                    let size = self.read_stored(&volume.name, frame.offset, &mut own, cancel)?;
                    (&own[..], size)
                }
            };
        check(stored)?;
        if decompress_frame(compression.codec(), stored, plain)? != (stored.len(), plain.len()) {
            return Err(damaged(frame.offset, "is not as long as the index says"));
        }
        Ok(volume_size)
    }
}

const MISMATCH: &str = "does not match its digest";

fn damaged(offset: u64, problem: &str) -> Error {
    Error::new(ErrorKind::Corrupt, format!("its frame at byte {offset} {problem}"))
}

/// The frame whose entry is at `position` in the index.
pub(crate) fn frame_at(position: u64, entry: &FrameEntry) -> Frame {
    Frame { number: position, size: entry.size, stored_size: entry.stored_size }
}

pub(crate) fn piece_of(IndexedPiece { position, frame, offset, length }: IndexedPiece) -> Piece {
    Piece { frame: frame_at(position, &frame), offset, len: length }
}

impl SeekableBackup for StoredVolumes {
    fn location(&self) -> String {
        let Shared { repository, record, .. } = &*self.shared;
        repository.describe(record.id.object("").trim_end_matches('/'))
    }

    fn directories(&self) -> Vec<PathBuf> {
        self.shared.repository.storage().directories("")
    }

    fn end_time(&self) -> Option<SystemTime> {
        self.shared.record.end_time.try_into().ok()
    }

    fn open_manifest(&self, cancel: &CancelToken) -> Result<Box<dyn Read + Send>> {
        let Shared { repository, record, .. } = &*self.shared;
        Ok(Box::new(repository.open_hashed(record, names::MANIFEST, cancel)?))
    }

    fn members(
        &self,
        visit: &mut dyn FnMut(Archive, Member, u64) -> Result<()>,
        cancel: &CancelToken,
    ) -> Result<()> {
        self.index(cancel)?.members(visit, cancel)
    }

    fn pieces(&self, member: u64) -> Result<Vec<Piece>> {
        Ok(self.loaded_index()?.pieces(member)?.into_iter().map(piece_of).collect())
    }

    fn read_frame(&self, frame: Frame, buffer: &mut [u8], cancel: &CancelToken) -> Result<()> {
        self.read_checked(frame, None, buffer, cancel)
    }

    fn run(&self, frames: &[Frame]) -> Option<Box<dyn FrameRun>> {
        // Frames that are not compressed are large enough alone, and are read without a copy.
        self.shared.repository.settings().compression()?;
        Some(Box::new(VolumeRun::new(self, frames)?))
    }

    fn matches(&self, member: u64, index: usize, bytes: &[u8]) -> bool {
        let expected = self.loaded_index().and_then(|loaded| loaded.digest(member, index));
        expected.is_ok_and(|expected| expected == volume::digest(bytes))
    }
}
