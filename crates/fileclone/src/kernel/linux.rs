#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use rustix::fs::{self, FallocateFlags, SeekFrom};
use rustix::io::{Result, retry_on_intr};
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};

use super::{Host, Kernel, Span};

/// The kernel's `struct file_clone_range`.
#[repr(C)]
#[derive(Clone, Copy)]
struct CloneRange {
    source: i64,
    source_offset: u64,
    length: u64,
    destination_offset: u64,
}

const FICLONERANGE: Opcode = opcode::write::<CloneRange>(0x94, 13);

/// NFS, CIFS and SMB2, whose "block size" is that of a transfer and says nothing about clones.
const NETWORK_FILE_SYSTEMS: [u32; 3] = [0x6969, 0xFF53_4D42, 0xFE53_4D42];

impl Kernel for Host {
    fn clone_unit(&self, file: &File) -> u64 {
        fs::fstatfs(file)
            .ok()
            .filter(|status| !NETWORK_FILE_SYSTEMS.contains(&(status.f_type as u32)))
            .map(|status| status.f_bsize as u64)
            .filter(|unit| unit.is_power_of_two())
            .unwrap_or(4096)
    }

    fn clone_file(&self, from: &File, to: &File) -> Result<()> {
        retry_on_intr(|| fs::ioctl_ficlone(to, from))
    }

    fn clone_range(&self, from: &File, to: &File, span: Span) -> Result<()> {
        // To the kernel, a length of 0 means "to the end of the file".
        if span.is_empty() {
            return Ok(());
        }
        let range = CloneRange {
            source: from.as_raw_fd().into(),
            source_offset: span.from,
            length: span.length,
            destination_offset: span.to,
        };
        // SAFETY: FICLONERANGE only reads a `struct file_clone_range`, whose layout `CloneRange`
        // has, and the descriptor in it is borrowed for the whole call.
        retry_on_intr(|| unsafe { ioctl(to, Setter::<FICLONERANGE, CloneRange>::new(range)) })
    }

    fn copy_range(&self, from: &File, to: &File, span: Span) -> Result<u64> {
        let length = span.length.min(1 << 30) as usize;
        let (mut source, mut destination) = (span.from, span.to);
        retry_on_intr(|| {
            fs::copy_file_range(from, Some(&mut source), to, Some(&mut destination), length)
        })
        .map(|copied| copied as u64)
    }

    fn seek_data(&self, file: &File, offset: u64) -> Result<u64> {
        fs::seek(file, SeekFrom::Data(offset))
    }

    fn seek_hole(&self, file: &File, offset: u64) -> Result<u64> {
        fs::seek(file, SeekFrom::Hole(offset))
    }

    fn punch_hole(&self, file: &File, offset: u64, length: u64) -> Result<()> {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        retry_on_intr(|| fs::fallocate(file, mode, offset, length))
    }
}
