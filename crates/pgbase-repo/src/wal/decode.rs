//! From an object back to its file's bytes, which are checked on the way.

use std::io::Read;

use astreamer::{ByteSink, Codec, Collect, Compression, FileWriter, Flush};
use pgbase_core::check::SegmentCheck;
use pgbase_core::{CancelToken, Error, ErrorKind, Result, hint};

use super::frames::{self, Output};
use super::history::MAX_SMALL_FILE;
use super::origin::Origin;
use super::{WalFile, file};
use crate::{Repository, RepositoryError};

impl Repository {
    /// The bytes of `file`, or `None` if it is surely absent. Damage fails with the kind `Corrupt`.
    /// In an encrypted repository all but histories need the secret key.
    pub fn read_wal(&self, file: WalFile, cancel: &CancelToken) -> Result<Option<Vec<u8>>> {
        self.read_wal_of(None, file, cancel)
    }

    /// Does as [`read_wal`](Self::read_wal), and refuses WAL from another `origin`.
    pub(super) fn read_wal_of(
        &self,
        origin: Option<Origin>,
        file: WalFile,
        cancel: &CancelToken,
    ) -> Result<Option<Vec<u8>>> {
        if let WalFile::History(timeline) = file {
            return self.read_history_file(timeline, cancel);
        }
        let (collect, collected) = Collect::new(usize::MAX);
        let check =
            file.wal().map(|it| SegmentCheck::new(it, origin.map(|it| it.system_identifier)));
        let is_there = self.decode(file, cancel, |input| {
            self.decompress_wal(input, self.checked(file, check, Box::new(collect)), cancel)
        })?;
        Ok(is_there.then(|| collected.take()))
    }

    /// Gives `output` a whole segment, and says whether it is there.
    pub(super) fn copy_segment(
        &self,
        origin: Origin,
        segment: pgbase_format::WalSegment,
        output: &Output<'_>,
        cancel: &CancelToken,
    ) -> Result<bool> {
        let mut check = SegmentCheck::new(segment, Some(origin.system_identifier));
        // Only the segment before shows whether the record that crosses into this one is sound.
        if let Some(before) = file::previous(segment).filter(|_| self.is_bare()) {
            match self.read_wal_of(Some(origin), WalFile::Segment(before), cancel) {
                Ok(Some(bytes)) => {
                    check = SegmentCheck::new(before, Some(origin.system_identifier));
                    check.feed(&bytes);
                    check = check.into_next();
                }
                Err(error) if error.kind() != ErrorKind::Corrupt => return Err(error),
                _ => {}
            }
        }
        let file = WalFile::Segment(segment);
        let codec = self.settings().compression().map(Compression::codec);
        if let Some(codec @ Codec::Zstd) = codec {
            let outcome = self.decode(file, cancel, |input| {
                hint::preallocate(output.file, segment.size().bytes());
                frames::spread(codec, input, segment, origin.system_identifier, output, cancel)
            });
            match outcome {
                // It may be sound, and only have other frames than ours.
                Err(error) if error.kind() == ErrorKind::Corrupt => {}
                outcome => return outcome,
            }
        }
        self.decode(file, cancel, |input| {
            let copy = output.file.try_clone();
            let copy = copy.map_err(|cause| Error::file("write", output.path, cause))?;
            let writer = Box::new(FileWriter::new(copy, output.path));
            self.decompress_wal(input, self.checked(file, Some(check), writer), cancel)
        })
    }

    /// Whether neither a codec's checksum nor encryption vouches for an object's bytes.
    fn is_bare(&self) -> bool {
        self.settings().compression().is_none() && !self.settings().is_encrypted()
    }

    /// Gives `consume` the decrypted object of `file`, and says whether there is one.
    fn decode(
        &self,
        file: WalFile,
        cancel: &CancelToken,
        consume: impl FnOnce(Box<dyn Read + Send>) -> Result<()>,
    ) -> Result<bool> {
        let name = self.wal_object(file);
        let Some(input) = super::open(self.storage(), &name, u64::MAX, cancel)? else {
            return Ok(false);
        };
        let outcome = self.decrypt_wal(Box::new(input), &name, cancel).and_then(consume);
        outcome.map(|()| true).map_err(|error| self.blame(&name, error))
    }

    fn checked(
        &self,
        file: WalFile,
        check: Option<SegmentCheck>,
        output: Box<dyn ByteSink>,
    ) -> Box<Checked> {
        let expected = match file {
            WalFile::Snapshot { length, .. } => Some(length.into()),
            _ => file.wal().map(|segment| segment.size().bytes()),
        };
        // Records were checked on their way in. The header shows that this is the right file.
        let checks_records = self.is_bare() && !matches!(file, WalFile::Partial(_));
        let unchecked = if checks_records { usize::MAX } else { SegmentCheck::HEADER_SIZE };
        Box::new(Checked { check, unchecked, length: 0, expected, output })
    }

    #[cfg_attr(not(feature = "age"), expect(unused_variables))]
    fn decrypt_wal(
        &self,
        input: Box<dyn Read + Send>,
        name: &str,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Read + Send>> {
        #[cfg(feature = "age")]
        if let Some(keys) = self.keys() {
            return pgbase_core::Cipher::decrypt(keys, input, &self.describe(name), cancel);
        }
        Ok(input)
    }

    pub(super) fn decompress_wal(
        &self,
        input: impl Read,
        mut chain: Box<dyn ByteSink>,
        cancel: &CancelToken,
    ) -> Result<()> {
        if let Some(compression) = self.settings().compression() {
            chain = astreamer::decompress(compression.codec(), chain)?;
        }
        astreamer::pump(input, &mut *chain, cancel)?;
        chain.finish()
    }

    /// Names the object in an error that means damage, and leaves other errors alone.
    pub(super) fn blame(&self, name: &str, error: Error) -> Error {
        if error.kind() == ErrorKind::Corrupt && error.downcast_ref::<RepositoryError>().is_none() {
            return RepositoryError::damaged(self.describe(name), error);
        }
        error
    }
}

/// Passes a file on, and fails unless it has the right length and passes its check.
struct Checked {
    check: Option<SegmentCheck>,
    /// How many more bytes the check is to see.
    unchecked: usize,
    length: u64,
    expected: Option<u64>,
    output: Box<dyn ByteSink>,
}

fn corrupt(reason: String) -> Result<()> {
    Err(Error::new(ErrorKind::Corrupt, reason))
}

impl ByteSink for Checked {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.length += bytes.len() as u64;
        let limit = self.expected.unwrap_or(MAX_SMALL_FILE);
        if self.length > limit {
            return corrupt(format!("it holds more than {limit} bytes"));
        }
        if let Some(check) = &mut self.check {
            let part = &bytes[..bytes.len().min(self.unchecked)];
            check.feed(part);
            self.unchecked -= part.len();
        }
        self.output.write(bytes)
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        self.output.flush(how)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        if let Some(expected) = self.expected.filter(|expected| *expected != self.length) {
            return corrupt(format!("it holds {} bytes, not {expected}", self.length));
        }
        if let Some(fault) = self.check.and_then(|check| check.fault()) {
            return corrupt(fault.to_string());
        }
        self.output.finish()
    }
}
