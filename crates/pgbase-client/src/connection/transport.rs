//! The byte stream under a connection.

use std::io::{self, Read, Write};
use std::time::Duration;

use socket2::Socket;

use super::low_water::set_receive_low_water;

/// The longest that a read or write blocks, and so how soon a cancellation is noticed.
pub(crate) const TICK: Duration = Duration::from_millis(20);

/// A stream whose reads and writes give up with `WouldBlock` or `TimedOut` after about a [`TICK`].
pub(crate) trait Transport: Read + Write + Send {
    /// Asks that reads wait for `bytes` to gather, up to their timeout. One is the usual.
    fn gather(&mut self, bytes: usize) -> io::Result<()>;
}

impl Transport for Socket {
    fn gather(&mut self, bytes: usize) -> io::Result<()> {
        set_receive_low_water(self, bytes)
    }
}
