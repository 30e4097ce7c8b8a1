#![doc = include_str!("../README.md")]

mod copier;
mod error;
#[cfg(test)]
mod faults;
mod kernel;
mod pairs;
mod probe;
mod sparse;
mod tally;
mod transfer;

pub use copier::Copier;
pub use error::{Error, ErrorKind, Result};
pub use probe::{Support, probe, probe_file};
pub use tally::{Method, Tally};
