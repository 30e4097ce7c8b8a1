//! A file is compressed in frames of 1 MiB, so that several cores can work on one segment.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;

use astreamer::{Codec, FrameCompressor, decompress_frame, frame_length, lock};
use pgbase_core::check::SegmentCheck;
use pgbase_core::{CancelToken, Error, ErrorKind, Result, hint, workers};
use pgbase_format::WalSegment;

use super::encode::Encoded;
use crate::Repository;

/// Every size of segment is a multiple of it.
const FRAME_SIZE: u64 = 1 << 20;
/// No codec makes a frame longer than this.
const MAX_STORED_FRAME_SIZE: usize = 2 << 20;
/// Small enough to stay in the CPU's cache.
const READ_SIZE: usize = 128 << 10;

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
    /// Whether a server will sync the file, and can replay nothing until that is done.
    pub is_for_server: bool,
}

/// Decompresses a segment's frames side by side, as they are read.
///
/// Fails with the kind `Corrupt` unless they are sound and of the usual size. Only reading the object
/// as one stream then shows what is wrong, if anything is.
pub(super) fn spread(
    codec: Codec,
    input: impl Read + Send,
    segment: WalSegment,
    system_identifier: u64,
    output: &Output<'_>,
    cancel: &CancelToken,
) -> Result<()> {
    let (size, cancel) = (segment.size().bytes(), cancel.child());
    let input = BufReader::with_capacity(READ_SIZE, input);
    let reader = Mutex::new(FrameReader { codec, input, unread: 0..size });
    let threads = output.threads.get().min((size / FRAME_SIZE) as usize);
    workers::on_threads(threads, &cancel, || {
        let (mut frame, mut plain) = (Vec::new(), vec![0; FRAME_SIZE as usize]);
        loop {
            cancel.check()?;
            let Some(offset) = lock(&reader).read_frame(&mut frame)? else { return Ok(()) };
            let mut is_sound = decompress_frame(codec, &frame, &mut plain)?.1 == plain.len();
            if offset == 0 {
                let mut check = SegmentCheck::new(segment, Some(system_identifier));
                check.feed(&plain[..SegmentCheck::HEADER_SIZE]);
                is_sound &= check.fault().is_none();
            }
            if !is_sound {
                return Err(unexpected());
            }
            let written = output.file.write_all_at(&plain, offset);
            written.map_err(|cause| Error::file("write", output.path, cause))?;
            if output.is_for_server {
                hint::start_write_back(output.file, offset..offset + FRAME_SIZE);
            }
        }
    })
}

fn unexpected() -> Error {
    Error::new(ErrorKind::Corrupt, "the frames are not those expected")
}

/// Cuts a segment's object into its frames.
struct FrameReader<R> {
    codec: Codec,
    input: BufReader<R>,
    /// The part of the segment whose frames are yet to come.
    unread: Range<u64>,
}

impl<R: Read> FrameReader<R> {
    /// Puts the next frame in `frame`, and gives its offset in the segment.
    fn read_frame(&mut self, frame: &mut Vec<u8>) -> Result<Option<u64>> {
        // After a failure the other threads find nothing left, and so do not hide its cause.
        let unread = std::mem::take(&mut self.unread);
        if unread.is_empty() {
            return Ok(None);
        }
        frame.clear();
        loop {
            let before = frame.len();
            frame.extend_from_slice(self.fill()?);
            if let Some(length) = frame_length(self.codec, frame) {
                self.input.consume(length.saturating_sub(before));
                frame.truncate(length);
                break;
            }
            if frame.len() == before || frame.len() > MAX_STORED_FRAME_SIZE {
                return Err(unexpected());
            }
            self.input.consume(frame.len() - before);
        }
        let rest = unread.start + FRAME_SIZE..unread.end;
        // Only a read past the end shows whether an encrypted object ends as it should.
        if rest.is_empty() && !self.fill()?.is_empty() {
            return Err(unexpected());
        }
        self.unread = rest;
        Ok(Some(unread.start))
    }

    /// The next bytes, or none at the object's end.
    fn fill(&mut self) -> Result<&[u8]> {
        while let Err(cause) = self.input.fill_buf() {
            if cause.kind() != io::ErrorKind::Interrupted {
                return Err(Error::io("read WAL", cause));
            }
        }
        Ok(self.input.buffer())
    }
}

#[cfg(test)]
mod tests {
    use astreamer::Compression;

    use super::*;

    /// The two frames of `object`, each with its offset.
    fn cut(object: &[u8], read_size: usize) -> Result<Vec<(u64, Vec<u8>)>> {
        let input = BufReader::with_capacity(read_size, object);
        let mut reader = FrameReader { codec: Codec::Zstd, input, unread: 0..2 * FRAME_SIZE };
        let (mut frames, mut frame) = (Vec::new(), Vec::new());
        while let Some(offset) = reader.read_frame(&mut frame)? {
            frames.push((offset, frame.clone()));
        }
        Ok(frames)
    }

    #[test]
    fn frames_are_found_wherever_reads_end_and_must_fill_their_object() {
        let mut compressor = FrameCompressor::new(&Compression::new(Codec::Zstd)).unwrap();
        let (mut first, mut second) = (Vec::new(), Vec::new());
        compressor.compress(b"first", &mut first).unwrap();
        compressor.compress(b"second", &mut second).unwrap();
        let object = [first.as_slice(), second.as_slice()].concat();
        let expected = [(0, first), (FRAME_SIZE, second)];
        for read_size in 1..=object.len() {
            assert_eq!(cut(&object, read_size).unwrap(), expected);
            assert_eq!(cut(&object.repeat(2), read_size).unwrap_err().kind(), ErrorKind::Corrupt);
        }
        for length in 0..object.len() {
            assert_eq!(cut(&object[..length], 7).unwrap_err().kind(), ErrorKind::Corrupt);
        }
    }
}
