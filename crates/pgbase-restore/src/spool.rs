//! Holds files of a backup where they can be read in any order.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use astreamer::{Member, MemberSink, read_range};
use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher, StreamCipherSeek};
use pgbase_core::{Archive, Error, Result};

use crate::lock;
use crate::members::{IndexedFile, MemberIndex};

/// How much of a slot is encrypted at a time.
const WRITE_SIZE: usize = 64 << 10;

/// A nameless temporary file. Its backup may have been encrypted, so it is too, under a key that
/// never leaves memory.
pub(crate) struct Spool {
    file: File,
    directory: PathBuf,
    key: [u8; 32],
    index: Mutex<MemberIndex>,
    length: AtomicU64,
    /// The places of the slots that were dropped, by their room.
    vacant: Mutex<HashMap<u64, Vec<Place>>>,
}

/// Where some bytes start in the spool, and how many others have been there before them.
#[derive(Clone, Copy)]
struct Place {
    start: u64,
    reuses: u32,
}

impl Place {
    fn first_use(start: u64) -> Self {
        Self { start, reuses: 0 }
    }
}

/// Bytes that are kept in a spool for a while.
pub(crate) struct Slot {
    spool: Arc<Spool>,
    place: Place,
    room: u64,
}

impl Slot {
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.spool.read_in(self.place, offset, buffer)
    }

    /// The error for bytes that came back in a form in which they were not written.
    pub fn changed(&self) -> Error {
        self.spool.failed(io::Error::other("the temporary file does not hold what was written"))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(reuses) = self.place.reuses.checked_add(1) {
            let place = Place { reuses, ..self.place };
            lock(&self.spool.vacant).entry(self.room).or_default().push(place);
        }
    }
}

/// A spool for what could also stay in memory. It is created when it is first needed.
pub(crate) struct Overflow {
    directory: Option<PathBuf>,
    spool: OnceLock<Option<Arc<Spool>>>,
}

impl Overflow {
    /// Without a directory, it keeps nothing.
    pub fn new(directory: Option<PathBuf>) -> Self {
        Self { directory, spool: OnceLock::new() }
    }

    /// A failure only means that the bytes stay in memory, or are fetched again.
    pub fn keep(&self, bytes: &[u8]) -> Option<Arc<Slot>> {
        let spool = self.spool.get_or_init(|| Spool::create(self.directory.as_ref()?).ok());
        spool.as_ref()?.keep(bytes).ok().map(Arc::new)
    }
}

impl Spool {
    pub fn create(directory: &Path) -> Result<Arc<Self>> {
        let failed = |cause| Error::file("create a temporary file in", directory, cause);
        let file = pgbase_core::spool::create_in(directory).map_err(failed)?;
        let mut key = [0; 32];
        getrandom::fill(&mut key)
            .map_err(|cause| Error::io("make a key", io::Error::other(cause)))?;
        let (index, length, vacant) = Default::default();
        Ok(Arc::new(Self { file, directory: directory.into(), key, index, length, vacant }))
    }

    /// What its [writers](Self::writer) have been given. That must be sealed before it is read.
    pub fn index(&self) -> MutexGuard<'_, MemberIndex> {
        lock(&self.index)
    }

    /// Keeps `bytes` until the slot is dropped, when its room serves the next.
    pub fn keep(self: &Arc<Self>, bytes: &[u8]) -> Result<Slot> {
        let room = (bytes.len() as u64).next_power_of_two();
        let vacant = lock(&self.vacant).get_mut(&room).and_then(Vec::pop);
        let place = vacant.unwrap_or_else(|| Place::first_use(self.reserve(room)));
        let slot = Slot { spool: Arc::clone(self), place, room };
        for (offset, part) in (0..).step_by(WRITE_SIZE).zip(bytes.chunks(WRITE_SIZE)) {
            self.write(place, offset, &mut part.to_vec())?;
        }
        Ok(slot)
    }

    fn reserve(&self, size: u64) -> u64 {
        let grow = |length: u64| Some(length.saturating_add(size));
        self.length.fetch_update(Relaxed, Relaxed, grow).unwrap_or(u64::MAX)
    }

    fn write(&self, place: Place, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.apply_cipher(place, offset, bytes)?;
        self.file.write_all_at(bytes, place.start + offset).map_err(|cause| self.failed(cause))
    }

    /// Fills `buffer` from `offset` of `file`.
    pub fn read(&self, file: IndexedFile, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.read_in(Place::first_use(file.place), offset, buffer)
    }

    fn read_in(&self, place: Place, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let read = self.file.read_exact_at(buffer, place.start + offset);
        read.map_err(|cause| self.failed(cause))?;
        self.apply_cipher(place, offset, buffer)
    }

    /// Takes members whose paths are those in the cluster.
    pub fn writer(self: &Arc<Self>) -> SpoolWriter {
        SpoolWriter { spool: Arc::clone(self), current: None, written: 0, buffer: Vec::new() }
    }

    /// The place serves as the nonce, so no two contents share a key stream.
    fn apply_cipher(&self, place: Place, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&place.start.to_le_bytes());
        nonce[8..].copy_from_slice(&place.reuses.to_le_bytes());
        let mut cipher = ChaCha20::new(&self.key.into(), &nonce.into());
        let applied = cipher.try_seek(offset).and_then(|()| cipher.try_apply_keystream(buffer));
        applied.map_err(|_| self.failed(io::Error::other("a file is over the limit of 256 GiB")))
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::file("keep an incremental backup in", &self.directory, cause)
    }
}

pub(crate) struct SpoolWriter {
    spool: Arc<Spool>,
    current: Option<IndexedFile>,
    written: u64,
    buffer: Vec<u8>,
}

impl MemberSink for SpoolWriter {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let place = self.spool.reserve(member.size());
        self.current = self.spool.index().add(Archive::Base, member, place);
        self.written = 0;
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(file) = self.current else { return Ok(()) };
        self.buffer.clear();
        self.buffer.extend_from_slice(bytes);
        self.spool.write(Place::first_use(file.place), self.written, &mut self.buffer)?;
        self.written += bytes.len() as u64;
        Ok(())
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
        spool.index().seal().unwrap();
        spool.read(spool.index().file(b"two").unwrap().unwrap(), 333, &mut piece).unwrap();
        assert_eq!(piece, text[333..][..99]);

        let mut stored = vec![0; 2 * text.len()];
        spool.file.read_exact_at(&mut stored, 0).unwrap();
        assert!(!stored.windows(6).any(|window| window == b"secret"));
        assert_ne!(stored[..text.len()], stored[text.len()..]);
    }

    #[test]
    fn a_slot_is_used_again_with_another_key_stream() {
        let spool = Spool::create(&std::env::temp_dir()).unwrap();
        let text = b"a secret row; ".repeat(10_000);
        let keep = || {
            let (slot, mut piece) = (spool.keep(&text).unwrap(), [0; 99]);
            slot.read(70_001, &mut piece).unwrap();
            assert_eq!(piece, text[70_001..][..99]);
            let mut stored = vec![0; text.len()];
            spool.file.read_exact_at(&mut stored, 0).unwrap();
            stored
        };
        assert!(keep() != keep());
        assert_eq!(spool.file.metadata().unwrap().len(), text.len() as u64);
    }
}
