#![doc = include_str!("../README.md")]

mod archives;
mod copy;
mod data_dir;
mod error;
mod incremental;
mod listing;
mod options;
mod read;
mod server;
mod source;
mod transfer;

use astreamer::lock;
pub use error::LocalError;
pub use source::LocalSource;
