//! Keeps the destinations of a run apart from one another, and out of other backups.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use astreamer::Result;

use super::absolute;
use super::occupant::Occupant;
use crate::{TargetError, names, resolve_path};

/// One of the ways to know a directory again.
#[derive(Debug, PartialEq, Eq, Hash)]
enum Identity {
    /// With links followed. This also serves for a directory that does not exist yet.
    Path(PathBuf),
    /// The device and the inode, which see through a second mount.
    Inode(u64, u64),
}

fn identities(resolved: &Path) -> impl Iterator<Item = Identity> + use<> {
    let inode = resolved.metadata().ok().map(|status| Identity::Inode(status.dev(), status.ino()));
    inode.into_iter().chain([Identity::Path(resolved.into())])
}

/// The destinations of one run so far.
#[derive(Debug, Default)]
pub(super) struct Places {
    destinations: HashMap<Identity, PathBuf>,
    /// The directories above the destinations, each with one destination below it.
    ancestors: HashMap<Identity, PathBuf>,
    /// The directories that are known to hold no backup.
    searched: HashSet<PathBuf>,
}

impl Places {
    /// Checks `path`, which need not exist, and adds it.
    pub fn admit(&mut self, path: &Path) -> Result<()> {
        self.check(path)?;
        self.add(path)
    }

    /// Fails unless `path` can be one more destination. What it holds itself is not looked at.
    pub fn check(&mut self, path: &Path) -> Result<()> {
        refuse_url(path)?;
        let resolved = resolve_path(path)?;
        for identity in identities(&resolved) {
            if self.destinations.contains_key(&identity) {
                return Err(TargetError::SharedDestination { path: path.into() }.into());
            }
            if let Some(inner) = self.ancestors.get(&identity) {
                let (path, inside) = (inner.clone(), path.into());
                return Err(TargetError::NestedDestination { path, inside }.into());
            }
        }
        for identity in resolved.ancestors().skip(1).flat_map(identities) {
            if let Some(outer) = self.destinations.get(&identity) {
                let (path, inside) = (path.into(), outer.clone());
                return Err(TargetError::NestedDestination { path, inside }.into());
            }
        }
        for directory in directories_above(path)? {
            if self.searched.insert(directory.clone())
                && let Some(occupant) = Occupant::of(&directory)
            {
                return Err(occupant.refusal(path).into());
            }
        }
        Ok(())
    }

    /// Adds `path` without a check.
    pub fn add(&mut self, path: &Path) -> Result<()> {
        let resolved = resolve_path(path)?;
        self.destinations.extend(identities(&resolved).map(|identity| (identity, path.into())));
        let above = resolved.ancestors().skip(1).flat_map(identities);
        self.ancestors.extend(above.map(|identity| (identity, path.into())));
        Ok(())
    }
}

pub(super) fn refuse_url(path: &Path) -> Result<(), TargetError> {
    match names::url_start(path) {
        Some(start) => Err(TargetError::Url { start: start.into() }),
        None => Ok(()),
    }
}

/// The directories that `path` lies in, and those from which it is reached through a link: a backup
/// takes in all that is behind its links.
pub(super) fn directories_above(path: &Path) -> Result<Vec<PathBuf>> {
    let mut directories: Vec<PathBuf> =
        resolve_path(path)?.ancestors().skip(1).map(PathBuf::from).collect();
    for step in absolute(path)?.ancestors() {
        // What a `..` leads out of is not on the way.
        let (Some(parent), Some(Component::Normal(_))) =
            (step.parent(), step.components().next_back())
        else {
            break;
        };
        if step.is_symlink() {
            directories.extend(resolve_path(parent)?.ancestors().map(PathBuf::from));
        }
    }
    Ok(directories)
}
