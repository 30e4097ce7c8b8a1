//! `Combine` on chains that are built by hand. Those of real servers are in the command's tests.

mod chains;
mod checksums;
mod damage;
mod failures;
mod methods;
mod model;
mod support;
mod tablespaces;
