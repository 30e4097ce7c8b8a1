//! Checksums files that can be read by position, the large ones on several threads.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use astreamer::{DigestAlgorithm, Hasher, ReadBuffer};
use crc_fast::CrcAlgorithm::Crc32Iscsi;
use pgbase_core::names::as_path;
use pgbase_core::{CancelToken, Error, Result, checksum};
use pgbase_format::manifest::{Checksum, ListedFile};

use super::audit::Audit;
use super::{Problem, outage};
use crate::lock;
use crate::stored::open_regular;

/// Small enough that the checksum finds the bytes in the second-level cache.
const READ_SIZE: usize = 128 << 10;
/// Short enough that threads end together, and long enough for read-ahead to pay.
pub(super) const PIECE_SIZE: u64 = 32 << 20;

/// One thread's buffer.
pub(super) struct Buffer(ReadBuffer);

impl Buffer {
    pub fn new() -> Self {
        Self(ReadBuffer::new(READ_SIZE))
    }

    /// Gives `consume` exactly `range` of `file`, or fails.
    pub fn read(
        &mut self,
        file: &File,
        range: Range<u64>,
        cancel: &CancelToken,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut offset = range.start;
        while offset < range.end {
            cancel.check()?;
            let buffer = &mut self.0[..(range.end - offset).min(READ_SIZE as u64) as usize];
            match file.read_at(buffer, offset) {
                Ok(0) => return Err(Error::short_source(offset, range.end)),
                Ok(length) => {
                    consume(&buffer[..length])?;
                    offset += length as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(Error::io("read", cause)),
            }
        }
        Ok(())
    }
}

/// One thread's means of reading pieces.
pub(super) struct Reader {
    buffer: Buffer,
    /// Threads share no descriptor, since the kernel keeps one read-ahead window for each.
    open: Option<(Arc<Path>, File)>,
}

/// A file of the manifest whose size is right, and where its contents are.
struct Extent<'a> {
    listed: ListedFile<'a>,
    algorithm: DigestAlgorithm,
    holder: Arc<Path>,
    start: u64,
    sum: Mutex<Sum>,
}

/// The CRC of a whole is the XOR of its pieces' CRCs, each shifted past the bytes that follow it.
struct Sum {
    crc: u32,
    pieces_left: u64,
    failed: bool,
}

/// A part of a file that one thread checksums.
pub(super) struct Piece<'a> {
    extent: Arc<Extent<'a>>,
    range: Range<u64>,
}

/// The pieces of `listed`, whose contents are in `holder` from `start` on. There are none if the
/// contents are not to be checked, and one unless the checksum is a CRC.
pub(super) fn pieces<'a>(
    audit: &Audit,
    listed: ListedFile<'a>,
    holder: Arc<Path>,
    start: u64,
) -> impl Iterator<Item = Piece<'a>> + Send + use<'a> {
    audit.algorithm_for(listed).into_iter().flat_map(move |algorithm| {
        let size = listed.size();
        let step = if algorithm == DigestAlgorithm::Crc32c { PIECE_SIZE } else { u64::MAX };
        let count = size.div_ceil(step).max(1);
        let sum = Mutex::new(Sum { crc: 0, pieces_left: count, failed: false });
        let extent =
            Arc::new(Extent { listed, algorithm, holder: Arc::clone(&holder), start, sum });
        (0..count).map(move |index| Piece {
            extent: Arc::clone(&extent),
            range: index * step..(index * step).saturating_add(step).min(size),
        })
    })
}

impl Reader {
    pub fn new() -> Self {
        Self { buffer: Buffer::new(), open: None }
    }

    /// Checksums `piece`, and compares the file's checksum if no other piece of it is left.
    pub fn check(&mut self, audit: &Audit, piece: Piece<'_>) -> Result<()> {
        let Extent { listed, holder, sum, .. } = &*piece.extent;
        let checksum = match self.checksum(audit, &piece) {
            Ok(checksum) => checksum,
            Err(error) => {
                let reason = outage::damage(holder, error)?;
                if std::mem::replace(&mut lock(sum).failed, true) {
                    return Ok(());
                }
                return audit
                    .report(Problem::Unreadable { path: as_path(listed.path()).into(), reason });
            }
        };
        let Some(crc) = checksum.crc32c() else { return audit.check_checksum(*listed, checksum) };
        let shifted = match listed.size() - piece.range.end {
            0 => crc,
            following => crc_fast::checksum_combine(Crc32Iscsi, crc.into(), 0, following) as u32,
        };
        let mut sum = lock(sum);
        sum.crc ^= shifted;
        sum.pieces_left -= 1;
        if sum.pieces_left > 0 {
            return Ok(());
        }
        audit.check_checksum(*listed, Checksum::from_crc32c(sum.crc))
    }

    fn checksum(&mut self, audit: &Audit, Piece { extent, range }: &Piece<'_>) -> Result<Checksum> {
        let open = match self.open.take().filter(|(path, _)| Arc::ptr_eq(path, &extent.holder)) {
            Some(open) => open,
            None => (Arc::clone(&extent.holder), open_regular(&extent.holder)?),
        };
        let (_, file) = self.open.insert(open);
        let mut hasher = Hasher::new(extent.algorithm);
        let range = extent.start + range.start..extent.start + range.end;
        self.buffer.read(file, range, audit.cancel_token(), |bytes| {
            hasher.update(bytes);
            audit.advance(bytes.len());
            Ok(())
        })?;
        checksum::from_digest(&hasher.finish())
    }
}
