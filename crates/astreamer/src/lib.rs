//! Composable push stages for archive streams: tar, compression, checksums, extraction.

#![forbid(unsafe_code)]

mod cancel;
mod error;
mod member;
mod sink;

pub use cancel::CancelToken;
pub use error::{Error, Result};
pub use member::{Kind, Member};
pub use sink::{ByteSink, Flush, MemberSink, read_range};
