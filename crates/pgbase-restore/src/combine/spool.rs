//! Holds files of a tar backup where they can be read in any order.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberKind, MemberSink, read_range};
use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher, StreamCipherSeek};
use pgbase_core::{Error, Result};

use super::CombineError;
use crate::lock;

/// A nameless temporary file. Its backup may have been encrypted, so it is too, under a key that
/// never leaves memory.
pub(super) struct Spool {
    file: File,
    directory: PathBuf,
    key: [u8; 32],
    index: Mutex<Index>,
}

#[derive(Default)]
pub(super) struct Index {
    /// By their paths in the cluster.
    pub files: BTreeMap<Box<[u8]>, SpooledFile>,
    pub directories: Vec<(PathBuf, u32)>,
    /// The mode of the first member, which shows whether the cluster allows group access.
    pub first_mode: Option<u32>,
    pub owner: (u64, u64),
    length: u64,
}

#[derive(Clone, Copy)]
pub(super) struct SpooledFile {
    start: u64,
    pub size: u64,
    pub mode: u32,
}

impl Spool {
    pub fn create(directory: &Path) -> Result<Arc<Self>> {
        let failed = |cause| Error::file("create a temporary file in", directory, cause);
        // It has a name for a moment, since a file that never has one gets its mode from the umask.
        let file = tempfile::NamedTempFile::new_in(directory).map_err(failed)?.into_file();
        let mut key = [0; 32];
        getrandom::fill(&mut key)
            .map_err(|cause| Error::io("make a key", io::Error::other(cause)))?;
        Ok(Arc::new(Self { file, directory: directory.into(), key, index: Mutex::default() }))
    }

    pub fn with_index<T>(&self, read: impl FnOnce(&Index) -> T) -> T {
        read(&lock(&self.index))
    }

    pub fn find(&self, path: &[u8]) -> Option<SpooledFile> {
        lock(&self.index).files.get(path).copied()
    }

    /// A descriptor of the temporary file, whose bytes only [`read`](Self::read) can make sense of.
    pub fn descriptor(&self) -> Result<File> {
        self.file.try_clone().map_err(|cause| self.failed(cause))
    }

    /// Fills `buffer` from `offset` of `file`.
    pub fn read(&self, file: SpooledFile, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, file.start + offset).map_err(|cause| self.failed(cause))?;
        self.apply_cipher(file, offset, buffer)
    }

    /// Takes members whose paths are those in the cluster.
    pub fn writer(self: &Arc<Self>) -> SpoolWriter {
        SpoolWriter { spool: Arc::clone(self), current: None, written: 0, buffer: Vec::new() }
    }

    /// Each file's place serves as its nonce, so no two files share a key stream.
    fn apply_cipher(&self, file: SpooledFile, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&file.start.to_le_bytes());
        let mut cipher = ChaCha20::new(&self.key.into(), &nonce.into());
        let applied = cipher.try_seek(offset).and_then(|()| cipher.try_apply_keystream(buffer));
        applied.map_err(|_| self.failed(io::Error::other("a file is over the limit of 256 GiB")))
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::file("keep an incremental backup in", &self.directory, cause)
    }
}

pub(super) struct SpoolWriter {
    spool: Arc<Spool>,
    current: Option<SpooledFile>,
    written: u64,
    buffer: Vec<u8>,
}

impl MemberSink for SpoolWriter {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let mut index = lock(&self.spool.index);
        (self.current, self.written) = (None, 0);
        if index.first_mode.is_none() {
            (index.first_mode, index.owner) = (Some(member.mode()), (member.uid(), member.gid()));
        }
        if member.kind() == MemberKind::Directory {
            index.directories.push((member.as_path().into(), member.mode()));
            return Ok(());
        }
        let file = SpooledFile { start: index.length, size: member.size(), mode: member.mode() };
        if index.files.insert(member.path().into(), file).is_some() {
            return Err(CombineError::invalid(member.as_path(), "it occurs twice in its backup"));
        }
        index.length = index.length.saturating_add(file.size);
        self.current = Some(file);
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(file) = self.current else { return Ok(()) };
        self.buffer.clear();
        self.buffer.extend_from_slice(bytes);
        self.spool.apply_cipher(file, self.written, &mut self.buffer)?;
        let written = self.spool.file.write_all_at(&self.buffer, file.start + self.written);
        self.written += bytes.len() as u64;
        written.map_err(|cause| self.spool.failed(cause))
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use astreamer::send_bytes;

    use super::*;

    #[test]
    fn files_come_back_from_any_offset_and_the_disk_sees_no_plain_text() {
        let spool = Spool::create(&std::env::temp_dir()).unwrap();
        let (text, mut writer) = (b"a secret row; ".repeat(50), spool.writer());
        for name in ["one", "two"] {
            send_bytes(&mut writer, &Member::file(name, text.len() as u64), &text).unwrap();
        }
        let mut piece = [0; 99];
        spool.read(spool.find(b"two").unwrap(), 333, &mut piece).unwrap();
        assert_eq!(piece, text[333..][..99]);

        let mut stored = vec![0; 2 * text.len()];
        spool.file.read_exact_at(&mut stored, 0).unwrap();
        assert!(!stored.windows(6).any(|window| window == b"secret"));
        assert_ne!(stored[..text.len()], stored[text.len()..]);
    }
}
