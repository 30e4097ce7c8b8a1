//! Skipping a test aloud.

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;

/// Says that the running test is skipped, and why. The caller then returns.
///
/// # Panics
/// When `CI` is set, where nothing may be skipped.
#[track_caller]
pub fn skip(reason: impl Display) {
    let in_ci = std::env::var_os("CI").is_some_and(|value| !value.is_empty());
    assert!(!in_ci, "CI is set, so this cannot be skipped: {reason}");
    skip_unsupported(reason);
}

/// Does as [`skip`], but passes in CI too. It is only for what cannot be installed, such as an
/// instruction set that the CPU lacks.
pub fn skip_unsupported(reason: impl Display) {
    let thread = std::thread::current();
    announce(format_args!("SKIPPED {}: {reason}", thread.name().unwrap_or("a test")));
}

/// Finds a program, or [`skip`]s, naming the package that has it.
#[track_caller]
pub fn require_program(name: &str, package: &str) -> Option<PathBuf> {
    let found = crate::find_program(name);
    if found.is_none() {
        skip(format_args!("{name} was not found; install the package {package}"));
    }
    found
}

/// Writes a line past the test harness, which captures only the printing macros.
pub(crate) fn announce(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
}
