//! A target that keeps nothing.

use std::path::PathBuf;

use astreamer::{Blackhole, ByteSink, MemberSink, Result};

use super::{BackupFormat, Target};
use crate::{Archive, BackupInfo, Context, Receipt};

/// Discards every member. The stages and checks run as usual, so this tests a source and shows its
/// speed without the disk.
#[derive(Debug, Clone, Copy, Default)]
pub struct BlackholeTarget;

impl Target for BlackholeTarget {
    fn format(&self) -> BackupFormat {
        BackupFormat::Plain
    }

    fn prepare(&mut self, _: &Context) -> Result<()> {
        Ok(())
    }

    fn begin(&mut self, _: &BackupInfo) -> Result<()> {
        Ok(())
    }

    fn members(&self, _: Archive) -> Result<Box<dyn MemberSink>> {
        Ok(Box::new(Blackhole))
    }

    fn more_members(&self, archive: Archive) -> Result<Option<Box<dyn MemberSink>>> {
        self.members(archive).map(Some)
    }

    fn directories(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    fn manifest(&self, _: u64) -> Result<Box<dyn ByteSink>> {
        Ok(Box::new(Blackhole))
    }

    fn commit(&mut self) -> Result<Receipt> {
        Ok(Receipt::not_durable())
    }

    fn abort(&mut self) -> Result<()> {
        Ok(())
    }

    fn keeps_data(&self) -> bool {
        false
    }
}
