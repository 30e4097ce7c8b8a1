//! The flags that say which server to talk to, and the password prompt.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use pgbase::astreamer::Detached;
use pgbase::{CancelToken, Config, Error, PromptWhen, Result};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};

/// The longest password that a server takes.
const LINE_LIMIT: u64 = 64 << 10;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Connection")]
pub struct Args {
    /// Connection string or URI
    #[arg(short, long, value_name = "CONNSTR")]
    dbname: Option<String>,

    /// Server host or socket directory
    #[arg(short, long, value_name = "HOSTNAME")]
    host: Option<String>,

    /// Server port
    #[arg(short, long)]
    port: Option<String>,

    /// Connect as this user
    #[arg(short = 'U', long, value_name = "NAME")]
    username: Option<OsString>,

    /// Never prompt for a password
    #[arg(short = 'w', long, overrides_with = "password")]
    no_password: bool,

    /// Prompt for a password before connecting
    #[arg(short = 'W', long, overrides_with = "no_password")]
    password: bool,

    /// Give up a connection that is silent for this long without a reason, or 0 for never [default: 60]
    #[arg(long, value_name = "SECS")]
    stall_timeout: Option<u32>,
}

impl Args {
    pub fn names_a_server(&self) -> bool {
        self.dbname.is_some()
            || self.host.is_some()
            || self.port.is_some()
            || self.username.is_some()
    }

    pub fn config(&self) -> Result<Config> {
        let text = self.dbname.as_deref().unwrap_or("");
        let mut config: Config = text.parse()?;
        // Monitoring and synchronous_standby_names know a stock tool by its name.
        if let Some(tool) = crate::identity::stock_tool()
            && !text.contains("fallback_application_name")
        {
            config = config.set("fallback_application_name", tool)?;
        }
        for (keyword, value) in [("host", &self.host), ("port", &self.port)] {
            if let Some(value) = value {
                config = config.set(keyword, value)?;
            }
        }
        if let Some(user) = &self.username {
            config = config.set("user", user.as_encoded_bytes())?;
        }
        if let Some(seconds) = self.stall_timeout {
            config = config.stall_timeout(Some(Duration::from_secs(seconds.into())));
        }
        Ok(match (self.no_password, self.password) {
            (true, _) => config,
            (_, true) => config.password_prompt(PromptWhen::Always, ask_password),
            _ => config.password_prompt(PromptWhen::IfNeeded, ask_password),
        })
    }
}

/// Asks at the terminal or, as the stock tools do without one, on standard error and input.
fn ask_password(cancel: &CancelToken) -> Result<Vec<u8>> {
    let failed = |cause| Error::io("read the password", cause);
    let (input, mut output) = prompt_files().map_err(failed)?;
    let _hidden = HiddenInput::begin(&input).map_err(failed)?;
    let _ = output.write_all(b"Password: ");

    // On a thread that can be left behind, so that Ctrl-C ends the wait and the echo comes back.
    let mut reader = BufReader::new(input.take(LINE_LIMIT));
    let read = move || {
        let mut line = Vec::new();
        reader.read_until(b'\n', &mut line).map(|_| line)
    };
    let line = Detached::spawn("password", read)?.wait(cancel, None);
    let _ = output.write_all(b"\n");
    let mut line = line?.ok_or(Error::Cancelled)?.map_err(failed)?;
    while line.pop_if(|last| b"\r\n".contains(last)).is_some() {}
    Ok(line)
}

fn prompt_files() -> io::Result<(File, File)> {
    match File::options().read(true).write(true).open("/dev/tty") {
        Ok(terminal) => Ok((terminal.try_clone()?, terminal)),
        Err(_) => Ok((
            io::stdin().as_fd().try_clone_to_owned()?.into(),
            io::stderr().as_fd().try_clone_to_owned()?.into(),
        )),
    }
}

/// Keeps a terminal from showing what is typed, until it is dropped.
struct HiddenInput(File, Termios);

impl HiddenInput {
    fn begin(input: &File) -> io::Result<Option<Self>> {
        let Ok(usual) = termios::tcgetattr(input) else {
            return Ok(None);
        };
        let mut silent = usual.clone();
        silent.local_modes.remove(LocalModes::ECHO);
        let hidden = Self(input.try_clone()?, usual);
        termios::tcsetattr(input, OptionalActions::Flush, &silent)?;
        Ok(Some(hidden))
    }
}

impl Drop for HiddenInput {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(&self.0, OptionalActions::Flush, &self.1);
    }
}
