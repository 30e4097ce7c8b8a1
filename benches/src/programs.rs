//! Builds the programs that are timed.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use pgbase_testkit::RunCommand;

use crate::Result;

pub fn pgbase(given: Option<&Path>) -> Result<PathBuf> {
    given.map_or_else(|| build("pgbase", &["-p", "pgbase-cli"]), found)
}

pub fn contender(given: Option<&Path>) -> Result<PathBuf> {
    let package = ["-p", env!("CARGO_PKG_NAME"), "--features", "contender"];
    given.map_or_else(|| build("pgbase-contender", &package), found)
}

fn found(path: &Path) -> Result<PathBuf> {
    Ok(path.canonicalize().map_err(|error| format!("{}: {error}", path.display()))?)
}

/// Builds a release binary, and asks cargo where it went.
fn build(binary: &str, package: &[&str]) -> Result<PathBuf> {
    let messages = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
        .args(["build", "--release", "--bin", binary])
        .args(package)
        .arg("--message-format=json-render-diagnostics")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stderr(Stdio::inherit())
        .try_run()
        .map_err(|_| format!("could not build {binary}"))?;
    let executable = messages.lines().rev().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    });
    Ok(executable.ok_or(format!("cargo did not say where it put {binary}"))?)
}
