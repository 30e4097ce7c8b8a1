//! Decides where a stream starts, so that it skips nothing and repeats enough to be recognised.

use std::collections::{BTreeSet, VecDeque};
use std::path::PathBuf;
use std::{fs, io};

use pgbase_core::{Context, Error, Result};
use pgbase_format::{Lsn, WalSegment, WalSegmentSize};

use super::WalDirectoryError;
use super::directory::{SegmentFile, WalDirectory};
use super::stored::StoredFile;
use crate::ClientError;
use crate::wal::server::Server;
use crate::wal::stream::{BoundaryCheck, OVERLAP_BYTES, Position};

/// A segment at which a stream may start.
pub(super) struct Start {
    pub position: Position,
    /// Proves continuity where the segment has no stored record to compare.
    pub boundary: Option<BoundaryCheck>,
    /// The segment's file, if it lacks WAL although later files follow or its name says it is whole.
    pub defective: Option<PathBuf>,
}

pub(super) struct ResumePlan {
    /// The starts are tried in order, oldest first, until the server still has the segment of one.
    pub starts: VecDeque<Start>,
    /// The segment boundary up to which the directory has its WAL, if it has any.
    pub stored: Option<Position>,
}

impl ResumePlan {
    /// Starts at the segment boundary `position`, in a directory that has nothing to compare.
    pub fn afresh(position: Position, server: &Server, size: WalSegmentSize) -> Self {
        let position = match server.fork_from(position.timeline) {
            Some(fork) if fork.lsn < position.lsn => {
                Position::segment_start(fork.timeline, fork.lsn, size)
            }
            _ => position,
        };
        Self { starts: [Start { position, boundary: None, defective: None }].into(), stored: None }
    }

    /// Reads the end of the directory's WAL, if it has any. Fails if that is of another cluster, or
    /// on a timeline that the server did not pass through.
    pub fn find(
        directory: &mut WalDirectory,
        server: &Server,
        size: WalSegmentSize,
        context: &Context,
    ) -> Result<Option<Self>> {
        let segments = list(directory, size)?;
        // By timeline first: an abandoned one can reach further than its successor.
        let Some(&(mut last)) = segments.last() else { return Ok(None) };
        let tail = TailReader { directory, server, context };
        let end = tail.identify(&segments, last)?;
        require_timeline(server, last.timeline())?;

        let fork = server.fork_from(last.timeline());
        if let Some(Position { timeline, lsn }) = fork {
            if lsn < end {
                context.warn(format_args!(
                    "the server left timeline {} at {lsn}, but WAL up to {end} was received on it; \
                     keeping that, and going on with timeline {timeline}",
                    last.timeline()
                ));
            }
            if lsn <= last.start() {
                last = segment_before(last, lsn).unwrap_or(last);
            }
            if !segments.contains(&last) {
                let position = Position::segment_start(timeline, lsn, size);
                return Ok(Some(Self::afresh(position, server, size)));
            }
        }
        let may_pass_last = fork.is_none_or(|fork| fork.lsn >= last.end());
        let plan = tail.walk_back(last, may_pass_last)?;
        directory.sync_names()?;
        Ok(Some(plan))
    }
}

/// Fails unless `timeline` is the server's or leads to it.
pub(super) fn require_timeline(server: &Server, timeline: u32) -> Result<()> {
    if timeline == server.end.timeline || server.fork_from(timeline).is_some() {
        return Ok(());
    }
    Err(ClientError::refused(format_args!(
        "the WAL received so far is on timeline {timeline}, which is not in the history of the \
         server's timeline {}",
        server.end.timeline
    )))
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
    server: &'a Server,
    context: &'a Context,
}

impl TailReader<'_> {
    /// The best file of `segment`. Fails if it is of another cluster than the server.
    fn read(&self, segment: WalSegment) -> Result<Option<StoredFile>> {
        self.context.cancel_token().check()?;
        let Some(file) = StoredFile::all(self.directory, segment)?.into_iter().next() else {
            return Ok(None);
        };
        let actual = self.server.system_identifier;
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
    fn walk_back(&self, last: WalSegment, may_pass_last: bool) -> Result<ResumePlan> {
        let position = |lsn| Position { timeline: last.timeline(), lsn };
        let mut starts = VecDeque::<Start>::new();
        let (mut stored, mut evidence, mut complete_files) = (last.start(), 0, 0);
        let mut next_segment = Some(last);
        while let Some(segment) = next_segment
            && let Some(file) = self.read(segment)?
        {
            if file.is_complete {
                self.directory.adopt(&file.path)?;
                if segment == last && may_pass_last {
                    stored = last.end();
                    starts.push_front(Start {
                        position: position(stored),
                        boundary: None,
                        defective: None,
                    });
                }
            }
            if evidence == 0 {
                match starts.front_mut() {
                    Some(next) if file.is_complete => {
                        next.boundary = Some(BoundaryCheck::after(segment, &file.bytes));
                    }
                    // Starting after this file would leave a gap, and nothing would vouch for it.
                    _ => {
                        starts.clear();
                        stored = segment.start();
                    }
                }
            }
            if file.is_complete && evidence >= OVERLAP_BYTES {
                break;
            }
            let is_defective = !file.is_complete && (file.name.is_whole || segment != last);
            if is_defective {
                self.context.warn(format_args!(
                    "{:?} does not hold a whole segment, so it is asked for again",
                    file.path
                ));
            }
            evidence += file.sound_end.min(file.unpadded);
            complete_files += usize::from(file.is_complete);
            let defective = is_defective.then_some(file.path);
            starts.push_front(Start {
                position: position(segment.start()),
                boundary: None,
                defective,
            });
            if file.is_complete && (evidence >= OVERLAP_BYTES || complete_files > 1) {
                break;
            }
            next_segment = segment_before(segment, segment.start());
        }
        if starts.is_empty() {
            // The file was removed after it was listed.
            starts.push_front(Start {
                position: position(stored),
                boundary: None,
                defective: None,
            });
        }
        Ok(ResumePlan { starts, stored: Some(position(stored)) })
    }
}
