//! The table of operations that every fault runs over.

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub work: Work,
    pub flags: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    Plain,
    Tar,
    Local,
    ReceiveWal,
    Combine,
    CombineArchives,
    InPlace,
    Extract,
    Delta,
    RepoRestore,
}

// Writes through io_uring are no system calls, so only a full or failing disk can fail them.
pub const BACKUP_PLAIN: Operation = Operation { work: Work::Plain, flags: "" };
pub const BACKUP_TAR: Operation = Operation { work: Work::Tar, flags: "--io=threads" };
pub const BACKUP_SYNCFS: Operation =
    Operation { work: Work::Plain, flags: "--io=buffered --sync-method=syncfs" };
pub const BACKUP_LOCAL: Operation = Operation { work: Work::Local, flags: "-j 3" };
pub const RECEIVEWAL: Operation = Operation { work: Work::ReceiveWal, flags: "" };
pub const RECEIVEWAL_LZ4: Operation =
    Operation { work: Work::ReceiveWal, flags: "--synchronous -Z lz4" };
pub const COMBINE: Operation = Operation { work: Work::Combine, flags: "" };
pub const COMBINE_ARCHIVES: Operation = Operation { work: Work::CombineArchives, flags: "" };
pub const IN_PLACE: Operation = Operation { work: Work::InPlace, flags: "" };
pub const EXTRACT: Operation = Operation { work: Work::Extract, flags: "" };
pub const DELTA: Operation = Operation { work: Work::Delta, flags: "-j 2" };
/// The check for space would keep it from ever meeting a full disk.
pub const REPO_RESTORE: Operation =
    Operation { work: Work::RepoRestore, flags: "--no-space-check" };

impl Operation {
    /// Whether a later run goes on from what a failed one left. The others begin with nothing.
    pub fn resumes(self) -> bool {
        matches!(self.work, Work::ReceiveWal | Work::InPlace | Work::Delta)
    }

    pub fn without_syncs(self) -> Self {
        Self { flags: "--no-sync", ..self }
    }
}
