//! Finds the links that lead nowhere or in a circle, where a link looks like what it leads to.

use std::collections::{BTreeSet, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pgbase_core::Result;

use crate::data_dir::DataDir;
use crate::files::{FileKind, FileStatus};

/// A file that the server makes and removes over and over can be missed once, but hardly this often.
const LOOKS: usize = 3;
/// More links than any system follows in one path.
const MOST_TURNS: usize = 64;
/// Less than the longest path of any system.
const PROBE_LENGTH: usize = 1000;

pub(super) fn join(directory: &[u8], name: &[u8]) -> Box<[u8]> {
    if directory.is_empty() { name.into() } else { [directory, name].join(&b'/').into() }
}

pub(crate) fn parent(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)]
}

/// The statuses of paths that were just listed. One that stays listed, though nothing is ever there,
/// is a link that leads nowhere.
pub(super) fn statuses_of_listed(
    data_dir: &DataDir,
    paths: &[Box<[u8]>],
) -> Result<Vec<Option<FileStatus>>> {
    let mut statuses = data_dir.statuses(&Vec::from_iter(paths.iter().map(|path| &**path)))?;
    if data_dir.local_path().is_some() {
        return Ok(statuses);
    }
    let mut missed: Vec<_> = (0..paths.len()).filter(|&at| statuses[at].is_none()).collect();
    for _ in 0..LOOKS {
        let parents = BTreeSet::from_iter(missed.iter().map(|&at| parent(&paths[at])));
        let parents = Vec::from_iter(parents);
        let mut gone: HashSet<_> = missed.iter().map(|&at| &*paths[at]).collect();
        for (parent, names) in parents.iter().zip(data_dir.list(&parents)?) {
            names.iter().for_each(|name| _ = gone.remove(&*join(parent, name)));
        }
        missed.retain(|&at| !gone.contains(&*paths[at]));
        let again = data_dir.statuses(&Vec::from_iter(missed.iter().map(|&at| &*paths[at])))?;
        missed.iter().zip(again).for_each(|(&at, status)| statuses[at] = status);
        missed.retain(|&at| statuses[at].is_none());
    }
    for at in missed {
        statuses[at] = Some(FileStatus::new(FileKind::BrokenLink("it leads nowhere".into()), 0, 0));
    }
    Ok(statuses)
}

/// Whether `directory`, which holds `names`, is one of the directories above it again, be that
/// inside the data directory `home` or around it.
///
/// If so, the way from there to here can be gone over and over, until the system refuses to follow
/// more links. A real tree that repeats its names ends instead.
pub(super) fn is_loop(
    data_dir: &DataDir,
    home: &Path,
    directory: &[u8],
    names: &[Box<[u8]>],
) -> Result<bool> {
    let whole_way = join(home.as_os_str().as_bytes(), directory);
    let mut way = &*whole_way;
    for step in whole_way.split(|&byte| byte == b'/') {
        if names.iter().any(|name| **name == *step) {
            let turns = (PROBE_LENGTH.saturating_sub(directory.len()) / (way.len() + 1)).max(2);
            let probe = [directory, &[b"/", way].concat().repeat(turns.min(MOST_TURNS))].concat();
            if data_dir.status(&probe)?.is_some() {
                return Ok(true);
            }
        }
        way = way.get(step.len() + 1..).unwrap_or_default();
    }
    Ok(false)
}
