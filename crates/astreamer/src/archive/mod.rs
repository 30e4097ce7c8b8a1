//! The tar format, in both directions.

mod decode;
mod encode;
mod number;
mod parser;
mod pax;
mod writer;

pub use parser::TarParser;
pub use writer::TarWriter;

const BLOCK: usize = 512;

/// The most that one PAX or GNU long-name record may hold.
const MAX_EXTENSION: usize = 1 << 20;

/// How many bytes fill up the last block of `size` bytes of contents.
fn padding(size: u64) -> usize {
    (size.wrapping_neg() % BLOCK as u64) as usize
}
