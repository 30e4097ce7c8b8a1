//! One suite, over every engine.

mod common;
#[cfg(target_os = "linux")]
mod file_systems;
mod model;
mod positional;
#[cfg(target_os = "linux")]
mod process;
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod seccomp;
mod sequential;
#[cfg(feature = "tokio")]
mod tasks;
