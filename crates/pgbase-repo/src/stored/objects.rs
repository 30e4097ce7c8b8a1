//! Reads the objects of a backup, and tells damage from an outage.

use std::io::{self, Read};
use std::ops::Range;

use pgbase_client::PriorManifest;
use pgbase_core::{CancelToken, Error, ErrorKind, Result, names};
use pgbase_storage::{RangeReader, Storage};

use crate::{BackupId, BackupRecord, Repository, RepositoryError};

impl Repository {
    /// What the source of an incremental backup needs to know of its parent, `id`. This needs no key.
    ///
    /// Fails with the kind `NeedsFullBackup` if that is damaged.
    pub fn prior_manifest(&self, id: &BackupId, cancel: &CancelToken) -> Result<PriorManifest> {
        match self.open_outline(&self.record(id, cancel)?, cancel) {
            Ok(reader) => Ok(PriorManifest::from_reader(reader)),
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                Err(Error::new(ErrorKind::NeedsFullBackup, error))
            }
            Err(error) => Err(error),
        }
    }

    /// Opens a backup's manifest, or in an encrypted repository the part of it that needs no key. The
    /// reader fails at its end if it is not what the record says.
    pub fn open_outline(
        &self,
        record: &BackupRecord,
        cancel: &CancelToken,
    ) -> Result<impl Read + Send + use<>> {
        let is_encrypted = self.settings().is_encrypted();
        self.open_hashed(
            record,
            if is_encrypted { names::MANIFEST_OUTLINE } else { names::MANIFEST },
            cancel,
        )
    }

    /// Opens an object whose hash is in the record.
    pub(crate) fn open_hashed(
        &self,
        record: &BackupRecord,
        name: &str,
        cancel: &CancelToken,
    ) -> Result<HashedReader> {
        let shown = self.describe_object(&record.id, name);
        let listed = record.objects.iter().find(|object| object.name == name);
        let Some((size, expected)) = listed.and_then(|it| Some((it.size, it.blake3.clone()?)))
        else {
            return Err(RepositoryError::damaged(shown, "the backup's record does not list it"));
        };
        let reader = self.open_object(&record.id, name, 0..u64::MAX, cancel)?;
        require_size(&reader, size, &shown)?;
        Ok(HashedReader { reader, hasher: blake3::Hasher::new(), expected, shown })
    }

    /// Opens an object that a record lists, so that its absence is damage.
    pub(crate) fn open_object(
        &self,
        id: &BackupId,
        name: &str,
        range: Range<u64>,
        cancel: &CancelToken,
    ) -> Result<RangeReader> {
        self.storage_of(name).read(&id.object(name), range, cancel).map_err(|error| {
            let reason = match error.kind() {
                ErrorKind::NotFound => "it is missing",
                _ if self.is_undecryptable(&error) => "its encryption header is altered",
                _ => return error,
            };
            RepositoryError::damaged(self.describe_object(id, name), reason)
        })
    }

    /// Where a backup's object called `name` is. Only the outline is not encrypted with the data.
    pub(crate) fn storage_of(&self, name: &str) -> &dyn Storage {
        if name == names::MANIFEST_OUTLINE { self.storage() } else { &**self.data() }
    }

    /// What messages call an object of a backup: the name that it has in the storage.
    pub(crate) fn describe_object(&self, id: &BackupId, name: &str) -> String {
        let is_encrypted = self.settings().is_encrypted() && name != names::MANIFEST_OUTLINE;
        self.describe(&id.object(name)) + if is_encrypted { names::ENCRYPTED_SUFFIX } else { "" }
    }
}

/// Fails unless the object, which messages call `shown`, has the size that its record says.
pub(crate) fn require_size(reader: &RangeReader, expected: u64, shown: &str) -> Result<()> {
    match reader.object_size() {
        actual if actual == expected => Ok(()),
        actual => {
            let reason = format!("it has {actual} bytes, but should have {expected}");
            Err(RepositoryError::damaged(shown, reason))
        }
    }
}

/// Fails in place of ending, unless what was read has the expected hash.
pub(crate) struct HashedReader {
    reader: RangeReader,
    hasher: blake3::Hasher,
    expected: String,
    shown: String,
}

impl Read for HashedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        if count == 0 && !buffer.is_empty() && *self.hasher.finalize().to_hex() != *self.expected {
            let reason = "it does not match the hash in the backup's record";
            return Err(RepositoryError::damaged(&self.shown, reason).into());
        }
        Ok(count)
    }
}
