//! A stage of your own: `custom_stage CONNINFO DIRECTORY`.
//!
//! It comments out the `archive_*` settings, so that a test server started from the backup does not
//! write to production's WAL archive. The backup's manifest describes the changed files.

use std::fs::File;
use std::ops::Range;

use pgbase::astreamer::{read_range, send_bytes};
use pgbase::{Backup, Checkpoint, DirectoryTarget, Member, MemberSink, Result, ServerSource};

struct StopArchiving {
    /// A member's size comes ahead of its contents, so a file that changes is held until its end.
    held: Option<(Member, Vec<u8>)>,
    next: Box<dyn MemberSink>,
}

impl MemberSink for StopArchiving {
    fn begin(&mut self, member: &Member) -> Result<()> {
        if matches!(member.path(), b"postgresql.conf" | b"postgresql.auto.conf") {
            self.held = Some((member.clone(), Vec::new()));
            return Ok(());
        }
        self.next.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        let Some((_, text)) = &mut self.held else { return self.next.data(bytes) };
        text.extend_from_slice(bytes);
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        match self.held {
            Some(_) => read_range(file, range, |bytes| self.data(bytes)),
            None => self.next.data_from(file, range),
        }
    }

    fn end(&mut self) -> Result<()> {
        let Some((member, text)) = self.held.take() else { return self.next.end() };
        let mut edited = Vec::new();
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            if line.trim_ascii_start().starts_with(b"archive_") {
                edited.push(b'#');
            }
            edited.extend_from_slice(line);
        }
        send_bytes(&mut self.next, &member.with_size(edited.len() as u64), &edited)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [conninfo, directory] = &arguments[..] else {
        return Err("usage: custom_stage CONNINFO DIRECTORY".into());
    };
    let source = ServerSource::new(conninfo.parse()?).checkpoint(Checkpoint::Fast);
    let report = Backup::new(source, DirectoryTarget::new(directory))
        .stage(|_, next| Ok(Box::new(StopArchiving { held: None, next })))
        .run()?;
    println!("{} bytes, consistent at {}", report.bytes(), report.end_lsn());
    Ok(())
}
