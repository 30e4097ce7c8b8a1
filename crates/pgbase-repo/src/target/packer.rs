//! Packs members into one volume, and cuts it into frames.

use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::{ByteSink, Flush, Member, MemberSink, TarWriter, lock};
use crossbeam_channel::{Receiver, bounded};
use pgbase_core::{Archive, Error, Result};

use super::pipeline::{Job, Next, Pipeline, VolumeUpload};
use crate::volume::{self, FRAME_SIZE, MemberList, Place, VOLUME_SIZE};

/// A volume that is being filled.
pub(super) struct Packer {
    prefix: String,
    tar: TarWriter,
    cutter: SharedCutter,
    /// The member that has begun.
    open: Option<(Member, Place)>,
}

impl Packer {
    pub fn new(pipeline: &Arc<Pipeline>, archive: Archive) -> Self {
        let cutter = SharedCutter(Arc::new(Mutex::new(Cutter {
            pipeline: Arc::clone(pipeline),
            turn: pipeline.begin_volume(archive),
            plain: pipeline.buffer(),
            pieces: Vec::new(),
            members: MemberList::default(),
            contents_left: 0,
            size: 0,
            frames: 0,
            piece_count: 0,
        })));
        let tar = TarWriter::new(Box::new(cutter.clone()));
        Self { prefix: archive.path_prefix(), tar, cutter, open: None }
    }

    pub fn begin(&mut self, member: &Member) -> Result<()> {
        volume::check_member(member)?;
        // With the data directory's paths, all volumes can be unpacked in one place.
        let path = [self.prefix.as_bytes(), member.path()].concat();
        self.tar.begin(&member.clone().with_path(path))?;
        let place = lock(&self.cutter.0).begin_contents(member.size())?;
        self.open = Some((member.clone(), place));
        Ok(())
    }

    pub fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.tar.data(bytes)
    }

    pub fn end(&mut self) -> Result<()> {
        self.tar.end()?;
        let (member, place) = self.open.take().ok_or(Error::OutOfOrder("no member has begun"))?;
        let mut cutter = lock(&self.cutter.0);
        let pieces = cutter.piece_count - place.first_digest;
        cutter.members.push(&member, Place { pieces, ..place });
        Ok(())
    }

    /// Whether the next member belongs in another volume.
    pub fn is_full(&self) -> bool {
        let cutter = lock(&self.cutter.0);
        cutter.size >= VOLUME_SIZE || cutter.members.is_full()
    }

    /// Ends the volume. The pipeline publishes it.
    pub fn finish(self) -> Result<()> {
        Box::new(self.tar).finish()
    }
}

struct Cutter {
    pipeline: Arc<Pipeline>,
    turn: Receiver<VolumeUpload>,
    /// The frame that is being filled.
    plain: Vec<u8>,
    pieces: Vec<Range<usize>>,
    members: MemberList,
    /// How many of the next bytes are a file's contents.
    contents_left: u64,
    /// These three count from the start of the volume.
    size: u64,
    frames: u32,
    piece_count: u32,
}

impl Cutter {
    /// A file that does not fit in this frame starts the next. So a small file takes one request to
    /// read, and the pieces of a large one are whole pages.
    fn begin_contents(&mut self, size: u64) -> Result<Place> {
        if size > (FRAME_SIZE - self.plain.len()) as u64 {
            self.cut()?;
        }
        self.contents_left = size;
        let (frame, offset) = (self.frames, self.plain.len() as u32);
        Ok(Place { size, frame, offset, pieces: 0, first_digest: self.piece_count })
    }

    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.plain.len() == FRAME_SIZE {
                self.cut()?;
            }
            let start = self.plain.len();
            let (part, rest) = bytes.split_at(bytes.len().min(FRAME_SIZE - start));
            self.plain.extend_from_slice(part);
            self.size += part.len() as u64;
            bytes = rest;
            if self.contents_left > 0 {
                self.contents_left -= part.len() as u64;
                self.add_to_piece(start..self.plain.len());
            }
        }
        Ok(())
    }

    /// A header lies between any two files, so bytes that touch the last piece belong to it.
    fn add_to_piece(&mut self, bytes: Range<usize>) {
        match self.pieces.last_mut() {
            Some(piece) if piece.end == bytes.start => piece.end = bytes.end,
            _ => {
                self.pieces.push(bytes);
                self.piece_count += 1;
            }
        }
    }

    fn cut(&mut self) -> Result<()> {
        let (next, next_turn) = bounded(1);
        self.submit(Next::Frame(next), next_turn)?;
        self.plain = self.pipeline.buffer();
        self.frames += 1;
        Ok(())
    }

    fn submit(&mut self, next: Next, next_turn: Receiver<VolumeUpload>) -> Result<()> {
        let (plain, pieces) = (mem::take(&mut self.plain), mem::take(&mut self.pieces));
        let turn = mem::replace(&mut self.turn, next_turn);
        self.pipeline.submit(Job { plain, pieces, turn, next })
    }
}

/// The tar writer owns one handle, and the packer steers through another.
#[derive(Clone)]
struct SharedCutter(Arc<Mutex<Cutter>>);

impl ByteSink for SharedCutter {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        lock(&self.0).write(bytes)
    }

    fn flush(&mut self, _: Flush) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let mut cutter = lock(&self.0);
        let members = mem::take(&mut cutter.members);
        cutter.submit(Next::End(members), crossbeam_channel::never())
    }
}
