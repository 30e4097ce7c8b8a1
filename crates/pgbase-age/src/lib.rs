#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod decrypt;
mod encrypt;
mod error;
mod identity;
mod keys;
mod outline;
mod recipient;
mod store;

pub use error::AgeError;
pub use identity::Identity;
pub use keys::AgeKeys;
pub use recipient::Recipient;
pub use store::AgeStore;
