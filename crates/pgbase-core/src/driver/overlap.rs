//! Keeps a backup from being written into what it copies, or over it.

use std::path::PathBuf;

use astreamer::Result;

use crate::disk::lies_in;
use crate::{Target, TargetError};

/// Fails if a directory of `target`, which need not exist, is one of `sources` or lies below it. A
/// target that updates its directories would also remove a source that lies below them.
pub(super) fn refuse(target: &dyn Target, sources: &[PathBuf]) -> Result<()> {
    for path in target.directories() {
        for source in sources {
            if lies_in(&path, source)? {
                return Err(TargetError::InsideSource { path, inside: source.clone() }.into());
            }
            if target.has_existing() && lies_in(source, &path)? {
                return Err(TargetError::AroundSource { path, around: source.clone() }.into());
            }
        }
    }
    Ok(())
}
