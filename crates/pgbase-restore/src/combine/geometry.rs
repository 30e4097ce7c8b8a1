//! The sizes without which an incremental file cannot be read.

use std::path::Path;

use pgbase_core::Result;
use pgbase_format::{ControlFile, IncrementalHeader};

use super::CombineError;

#[derive(Debug, Clone, Copy)]
pub(super) struct Geometry {
    pub block_size: u32,
    pub blocks_per_segment: u32,
}

impl Geometry {
    pub fn of(control: &ControlFile) -> Self {
        Self { block_size: control.block_size(), blocks_per_segment: control.blocks_per_segment() }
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
