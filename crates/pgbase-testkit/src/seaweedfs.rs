//! The SeaweedFS process behind an [`S3Server`](crate::S3Server).
//!
//! A new one holds up writes for 15 s, so the test programs of one `cargo test` share a server.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::cache::Cache;
use crate::process::ExitHook;
use crate::s3::SECRET;
use crate::server::Port;
use crate::{Certificate, S3Server, Scratch};

/// Each is given a port of our own, as the defaults would collide between test processes.
const PORT_FLAGS: [&str; 8] = [
    "s3.port",
    "s3.port.grpc",
    "master.port",
    "master.port.grpc",
    "volume.port",
    "volume.port.grpc",
    "filer.port",
    "filer.port.grpc",
];

type Ports = [Port; PORT_FLAGS.len()];

/// Finds SeaweedFS's program in `PGBASE_WEED` or in the cache, or installs it from conda-forge.
pub fn find_seaweedfs() -> Result<PathBuf, String> {
    if let Some(program) = std::env::var_os("PGBASE_WEED").filter(|path| !path.is_empty()) {
        return Ok(program.into());
    }
    let bin = Cache::open().and_then(|cache| cache.install_package("seaweedfs", 4));
    bin.map(|bin| bin.join("weed")).map_err(|why| {
        format!("SeaweedFS could not be installed ({why}); name its weed program in PGBASE_WEED")
    })
}

/// A server that this process started. Dropping it stops the server and removes its data.
#[derive(Debug)]
pub(crate) struct Weed {
    child: Child,
    _exit_hook: ExitHook,
    ports: Ports,
    scratch: Scratch,
}

/// A server for all tests of this process.
#[derive(Debug)]
pub(crate) enum Shared {
    Started(Weed),
    /// The S3 port of a server that an earlier program of this `cargo test` started.
    Found(u16),
}

impl Weed {
    /// Starts a server that ends with this process at the latest.
    pub(crate) fn start(program: &Path, tls: Option<(&Certificate, u16)>) -> Self {
        let (scratch, ports) = (Scratch::new(), PORT_FLAGS.map(|_| Port::claim()));
        let child = spawn(program, &scratch, &ports, tls);
        let script = format!("kill -s KILL \"$1\"; {}", remove_sockets(&ports));
        let exit_hook = ExitHook::new(&script, child.id().to_string());
        Self { child, _exit_hook: exit_hook, ports, scratch }
    }

    /// Finds or starts the server that ends with cargo, or without cargo starts one for this process.
    pub(crate) fn shared(program: &Path) -> Shared {
        let (Some(cargo), Ok(cache)) = (parent_cargo(), Cache::open()) else {
            return Shared::Started(Self::start(program, None));
        };
        // The file is locked for as long as the server runs, so a stale one is never believed.
        let port_file = cache.path().join(format!("seaweedfs-of-cargo-{cargo}.port"));
        let lock = File::options().create(true).append(true).open(&port_file).unwrap();
        match lock.try_lock() {
            Ok(()) => Shared::Started(Self::start_for_cargo(program, cargo, &port_file, lock)),
            Err(TryLockError::WouldBlock) => {
                Shared::Found(fs::read_to_string(&port_file).unwrap().parse().unwrap())
            }
            Err(TryLockError::Error(error)) => {
                panic!("could not lock {}: {error}", port_file.display())
            }
        }
    }

    fn start_for_cargo(program: &Path, cargo: u32, port_file: &Path, lock: File) -> Self {
        // The usual places go when this process ends, and a whole run's objects would crowd memory.
        let scratch = Scratch::inside(std::path::absolute(std::env::temp_dir()).unwrap());
        let ports = PORT_FLAGS.map(|_| Port::claim());
        fs::write(port_file, ports[0].number.to_string()).unwrap();
        let child = spawn(program, &scratch, &ports, None);
        // The server may still write a file while it dies.
        let script = format!(
            r#"kill -s KILL {}; {}; rm -f "$1"; rm -rf "$2" || {{ sleep 1; rm -rf "$2"; }}"#,
            child.id(),
            remove_sockets(&ports),
        );
        let paths = [port_file.as_os_str(), scratch.path().as_os_str()];
        let exit_hook = ExitHook::after_either([cargo, child.id()], &script, &paths, lock);
        Self { child, _exit_hook: exit_hook, ports, scratch }
    }

    /// The port on which it speaks S3.
    pub(crate) fn port(&self) -> u16 {
        self.ports[0].number
    }

    /// Panics with the server's log if it has ended.
    pub(crate) fn assert_running(&mut self) {
        if let Ok(Some(status)) = self.child.try_wait() {
            let log = fs::read_to_string(self.scratch.join("log")).unwrap_or_default();
            panic!("SeaweedFS ended ({status}):\n{log}");
        }
    }
}

impl Drop for Weed {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let _ = Command::new("/bin/sh").args(["-c", &remove_sockets(&self.ports)]).status();
    }
}

/// The id of this process's parent, if `/proc` shows that to be cargo. A shell, for one, would keep
/// a server long after the tests.
fn parent_cargo() -> Option<u32> {
    let parent = std::os::unix::process::parent_id();
    let cargo = fs::canonicalize(std::env::var_os("CARGO")?).ok()?;
    let program = fs::read_link(format!("/proc/{parent}/exe")).ok()?;
    (program == cargo).then_some(parent)
}

fn spawn(
    program: &Path,
    scratch: &Scratch,
    ports: &Ports,
    tls: Option<(&Certificate, u16)>,
) -> Child {
    let tls_flags = tls.map(|(certificate, port)| {
        [
            format!("-s3.port.https={port}"),
            format!("-s3.cert.file={}", certificate.path().display()),
            format!("-s3.key.file={}", certificate.key().display()),
        ]
    });
    let key = |id| format!(r#"{{"accessKey": "{id}", "secretKey": "{SECRET}"}}"#);
    let credentials = S3Server::KEY_IDS.map(key).join(", ");
    let identity = format!(
        r#"{{"name": "test", "credentials": [{credentials}], "actions": ["Admin", "Read", "Write", "List"]}}"#
    );
    fs::write(scratch.join("s3.json"), format!(r#"{{"identities": [{identity}]}}"#)).unwrap();
    let log = File::create(scratch.join("log")).unwrap();
    Command::new(program)
        .env_clear()
        .env("HOME", scratch.path())
        .env("TMPDIR", scratch.path())
        // A new master waits 15 s between its first volume and the next, and holds up writes.
        .env("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1")
        .current_dir(scratch.path())
        .args(["server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"])
        // One volume holds a whole run's objects, since some writes fail while another is added.
        .args(["-dir=.", "-master.peers=none", "-master.volumeSizeLimitMB=8192"])
        .args(["-volume.max=64", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"])
        .args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"])
        .args(PORT_FLAGS.iter().zip(ports).map(|(flag, port)| format!("-{flag}={}", port.number)))
        .args(tls_flags.into_iter().flatten())
        .stdin(Stdio::null())
        .stdout(log.try_clone().unwrap())
        .stderr(log)
        .spawn()
        .unwrap_or_else(|error| panic!("could not run {}: {error}", program.display()))
}

/// The server puts a socket for each gRPC port into `/tmp`, whatever it is told.
fn remove_sockets(ports: &[Port]) -> String {
    let socket = |port: &Port| format!(" /tmp/seaweedfs-*-grpc-{}.sock", port.number);
    format!("rm -f{}", ports.iter().map(socket).collect::<String>())
}
