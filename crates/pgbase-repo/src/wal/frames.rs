//! A file is compressed in frames of 1 MiB, so that several cores can work on one segment.

use std::collections::BTreeMap;
use std::fs::File;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;

use astreamer::{Codec, FrameCompressor, decompress_frame, frame_length, lock};
use pgbase_core::check::SegmentCheck;
use pgbase_core::{CancelToken, Error, ErrorKind, Result, workers};
use pgbase_format::WalSegment;

use super::encode::Encoded;
use crate::Repository;

/// Every size of segment is a multiple of it.
const FRAME_SIZE: u64 = 1 << 20;

/// Beyond this, starting threads costs more than they save on one segment.
pub(super) fn threads_for_one_file() -> NonZeroUsize {
    workers::default_jobs().min(NonZeroUsize::new(8).unwrap())
}

impl Repository {
    /// Compresses a file of `length` bytes into memory. `read` is asked for its parts in order, each
    /// by its offset. Encryption comes later, since its header holds the digest.
    pub(super) fn encode_wal(
        &self,
        length: u64,
        read: impl FnMut(u64, &mut [u8]) -> Result<()> + Send,
        threads: NonZeroUsize,
        cancel: &CancelToken,
    ) -> Result<Encoded> {
        let mut hasher = self.settings().is_encrypted().then(blake3::Hasher::new);
        let input = Mutex::new(((0..length).step_by(FRAME_SIZE as usize), read, &mut hasher));
        let (frames, cancel) = (Mutex::new(BTreeMap::new()), cancel.child());
        let threads = threads.get().min(length.div_ceil(FRAME_SIZE) as usize);
        workers::on_threads(threads, &cancel, || {
            let compression = self.settings().compression();
            let mut compressor = compression.map(FrameCompressor::new).transpose()?;
            let (mut buffer, mut frame) = (vec![0; FRAME_SIZE.min(length) as usize], Vec::new());
            loop {
                cancel.check()?;
                let mut turn = lock(&input);
                let (offsets, read, hasher) = &mut *turn;
                let Some(offset) = offsets.next() else { return Ok(()) };
                let plain = &mut buffer[..FRAME_SIZE.min(length - offset) as usize];
                read(offset, plain)?;
                if let Some(hasher) = hasher {
                    hasher.update(plain);
                }
                drop(turn);
                let stored = match &mut compressor {
                    Some(compressor) => compressor.compress(plain, &mut frame).map(|()| &*frame)?,
                    None => &*plain,
                };
                let stored = stored.to_vec();
                lock(&frames).insert(offset, stored);
            }
        })?;
        drop(input);
        let frames = std::mem::take(&mut *lock(&frames)).into_values().collect();
        Ok(Encoded { frames, digest: hasher.map(|hasher| hasher.finalize()) })
    }
}

/// Where a segment's frames are decompressed to.
pub(super) struct Output<'a> {
    pub file: &'a File,
    pub path: &'a Path,
    pub threads: NonZeroUsize,
}

/// Decompresses a segment's frames side by side, and says whether they were sound and of the usual
/// size. If not, only reading them in order shows what is wrong, if anything is.
pub(super) fn spread(
    codec: Codec,
    mut compressed: &[u8],
    segment: WalSegment,
    system_identifier: u64,
    output: &Output<'_>,
    cancel: &CancelToken,
) -> Result<bool> {
    let mut frames = Vec::new();
    for offset in (0..segment.size().bytes()).step_by(FRAME_SIZE as usize) {
        let length = frame_length(codec, compressed);
        let Some(frame) = length.and_then(|length| compressed.split_off(..length)) else {
            return Ok(false);
        };
        frames.push((offset, frame));
    }
    if !compressed.is_empty() {
        return Ok(false);
    }
    let write = |plain: &mut Vec<u8>, (offset, frame): (u64, &[u8])| {
        let mut is_sound = decompress_frame(codec, frame, plain)?.1 == plain.len();
        if offset == 0 {
            let mut check = SegmentCheck::new(segment, Some(system_identifier));
            check.feed(&plain[..SegmentCheck::HEADER_SIZE]);
            is_sound &= check.fault().is_none();
        }
        if !is_sound {
            return Err(Error::new(ErrorKind::Corrupt, "the frame is not the one expected"));
        }
        let written = output.file.write_all_at(plain, offset);
        written.map_err(|cause| Error::file("write", output.path, cause))
    };
    let new_buffer = || vec![0; FRAME_SIZE as usize];
    match workers::for_each(output.threads, &cancel.child(), frames.into_iter(), new_buffer, write)
    {
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
