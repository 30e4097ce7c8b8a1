//! Settles what the flags of `pgbase backup` mean together, and refuses what makes no sense.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use pgbase::{Codec, Compression, Error, Result, ServerTarget};

use super::args::{Args, Format, Wal};
use super::values::Side;

pub enum Destination {
    Directory(PathBuf),
    Stdout,
    ClientBlackhole,
    Server(ServerTarget),
}

pub struct Plan {
    pub destination: Destination,
    pub format: Format,
    pub wal: Wal,
    pub client_compression: Option<Compression>,
    pub server_compression: Option<Compression>,
}

impl Plan {
    pub fn new(args: &Args) -> Result<Self> {
        let destination = destination(args)?;
        let on_server = matches!(destination, Destination::Server(_));
        let discarded = matches!(destination, Destination::ClientBlackhole);
        let format = args.format.unwrap_or(Format::Plain);
        let wal = args.wal_method.unwrap_or(Wal::Stream);
        let (side, compression) = match &args.compress {
            Some(flag) => (flag.side, flag.compression.clone()),
            None => (None, args.gzip.then(|| Compression::new(Codec::Gzip))),
        };
        let (client_compression, server_compression) = match side {
            Some(Side::Server) => (None, compression),
            None if on_server => (None, compression),
            _ => (compression, None),
        };

        let refusals = [
            (on_server && args.format.is_some(), "cannot specify both format and backup target"),
            (
                on_server && client_compression.is_some(),
                "client-side compression is not possible when a backup target is specified",
            ),
            (
                (on_server || discarded) && wal == Wal::Stream,
                "WAL cannot be streamed when a backup target is specified; use -X none or -X fetch",
            ),
            (
                format == Format::Plain && client_compression.is_some(),
                "only tar mode backups can be compressed",
            ),
        ];
        match refusals.into_iter().find(|refusal| refusal.0) {
            Some((_, reason)) => Err(Error::other(reason)),
            None => Ok(Self { destination, format, wal, client_compression, server_compression }),
        }
    }
}

fn destination(args: &Args) -> Result<Destination> {
    let target = args.target.as_deref().filter(|target| *target != "client");
    Ok(match (&args.pgdata, target) {
        (None, None) => {
            return Err(Error::other("must specify output directory (-D) or backup target (-t)"));
        }
        (Some(_), Some(_)) => {
            return Err(Error::other("cannot specify both output directory and backup target"));
        }
        (Some(path), None) if path.as_os_str() == "-" && args.format == Some(Format::Tar) => {
            Destination::Stdout
        }
        (Some(path), None) if path.as_os_str() == "-" => {
            return Err(Error::other("only a tar backup (-Ft) can be written to standard output"));
        }
        (Some(path), None) => Destination::Directory(path.clone()),
        (None, Some(target)) if target == "client-blackhole" => Destination::ClientBlackhole,
        (None, Some(target)) if target == "server-blackhole" => {
            Destination::Server(ServerTarget::blackhole())
        }
        (None, Some(target)) => {
            let mut parts =
                target.as_bytes().splitn(2, |&byte| byte == b':').map(OsStr::from_bytes);
            let name = parts.next().unwrap_or_default().to_string_lossy();
            Destination::Server(ServerTarget::named(name, parts.next().map(OsStr::to_owned)))
        }
    })
}
