//! Wall time, CPU time and peak memory of one command.
//!
//! A child's peak memory starts at that of the process that spawned it. So a fresh copy of this
//! program, which has touched only a few MiB, launches the command and reports on it.

use std::ffi::OsStr;
use std::process::{Command, Stdio};
use std::time::Instant;

use pgbase_testkit::RunCommand;
use serde::{Deserialize, Serialize};

use crate::seccomp::Filter;
use crate::{Result, rusage};

const LAUNCH: &str = "--launch-and-measure";

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Usage {
    pub wall_seconds: f64,
    /// User and system time of the command and its children; not the server's.
    pub cpu_seconds: f64,
    /// Resident memory of its largest process; not the page cache.
    pub peak_bytes: f64,
}

/// Runs the command once. Its failure is an error that holds its standard error.
pub fn measure(command: &Command, filter: Option<Filter>) -> Result<Usage> {
    let mut launcher = Command::new(std::env::current_exe()?);
    launcher.args([LAUNCH, &serde_json::to_string(&filter)?]);
    launcher.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => launcher.env(name, value),
            None => launcher.env_remove(name),
        };
    }
    if let Some(directory) = command.get_current_dir() {
        launcher.current_dir(directory);
    }
    Ok(serde_json::from_str(&launcher.try_run()?)?)
}

/// Does the launcher's work, if this process is one.
pub fn serve_as_launcher() -> Option<Result<()>> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|first| first == LAUNCH)?;
    Some(launch(&arguments.next()?, Command::new(arguments.next()?).args(arguments)))
}

fn launch(filter: &OsStr, command: &mut Command) -> Result<()> {
    if let Some(filter) = serde_json::from_slice::<Option<Filter>>(filter.as_encoded_bytes())? {
        filter.install()?;
    }
    // pgBackRest's asynchronous workers detach, and would be counted for nobody.
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let start = Instant::now();
    let status = command.stdout(Stdio::null()).status()?;
    let wall_seconds = start.elapsed().as_secs_f64();
    if !status.success() {
        return Err(status.to_string().into());
    }
    while rustix::process::wait(rustix::process::WaitOptions::empty()).is_ok() {}
    let (cpu_seconds, peak_bytes) = rusage::of_children()?;
    println!("{}", serde_json::to_string(&Usage { wall_seconds, cpu_seconds, peak_bytes })?);
    Ok(())
}
