//! The stage that adds to a server's incremental files the empty pages that it leaves out.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use astreamer::{ErrorKind, Member, MemberKind, MemberSink, read_range};
use pgbase_core::{Archive, Error, Result};
use pgbase_format::{IncrementalHeader, RelationFile};

use super::Rules;
use crate::ClientError;

/// As long as the largest block.
static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

enum State {
    Passing,
    /// The member is held back, since its new size depends on its header.
    Header {
        member: Member,
        file: RelationFile,
        bytes: Vec<u8>,
    },
    /// Each block of zeros is due after so many bytes of the server's blocks.
    Blocks {
        passed: u64,
        zeros_at: VecDeque<u64>,
    },
}

pub(super) struct Mender {
    rules: Arc<Rules>,
    prefix: String,
    state: State,
    next: Box<dyn MemberSink>,
}

impl Mender {
    pub fn new(rules: Arc<Rules>, archive: Archive, next: Box<dyn MemberSink>) -> Self {
        Self { rules, prefix: archive.path_prefix(), state: State::Passing, next }
    }

    /// Takes what belongs to the header from `input`, and sends the new header once it is whole.
    fn take_header(&mut self, input: &mut &[u8]) -> Result<()> {
        let State::Header { member, file, bytes } = &mut self.state else { return Ok(()) };
        let Rules { block_size, blocks_per_segment, .. } = *self.rules;
        let mut fill_to = |bytes: &mut Vec<u8>, length: usize| {
            let wanted = length.saturating_sub(bytes.len()).min(input.len());
            bytes.extend_from_slice(input.split_off(..wanted).unwrap_or_default());
            bytes.len() >= length
        };
        let unusable = |cause| cannot_mend(&self.prefix, member, cause);
        let malformed = |cause: pgbase_format::Error| unusable(cause.to_string());
        if !fill_to(bytes, IncrementalHeader::PREFIX_SIZE) {
            return Ok(());
        }
        let size = IncrementalHeader::size_from_prefix(bytes, block_size, blocks_per_segment);
        if !fill_to(bytes, size.map_err(malformed)? as usize) {
            return Ok(());
        }
        let old =
            IncrementalHeader::parse(bytes, block_size, blocks_per_segment).map_err(malformed)?;
        if old.file_size() != member.size() {
            return Err(unusable("its size does not fit its header".into()));
        }
        let stale = self.rules.stale_blocks(*file, &old).map_err(|why| unusable(why.into()))?;
        let place = |block: &u32| old.blocks().partition_point(|sent| sent < block) as u64;
        let zeros_at = stale.iter().map(|block| place(block) * u64::from(block_size)).collect();
        let mut blocks = [old.blocks(), &stale].concat();
        blocks.sort();
        let new =
            IncrementalHeader::new(blocks, old.truncation_length(), block_size, blocks_per_segment)
                .map_err(malformed)?;
        self.next.begin(&member.clone().with_size(new.file_size()))?;
        self.state = State::Blocks { passed: 0, zeros_at };
        self.next.data(&new.encode())
    }
}

fn cannot_mend(prefix: &str, member: &Member, cause: String) -> Error {
    ClientError::refused_as(
        ErrorKind::Transient,
        format_args!(
            "cannot mend \"{prefix}{}\": {cause}; take the backup again, and the file will be sent whole",
            member.path().escape_ascii()
        ),
    )
}

impl MemberSink for Mender {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let path = [self.prefix.as_bytes(), member.path()].concat();
        match RelationFile::parse_incremental(&path) {
            Some(file) if member.kind() == MemberKind::File && self.rules.was_cut_inside(file) => {
                self.state = State::Header { member: member.clone(), file, bytes: Vec::new() };
                Ok(())
            }
            _ => self.next.begin(member),
        }
    }

    fn data(&mut self, mut input: &[u8]) -> Result<()> {
        self.take_header(&mut input)?;
        if let State::Blocks { passed, zeros_at } = &mut self.state {
            let end = *passed + input.len() as u64;
            while let Some(due) = zeros_at.pop_front_if(|due| *due <= end) {
                let before = input.split_off(..(due - *passed) as usize).unwrap_or_default();
                self.next.data(before)?;
                self.next.data(&ZEROS[..self.rules.block_size as usize])?;
                *passed = due;
            }
            *passed = end;
        }
        if input.is_empty() { Ok(()) } else { self.next.data(input) }
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        match self.state {
            State::Passing => self.next.data_from(file, range),
            _ => read_range(file, range, |bytes| self.data(bytes)),
        }
    }

    fn end(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.state, State::Passing) {
            State::Header { member, .. } => {
                Err(cannot_mend(&self.prefix, &member, "it ends inside its header".into()))
            }
            _ => self.next.end(),
        }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}
