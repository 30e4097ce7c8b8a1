//! One suite, over every engine.

#[cfg(all(target_os = "linux", not(pgbase_portable)))]
mod batches;
mod common;
mod dropping;
#[cfg(all(target_os = "linux", not(pgbase_portable)))]
mod file_systems;
mod model;
mod positional;
#[cfg(all(target_os = "linux", not(pgbase_portable)))]
mod process;
#[cfg(all(target_os = "linux", not(pgbase_portable)))]
#[allow(unsafe_code)]
mod seccomp;
mod sequential;
#[cfg(feature = "tokio")]
mod tasks;
