//! Reads the WAL of a route, for what its listing cannot tell: times, transactions and names.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::OnceLock;

use jiff::Timestamp;
use pgbase_core::{CancelToken, Error, ErrorKind, Result, workers};
use pgbase_format::{Lsn, WalCheck, WalMark, WalSegment};

use super::plan::{DamagedSegment, Vanished};
use super::route::Route;
use crate::Repository;

/// The WAL that is fetched side by side, and so held in memory.
const BATCH_BYTES: u64 = 128 << 20;
const BATCH_FILES: u64 = 16;

pub(super) fn time_of(mark: &WalMark<'_>) -> Option<Timestamp> {
    Timestamp::from_microsecond(mark.time?).ok()
}

pub(super) struct Marks<'a> {
    pub repository: &'a Repository,
    pub route: &'a Route,
    pub cancel: &'a CancelToken,
}

impl Marks<'_> {
    /// Shows `visit` the records that start in `range`, in order, until it gives something.
    pub fn find<T>(
        &self,
        range: Range<Lsn>,
        mut visit: impl FnMut(&WalMark<'_>) -> Option<T>,
    ) -> Result<Option<T>> {
        let (route, size) = (self.route, self.route.next.size());
        let range = range.start..route.fork.map_or(range.end, |fork| fork.min(range.end));
        let (mut check, mut found, mut is_past) = (WalCheck::new(size, None), None, false);
        let mut index = self.index_of(range.start);
        let mut batch = 1;
        // The last record may go on in the files that follow, so a later one has to be seen.
        while index < route.files.len() && found.is_none() && !is_past {
            let end = (index + batch).min(self.index_of(range.end) + 1);
            let indexes = index..end.clamp(index + 1, route.files.len());
            for (index, bytes) in indexes.clone().zip(self.fetch(indexes.clone())?) {
                // Under one timeline's name the files are one stream, across the forks.
                check.begin_segment(WalSegment::containing(
                    route.timeline,
                    self.start_of(index),
                    size,
                ));
                check.feed_marks(&bytes, |mark| {
                    is_past |= mark.lsn >= range.end;
                    if found.is_none() && range.contains(&mark.lsn) {
                        found = visit(&mark);
                    }
                });
            }
            index = indexes.end;
            batch = (batch * 2).min((BATCH_BYTES / size.bytes()).clamp(1, BATCH_FILES) as usize);
        }
        Ok(found)
    }

    /// Shows `visit` the records of ever longer stretches, from the route's end backward, until it
    /// has said `true` of one record. Gives up after about `most_files`, and then returns `false`.
    pub fn search_backward(
        &self,
        most_files: usize,
        mut visit: impl FnMut(&WalMark<'_>) -> bool,
    ) -> Result<bool> {
        let count = self.route.files.len();
        let (mut index, mut end, mut is_done) = (count, Lsn(u64::MAX), false);
        while index > 0 && !is_done {
            if count - index >= most_files {
                return Ok(false);
            }
            index = index.saturating_sub((count - index).max(1));
            self.find(self.start_of(index)..end, |mark| {
                is_done |= visit(mark);
                None::<()>
            })?;
            end = self.start_of(index);
        }
        Ok(true)
    }

    /// Where the route's last whole record starts.
    pub fn last_record(&self) -> Result<Option<Lsn>> {
        let mut last = None;
        self.search_backward(usize::MAX, |mark| {
            last = last.max(Some(mark.lsn));
            true
        })?;
        Ok(last)
    }

    fn start_of(&self, index: usize) -> Lsn {
        self.route.files[index].segment().map_or(Lsn(0), |segment| segment.start())
    }

    /// The file that holds `lsn`, or the first after it.
    fn index_of(&self, lsn: Lsn) -> usize {
        self.route.files.partition_point(|file| file.segment().is_some_and(|it| it.end() <= lsn))
    }

    fn fetch(&self, indexes: Range<usize>) -> Result<Vec<Vec<u8>>> {
        let files = &self.route.files[indexes];
        let contents: Vec<_> = files.iter().map(|_| OnceLock::new()).collect();
        let threads = NonZeroUsize::new(files.len()).unwrap_or(NonZeroUsize::MIN);
        let cancel = self.cancel.child();
        workers::for_each(
            threads,
            &cancel,
            files.iter().zip(&contents),
            || (),
            |(), (file, slot)| {
                // A receiver replaces its snapshots, and an expiry may be running.
                let gone = || Error::new(ErrorKind::Transient, Vanished(file.to_string()));
                let blame = |cause: Error| match (cause.kind(), file.segment()) {
                    (ErrorKind::Corrupt, Some(segment)) => {
                        Error::new(ErrorKind::Corrupt, DamagedSegment { segment, cause })
                    }
                    _ => cause,
                };
                let bytes =
                    self.repository.read_served(*file, &cancel).map_err(blame)?.ok_or_else(gone)?;
                slot.get_or_init(|| bytes);
                Ok(())
            },
        )?;
        Ok(contents.into_iter().filter_map(OnceLock::into_inner).collect())
    }
}
