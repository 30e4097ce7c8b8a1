//! Whole streams through a cipher, and keys from `age-keygen`.

use std::io::{Cursor, Read};
use std::path::PathBuf;
use std::process::Command;

use astreamer::Collect;
use pgbase_age::{AgeError, AgeKeys, Identity};
use pgbase_core::{CancelToken, Cipher, Error, Result};
use pgbase_testkit::{RunCommand, Scratch, require_program};

/// The plain bytes in one chunk of the format.
pub const CHUNK: usize = 64 << 10;

pub fn keys_of(identity: &Identity) -> AgeKeys {
    AgeKeys::new().recipient(identity.recipient()).identity(identity.clone())
}

pub fn encrypt(keys: &dyn Cipher, plain: &[u8]) -> Vec<u8> {
    let (collect, collected) = Collect::new(usize::MAX);
    let mut sink = keys.encrypt(Box::new(collect), &CancelToken::new()).unwrap();
    plain.chunks(10_007).for_each(|piece| sink.write(piece).unwrap());
    sink.finish().unwrap();
    collected.take()
}

pub fn read_all(mut reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).map_err(|cause| Error::io("read", cause))?;
    Ok(bytes)
}

pub fn decrypt(keys: &dyn Cipher, file: &[u8]) -> Result<Vec<u8>> {
    read_all(keys.decrypt(Box::new(Cursor::new(file.to_vec())), "the file", &CancelToken::new())?)
}

#[track_caller]
pub fn age_error(error: &Error) -> &AgeError {
    error.downcast_ref().unwrap_or_else(|| panic!("not an AgeError: {error}"))
}

/// A new identity file.
pub fn keygen(scratch: &Scratch, name: &str) -> Option<(PathBuf, Identity)> {
    let file = scratch.join(name);
    Command::new(require_program("age-keygen", "age")?).arg("-o").arg(&file).run();
    let identity = Identity::read_file(&file).unwrap().remove(0);
    Some((file, identity))
}
