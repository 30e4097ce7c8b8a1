//! Other Unix systems: plain buffered writes, with the cache left to the kernel.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::OFlags;
pub(crate) use rustix::param::page_size;

use super::Capabilities;
use crate::job::Job;

fn linux_only() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "it needs Linux")
}

pub(crate) fn probe(_: &File) -> Capabilities {
    Capabilities { against_direct: Some("direct I/O needs Linux"), preallocate: false }
}

pub(crate) fn set_direct(_: &File, direct: bool) -> io::Result<()> {
    if direct { Err(linux_only()) } else { Ok(()) }
}

pub(crate) fn is_direct(_: OFlags) -> bool {
    false
}

pub(crate) fn preallocate(_: &File, _: Range<u64>) -> io::Result<()> {
    Err(linux_only())
}

pub(crate) fn start_write_back(_: &File, _: Range<u64>) -> io::Result<()> {
    Ok(())
}

pub(crate) fn evict(_: &File, _: Range<u64>) -> io::Result<()> {
    Ok(())
}

pub(crate) fn drop_clean_pages(_: &File, _: Range<u64>) {}

pub(crate) fn can_sync_file_system(_: &File) -> bool {
    false
}

pub(crate) fn sync_file_system(_: &File) -> io::Result<()> {
    Err(linux_only())
}

pub(crate) enum Uring {}

impl Uring {
    pub fn start(_buffers: u16) -> io::Result<Self> {
        Err(linux_only())
    }

    pub fn push(&self, _: Job) {
        match *self {}
    }

    pub fn stop(&self) {
        match *self {}
    }
}
