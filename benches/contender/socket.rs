//! Jobs that read from a loopback port.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use pgwire_copy::{Event, Reader, encode};

use crate::Result;

/// The protocol's version, 3.0, and the parameters.
const STARTUP: &[u8] = b"\0\x03\0\0user\0postgres\0\0";

#[derive(clap::Args)]
pub struct CopyTo {
    /// Of a server that trusts the user postgres
    port: u16,
    statement: String,
    /// Gets the numbers of rows and of bytes
    output: PathBuf,
}

impl CopyTo {
    pub fn with_pgwire_copy(self, pause: Duration) -> Result {
        let mut reader = Reader::new(TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?);
        let mut request = [&(4 + STARTUP.len() as u32).to_be_bytes(), STARTUP].concat();
        encode::message(&mut request, b'Q', format!("{}\0", self.statement).as_bytes())?;
        reader.get_mut().write_all(&request)?;
        reader.set_pause(pause);
        let (mut rows, mut bytes) = (0, 0);
        loop {
            match reader.next_event()? {
                Event::Data(chunk) => {
                    rows += usize::from(chunk.is_last());
                    bytes += chunk.bytes().len();
                }
                Event::Error(report) => return Err(report.to_string().into()),
                // CommandComplete.
                Event::Other { tag: b'C', .. } => return self.report(rows, bytes),
                _ => {}
            }
        }
    }

    /// A runtime of one thread is its cheapest, since no message has to wake another thread.
    pub fn with_tokio_postgres(self) -> Result {
        tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
            let mut config = tokio_postgres::Config::new();
            config.hostaddr(Ipv4Addr::LOCALHOST.into()).port(self.port).user("postgres");
            let (client, connection) = config.connect(tokio_postgres::NoTls).await?;
            tokio::spawn(connection);
            let mut stream = pin!(client.copy_out(&self.statement).await?);
            let (mut rows, mut bytes) = (0, 0);
            while let Some(row) = stream.try_next().await? {
                rows += 1;
                bytes += row.len();
            }
            self.report(rows, bytes)
        })
    }

    fn report(&self, rows: usize, bytes: usize) -> Result {
        Ok(std::fs::write(&self.output, format!("{rows} {bytes}"))?)
    }
}

#[allow(unsafe_code, reason = "no crate in use has this socket option")]
fn set_low_water(socket: &TcpStream, bytes: libc::c_int) -> Result {
    let (value, length) = ((&raw const bytes).cast(), size_of_val(&bytes) as libc::socklen_t);
    // SAFETY: the socket is borrowed for the call, and the pointer and length describe one int.
    let status = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, length)
    };
    if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error().into()) }
}

pub fn read_to_end(port: u16, expected_bytes: u64, low_water: bool) -> Result {
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    if low_water {
        set_low_water(&socket, 512 << 10)?;
    }
    let (mut buffer, mut bytes) = (astreamer::ReadBuffer::new(256 << 10), 0);
    while let length @ 1.. = socket.read(&mut buffer)? {
        bytes += length as u64;
    }
    if bytes != expected_bytes {
        return Err(format!("got {bytes} bytes, not {expected_bytes}").into());
    }
    Ok(())
}
