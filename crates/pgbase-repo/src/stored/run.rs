//! Neighbouring frames of a volume, fetched with one request.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use astreamer::lock;
use dio_writer::DirectBuffer;
use pgbase_core::{CancelToken, Error, ErrorKind, Result};
use pgbase_restore::{Frame, FrameRun};

use super::volumes::StoredVolumes;

/// Stored bytes of a volume, which have not been checked.
pub(super) struct Fetched {
    pub offset: u64,
    /// The heap would keep freed runs for each of the fetching threads.
    pub bytes: DirectBuffer,
    pub volume_size: u64,
}

impl Fetched {
    pub fn get(&self, range: &Range<u64>) -> Option<&[u8]> {
        let place = |at: u64| usize::try_from(at.checked_sub(self.offset)?).ok();
        self.bytes.get(place(range.start)?..place(range.end)?)
    }
}

pub(super) struct VolumeRun {
    volumes: StoredVolumes,
    name: String,
    range: Range<u64>,
    fetched: OnceLock<Fetched>,
    /// The storage has used up its patience on this, so no frame tries again.
    outage: Mutex<Option<Error>>,
}

impl VolumeRun {
    /// `None` unless `frames` follow one another in one volume.
    pub fn new(volumes: &StoredVolumes, frames: &[Frame]) -> Option<Self> {
        let index = volumes.loaded_index().ok()?;
        let (volume, first) = index.frame(frames.first()?.number).ok()?;
        let mut range = first.offset..first.offset;
        for frame in frames {
            let (holder, entry) = index.frame(frame.number).ok()?;
            if holder.name != volume.name || entry.offset != range.end {
                return None;
            }
            range.end = range.end.checked_add(entry.stored_size.into())?;
        }
        let (volumes, name) = (volumes.clone(), volume.name.clone());
        Some(Self { volumes, name, range, fetched: OnceLock::new(), outage: Mutex::default() })
    }
}

impl FrameRun for VolumeRun {
    fn fetch(&self, cancel: &CancelToken) {
        // Without room for them all, the frames are fetched one by one.
        let Ok(mut bytes) = DirectBuffer::new((self.range.end - self.range.start) as usize) else {
            return;
        };
        let offset = self.range.start;
        match self.volumes.read_stored(&self.name, offset, &mut bytes, cancel) {
            Ok(volume_size) => drop(self.fetched.set(Fetched { offset, bytes, volume_size })),
            // Each frame is then fetched alone, which tells the damaged ones from the sound.
            Err(error) if error.kind() == ErrorKind::Corrupt => {}
            Err(error) => *lock(&self.outage) = Some(error),
        }
    }

    fn read_frame(&self, frame: Frame, buffer: &mut [u8], cancel: &CancelToken) -> Result<()> {
        cancel.check()?;
        if let Some(error) = &mut *lock(&self.outage) {
            return Err(std::mem::replace(error, Error::new(error.kind(), error.to_string())));
        }
        self.volumes.read_checked(frame, self.fetched.get(), buffer, cancel)
    }
}
