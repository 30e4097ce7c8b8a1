//! Connecting, with psql as the judge of what strings, variables and files mean.

mod files;
mod hosts;
mod judge;
mod logins;
mod protocol;
mod streams;
mod strings;
#[cfg(feature = "tls")]
mod tls;
#[cfg(feature = "tls")]
mod trust;
