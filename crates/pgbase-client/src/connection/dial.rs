//! Finds the server and opens a socket to it.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;
use std::{fmt, io};

use pgbase_core::{CancelToken, Error, Result};
use socket2::{SockAddr, Socket, Type};

use super::transport::TICK;
use crate::{ClientError, Config};

/// Where Debian and Red Hat put the socket, and where a build from source does.
const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

#[derive(Debug, Clone)]
pub(super) enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => {
                write!(f, "the server at {}, port {}", address.ip(), address.port())
            }
            Self::Unix(path) => write!(f, "the server on socket {path:?}"),
        }
    }
}

/// The addresses to try, in order. Never empty.
pub(super) fn resolve(config: &Config, cancel: &CancelToken) -> Result<Vec<Address>> {
    let port = config.number("port")?.unwrap_or(5432_u16);
    let socket_in = |directory: &str| Path::new(directory).join(format!(".s.PGSQL.{port}"));
    match config.get("hostaddr").or_else(|| config.get("host")) {
        None => {
            let found = SOCKET_DIRECTORIES.map(socket_in).into_iter().find(|path| path.exists());
            Ok(vec![Address::Unix(found.unwrap_or_else(|| socket_in(SOCKET_DIRECTORIES[0])))])
        }
        Some(directory) if directory.starts_with('/') => {
            Ok(vec![Address::Unix(socket_in(&directory))])
        }
        Some(host) => {
            let address = format!("host {host:?}");
            let found = interruptible(cancel, None, move || (host, port).to_socket_addrs())?;
            let found = found.and_then(|found| match found.map(Address::Tcp).collect::<Vec<_>>() {
                addresses if addresses.is_empty() => Err(io::ErrorKind::AddrNotAvailable.into()),
                addresses => Ok(addresses),
            });
            Ok(found.map_err(|cause| ClientError::Connect { address, cause })?)
        }
    }
}

pub(super) fn dial(
    address: &Address,
    deadline: Option<Instant>,
    cancel: &CancelToken,
) -> Result<Socket> {
    let target = address.clone();
    let socket = interruptible(cancel, deadline, move || open(&target))?;
    Ok(socket.map_err(|cause| ClientError::Connect { address: address.to_string(), cause })?)
}

fn open(address: &Address) -> io::Result<Socket> {
    let target = match address {
        Address::Tcp(address) => SockAddr::from(*address),
        Address::Unix(path) => SockAddr::unix(path)?,
    };
    let socket = Socket::new(target.domain(), Type::STREAM, None)?;
    socket.connect(&target)?;
    if let Address::Tcp(_) = address {
        socket.set_tcp_nodelay(true)?;
        socket.set_keepalive(true)?;
    }
    socket.set_read_timeout(Some(TICK))?;
    socket.set_write_timeout(Some(TICK))?;
    Ok(socket)
}

/// Runs a system call that cannot be interrupted on a thread that can be left behind.
fn interruptible<T: Send + 'static>(
    cancel: &CancelToken,
    deadline: Option<Instant>,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<io::Result<T>> {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().name("pgbase-dial".into());
    thread
        .spawn(move || drop(sender.send(call())))
        .map_err(|cause| Error::io("start a thread", cause))?;
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        match receiver.recv_timeout(TICK) {
            Ok(outcome) => return Ok(outcome),
            Err(RecvTimeoutError::Timeout) => cancel.check()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Ok(Err(io::Error::other("the call panicked")));
            }
        }
    }
    Ok(Err(io::ErrorKind::TimedOut.into()))
}
