//! Closes a file with a result, which dropping it throws away.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::IntoRawFd;
use std::path::Path;

use rustix::io::Errno;

use crate::{Error, Result};

/// A network file system may report a failed write here, and not again to a later sync.
pub(crate) fn close(file: File, name: &Path) -> Result<()> {
    // SAFETY: `into_raw_fd` gives up the descriptor, so this is its only close.
    match unsafe { rustix::io::try_close(file.into_raw_fd()) } {
        Ok(()) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(Error::file("close", name, errno)),
    }
}
