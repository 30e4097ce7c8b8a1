//! Stores a backup's manifest, and reads from it where the backup ends.

use std::sync::Arc;

use astreamer::{ByteSink, Detached, Tee};
use pgbase_core::{CancelToken, Error, ErrorKind, Result, names};
use pgbase_format::manifest::{self, Summary};

use super::objects::Objects;

pub(super) type PendingSummary = Detached<Result<Summary>>;

/// A sink for a manifest of `size` bytes, and what it will turn out to say.
pub(super) fn begin(
    objects: &Arc<Objects>,
    size: u64,
    cancel: &CancelToken,
) -> Result<(Box<dyn ByteSink>, PendingSummary)> {
    let stored: Box<dyn ByteSink> = objects.create_hashed(names::MANIFEST, size)?;
    #[cfg(feature = "age")]
    let stored: Box<dyn ByteSink> = if objects.repository.settings().is_encrypted() {
        let outline = objects.create_hashed(names::MANIFEST_OUTLINE, size)?;
        let outline: Box<dyn ByteSink> = Box::new(pgbase_age::Outline::new(outline, cancel)?);
        Box::new(Tee::new(outline, stored))
    } else {
        stored
    };
    // The parser pulls its input, so it has a thread.
    let (pipe, mut reader) = astreamer::pipe(cancel);
    let summary = Detached::spawn("pgbase-manifest", move || {
        let summary = manifest::read(&mut reader, |_| Ok::<_, pgbase_format::Error>(()));
        // The writer is not to fail with a broken pipe, which would hide the cause.
        let _ = std::io::copy(&mut reader, &mut std::io::sink());
        summary.map_err(|cause| Error::new(ErrorKind::Corrupt, cause))
    })?;
    let pipe: Box<dyn ByteSink> = Box::new(pipe);
    Ok((Box::new(Tee::new(pipe, stored)), summary))
}
