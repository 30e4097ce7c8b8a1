//! Fetches frames on background threads, and shares each among the files that lie in it.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;

use crossbeam_channel::{Receiver, bounded, select_biased, unbounded};
use pgbase_core::Result;

use super::buffers::{Buffer, Buffers};
use super::deferred::{Background, Deferred, Queue};
use super::runs::Run;
use super::{Frame, FramedBackup};
use crate::failure::mark_damage;
use crate::lock;
use crate::spool::{Overflow, Slot};

/// They wait far more than they compute. With frames of 4 MiB, they hide 30 ms at 2 GB/s.
pub(crate) const FETCH_THREADS: usize = 16;
/// How much of the frames that were last used stays in memory for the other files in them.
const RECENT_BYTES: u64 = 32 << 20;
/// What a frame counts for besides its bytes.
const FRAME_COST: u64 = 512;
/// A frame that is fetched this often belongs to a backup that has its small files in another order
/// than they are read in. It would be fetched again for each of them.
const SPOOL_AT_FETCH: u32 = 3;
/// With this much in buffers, the frames of a backup that [spills](FramedBackup::spill) go to the spool.
const SPILL_BYTES: usize = 64 << 20;

pub(crate) type Fetch = Arc<Deferred<Decoded>>;

pub(crate) enum Decoded {
    InMemory(Buffer),
    Spooled(Arc<Slot>),
}

/// Serves all the backups of a chain, so that its bounds hold for the whole.
pub(crate) struct Fetcher {
    pub(super) queue: Queue,
    jobs: Receiver<Weak<dyn Background>>,
    shared: Mutex<SharedFrames>,
    pub(super) buffers: Arc<Buffers>,
    overflow: Arc<Overflow>,
    /// How many files are being read ahead in, and how many bytes in all.
    pub(super) readers: AtomicU64,
    pub(super) ahead: AtomicU64,
}

#[derive(Default)]
struct SharedFrames {
    /// By the address of the backup, and the frame.
    known: HashMap<(usize, Frame), SharedFrame>,
    /// By their last use.
    recent: BTreeMap<u64, Fetch>,
    recent_bytes: u64,
    uses: u64,
}

#[derive(Default)]
struct SharedFrame {
    fetch: Weak<Deferred<Decoded>>,
    last_use: u64,
    history: Arc<History>,
}

#[derive(Default)]
struct History {
    fetches: AtomicU32,
    spooled: OnceLock<Arc<Slot>>,
}

impl Fetcher {
    /// With a `spool_directory`, frames that are needed again and again are kept there.
    pub fn new(spool_directory: Option<PathBuf>) -> Arc<Self> {
        let ((queue, jobs), (shared, buffers, readers, ahead)) = (unbounded(), Default::default());
        let overflow = Arc::new(Overflow::new(spool_directory));
        Arc::new(Self { queue, jobs, shared, buffers, overflow, readers, ahead })
    }

    /// Runs `work` while up to `threads` threads do what is submitted.
    pub fn with_threads<T>(&self, threads: usize, work: impl FnOnce() -> T) -> T {
        let (working, ended) = bounded::<()>(0);
        let serve = || loop {
            select_biased! {
                recv(ended) -> _ => return,
                recv(self.jobs) -> job => job.iter().filter_map(Weak::upgrade).for_each(|it| it.run()),
            }
        };
        thread::scope(|scope| {
            let _working = working;
            for _ in 0..threads {
                // What no thread has fetched is fetched by its reader.
                let _ =
                    thread::Builder::new().name("pgbase-fetch".into()).spawn_scoped(scope, serve);
            }
            work()
        })
    }

    /// The fetch of `frame`, which has not been started unless it `is_shared` with another reader.
    pub(super) fn fetch(&self, backup: &FramedBackup, frame: Frame, is_shared: bool) -> Fetch {
        if !is_shared {
            return self.new_fetch(backup, frame, None, Arc::default());
        }
        let SharedFrames { known, recent, recent_bytes, uses } = &mut *lock(&self.shared);
        let shared = known.entry((Arc::as_ptr(&backup.layout).addr(), frame)).or_default();
        let new = || self.new_fetch(backup, frame, None, Arc::clone(&shared.history));
        let fetch = shared.fetch.upgrade().unwrap_or_else(new);
        if recent.remove(&shared.last_use).is_none() {
            *recent_bytes += fetch.size + FRAME_COST;
        }
        *uses += 1;
        (shared.fetch, shared.last_use) = (Arc::downgrade(&fetch), *uses);
        recent.insert(*uses, Arc::clone(&fetch));
        while *recent_bytes > RECENT_BYTES
            && let Some((_, oldest)) = recent.pop_first()
        {
            *recent_bytes -= oldest.size + FRAME_COST;
        }
        fetch
    }

    /// The fetch of a frame that lies in `run`, and that no other reader shares.
    pub(super) fn fetch_from(&self, backup: &FramedBackup, frame: Frame, run: Run) -> Fetch {
        self.new_fetch(backup, frame, Some(run), Arc::default())
    }

    fn new_fetch(
        &self,
        backup: &FramedBackup,
        frame: Frame,
        run: Option<Run>,
        history: Arc<History>,
    ) -> Fetch {
        let (layout, cancel) = (Arc::clone(&backup.layout), backup.cancel.clone());
        let (buffers, overflow) = (Arc::clone(&self.buffers), Arc::clone(&self.overflow));
        let (spills, run) = (backup.spills.load(Relaxed), Mutex::new(run));
        Deferred::new(frame.size, move || {
            cancel.check()?;
            if let Some(slot) = history.spooled.get() {
                return Ok(Decoded::Spooled(Arc::clone(slot)));
            }
            let mut buffer = buffers.take(frame.size as usize)?;
            // The run's bytes are freed once all its frames are decoded, which is before they are read.
            let run = lock(&run).take();
            let read = match run {
                Some(run) => run.read_frame(frame, buffer.bytes_mut(), &cancel),
                None => layout.read_frame(frame, buffer.bytes_mut(), &cancel),
            };
            read.map_err(mark_damage)?;
            if history.fetches.fetch_add(1, Relaxed) + 1 >= SPOOL_AT_FETCH
                && let Some(spooled) = overflow.keep(buffer.bytes())
            {
                history.spooled.get_or_init(|| spooled);
            }
            if spills
                && buffers.lent_bytes() > SPILL_BYTES
                && let Some(slot) =
                    history.spooled.get().cloned().or_else(|| overflow.keep(buffer.bytes()))
            {
                return Ok(Decoded::Spooled(slot));
            }
            Ok(Decoded::InMemory(buffer))
        })
    }
}

impl Decoded {
    /// Shows `len` bytes from `offset` on.
    pub fn show(
        &self,
        (offset, len): (usize, usize),
        show: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::InMemory(buffer) => show(&buffer.bytes()[offset..][..len]),
            Self::Spooled(slot) => {
                let mut bytes = vec![0; len];
                slot.read(offset as u64, &mut bytes)?;
                show(&bytes)
            }
        }
    }
}
