//! From a file's bytes to its object, which is never replaced.

use std::io::Read;
use std::sync::{Arc, Mutex};

use astreamer::{ByteSink, Flush, lock, sync_path};
use pgbase_core::{CancelToken, Error, ErrorKind, Result};
use pgbase_storage::SharedUpload;

use super::file::Directory;
use super::frames::threads_for_one_file;
use super::{Pushed, WAL, WalArchiveError, WalFile, history};
use crate::{Repository, object};

/// More than an age header with the most recipients takes.
const HEADER_ROOM: u64 = 128 << 10;

/// A file that is ready to be stored.
pub(super) struct Encoded {
    pub frames: Vec<Vec<u8>>,
    /// Of the file's own bytes. Only an encrypted repository needs it.
    pub digest: Option<blake3::Hash>,
}

fn note(digest: blake3::Hash) -> String {
    format!("blake3:{digest}")
}

impl Repository {
    /// Stores a file that is in memory, and has been checked.
    pub(super) fn store_wal_bytes(
        &self,
        file: WalFile,
        bytes: &[u8],
        cancel: &CancelToken,
    ) -> Result<Pushed> {
        if let WalFile::History(_) = file {
            let (name, sealed) = (self.wal_object(file), history::seal(bytes));
            let outcome = object::write(self.storage(), &name, &sealed, cancel);
            return self.settle(file, outcome, || Ok(blake3::hash(bytes)), cancel);
        }
        let read = |offset: u64, part: &mut [u8]| {
            part.copy_from_slice(&bytes[offset as usize..][..part.len()]);
            Ok(())
        };
        let encoded = self.encode_wal(bytes.len() as u64, read, threads_for_one_file(), cancel)?;
        self.store_wal(file, &encoded, cancel)
    }

    /// Makes the object durable, or makes sure that the one which is there has the same contents.
    pub(super) fn store_wal(
        &self,
        file: WalFile,
        encoded: &Encoded,
        cancel: &CancelToken,
    ) -> Result<Pushed> {
        let outcome = self.upload(&self.wal_object(file), encoded, cancel);
        let digest = || match encoded.digest {
            Some(digest) => Ok(digest),
            None => self.digest_of_compressed(&encoded.frames.concat()[..], cancel),
        };
        self.settle(file, outcome, digest, cancel)
    }

    fn upload(&self, name: &str, encoded: &Encoded, cancel: &CancelToken) -> Result<()> {
        let length = encoded.frames.iter().map(|frame| frame.len() as u64).sum::<u64>();
        let size_hint = length + length / 1024 + HEADER_ROOM;
        let upload = SharedUpload::new(self.storage().create(name, Some(size_hint), cancel)?);
        let chain: Box<dyn ByteSink> = Box::new(Unfinished(upload.clone()));
        #[cfg(feature = "age")]
        let chain = match self.keys().zip(encoded.digest) {
            Some((keys, digest)) => keys.encrypt_with_note(&note(digest), chain)?,
            None => chain,
        };
        let mut chain = chain;
        encoded.frames.iter().try_for_each(|frame| chain.write(frame))?;
        chain.finish()?;
        upload.publish()
    }

    /// Where the `outcome` of a write says that the name is taken, compares the contents.
    fn settle(
        &self,
        file: WalFile,
        outcome: Result<()>,
        digest: impl FnOnce() -> Result<blake3::Hash>,
        cancel: &CancelToken,
    ) -> Result<Pushed> {
        match outcome {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                if self.confirm_wal(file, digest()?, cancel)? {
                    return Ok(Pushed::AlreadyThere);
                }
                let problem = format!("{file} was removed while it was being archived again");
                Err(Error::new(ErrorKind::Transient, problem))
            }
            outcome => outcome.map(|()| Pushed::Stored),
        }
    }

    /// Whether `file` is there, and now durable. Fails if its bytes have another `digest`. This
    /// needs no secret key.
    pub(super) fn confirm_wal(
        &self,
        file: WalFile,
        digest: blake3::Hash,
        cancel: &CancelToken,
    ) -> Result<bool> {
        let name = self.wal_object(file);
        let found = self.stored_note(file, &name, cancel);
        let Some(found) = found.map_err(|error| self.blame(&name, error))? else {
            return Ok(false);
        };
        if found != note(digest) {
            return Err(WalArchiveError::Conflict { object: self.describe(&name) }.into());
        }
        // Its writer may have been killed after it gave the name, and before it synced that.
        let own = file.segment().map(|segment| Directory::of(segment).prefix());
        for prefix in own.iter().map(String::as_str).chain([WAL, ""]) {
            self.storage().directories(prefix).iter().try_for_each(sync_path)?;
        }
        Ok(true)
    }

    fn stored_note(
        &self,
        file: WalFile,
        name: &str,
        cancel: &CancelToken,
    ) -> Result<Option<String>> {
        if let WalFile::History(timeline) = file {
            let contents = self.read_history_file(timeline, cancel)?;
            return Ok(contents.map(|contents| note(blake3::hash(&contents))));
        }
        #[cfg(feature = "age")]
        if self.keys().is_some() {
            let Some(header) = super::open(self.storage(), name, HEADER_ROOM, cancel)? else {
                return Ok(None);
            };
            let found = pgbase_age::AgeKeys::read_note(header, name)?;
            let lacking = || Error::new(ErrorKind::Corrupt, "its header has no digest");
            return found.ok_or_else(lacking).map(Some);
        }
        let input = super::open(self.storage(), name, u64::MAX, cancel)?;
        input.map(|input| self.digest_of_compressed(input, cancel).map(note)).transpose()
    }

    /// Compression does not always give the same bytes, so files are compared without it.
    fn digest_of_compressed(&self, input: impl Read, cancel: &CancelToken) -> Result<blake3::Hash> {
        let hasher = Arc::new(Mutex::new(blake3::Hasher::new()));
        self.decompress_wal(input, Box::new(Digest(Arc::clone(&hasher))), cancel)?;
        Ok(lock(&hasher).finalize())
    }
}

struct Digest(Arc<Mutex<blake3::Hasher>>);

impl ByteSink for Digest {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        lock(&self.0).update(bytes);
        Ok(())
    }

    fn flush(&mut self, _: Flush) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// Does not pass `finish` on, which would cost a bucket two more requests.
struct Unfinished(SharedUpload);

impl ByteSink for Unfinished {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write(bytes)
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        self.0.flush(how)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
