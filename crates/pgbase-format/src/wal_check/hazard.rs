use std::fmt;

use crate::Lsn;

/// A command that ran during a backup, and that recovery from that backup would replay wrongly.
///
/// Databases are given by their OIDs, and `lsn` is where the command's record starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum WalHazard {
    /// `CREATE TABLESPACE`. Recovery links to the directory that the source used, and writes there.
    #[non_exhaustive]
    NewTablespace { lsn: Lsn },
    /// `ALTER DATABASE … SET TABLESPACE`. Recovery replaces the new directory with a copy of the
    /// old one, which may have been gone when the backup came to it.
    #[non_exhaustive]
    MovedDatabase { lsn: Lsn, database: u32 },
    /// A `CREATE DATABASE` that copies files. Recovery copies them again, as the backup found them,
    /// which may be after they were changed or dropped.
    #[non_exhaustive]
    ChangedTemplate { lsn: Lsn, database: u32, template: u32, changed: Lsn },
    /// The same command, followed by a `DROP DATABASE` that may have been removing files when the
    /// backup ended. The WAL names the dropped database only after that.
    #[non_exhaustive]
    UnfinishedDrop { lsn: Lsn, database: u32, dropped: Lsn },
    /// The same command, among more databases than can be followed.
    #[non_exhaustive]
    TooManyDatabases { lsn: Lsn, limit: usize },
}

impl fmt::Display for WalHazard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NewTablespace { lsn } => write!(
                f,
                "a tablespace was created during the backup, at {lsn}, so a restored server would \
                 use the source's own directory for it"
            ),
            Self::MovedDatabase { lsn, database } => write!(
                f,
                "database {database} was moved to another tablespace during the backup, at {lsn}, \
                 so recovery could lose its files"
            ),
            Self::ChangedTemplate { lsn, database, template, changed } => write!(
                f,
                "database {database} was created during the backup, at {lsn}, and its template \
                 {template} was then changed or dropped, at {changed}, so recovery could copy the \
                 wrong files"
            ),
            Self::UnfinishedDrop { lsn, database, dropped } => write!(
                f,
                "database {database} was created during the backup, at {lsn}, and the DROP DATABASE \
                 at {dropped}, which outlasted the backup, may have removed the template that \
                 recovery must copy"
            ),
            Self::TooManyDatabases { lsn, limit } => write!(
                f,
                "a database was created during the backup, at {lsn}, and more than {limit} were \
                 in use, too many to tell whether recovery would copy the right files"
            ),
        }?;
        f.write_str("; take a new backup (of a standby, after its next restartpoint)")
    }
}

impl std::error::Error for WalHazard {}
