//! Running programs, waiting for them, and cleaning up after this process dies.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// How long anything may take before it counts as hung. Generous, for loaded machines.
pub(crate) const HANG_TIMEOUT: Duration = Duration::from_secs(120);

/// Runs a [`Command`] to its end.
pub trait RunCommand {
    /// Returns the standard output without its final newlines, or else the command, its exit
    /// status and all that it printed.
    fn try_run(&mut self) -> Result<String, String>;

    /// As [`try_run`](RunCommand::try_run), but panics on failure.
    #[track_caller]
    fn run(&mut self) -> String {
        match self.try_run() {
            Ok(output) => output,
            Err(failure) => panic!("{failure}"),
        }
    }
}

impl RunCommand for Command {
    fn try_run(&mut self) -> Result<String, String> {
        let output = self.output();
        let name = format!("{:?} {:?}", self.get_program(), self.get_args().collect::<Vec<_>>());
        let output = output.map_err(|error| format!("could not run {name}: {error}"))?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        if output.status.success() {
            return Ok(stdout.trim_end_matches('\n').to_owned());
        }
        let stderr = String::from_utf8_lossy(&output.stderr);
        Err(format!("{name} failed ({}):\n{stdout}{stderr}", output.status))
    }
}

/// A command that speaks English and sees none of the user's PostgreSQL or cloud settings, so that
/// it cannot be steered to a server that the test did not start.
pub fn clean_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let starts = ["PG", "AWS_", "AZURE_", "GOOGLE_", "SERVICE_ACCOUNT", "IDENTITY_", "KRB5"];
        if starts.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())) {
            command.env_remove(name);
        }
    }
    // Without credentials, a bucket's client would ask the cloud's metadata service for some.
    command.envs([
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_METADATA_ENDPOINT", "http://127.0.0.1:1"),
        ("IDENTITY_ENDPOINT", "http://127.0.0.1:1"),
        ("GCE_METADATA_HOST", "127.0.0.1:1"),
        ("GCE_METADATA_IP", "127.0.0.1:1"),
    ]);
    // Before that it would look for the user's own logins in the home directory.
    command.envs([
        ("AWS_CONFIG_FILE", "/dev/null"),
        ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/nonexistent/google.json"),
    ]);
    // With the user's own Kerberos tickets, a client would ask their KDC for more.
    command.envs([
        ("KRB5_CONFIG", "/dev/null"),
        ("KRB5CCNAME", "/nonexistent/tickets"),
        ("KRB5_CLIENT_KTNAME", "/nonexistent/keytab"),
        ("KRB5RCACHETYPE", "none"),
    ]);
    command.env("LC_ALL", "C").env("PGPASSFILE", "/nonexistent/pgpass").stdin(Stdio::null());
    command
}

/// Looks for a program on `PATH` and in the system directories that a user's `PATH` may lack.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    directories.map(|directory| directory.join(name)).find(|file| {
        file.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
    })
}

/// Runs `test` in a child process that repeats only the calling test, so that it can count all the
/// process's threads, descriptors or memory while other tests run.
#[track_caller]
pub fn in_own_process(test: impl FnOnce()) {
    const IS_CHILD: &str = "PGBASE_TEST_IS_CHILD";
    if std::env::var_os(IS_CHILD).is_some() {
        return test();
    }
    let thread = std::thread::current();
    let name = thread.name().expect("a test's thread is named after it");
    let output = Command::new(std::env::current_exe().expect("the path of this program"))
        .args(["--exact", name, "--show-output"])
        .env(IS_CHILD, "1")
        // A child that skips says so there.
        .stderr(Stdio::inherit())
        .output()
        .expect("could not run this program again");
    let report = String::from_utf8_lossy(&output.stdout);
    println!("{report}");
    let has_passed = output.status.success() && report.contains("ok. 1 passed");
    assert!(has_passed, "{name} did not pass in its own process ({})", output.status);
}

/// Polls until `done`, and panics naming `what` if two minutes pass first.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < HANG_TIMEOUT, "gave up waiting until {what}");
        let pause = start.elapsed() / 8;
        std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

/// A shell script that runs if this process ends, however it ends, before the value is dropped.
///
/// The shell reads from a pipe that only this process holds. Unlike the parent-death signal, that
/// is portable, and is not tied to the thread that spawned it.
#[derive(Debug)]
pub(crate) struct ExitHook(Child);

impl ExitHook {
    /// The script sees `argument` as `$1`.
    pub(crate) fn new(script: &str, argument: impl AsRef<OsStr>) -> Self {
        Self::spawn(&format!("read -r _\n{script}"), &[argument.as_ref()], Stdio::piped())
    }

    /// A script that outlasts this process, and runs when either of two others has ended. `held`
    /// stays open, and so keeps its lock, until the script is done.
    pub(crate) fn after_either(
        [first, second]: [u32; 2],
        script: &str,
        arguments: &[&OsStr],
        held: File,
    ) -> Self {
        let wait = format!("while kill -0 {first} && kill -0 {second}; do sleep 0.2; done");
        Self::spawn(&format!("{wait}\n{script}"), arguments, held.into())
    }

    fn spawn(script: &str, arguments: &[&OsStr], input: Stdio) -> Self {
        let shell = Command::new("/bin/sh")
            .args(["-c", script, "pgbase-testkit-cleanup"])
            .args(arguments)
            .current_dir("/")
            .stdin(input)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Out of reach of Ctrl-C and of a runner that kills the test's process group.
            .process_group(0)
            .spawn();
        Self(shell.expect("could not start /bin/sh"))
    }
}

impl Drop for ExitHook {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Scratch;

    #[test]
    fn a_lock_is_kept_until_a_watched_process_ends_and_the_script_has_run() {
        let scratch = Scratch::new();
        let (path, trace) = (scratch.join("lock"), scratch.join("trace"));
        let held = File::create(&path).unwrap();
        held.lock().unwrap();
        let mut watched = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let processes = [watched.id(), std::process::id()];
        let _hook = ExitHook::after_either(processes, r#": >"$1""#, &[trace.as_os_str()], held);

        let is_free = || File::open(&path).unwrap().try_lock().is_ok();
        let is_early = is_free() || trace.exists();
        // This closes its input first.
        watched.wait().unwrap();
        assert!(!is_early);
        wait_until("the lock is free", is_free);
        assert!(trace.exists());
    }
}
