//! Holds the control file back, so that it is written after all other files.

use std::io::ErrorKind;

use astreamer::{Error, Member, MemberSink, Result};

use crate::names;

/// A control file is 8 KiB in every version.
const LIMIT: u64 = 1 << 20;

pub(crate) struct HeldControlFile {
    member: Member,
    contents: Vec<u8>,
}

impl HeldControlFile {
    /// Puts `member` into `slot`, which must be empty.
    pub fn begin(slot: &mut Option<Self>, member: &Member) -> Result<()> {
        if slot.is_some() {
            return Err(Error::file("create", names::CONTROL_FILE, ErrorKind::AlreadyExists));
        }
        if member.size() > LIMIT {
            return Err(Error::file("hold back", names::CONTROL_FILE, ErrorKind::FileTooLarge));
        }
        *slot = Some(Self { member: member.clone(), contents: Vec::new() });
        Ok(())
    }

    pub fn data(&mut self, bytes: &[u8]) -> Result<()> {
        if (self.contents.len() + bytes.len()) as u64 > LIMIT {
            return Err(Error::file("hold back", names::CONTROL_FILE, ErrorKind::FileTooLarge));
        }
        self.contents.extend_from_slice(bytes);
        Ok(())
    }

    pub fn send_as(self, path: &str, sink: &mut dyn MemberSink) -> Result<()> {
        sink.begin(&self.member.with_path(path))?;
        sink.data(&self.contents)?;
        sink.end()
    }
}
