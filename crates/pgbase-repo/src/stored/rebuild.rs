//! Makes a lost index again, by reading the volumes.

use std::fs::File;
use std::io::Read;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::{
    ByteSink, Codec, Member, MemberKind, MemberSink, TarParser, decompress_frame, lock,
};
use pgbase_core::{Archive, CancelToken, Error, ErrorKind, Result, workers};

use super::index::Index;
use crate::volume::{self, FRAME_SIZE, MAX_STORED_FRAME_SIZE, Place, Section};
use crate::{BackupRecord, Repository, RepositoryError, StoredObject};

const TAR_BLOCK: usize = 512;
/// Each thread takes 14 MiB, and a bucket's buffers.
const MOST_THREADS: NonZeroUsize = NonZeroUsize::new(4).unwrap();

pub(super) fn rebuild(
    repository: &Repository,
    record: &BackupRecord,
    cancel: &CancelToken,
) -> Result<Index> {
    let (index, cancel) = (Mutex::new(Index::new()), cancel.child());
    let codec = repository.settings().compression().map(|it| it.codec());
    let add = |(): &mut (), object: &StoredObject| {
        let input = repository.open_object(&record.id, &object.name, 0..u64::MAX, &cancel)?;
        let section = scan(input, object, codec, &cancel);
        section.and_then(|section| lock(&index).add(object, &section)).map_err(|error| {
            if error.kind() != ErrorKind::Corrupt {
                return error;
            }
            RepositoryError::damaged(repository.describe_object(&record.id, &object.name), error)
        })
    };
    let threads = workers::default_jobs().min(MOST_THREADS);
    workers::for_each(threads, &cancel, record.volumes(), || (), add)?;
    Ok(index.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner))
}

fn invalid(reason: &str) -> Error {
    Error::new(ErrorKind::Corrupt, reason)
}

/// The index's section for the volume `object`, whose bytes `input` gives.
pub(crate) fn scan(
    mut input: impl Read,
    object: &StoredObject,
    codec: Option<Codec>,
    cancel: &CancelToken,
) -> Result<Vec<u8>> {
    let number = volume::number_of(&object.name).zip(object.archive);
    let (number, archive) = number.ok_or_else(|| invalid("it is not named as a volume"))?;
    let mut scanner = Scanner::new(archive);
    let (mut window, mut start, mut is_at_end) = (Vec::new(), 0, false);
    let mut plain = vec![0; FRAME_SIZE];
    loop {
        cancel.check()?;
        if !is_at_end && window.len() - start < MAX_STORED_FRAME_SIZE {
            window.drain(..std::mem::take(&mut start));
            let wanted = 2 * MAX_STORED_FRAME_SIZE - window.len();
            let read = input.by_ref().take(wanted as u64).read_to_end(&mut window);
            is_at_end = read.map_err(|cause| Error::io("read a volume", cause))? < wanted;
        }
        let rest = &window[start..];
        let (stored, plain) = match codec {
            _ if rest.is_empty() => break,
            Some(codec) => {
                let (stored_size, size) = decompress_frame(codec, rest, &mut plain)?;
                (&rest[..stored_size], &plain[..size])
            }
            // Without compression, any cut makes a frame.
            None => (&rest[..rest.len().min(FRAME_SIZE)], &rest[..rest.len().min(FRAME_SIZE)]),
        };
        scanner.frame(plain)?;
        scanner.section.push_frame(plain.len(), stored.len(), volume::digest(stored));
        scanner.section.header(number)?;
        start += stored.len();
    }
    Box::new(scanner.parser).finish()?;
    scanner.section.encode(number)
}

/// Finds the members in a volume's frames.
struct Scanner {
    prefix: String,
    parser: TarParser,
    begun: Begun,
    /// The member whose contents are passing, and how many bytes of them are still to come.
    open: Option<(Member, Place, u64)>,
    frames: u32,
    section: Section,
}

impl Scanner {
    fn new(archive: Archive) -> Self {
        let begun = Begun::default();
        let (prefix, parser) = (archive.path_prefix(), TarParser::new(Box::new(begun.clone())));
        Self { prefix, parser, begun, open: None, frames: 0, section: Section::default() }
    }

    /// Gives the parser one block at a time between files, to learn where their contents start.
    fn frame(&mut self, plain: &[u8]) -> Result<()> {
        if plain.is_empty() || !plain.len().is_multiple_of(TAR_BLOCK) {
            return Err(invalid("a frame is not made of whole tar blocks"));
        }
        let mut offset = 0;
        while offset < plain.len() {
            let mut length = TAR_BLOCK;
            if let Some((_, place, left)) = &mut self.open {
                let piece = &plain[offset..][..(*left).min((plain.len() - offset) as u64) as usize];
                if place.pieces == 0 {
                    (place.frame, place.offset) = (self.frames, offset as u32);
                }
                self.section.digests.push(volume::digest(piece));
                place.pieces += 1;
                *left -= piece.len() as u64;
                length = piece.len().next_multiple_of(TAR_BLOCK);
            }
            self.parser.write(&plain[offset..offset + length])?;
            offset += length;
            if let Some(member) = lock(&self.begun.0).take() {
                let (size, first_digest) = (member.size(), self.section.digests.len() as u32);
                let place = Place { size, first_digest, ..Place::default() };
                self.open = Some((self.in_archive(member)?, place, size));
            }
            if let Some((member, place, _)) = self.open.take_if(|(.., left)| *left == 0) {
                self.section.members.push(&member, place);
            }
        }
        self.frames += 1;
        Ok(())
    }

    /// Gives `member` the path that it has in its archive.
    fn in_archive(&self, member: Member) -> Result<Member> {
        let is_root = member.kind() == MemberKind::Directory
            && Some(member.path()) == self.prefix.as_bytes().strip_suffix(b"/");
        let path = match member.path().strip_prefix(self.prefix.as_bytes()) {
            Some(path) => path.to_vec(),
            None if is_root => b".".to_vec(),
            None => return Err(invalid("it has a member of another archive")),
        };
        let member = member.with_path(path);
        volume::check_member(&member).map_err(|error| invalid(&error.to_string()))?;
        Ok(member)
    }
}

/// The member whose header the parser has just read.
#[derive(Clone, Default)]
struct Begun(Arc<Mutex<Option<Member>>>);

impl MemberSink for Begun {
    fn begin(&mut self, member: &Member) -> Result<()> {
        *lock(&self.0) = Some(member.clone());
        Ok(())
    }

    fn data(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn data_from(&mut self, _: &File, _: Range<u64>) -> Result<()> {
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
