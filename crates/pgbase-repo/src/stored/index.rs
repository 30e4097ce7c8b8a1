//! A backup's index, checked and ready for lookups.

use std::collections::HashMap;
use std::io::{BufReader, Read, Seek, SeekFrom, Write};
use std::sync::Mutex;

use astreamer::{Member, lock};
use pgbase_core::{Archive, CancelToken, Error, ErrorKind, Result};
use tempfile::SpooledTempFile;

use crate::StoredObject;
use crate::volume::{self, Digest, FrameEntry, MAX_INDEX_SIZE, MemberList, Place, SectionHeader};

/// An index has 12 KiB for each GiB of data. A larger one than this waits in a nameless temporary
/// file, so that memory does not follow the cluster's size.
const MEMORY: usize = 8 << 20;

/// Members and frames are known by the position of their entries.
pub(crate) struct Index {
    bytes: Mutex<SpooledTempFile>,
    size: u64,
    /// In the order of their sections.
    volumes: Vec<Volume>,
}

pub(crate) struct Volume {
    pub name: String,
    pub size: u64,
    pub archive: Archive,
    header: SectionHeader,
    /// Where its section starts.
    start: u64,
}

/// A part of a file: the position of its frame's entry, that entry, and its place in the frame.
pub(crate) struct IndexedPiece {
    pub position: u64,
    pub frame: FrameEntry,
    pub offset: u32,
    pub length: u32,
}

fn invalid(reason: &str) -> Error {
    Error::new(ErrorKind::Corrupt, reason)
}

/// Whatever the cause, this says nothing of the backup.
fn spooling(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::Other, format!("could not keep an index in a temporary file: {cause}"))
}

impl Index {
    pub fn new() -> Self {
        let bytes = SpooledTempFile::new_in(MEMORY, pgbase_core::spool::default_directory());
        Self { bytes: Mutex::new(bytes), size: 0, volumes: Vec::new() }
    }

    /// Reads the index of the backup that has these `objects`. Fails with the kind `Corrupt` unless it
    /// describes each volume among them, once and whole.
    pub fn read(input: impl Read, objects: &[StoredObject], cancel: &CancelToken) -> Result<Self> {
        let (mut input, mut index) = (BufReader::with_capacity(256 << 10, input), Self::new());
        let volumes = || objects.iter().filter(|object| object.archive.is_some());
        let numbered = volumes().map(|it| (volume::number_of(&it.name), it));
        let mut awaited: HashMap<_, _> = numbered.collect();
        let mut section = Vec::new();
        let mut fill = |section: &mut Vec<u8>, size: u64| {
            let mut rest = input.by_ref().take(size - section.len() as u64);
            rest.read_to_end(section).map_err(|cause| Error::io("read an index", cause))
        };
        while fill(&mut section, SectionHeader::SIZE as u64)? > 0 {
            cancel.check()?;
            let header = SectionHeader::parse(&section)?;
            let object = awaited.remove(&Some(header.volume));
            let object = object.ok_or_else(|| invalid("it has a volume that the record lacks"))?;
            fill(&mut section, header.section_size())?;
            index.add(object, &section)?;
            section.clear();
        }
        if index.volumes.len() != volumes().count() {
            return Err(invalid("it lacks a volume"));
        }
        Ok(index)
    }

    /// Adds the section of the volume `object`, if it is sound.
    pub fn add(&mut self, object: &StoredObject, section: &[u8]) -> Result<()> {
        let header = SectionHeader::parse(section)?;
        header.check(section, object.size)?;
        let archive = object.archive.ok_or_else(|| invalid("it has a volume that is none"))?;
        let (name, size, start) = (object.name.clone(), object.size, self.size);
        self.size += header.section_size();
        if self.size > MAX_INDEX_SIZE {
            return Err(invalid(&format!("it is over the limit of {MAX_INDEX_SIZE} bytes")));
        }
        self.volumes.push(Volume { name, size, archive, header, start });
        lock(&self.bytes).write_all(section).map_err(spooling)
    }

    pub fn volumes(&self) -> &[Volume] {
        &self.volumes
    }

    pub fn members(
        &self,
        visit: &mut dyn FnMut(Archive, Member, u64) -> Result<()>,
        cancel: &CancelToken,
    ) -> Result<()> {
        for volume in &self.volumes {
            cancel.check()?;
            let start = volume.start + volume.header.members_at();
            let list = self.bytes_at(start, volume.header.member_bytes as usize)?;
            MemberList::for_each(&list, |member, _, at| {
                visit(volume.archive, member, start + at as u64)
            })?;
        }
        Ok(())
    }

    /// The frames of `volume`, each with its position.
    pub fn frames(&self, volume: &Volume) -> Result<Vec<(u64, FrameEntry)>> {
        self.run_of_frames(volume, 0, volume.header.frames)
    }

    pub fn frame(&self, position: u64) -> Result<(&Volume, FrameEntry)> {
        let frame = FrameEntry::parse(&self.bytes_at(position, FrameEntry::SIZE)?)?;
        Ok((self.volume_at(position)?, frame))
    }

    pub fn pieces(&self, member: u64) -> Result<Vec<IndexedPiece>> {
        let (volume, place) = self.place(member)?;
        if place.pieces == 0 {
            return Ok(Vec::new());
        }
        let frames = self.run_of_frames(volume, place.frame, place.pieces)?;
        let cuts = place.cut(frames.iter().map(|(_, frame)| frame.size)).ok_or_else(unknown)?;
        let piece = |((position, frame), (offset, length))| IndexedPiece {
            position,
            frame,
            offset,
            length,
        };
        Ok(frames.into_iter().zip(cuts).map(piece).collect())
    }

    /// The digest of the plain bytes of a member's piece.
    pub fn digest(&self, member: u64, piece: usize) -> Result<Digest> {
        let (volume, place) = self.place(member)?;
        if piece >= place.pieces as usize {
            return Err(unknown());
        }
        let at = volume.header.digest_at(u64::from(place.first_digest) + piece as u64);
        self.bytes_at(volume.start + at, size_of::<Digest>())?.try_into().map_err(|_| unknown())
    }

    fn place(&self, member: u64) -> Result<(&Volume, Place)> {
        let place = Place::parse(&mut &*self.bytes_at(member, Place::SIZE)?)?;
        Ok((self.volume_at(member)?, place))
    }

    fn run_of_frames(
        &self,
        volume: &Volume,
        first: u32,
        count: u32,
    ) -> Result<Vec<(u64, FrameEntry)>> {
        let start = volume.start + volume.header.frame_at(first.into());
        let entries = self.bytes_at(start, count as usize * FrameEntry::SIZE)?;
        Ok((start..).step_by(FrameEntry::SIZE).zip(FrameEntry::parse_all(&entries)?).collect())
    }

    fn volume_at(&self, position: u64) -> Result<&Volume> {
        let after = self.volumes.partition_point(|volume| volume.start <= position);
        self.volumes[..after].last().ok_or_else(unknown)
    }

    fn bytes_at(&self, position: u64, length: usize) -> Result<Vec<u8>> {
        if position.saturating_add(length as u64) > self.size {
            return Err(unknown());
        }
        let (mut bytes, mut file) = (vec![0; length], lock(&self.bytes));
        file.seek(SeekFrom::Start(position)).map_err(spooling)?;
        file.read_exact(&mut bytes).map_err(spooling)?;
        Ok(bytes)
    }
}

fn unknown() -> Error {
    Error::other("the index has no such member or frame")
}
