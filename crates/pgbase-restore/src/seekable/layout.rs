//! The trait through which another crate supplies a stored backup that can seek.

use std::io::Read;
use std::path::PathBuf;
use std::time::SystemTime;

use astreamer::Member;
use pgbase_core::{Archive, CancelToken, Result};

/// A backup whose files are kept in [`Frame`]s that can be fetched one by one, in any order.
/// [`StoredBackup::seekable`](crate::StoredBackup::seekable) makes it an input like any other.
///
/// The reader does the scheduling: it fetches frames ahead, from many threads at once, and shares
/// one among the files in it. So an implementation needs no threads and no cache of frames. All that
/// it says is treated as input, and what does not fit together is an error of the kind `Corrupt`.
///
/// Its own errors should name what was read. Those of the kinds `Corrupt` and `NotFound` count as
/// damage to the backup, and all others as an outage.
pub trait SeekableBackup: Send + Sync {
    /// What messages call the backup.
    fn location(&self) -> String;

    /// The local directories that it lies in, so that no output is put inside them.
    fn directories(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// When the backup ended, if that was recorded.
    fn end_time(&self) -> Option<SystemTime> {
        None
    }

    /// Opens `backup_manifest`.
    fn open_manifest(&self, cancel: &CancelToken) -> Result<Box<dyn Read + Send>>;

    /// Gives `visit` every member of every archive, the WAL's too, in any order. A member's path is
    /// the one in its archive. The number is the implementation's own, and stands for that member in
    /// [`pieces`](Self::pieces) and [`matches`](Self::matches), which are called only after this.
    fn members(
        &self,
        visit: &mut dyn FnMut(Archive, Member, u64) -> Result<()>,
        cancel: &CancelToken,
    ) -> Result<()>;

    /// The pieces that make up a regular file, in order. An empty file has none. This is asked
    /// several times for each file, and should not wait for the network.
    fn pieces(&self, member: u64) -> Result<Vec<Piece>>;

    /// Fetches and decodes `frame` into `buffer`, which has exactly [`Frame::size`] bytes, and fails
    /// unless they are the bytes that were stored. Nothing else vouches for a file that is only read
    /// in part.
    fn read_frame(&self, frame: Frame, buffer: &mut [u8], cancel: &CancelToken) -> Result<()>;

    /// Offers to get `frames`, which are consecutive pieces of one file and will all be read, with
    /// one request. This fetches nothing. The default leaves each to [`read_frame`](Self::read_frame).
    fn run(&self, frames: &[Frame]) -> Option<Box<dyn FrameRun>> {
        let _ = frames;
        None
    }

    /// Whether `bytes` are the file's piece at `index`, going by a digest of at least 128 bits and
    /// fetching nothing. Without such a digest the answer is no, which is the default.
    fn matches(&self, member: u64, index: usize, bytes: &[u8]) -> bool {
        let _ = (member, index, bytes);
        false
    }
}

/// Frames that one request fetches, and that are then decoded one by one.
pub trait FrameRun: Send + Sync {
    /// Gets the stored bytes, and keeps them until the run is dropped. It is called once, before any
    /// frame is read. A failure is left for the frames that it hits to report.
    fn fetch(&self, cancel: &CancelToken);

    /// As [`SeekableBackup::read_frame`], for one of the run's frames.
    fn read_frame(&self, frame: Frame, buffer: &mut [u8], cancel: &CancelToken) -> Result<()>;
}

/// What is decoded and checked as a whole. It may hold a part of a large file, many small files, or both, and
/// bytes of no file, such as tar headers. A few MiB is a good size.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Frame {
    /// Tells it from the backup's other frames. Frames are read in ascending order where that is
    /// possible, so numbers should follow the order in which they were written.
    pub number: u64,
    /// Its length once decoded, of at most [`MAX_SIZE`](Self::MAX_SIZE).
    pub size: u32,
    /// How many bytes fetching it transfers.
    pub stored_size: u32,
}

impl Frame {
    /// The largest frame that is read.
    pub const MAX_SIZE: u32 = 32 << 20;
}

/// The part of a file that lies in one frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Piece {
    /// The frame that holds it.
    pub frame: Frame,
    /// Where it starts in the decoded frame.
    pub offset: u32,
    /// Its length, which is not zero.
    pub len: u32,
}
