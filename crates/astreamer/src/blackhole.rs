//! The end of a chain that keeps nothing.

use std::fs::File;
use std::ops::Range;

use crate::{ByteSink, Flush, Member, MemberSink, Result};

/// Discards bytes or members. It never fails or blocks, and does not read a file that it is given.
#[derive(Debug, Clone, Copy, Default)]
pub struct Blackhole;

impl ByteSink for Blackhole {
    fn write(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn flush(&mut self, _: Flush) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl MemberSink for Blackhole {
    fn begin(&mut self, _: &Member) -> Result<()> {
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
