//! Decides where a stream starts, so that it skips nothing and repeats enough to be recognised.

use std::collections::{BTreeSet, VecDeque};
use std::{fs, io};

use pgbase_core::{Error, Result};
use pgbase_format::{Lsn, WalSegment, WalSegmentSize};

use super::claim::{SegmentFile, WalDirectory};
use super::stored::StoredFile;
use crate::wal::receive::session::require_timeline;
use crate::wal::stream::{OVERLAP_BYTES, Position};
use crate::{WalDirectoryError, WalResume, WalServer, WalStart};

/// Reads the end of the directory's WAL, if it has any. Fails if that is of another cluster, or on a
/// timeline that the server did not pass through.
pub(super) fn find(
    directory: &mut WalDirectory,
    server: &WalServer<'_>,
) -> Result<Option<WalResume>> {
    let segments = list(directory, server.segment_size())?;
    // By timeline first: an abandoned one can reach further than its successor.
    let Some(&(mut last)) = segments.last() else { return Ok(None) };
    let tail = TailReader { directory, server };
    let end = tail.identify(&segments, last)?;
    require_timeline(server.server, last.timeline())?;

    let fork = server.fork_from(last.timeline());
    if let Some(fork @ Position { timeline, lsn }) = fork {
        if lsn < end {
            directory.context.warn(format_args!(
                "the server left timeline {} at {lsn}, but WAL up to {end} was received on it; \
                 keeping that, and going on with timeline {timeline}",
                last.timeline()
            ));
        }
        if lsn <= last.start() {
            last = segment_before(last, lsn).unwrap_or(last);
        }
        if !segments.contains(&last) {
            return Ok(Some(WalResume::afresh(fork, last.size())));
        }
    }
    let may_pass_last = fork.is_none_or(|fork| fork.lsn >= last.end());
    let plan = tail.walk_back(last, may_pass_last)?;
    directory.sync_names()?;
    Ok(Some(plan))
}

fn list(directory: &WalDirectory, size: WalSegmentSize) -> Result<BTreeSet<WalSegment>> {
    let parse = |entry: io::Result<fs::DirEntry>| {
        let name = entry.map(|entry| entry.file_name());
        name.map(|name| Some(SegmentFile::parse(name.to_str()?, size)?.segment)).transpose()
    };
    let segments = fs::read_dir(directory.path()).and_then(|all| all.filter_map(parse).collect());
    segments.map_err(|cause| Error::file("read directory", directory.path(), cause))
}

/// The segment, of the same timeline as `like`, that holds the byte before `lsn`.
fn segment_before(like: WalSegment, lsn: Lsn) -> Option<WalSegment> {
    Some(WalSegment::containing(like.timeline(), Lsn(lsn.0.checked_sub(1)?), like.size()))
}

/// Reads the directory's last segments.
struct TailReader<'a> {
    directory: &'a WalDirectory,
    server: &'a WalServer<'a>,
}

impl TailReader<'_> {
    /// The best file of `segment`. Fails if it is of another cluster than the server.
    fn read(&self, segment: WalSegment) -> Result<Option<StoredFile>> {
        self.server.cancel_token().check()?;
        let Some(file) = StoredFile::all(self.directory, segment)?.into_iter().next() else {
            return Ok(None);
        };
        let actual = self.server.system_identifier();
        if let Some(expected) = file.system_identifier().filter(|owner| *owner != actual) {
            let path = self.directory.path().into();
            return Err(WalDirectoryError::OtherCluster { path, expected, actual }.into());
        }
        Ok(Some(file))
    }

    /// Makes sure that the WAL is the server's cluster's, and gives where that of `last` ends.
    fn identify(&self, segments: &BTreeSet<WalSegment>, last: WalSegment) -> Result<Lsn> {
        let mut end = last.start();
        for &segment in segments.iter().rev() {
            let Some(file) = self.read(segment)? else { continue };
            if segment == last {
                end = file.lsn_at(file.sound_end);
            }
            // A file that was only just begun does not say whose the directory is.
            if file.system_identifier().is_some() {
                break;
            }
        }
        Ok(end)
    }

    /// Goes back from `last` over files that lack WAL, and until there is enough to compare.
    fn walk_back(&self, last: WalSegment, may_pass_last: bool) -> Result<WalResume> {
        let mut starts = VecDeque::<WalStart>::new();
        let (mut evidence, mut complete_files) = (0, 0);
        let mut next_segment = Some(last);
        while let Some(segment) = next_segment
            && let Some(file) = self.read(segment)?
        {
            if file.is_complete {
                self.directory.adopt(&file.path)?;
                if segment == last && may_pass_last {
                    let next = WalSegment::containing(last.timeline(), last.end(), last.size());
                    starts.push_front(WalStart::at(next));
                }
            }
            if evidence == 0 {
                match starts.pop_front() {
                    Some(next) if file.is_complete => {
                        starts.push_front(next.after(segment, &file.bytes));
                    }
                    // Starting after this file would leave a gap, and nothing would vouch for it.
                    _ => starts.clear(),
                }
            }
            if file.is_complete && evidence >= OVERLAP_BYTES {
                break;
            }
            let (mut start, path) = (WalStart::comparing(segment), &file.path);
            if !file.is_complete && (file.name.is_whole || segment != last) {
                self.directory.context.warn(format_args!(
                    "{path:?} does not hold a whole segment, so it is asked for again"
                ));
                start = start.warn_if_removed(format!(
                    "the server no longer has the WAL that {path:?} lacks, so recovery cannot \
                     pass that file; take a new backup"
                ));
            }
            evidence += file.sound_end.min(file.unpadded);
            complete_files += usize::from(file.is_complete);
            starts.push_front(start);
            if file.is_complete && (evidence >= OVERLAP_BYTES || complete_files > 1) {
                break;
            }
            next_segment = segment_before(segment, segment.start());
        }
        // There is none if the file was removed after it was listed.
        let latest = starts.pop_back().unwrap_or_else(|| WalStart::at(last));
        Ok(WalResume::new(starts, latest))
    }
}
