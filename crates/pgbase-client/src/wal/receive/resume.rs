//! Reads what earlier runs left in the directory.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use astreamer::{Codec, Collect};
use pgbase_core::{CancelToken, Context, Error, Result};
use pgbase_format::WalSegment;

use super::WalDirectoryError;
use super::directory::{SegmentFile, WalDirectory};
use super::session::Cluster;
use crate::wal::follow::Position;

/// What can be read of a segment's file.
pub(super) struct Contents {
    pub bytes: Vec<u8>,
    /// Whether that is a whole segment, and all that the file holds.
    pub is_whole: bool,
}

/// Reads no more than a segment, and keeps what comes before any damage.
pub(super) fn read(path: &Path, codec: Option<Codec>, segment: WalSegment) -> Result<Contents> {
    let size = segment.size().bytes() as usize;
    let file = File::open(path).map_err(|cause| Error::file("open", path, cause))?;
    let Some(codec) = codec else {
        let mut bytes = Vec::with_capacity(size + 1);
        let read = file.take(size as u64 + 1).read_to_end(&mut bytes);
        let is_whole = read.map_err(|cause| Error::file("read", path, cause))? == size;
        bytes.truncate(size);
        return Ok(Contents { bytes, is_whole });
    };
    let (sink, collected) = Collect::new(size);
    let mut chain = astreamer::decompress(codec, Box::new(sink))?;
    let outcome = astreamer::pump(file, &mut *chain, &CancelToken::new());
    let outcome = outcome.and_then(|_| chain.finish());
    if let Err(Error::Io { cause, .. }) = outcome {
        return Err(Error::file("read", path, cause));
    }
    let bytes = collected.take();
    Ok(Contents { is_whole: outcome.is_ok() && bytes.len() == size, bytes })
}

/// Where the directory's WAL ends, if it has any. Fails if that WAL is not `cluster`'s.
pub(super) fn find_end(
    directory: &mut WalDirectory,
    cluster: &Cluster,
    context: &Context,
) -> Result<Option<Position>> {
    let parse = |entry: io::Result<fs::DirEntry>| {
        let name = entry.map(|entry| entry.file_name());
        name.map(|name| SegmentFile::parse(name.to_str()?, cluster.segment_size)).transpose()
    };
    let files = fs::read_dir(directory.path()).and_then(|all| all.filter_map(parse).collect());
    let mut files: Vec<_> =
        files.map_err(|cause| Error::file("read directory", directory.path(), cause))?;
    // By timeline first: an abandoned one can reach further than its successor.
    files.sort_unstable_by_key(|file| (file.segment, file.is_whole));

    let mut end = None;
    for file @ SegmentFile { segment, codec, is_whole } in files.into_iter().rev() {
        context.cancel_token().check()?;
        let path = directory.join(file);
        let contents = read(&path, codec, segment)?;
        let owner = system_identifier(&contents.bytes);
        if let Some(expected) = owner.filter(|owner| *owner != cluster.system_identifier) {
            let (path, found) = (directory.path().into(), cluster.system_identifier);
            return Err(WalDirectoryError::OtherCluster { path, expected, actual: found }.into());
        }
        if end.is_none() && is_whole && !contents.is_whole {
            context.warn(format_args!("{path:?} does not hold a whole segment, skipping it"));
            continue;
        }
        if end.is_none() {
            directory.adopt(&path)?;
            let lsn = if is_whole { segment.end() } else { segment.start() };
            end = Some(Position { timeline: segment.timeline(), lsn });
        }
        // A file that was only just begun does not say whose the directory is.
        if owner.is_some() || is_whole {
            break;
        }
    }
    directory.sync_names()?;
    Ok(end)
}

/// The cluster that a segment's first page names, if the page starts with such a header.
fn system_identifier(segment: &[u8]) -> Option<u64> {
    let field = |offset: usize| segment.get(offset..)?.first_chunk().copied();
    let identifier = u64::from_ne_bytes(field(24)?);
    let segment_size = u32::from_ne_bytes(*segment.get(32..)?.first_chunk()?);
    let address = u64::from_ne_bytes(field(8)?);
    let is_header = pgbase_format::WalSegmentSize::new(segment_size.into())
        .is_ok_and(|size| address.is_multiple_of(size.bytes()));
    is_header.then_some(identifier)
}
