//! Counts what passes, reports progress, and notices cancellation for sources that do not.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use astreamer::{Filter, Member, MemberKind, MemberSink, Result};

use crate::{Archive, Context, ProgressMeter};

/// A chain adds to the shared counts once it has this much, so that chains rarely contend for them.
const BATCH_BYTES: u64 = 256 << 10;
const TAR_BLOCK: u64 = 512;

pub(super) struct Totals {
    pub bytes: u64,
    pub wal_bytes: u64,
    pub files: Option<u64>,
    pub fetched_bytes: u64,
    pub reused_bytes: u64,
}

pub(super) struct Meter {
    context: Context,
    progress: ProgressMeter,
    wal_bytes: AtomicU64,
    /// Unset unless the source counts what it fetches.
    fetched_bytes: OnceLock<AtomicU64>,
    reused_bytes: AtomicU64,
    /// Unset while no archive but the WAL's has been opened.
    stored_files: OnceLock<Arc<AtomicU64>>,
}

impl Meter {
    pub fn new(context: Context, estimate: Option<u64>) -> Arc<Self> {
        let progress = ProgressMeter::new(&context, estimate);
        let (wal_bytes, fetched_bytes, reused_bytes, stored_files) = Default::default();
        Arc::new(Self { context, progress, wal_bytes, fetched_bytes, reused_bytes, stored_files })
    }

    /// Counts what the source sends, which is what its estimate is of.
    pub fn count_received(
        self: &Arc<Self>,
        archive: Archive,
        next: Box<dyn MemberSink>,
    ) -> Box<dyn MemberSink> {
        Box::new(Counter { meter: Arc::clone(self), archive, bytes: 0, files: 0, next })
    }

    /// Counts the regular files that reach the target, apart from streamed WAL.
    pub fn count_stored(&self, archive: Archive, next: Box<dyn MemberSink>) -> Box<dyn MemberSink> {
        if archive == Archive::Wal {
            return next;
        }
        let files = Arc::clone(self.stored_files.get_or_init(Arc::default));
        let count = move |member: &Member| {
            files.fetch_add(u64::from(member.kind() == MemberKind::File), Relaxed);
            true
        };
        Box::new(Filter::new(count, next))
    }

    pub fn source_reports(&self, bytes: u64) {
        self.progress.raise_to(bytes);
    }

    pub fn count_reuse(&self, fetched_bytes: u64, reused_bytes: u64) {
        self.fetched_bytes.get_or_init(AtomicU64::default).fetch_add(fetched_bytes, Relaxed);
        self.reused_bytes.fetch_add(reused_bytes, Relaxed);
    }

    /// Reports the final figures, which replace the estimate.
    pub fn close(&self) -> Totals {
        let bytes = self.progress.finish().bytes();
        Totals {
            bytes,
            fetched_bytes: self.fetched_bytes.get().map_or(bytes, |fetched| fetched.load(Relaxed)),
            reused_bytes: self.reused_bytes.load(Relaxed),
            wal_bytes: self.wal_bytes.load(Relaxed),
            files: self.stored_files.get().map(|files| files.load(Relaxed)),
        }
    }
}

/// Counts members by their size in a tar archive, which is how a server makes its estimate.
struct Counter {
    meter: Arc<Meter>,
    archive: Archive,
    bytes: u64,
    files: u64,
    next: Box<dyn MemberSink>,
}

impl Counter {
    fn count(&mut self, bytes: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes >= BATCH_BYTES { self.publish() } else { Ok(()) }
    }

    fn publish(&mut self) -> Result<()> {
        let (bytes, files) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.files));
        if self.archive == Archive::Wal {
            self.meter.wal_bytes.fetch_add(bytes, Relaxed);
        } else {
            self.meter.progress.add(bytes, files);
        }
        self.meter.context.cancel_token().check()
    }
}

impl MemberSink for Counter {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.files += u64::from(member.kind() == MemberKind::File);
        let padding = member.size().wrapping_neg() % TAR_BLOCK;
        self.count(TAR_BLOCK + padding)?;
        self.next.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.next.data(bytes)?;
        self.count(bytes.len() as u64)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.next.data_from(file, range.clone())?;
        self.count(range.end.saturating_sub(range.start))
    }

    fn end(&mut self) -> Result<()> {
        self.next.end()
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.count(2 * TAR_BLOCK)?;
        self.publish()?;
        self.next.finish()
    }
}
