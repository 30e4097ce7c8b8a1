//! One postmaster process, and the port that it listens on.

use std::fs::{self, OpenOptions};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::Path;
use std::process::Child;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::{Pid, Signal, kill_process};

use crate::process::ExitHook;
use crate::{Postgres, wait_until};

/// A loopback port that stays ours while the server is down.
#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) number: u16,
    /// Holding the UDP port of the same number keeps other test processes away.
    _claim: UdpSocket,
}

impl Port {
    pub(crate) fn claim() -> Self {
        // Below the range from which outgoing connections get their ports.
        const FIRST: u32 = 20_000;
        const COUNT: u32 = 12_000;
        static TRIED: AtomicU32 = AtomicU32::new(0);
        let attempt = |_| {
            let offset = std::process::id() % 120 * 100 + TRIED.fetch_add(1, Ordering::Relaxed);
            let number = (FIRST + offset % COUNT) as u16;
            let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _claim: claim })
        };
        (0..COUNT).find_map(attempt).expect("no loopback port is free")
    }
}

#[derive(Debug)]
pub(crate) struct Server {
    child: Child,
    _exit_hook: ExitHook,
}

impl Server {
    /// Starts a server and waits until it accepts connections; the error holds its log.
    ///
    /// Addresses go on the command line, so that backups of the cluster do not carry them.
    pub(crate) fn start(
        postgres: &Postgres,
        data_dir: &Path,
        port: u16,
        socket_dir: &Path,
        log_path: &Path,
    ) -> Result<Self, String> {
        let open = || OpenOptions::new().create(true).append(true).open(log_path).expect("a log");
        let child = postgres
            .server_command("postgres")
            .args(["-h", "127.0.0.1", "-p", &port.to_string(), "-k"])
            .arg(socket_dir)
            .arg("-D")
            .arg(data_dir)
            .stdout(open())
            .stderr(open())
            .spawn()
            .map_err(|error| format!("could not run postgres: {error}"))?;
        let exit_hook = ExitHook::new(r#"kill -s QUIT "$1""#, child.id().to_string());
        let mut server = Self { child, _exit_hook: exit_hook };
        wait_until("the server starts", || server.has_exited() || server.is_ready(data_dir));
        if server.has_exited() {
            let log = fs::read(log_path).unwrap_or_default();
            let log = String::from_utf8_lossy(&log);
            return Err(format!("the server did not start in {}:\n{log}", data_dir.display()));
        }
        Ok(server)
    }

    /// The lock file has the process id on its first line and the state on its eighth.
    fn is_ready(&self, data_dir: &Path) -> bool {
        let lock_file = fs::read_to_string(data_dir.join("postmaster.pid")).unwrap_or_default();
        let mut lines = lock_file.lines().map(str::trim);
        lines.next() == Some(&self.child.id().to_string())
            && matches!(lines.nth(6), Some("ready" | "standby"))
    }

    fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// `INT` asks for a fast shutdown, `QUIT` for an immediate one.
    pub(crate) fn stop(&mut self, signal: Signal) {
        if !self.has_exited() {
            let _ = kill_process(Pid::from_child(&self.child), signal);
            let _ = self.child.wait();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop(Signal::QUIT);
    }
}
