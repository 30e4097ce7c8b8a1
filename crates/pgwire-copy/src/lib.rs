#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

#[cfg(feature = "tokio")]
mod async_reader;
pub mod backup;
pub mod binary;
mod buffer;
mod decoder;
pub mod encode;
mod error;
mod event;
mod fields;
mod reader;
pub mod wal;

#[cfg(feature = "tokio")]
pub use async_reader::AsyncReader;
pub use decoder::Decoder;
pub use error::{Error, Result};
pub use event::{Chunk, CopyResponse, Event, Format};
pub use fields::Fields;
pub use reader::Reader;
