//! Running the binary, with a limit on how long it may hang.

use std::fs::{self, File};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Once};

use pgbase_testkit::{RunCommand, Scratch, clean_command, wait_until};
use signal_hook::consts::SIGHUP;

/// `pgbase` with arguments separated by spaces.
pub fn pgbase(arguments: &str) -> Command {
    let mut command = clean_command(env!("CARGO_BIN_EXE_pgbase"));
    command.env_remove("DIO_WRITER_ENGINE").args(arguments.split_whitespace());
    command
}

/// `pgbase backup` of the server on a loopback port, with a fast checkpoint.
pub fn backup(port: u16, flags: &str) -> Command {
    pgbase(&format!("backup -h 127.0.0.1 -p {port} -U postgres -c fast {flags}"))
}

pub trait Launch {
    fn launch_into(&mut self, stdout: impl Into<Stdio>) -> Running;

    fn launch(&mut self) -> Running {
        self.launch_into(Stdio::null())
    }

    /// Runs to a successful end, and returns the standard error.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        self.launch().succeeds()
    }

    /// See [`Running::fails_naming`].
    #[track_caller]
    fn fails_naming(&mut self, words: &[&str]) -> String {
        self.launch().fails_naming(words)
    }
}

impl Launch for Command {
    fn launch_into(&mut self, stdout: impl Into<Stdio>) -> Running {
        let_children_hear_hang_ups();
        let scratch = Scratch::new();
        let stderr = File::create(scratch.join("stderr")).unwrap();
        let child = self.stdout(stdout).stderr(stderr).spawn().unwrap();
        Running { child, arguments: format!("{:?}", self.get_args().collect::<Vec<_>>()), scratch }
    }
}

/// Under `nohup` a child would inherit the ignored signal. A caught one reverts to its default.
fn let_children_hear_hang_ups() {
    static CAUGHT: Once = Once::new();
    CAUGHT.call_once(|| {
        signal_hook::flag::register(SIGHUP, Arc::default()).unwrap();
    });
}

/// The binary at work. Dropping it kills it.
pub struct Running {
    pub child: Child,
    arguments: String,
    scratch: Scratch,
}

impl Running {
    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for something that must happen before the program ends.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut done: impl FnMut() -> bool) {
        wait_until(what, || done() || self.has_exited());
        assert!(done(), "{} ended before {what}:\n{}", self.arguments, self.stderr());
    }

    /// Sends a signal, by a name such as `INT`.
    pub fn signal(&self, name: &str) {
        Command::new("sh").args(["-c", &format!("kill -s {name} {}", self.child.id())]).run();
    }

    fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.scratch.join("stderr")).unwrap()).into_owned()
    }

    /// The exit status and the standard error.
    #[track_caller]
    pub fn finish(&mut self) -> (ExitStatus, String) {
        wait_until(&format!("{} ends", self.arguments), || self.has_exited());
        let stderr = self.stderr();
        assert!(!stderr.contains("panicked"), "{} panicked:\n{stderr}", self.arguments);
        (self.child.wait().unwrap(), stderr)
    }

    #[track_caller]
    pub fn succeeds(mut self) -> String {
        let (status, stderr) = self.finish();
        assert!(status.success(), "{} failed ({status}):\n{stderr}", self.arguments);
        stderr
    }

    /// Expects a failure whose message has each of `words`; see [`assert_names`].
    #[track_caller]
    pub fn fails_naming(mut self, words: &[&str]) -> String {
        let (status, stderr) = self.finish();
        assert!(!status.success(), "{} should have failed:\n{stderr}", self.arguments);
        assert_names(&stderr, words);
        stderr
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Expects each of `words` in the message, in any case; `a|b` takes either.
#[track_caller]
pub fn assert_names(message: &str, words: &[&str]) {
    let lowered = message.to_lowercase();
    for word in words {
        let named = word.to_lowercase().split('|').any(|choice| lowered.contains(choice));
        assert!(named, "{word:?} is missing from this message:\n{message}");
    }
}
