//! Wall time, CPU time and peak memory of one command.
//!
//! A child's peak memory starts at that of the process that spawned it. So a fresh copy of this
//! program, which has touched only a few MiB, launches the command and reports on it.

use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use pgbase_testkit::Run;

use crate::{Result, rusage};

const LAUNCH: &str = "--launch-and-measure";

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub wall_seconds: f64,
    /// User and system time of the command and its children; not the server's.
    pub cpu_seconds: f64,
    /// Resident memory of its largest process; not the page cache.
    pub peak_bytes: f64,
}

/// Runs the command once. Its failure is an error that holds its standard error.
pub fn measure(command: &Command) -> Result<Sample> {
    let mut launcher = Command::new(std::env::current_exe()?);
    launcher.arg(LAUNCH).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => launcher.env(name, value),
            None => launcher.env_remove(name),
        };
    }
    if let Some(directory) = command.get_current_dir() {
        launcher.current_dir(directory);
    }
    let report = launcher.try_run()?;
    match report.split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>()?[..] {
        [wall_seconds, cpu_seconds, peak_bytes] => {
            Ok(Sample { wall_seconds, cpu_seconds, peak_bytes })
        }
        _ => Err(format!("the launcher said {report:?}").into()),
    }
}

/// Does the launcher's work, if this process is one.
pub fn serve_as_launcher() -> Option<Result<ExitCode>> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|first| first == LAUNCH)?;
    Some(launch(Command::new(arguments.next()?).args(arguments)))
}

fn launch(command: &mut Command) -> Result<ExitCode> {
    let start = Instant::now();
    let status = command.stdout(Stdio::null()).status()?;
    let wall_seconds = start.elapsed().as_secs_f64();
    if !status.success() {
        return Err(status.to_string().into());
    }
    let (cpu_seconds, peak_bytes) = rusage::of_children()?;
    println!("{wall_seconds} {cpu_seconds} {peak_bytes}");
    Ok(ExitCode::SUCCESS)
}
