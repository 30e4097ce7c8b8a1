//! The sizes without which an incremental file cannot be read.

use std::path::Path;

use pgbase_core::Result;
use pgbase_format::{ControlFile, IncrementalHeader};

use super::CombineError;

/// The most blocks that a segment is taken to have until a control file says: 128 GiB at the usual
/// block size. It bounds a header at 64 MiB and a bitmap at 2 MiB.
const MAX_SEGMENT: u32 = 1 << 24;
const USUAL_BLOCK_SIZE: u32 = 8192;

#[derive(Debug, Clone, Copy)]
pub(super) struct Geometry {
    pub block_size: u32,
    pub blocks_per_segment: u32,
}

impl Geometry {
    pub fn of(control: &ControlFile) -> Self {
        Self { block_size: control.block_size(), blocks_per_segment: control.blocks_per_segment() }
    }

    /// The block size under which an incremental file that starts with `prefix` has `size` bytes.
    /// An archive's control file comes after its incremental files, too late to be asked.
    pub fn infer(prefix: &[u8], size: u64) -> Self {
        let count = prefix.get(4..).and_then(|rest| rest.first_chunk().copied());
        let count = count.map_or(0, u32::from_ne_bytes);
        let fits = |&block_size: &u32| {
            IncrementalHeader::size_from_prefix(prefix, block_size, MAX_SEGMENT)
                .is_ok_and(|header| header + u64::from(count) * u64::from(block_size) == size)
        };
        let block_size = (10..=16).map(|power| 1 << power).find(fits).unwrap_or(USUAL_BLOCK_SIZE);
        Self { block_size, blocks_per_segment: MAX_SEGMENT }
    }

    /// How much of the file at `path`, of `size` bytes and starting with `prefix`, is header.
    pub fn header_size(self, prefix: &[u8], size: u64, path: &Path) -> Result<usize> {
        IncrementalHeader::size_from_prefix(prefix, self.block_size, self.blocks_per_segment)
            .map(|header| header.min(size) as usize)
            .map_err(|cause| CombineError::invalid(path, cause))
    }

    /// Reads the header, and compares it with the file's size.
    pub fn parse_header(self, bytes: &[u8], size: u64, path: &Path) -> Result<IncrementalHeader> {
        let header = IncrementalHeader::parse(bytes, self.block_size, self.blocks_per_segment)
            .map_err(|cause| CombineError::invalid(path, cause))?;
        let expected = header.file_size();
        if expected != size {
            let problem = format!("it has {size} bytes, but its header calls for {expected}");
            return Err(CombineError::invalid(path, problem));
        }
        Ok(header)
    }
}
