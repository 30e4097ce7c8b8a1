//! The store against a real S3 server on loopback, and through a proxy that breaks things.
//!
//! Every store here has static credentials and a loopback endpoint, and reads no environment.

mod claims;
mod downloads;
mod services;
mod storage;
mod support;
mod uploads;
