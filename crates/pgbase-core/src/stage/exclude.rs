//! Leaves files out of a backup, but never those that a cluster needs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use astreamer::{Filter, Member, MemberKind, MemberSink, Result};
use glob::{MatchOptions, Pattern};

use crate::needed::{NEEDED_DIRECTORIES, NEEDED_FILES, NEEDED_TREES, is_needed};
use crate::{Archive, Context, StageError, names};

/// Files from deeper down, by which most mistakes show before the server makes a checkpoint.
const TYPICAL_FILES: [&str; 7] = [
    names::CONTROL_FILE,
    "global/pg_filenode.map",
    "base/1/1259",
    "base/1/1259_fsm",
    "base/1/1259_vm",
    "pg_xact/0000",
    "pg_wal/000000010000000000000001",
];

const MATCHING: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// A pattern for files to leave out of a backup. See [`Backup::exclude`](crate::Backup::exclude).
///
/// `*`, `?` and `[a-z]` match within one name, and `**` any number of directories. A pattern with
/// a `/` at its start or in its middle is matched against the path from the data directory on;
/// any other against names at every depth. One that ends in `/` matches only directories. A
/// directory goes with all that it holds.
///
/// ```
/// use pgbase_core::Exclusion;
///
/// assert!(Exclusion::new("log/*").is_ok());
/// assert!(Exclusion::new("pg_*").is_err());
/// ```
#[derive(Debug, Clone)]
pub struct Exclusion {
    text: String,
    pattern: Pattern,
    anchored: bool,
    directories_only: bool,
}

impl Exclusion {
    /// Fails if `pattern` is malformed, or is sure to match something that a cluster needs.
    pub fn new(pattern: &str) -> Result<Self, StageError> {
        let invalid = |reason| StageError::InvalidPattern { pattern: pattern.into(), reason };
        let parts: Vec<_> = pattern.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        if parts.is_empty() || parts.contains(&"..") {
            return Err(invalid("it must name something inside the data directory"));
        }
        let exclusion = Self {
            text: pattern.into(),
            pattern: Pattern::new(&parts.join("/")).map_err(|error| invalid(error.msg))?,
            anchored: pattern.trim_end_matches('/').contains('/'),
            directories_only: pattern.ends_with('/'),
        };
        let files = NEEDED_FILES.iter().chain(&TYPICAL_FILES).map(|path| (path, false));
        let directories = NEEDED_TREES.iter().chain(&NEEDED_DIRECTORIES).map(|path| (path, true));
        let hit = directories.chain(files).find(|(path, kind)| exclusion.matches(path, *kind));
        match hit {
            Some((path, _)) => Err(exclusion.refusal(path)),
            None if exclusion.anchored && NEEDED_TREES.contains(&parts[0]) => {
                Err(exclusion.refusal(&parts.join("/")))
            }
            None => Ok(exclusion),
        }
    }

    /// Whether the pattern matches `path` or a directory above it.
    fn matches(&self, path: &str, is_directory: bool) -> bool {
        let parents = path.match_indices('/').map(|(slash, _)| &path[..slash]);
        let itself = (is_directory || !self.directories_only).then_some(path);
        parents.chain(itself).any(|path| {
            let name = path.rsplit_once('/').map_or(path, |(_, name)| name);
            self.pattern.matches_with(if self.anchored { path } else { name }, MATCHING)
        })
    }

    fn refusal(&self, path: &str) -> StageError {
        StageError::ExcludesNeededFile { pattern: self.text.clone(), path: path.into() }
    }
}

/// The exclusions of one backup, each with whether it has matched.
#[derive(Debug, Clone)]
pub(crate) struct Excluder(Arc<[(Exclusion, AtomicBool)]>);

impl Excluder {
    pub fn new(exclusions: &[Exclusion]) -> Self {
        Self(exclusions.iter().map(|it| (it.clone(), AtomicBool::new(false))).collect())
    }

    pub fn stage(&self, archive: Archive, next: Box<dyn MemberSink>) -> Box<dyn MemberSink> {
        if self.0.is_empty() {
            return next;
        }
        let (excluder, prefix) = (self.clone(), archive.path_prefix());
        let keep = move |member: &Member| {
            let path = format!("{prefix}{}", String::from_utf8_lossy(member.path()));
            Ok(!excluder.drops(&path, member.kind() == MemberKind::Directory)?)
        };
        Box::new(Filter::fallible(keep, next))
    }

    pub fn warn_of_unused(&self, context: &Context) {
        for (exclusion, _) in self.0.iter().filter(|(_, used)| !used.load(Ordering::Relaxed)) {
            context.warn(format_args!(
                "the exclusion {:?} matched nothing in the data directory",
                exclusion.text
            ));
        }
    }

    pub fn drops(&self, path: &str, is_directory: bool) -> Result<bool, StageError> {
        let mut dropped = false;
        for (exclusion, used) in self.0.iter().filter(|it| it.0.matches(path, is_directory)) {
            if is_needed(path.as_bytes()) {
                return Err(exclusion.refusal(path));
            }
            used.store(true, Ordering::Relaxed);
            // It shows later which copy of the cluster this backup is of.
            dropped = path != names::OLD_LABEL;
        }
        Ok(dropped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_by_name_or_from_the_top() {
        for (pattern, path, is_directory, expected) in [
            ("*.log", "log/deep/a.log", false, true),
            ("*.log", "a.log.gz", false, false),
            ("log", "old/log/a", false, true),
            ("/log", "old/log/a", false, false),
            ("./log", "log/a", false, true),
            ("log/*", "log", true, false),
            ("log/*", "log/.hidden/a", false, true),
            ("log/*.csv", "log/deep/a.csv", false, false),
            ("log/**/*.csv", "log/deep/a.csv", false, true),
            ("log/**/*.csv", "log/a.csv", false, true),
            ("log/", "log", false, false),
            ("log/", "log", true, true),
            ("log/", "log/a", false, true),
            ("core.[0-9]*", "core.12", false, true),
            ("LOG", "log", true, false),
        ] {
            let matches = Exclusion::new(pattern).unwrap().matches(path, is_directory);
            assert_eq!(matches, expected, "{pattern} on {path}");
        }
    }

    #[test]
    fn what_a_cluster_needs_is_refused_at_once() {
        let patterns = "* ** */ pg_* *.conf base/16384 /global/ *_vm [0-9]* pg_control pg_stat";
        for pattern in patterns.split(' ') {
            let error = Exclusion::new(pattern).unwrap_err();
            assert!(matches!(error, StageError::ExcludesNeededFile { .. }), "{pattern}: {error}");
        }
        assert!(Exclusion::new("pg_stat/*").is_ok() && Exclusion::new("pg_log").is_ok());
    }

    #[test]
    fn malformed_patterns_are_refused() {
        for pattern in ["", "/", ".", "../log", "[a", "a**"] {
            let error = Exclusion::new(pattern).unwrap_err();
            assert!(matches!(error, StageError::InvalidPattern { .. }), "{pattern}: {error}");
        }
    }
}
