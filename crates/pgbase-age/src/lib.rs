#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod decrypt;
mod encrypt;
mod error;
mod header;
mod identity;
mod keys;
mod layout;
mod note;
mod outline;
mod recipient;
mod storage;
mod store;

pub use error::AgeError;
pub use identity::Identity;
pub use keys::AgeKeys;
pub use outline::Outline;
pub use recipient::Recipient;
pub use storage::AgeStorage;
pub use store::AgeStore;
