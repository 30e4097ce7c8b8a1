//! Removing WAL.

use std::collections::{BTreeSet, HashSet};
use std::num::NonZeroUsize;

use pgbase_core::{CancelToken, Error, Result, workers};

use super::file::Directory;
use super::{WalFile, WalListing};
use crate::Repository;

const DELETIONS: NonZeroUsize = NonZeroUsize::new(32).unwrap();

impl Repository {
    /// Removes `files`, about oldest first, and then those of the archive's own markers in `listing`
    /// that have no more use. It needs no key, and refuses a timeline's history.
    pub fn delete_wal(
        &self,
        listing: &WalListing,
        files: &[WalFile],
        cancel: &CancelToken,
    ) -> Result<()> {
        if let Some(history) = files.iter().find(|file| file.segment().is_none()) {
            return Err(Error::other(format!(
                "{history} is a timeline's history, which must stay"
            )));
        }
        let cancel = cancel.child();
        let delete = |(): &mut (), name: String| self.storage().delete(&name, &cancel);
        let mut in_order = files.to_vec();
        in_order.sort_by_key(WalFile::segment);
        let objects = in_order.into_iter().map(|file| self.wal_object(file));
        workers::for_each(DELETIONS, &cancel, objects, || (), delete)?;
        workers::for_each(
            DELETIONS,
            &cancel,
            spent_markers(listing, files).into_iter(),
            || (),
            delete,
        )
    }
}

fn spent_markers(listing: &WalListing, deleted: &[WalFile]) -> Vec<String> {
    let deleted: HashSet<_> = deleted.iter().collect();
    let listed = listing.files().iter().chain(listing.pending()).map(|it| &it.file);
    let kept: BTreeSet<_> =
        listed.filter(|file| !deleted.contains(file)).filter_map(WalFile::wal).collect();
    let in_use: BTreeSet<_> = kept.iter().copied().map(Directory::of).collect();
    // A server may be about to write to the last directory of any timeline.
    let is_last = |directory: &Directory| {
        listing.index.range(directory..).nth(1).is_none_or(|it| it.timeline != directory.timeline)
    };
    let emptied = listing.index.difference(&in_use).filter(|directory| !is_last(directory));
    let passed = listing.batches.iter().filter(|batch| {
        let beyond = kept.range(batch.last..).find(|segment| **segment != batch.last);
        beyond.is_some_and(|segment| segment.timeline() == batch.last.timeline())
    });
    emptied.map(|it| it.index_entry()).chain(passed.map(|it| it.marker())).collect()
}
