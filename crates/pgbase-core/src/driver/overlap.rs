//! Keeps a backup from being written into what it copies.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use astreamer::{Error, Result};

use crate::TargetError;

/// Fails if one of `destinations`, which need not exist, is one of `sources` or lies below it.
pub(super) fn refuse(destinations: &[PathBuf], sources: &[PathBuf]) -> Result<()> {
    // By inode, which sees through a second mount of the source.
    let identity = |path: &Path| path.metadata().ok().map(|status| (status.dev(), status.ino()));
    for source in sources {
        let Some(wanted) = identity(source) else { continue };
        for path in destinations {
            if resolve(path)?.ancestors().any(|above| identity(above) == Some(wanted)) {
                let (path, inside) = (path.clone(), source.clone());
                return Err(TargetError::InsideSource { path, inside }.into());
            }
        }
    }
    Ok(())
}

/// Where `path` would be once it was created.
fn resolve(path: &Path) -> Result<PathBuf> {
    let absolute =
        std::path::absolute(path).map_err(|cause| Error::file("resolve", path, cause))?;
    let mut resolved = PathBuf::new();
    for component in absolute.components() {
        match component {
            Component::ParentDir => _ = resolved.pop(),
            component => resolved.push(component),
        }
        resolved = resolved.canonicalize().unwrap_or(resolved);
    }
    Ok(resolved)
}
