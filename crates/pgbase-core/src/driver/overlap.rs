//! Keeps a backup from being written into what it copies.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use astreamer::Result;

use crate::{TargetError, resolve_path};

/// Fails if one of `destinations`, which need not exist, is one of `sources` or lies below it.
pub(super) fn refuse(destinations: &[PathBuf], sources: &[PathBuf]) -> Result<()> {
    // By inode, which sees through a second mount of the source.
    let identity = |path: &Path| path.metadata().ok().map(|status| (status.dev(), status.ino()));
    for source in sources {
        let Some(wanted) = identity(source) else { continue };
        for path in destinations {
            if resolve_path(path)?.ancestors().any(|above| identity(above) == Some(wanted)) {
                let (path, inside) = (path.clone(), source.clone());
                return Err(TargetError::InsideSource { path, inside }.into());
            }
        }
    }
    Ok(())
}
