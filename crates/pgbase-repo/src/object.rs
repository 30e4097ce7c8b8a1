//! Small objects, which are read and written whole.

use std::io::Read;

use pgbase_core::{CancelToken, Error, ErrorKind, Result};
use pgbase_storage::Storage;

use crate::RepositoryError;

/// What messages call the object `name`.
pub(crate) fn describe(storage: &dyn Storage, name: &str) -> String {
    format!("{}/{name}", storage.location().trim_end_matches('/'))
}

/// The contents of an object of at most `limit` bytes, or `None` if it is surely absent.
pub(crate) fn read(
    storage: &dyn Storage,
    name: &str,
    limit: u64,
    cancel: &CancelToken,
) -> Result<Option<Vec<u8>>> {
    let reader = match storage.read(name, 0..u64::MAX, cancel) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        reader => reader?,
    };
    if reader.object_size() > limit {
        let reason = format!("it is over the limit of {limit} bytes");
        return Err(RepositoryError::damaged(describe(storage, name), reason));
    }
    let mut bytes = Vec::new();
    reader.take(limit).read_to_end(&mut bytes).map_err(|it| Error::io("read an object", it))?;
    Ok(Some(bytes))
}

/// Makes a durable object. Fails with the kind `AlreadyExists` if the name is taken.
pub(crate) fn write(
    storage: &dyn Storage,
    name: &str,
    bytes: &[u8],
    cancel: &CancelToken,
) -> Result<()> {
    let mut upload = storage.create(name, Some(bytes.len() as u64), cancel)?;
    upload.write(bytes)?;
    upload.publish()
}
