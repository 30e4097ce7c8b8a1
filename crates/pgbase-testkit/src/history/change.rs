//! What can happen to a cluster.

/// Something that a [`Workload`](super::Workload) does. It picks the database, table and rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// Updates scattered rows, and a run of them.
    Update,
    /// Deletes scattered rows.
    Delete,
    /// Adds rows by `INSERT`.
    Insert,
    /// Adds rows by `COPY`, which extends the table ahead of need.
    Copy,
    /// Truncates a table, and fills it by `COPY FREEZE`.
    CopyFreeze,
    /// Locks rows, which clears the map's frozen bit and leaves its other.
    LockRows,
    /// Writes in a transaction that is rolled back.
    Abort,
    /// Gives a few rows a value that goes to the TOAST table.
    Toast,
    /// A plain `VACUUM`.
    Vacuum,
    /// `VACUUM FREEZE`.
    Freeze,
    /// Deletes the last rows, and has vacuum give their pages back.
    Shrink,
    /// As `Shrink`, and then adds rows.
    ShrinkAndRegrow,
    /// Leaves empty pages where the last backup has rows.
    HalveAndCopy,
    /// `TRUNCATE`, and new rows.
    Truncate,
    /// `VACUUM FULL` or `CLUSTER`.
    Rewrite,
    /// Vacuums or rewrites a catalog.
    VacuumCatalog,
    /// Adds a column.
    AddColumn,
    /// Builds a second index, or rebuilds or drops it.
    BuildIndex,
    /// Creates a table, logged or not.
    CreateTable,
    /// Drops a table.
    DropTable,
    /// Moves a table to another tablespace.
    MoveTable,
    /// Makes a table unlogged, or logged again.
    ToggleLogging,
    /// Creates a database from any template by either strategy, and a table in it.
    CreateDatabase,
    /// Creates a database, and then changes or drops its template.
    OutliveTemplate,
    /// Drops a database, and makes another with its OID where the server can.
    ReplaceDatabase,
    /// Drops a database.
    DropDatabase,
    /// Moves a database to another tablespace.
    MoveDatabase,
    /// Creates a tablespace, with a table. A standby on this machine would share its directory.
    CreateTablespace,
    /// The same inside the data directory, which needs `allow_in_place_tablespaces`.
    CreateInPlaceTablespace,
    /// Empties a tablespace, and drops it.
    DropTablespace,
    /// `CHECKPOINT`.
    Checkpoint,
}

/// What a [`Change`] did that a backup may be unable to cope with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Ran vacuum, which may have truncated a table.
    Vacuumed,
    /// Created a database by copying the files of this one.
    CopiedFilesOf(String),
    /// Worked in this database, or dropped it.
    Changed(String),
    /// Moved a database to another tablespace.
    MovedDatabase,
    /// Created a tablespace outside the data directory.
    LinkedTablespace,
}
