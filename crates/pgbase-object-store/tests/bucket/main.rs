//! The store against a real S3 server and Azurite on loopback, and through a proxy that breaks things.
//!
//! Every store here has static credentials and a loopback endpoint, and reads no environment.

mod authority;
mod azure;
mod checksums;
mod claims;
mod conditions;
mod downloads;
mod leftovers;
mod services;
mod spooling;
mod storage;
mod support;
mod uploads;
