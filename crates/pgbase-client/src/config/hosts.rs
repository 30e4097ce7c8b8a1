//! The list of servers that `host`, `hostaddr` and `port` describe.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::{Values, invalid};
use crate::ClientError;

const DEFAULT_PORT: u16 = 5432;
const MAX_HOSTS: usize = 1024;

/// Where Debian and Red Hat put the socket, and where a build from source does.
const SOCKET_DIRECTORIES: [&str; 3] = ["/var/run/postgresql", "/run/postgresql", "/tmp"];

/// One entry of the host list, as a [connector](super::Config::connector) gets it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    /// `host`, which names the server for TLS and in the password file. It may be empty.
    name: String,
    /// `hostaddr`, or empty.
    address: String,
    port: u16,
}

impl Endpoint {
    /// What to dial: `hostaddr` if it was given, or else `host`, which may be a socket directory,
    /// or else `localhost`.
    pub fn host(&self) -> &str {
        [&self.address, &self.name]
            .into_iter()
            .find(|it| !it.is_empty())
            .map_or("localhost", |it| it)
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The name that the server's certificate should have: `host`, unless that is a directory.
    pub fn server_name(&self) -> Option<&str> {
        Some(&*self.name).filter(|name| !name.is_empty() && !name.starts_with(['/', '@']))
    }

    /// Whether it stands for a Unix socket.
    pub(crate) fn is_local(&self) -> bool {
        self.address.is_empty() && self.server_name().is_none()
    }

    /// The socket of a local endpoint. A leading `@` marks the abstract namespace.
    pub(crate) fn socket(&self) -> PathBuf {
        let socket_in = |directory| PathBuf::from(format!("{directory}/.s.PGSQL.{}", self.port));
        if !self.name.is_empty() {
            return socket_in(&*self.name);
        }
        // Only the first: anyone can put a socket in /tmp, and wait for the real server to refuse.
        let found = SOCKET_DIRECTORIES.map(socket_in).into_iter().find(|path| path.exists());
        let usual = || SOCKET_DIRECTORIES.into_iter().find(|it| Path::new(it).exists());
        found.unwrap_or_else(|| socket_in(usual().unwrap_or(SOCKET_DIRECTORIES[0])))
    }

    /// The spellings of the host that a line of the password file may have.
    pub(super) fn password_file_names(&self) -> Vec<&[u8]> {
        match &*self.name {
            "" => vec![self.host().as_bytes()],
            name if SOCKET_DIRECTORIES.contains(&name) => vec![b"localhost", name.as_bytes()],
            name => vec![name.as_bytes()],
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {:?}, port {}", self.host(), self.port)
    }
}

/// Never empty.
pub(super) fn endpoints(values: &Values) -> Result<Vec<Endpoint>, ClientError> {
    let list = |keyword| {
        let text = values.text(keyword)?;
        if text.split(',').nth(MAX_HOSTS).is_some() {
            return Err(invalid(format_args!("{keyword} is over the limit of {MAX_HOSTS} values")));
        }
        Ok::<Vec<_>, ClientError>(text.split(',').filter(|_| !text.is_empty()).collect())
    };
    let (names, addresses, ports) = (list("host")?, list("hostaddr")?, list("port")?);
    let count = if addresses.is_empty() { names.len().max(1) } else { addresses.len() };
    if !names.is_empty() && names.len() != count {
        let names = names.len();
        return Err(invalid(format_args!("cannot match {names} hosts to {count} hostaddr values")));
    }
    if ports.len() > 1 && ports.len() != count {
        return Err(invalid(format_args!("cannot match {} ports to {count} hosts", ports.len())));
    }
    let endpoint = |index: usize| {
        let address = addresses.get(index).copied().unwrap_or("");
        let unscoped = address.split_once('%').map_or(address, |(address, _)| address);
        if !address.is_empty() && unscoped.parse::<IpAddr>().is_err() {
            return Err(invalid(format_args!("hostaddr {address:?} is not a numeric address")));
        }
        let port = match ports.get(index).or(ports.first()) {
            None | Some(&"") => Some(DEFAULT_PORT),
            Some(port) => port.trim_ascii().parse().ok().filter(|&port| port != 0),
        };
        // Not quoted: in a URI whose password holds a bare `/`, this is the password's start.
        let port = port.ok_or_else(|| invalid("a port must be a number from 1 to 65535"))?;
        let name = names.get(index).copied().unwrap_or("");
        Ok(Endpoint { name: name.into(), address: address.into(), port })
    };
    (0..count).map(endpoint).collect()
}
