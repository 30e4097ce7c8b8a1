//! Backups in frames, made from plain ones, that watch how they are read.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, SystemTime};

use astreamer::Member;
use pgbase_core::{Archive, CancelToken, Error, ErrorKind, Result};
use pgbase_restore::{Frame, Piece, SeekableBackup, StoredBackup};

use crate::packing::members;

pub struct Stored {
    pub archive: Archive,
    pub member: Member,
    pub bytes: Vec<u8>,
    pub pieces: Vec<Piece>,
}

#[derive(Default)]
pub struct Watch {
    /// How often each frame was fetched.
    pub fetches: BTreeMap<Frame, usize>,
    /// Frames of tables wait until this many are being fetched at once, which then sets it to zero.
    pub gate: usize,
    at_gate: usize,
}

pub struct Framed {
    root: PathBuf,
    pub files: Vec<Stored>,
    /// The file whose frames fail, and how.
    pub fault: Option<(&'static str, ErrorKind)>,
    watch: Arc<(Mutex<Watch>, Condvar)>,
}

impl Framed {
    /// Fills frames of `size` bytes with one file after another, or if not `shared` with one only.
    pub fn new(backup: &Path, size: u32, shared: bool) -> Self {
        let (mut files, mut number, mut offset) = (Vec::new(), 0, 0);
        for archive in [Archive::Base, Archive::Tablespace(7), Archive::Wal] {
            for (member, bytes) in members(backup, archive) {
                let (mut pieces, mut left) = (Vec::new(), bytes.len() as u32);
                while left > 0 {
                    let len = left.min(size - offset);
                    let size = if shared { size } else { len };
                    pieces.push(Piece {
                        frame: Frame { number, size, stored_size: size / 2 },
                        offset,
                        len,
                    });
                    (left, offset) = (left - len, (offset + len) % size);
                    number += u64::from(offset == 0);
                }
                files.push(Stored { archive, member, bytes, pieces });
            }
        }
        Self { root: backup.into(), files, fault: None, watch: Arc::default() }
    }

    pub fn file(&mut self, path: &str) -> &mut Stored {
        self.files.iter_mut().find(|file| file.member.path() == path.as_bytes()).unwrap()
    }

    pub fn watched(self) -> (StoredBackup, Watcher) {
        let watcher = Watcher(Arc::clone(&self.watch));
        (StoredBackup::seekable(self), watcher)
    }

    fn pass_gate(&self) {
        let (watch, opened) = &*self.watch;
        let mut watch = watch.lock().unwrap();
        watch.at_gate += 1;
        if watch.at_gate == watch.gate {
            watch.gate = 0;
            opened.notify_all();
        }
        let waited = opened.wait_timeout_while(watch, Duration::from_secs(60), |it| it.gate > 0);
        assert!(!waited.unwrap().1.timed_out(), "too few frames are fetched at once");
    }
}

pub struct Watcher(Arc<(Mutex<Watch>, Condvar)>);

impl Watcher {
    pub fn set_gate(&self, frames: usize) {
        self.0.0.lock().unwrap().gate = frames;
    }

    pub fn is_gate_open(&self) -> bool {
        self.0.0.lock().unwrap().gate == 0
    }

    /// The fetches since the last call.
    pub fn take(&self) -> BTreeMap<Frame, usize> {
        std::mem::take(&mut self.0.0.lock().unwrap().fetches)
    }
}

impl SeekableBackup for Framed {
    fn location(&self) -> String {
        format!("frames of {}", self.root.display())
    }

    fn end_time(&self) -> Option<SystemTime> {
        Some(SystemTime::UNIX_EPOCH + Duration::from_secs(77))
    }

    fn open_manifest(&self, _: &CancelToken) -> Result<Box<dyn Read + Send>> {
        Ok(Box::new(Cursor::new(fs::read(self.root.join("backup_manifest")).unwrap())))
    }

    fn members(
        &self,
        visit: &mut dyn FnMut(Archive, Member, u64) -> Result<()>,
        _: &CancelToken,
    ) -> Result<()> {
        let mut files = self.files.iter().enumerate().rev();
        files.try_for_each(|(number, file)| visit(file.archive, file.member.clone(), number as u64))
    }

    fn pieces(&self, member: u64) -> Result<Vec<Piece>> {
        Ok(self.files[member as usize].pieces.clone())
    }

    fn read_frame(&self, frame: Frame, buffer: &mut [u8], _: &CancelToken) -> Result<()> {
        *self.watch.0.lock().unwrap().fetches.entry(frame).or_default() += 1;
        for file in &self.files {
            let mut rest = &file.bytes[..];
            for piece in &file.pieces {
                let bytes = rest.split_off(..piece.len as usize).unwrap_or_default();
                if piece.frame != frame {
                    continue;
                }
                if let Some((_, kind)) =
                    self.fault.filter(|it| it.0.as_bytes() == file.member.path())
                {
                    return Err(Error::new(kind, "the frame failed"));
                } else if file.member.path().starts_with(b"base/") {
                    self.pass_gate();
                }
                buffer[piece.offset as usize..][..bytes.len()].copy_from_slice(bytes);
            }
        }
        Ok(())
    }

    fn matches(&self, member: u64, index: usize, bytes: &[u8]) -> bool {
        let Stored { bytes: all, pieces, .. } = &self.files[member as usize];
        let start: u32 = pieces[..index].iter().map(|piece| piece.len).sum();
        all[start as usize..][..pieces[index].len as usize] == *bytes
    }
}
