//! The threads that digest, compress and store the frames of all of a backup's volumes.
//!
//! Any thread takes any frame. A volume's upload is handed from each frame to the next, so frames
//! are stored in order, and a thread holds one frame at a time however slow the storage is.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use astreamer::{ByteSink, FrameCompressor, lock};
use crossbeam_channel::{Receiver, Sender, bounded};
use pgbase_core::{Archive, CancelToken, Error, ErrorKind, Result};
use pgbase_storage::Upload;

use super::objects::{HashedObject, Objects};
use crate::StoredObject;
use crate::volume::{self, INDEX, MAX_INDEX_SIZE, MemberList, Section, VOLUME_SIZE};

/// Most indexes are smaller, and a storage makes room for one that is not.
const INDEX_SIZE_HINT: u64 = 4 << 20;

/// One frame, on its way to the storage.
pub(super) struct Job {
    pub plain: Vec<u8>,
    /// The parts of `plain` that are files' contents.
    pub pieces: Vec<Range<usize>>,
    /// Gives the volume once the frame before this one is in it.
    pub turn: Receiver<VolumeUpload>,
    pub next: Next,
}

/// What follows a frame.
pub(super) enum Next {
    Frame(Sender<VolumeUpload>),
    /// The end of a volume with these members.
    End(MemberList),
}

/// The part of a volume that has been stored.
pub(super) struct VolumeUpload {
    number: u32,
    archive: Archive,
    upload: Option<Box<dyn Upload>>,
    section: Section,
}

pub(super) struct Pipeline {
    shared: Arc<Shared>,
    /// Gone once the threads have been told to end.
    jobs: Mutex<Option<Sender<Job>>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    volumes: AtomicU32,
}

struct Shared {
    objects: Arc<Objects>,
    /// Set by the first failure, and by the backup's own token.
    stop: CancelToken,
    failure: Mutex<Option<Error>>,
    index: Mutex<Option<Box<HashedObject>>>,
    spare_buffers: Mutex<Vec<Vec<u8>>>,
}

impl Pipeline {
    /// `stop` must be the token that `objects` watches.
    pub fn start(objects: &Arc<Objects>, threads: usize, stop: &CancelToken) -> Result<Self> {
        let index = objects.create_hashed(INDEX, INDEX_SIZE_HINT)?;
        let shared = Arc::new(Shared {
            objects: Arc::clone(objects),
            stop: stop.clone(),
            failure: Mutex::default(),
            index: Mutex::new(Some(index)),
            spare_buffers: Mutex::default(),
        });
        let (jobs, queue) = bounded(1);
        let jobs = Mutex::new(Some(jobs));
        let pipeline = Self { shared, jobs, threads: Mutex::default(), volumes: AtomicU32::new(0) };
        for _ in 0..threads {
            let compression = objects.repository.settings().compression();
            let compressor = compression.map(FrameCompressor::new).transpose()?;
            let (shared, queue) = (Arc::clone(&pipeline.shared), queue.clone());
            let thread = std::thread::Builder::new()
                .name("pgbase-volume".into())
                .spawn(move || shared.work(&queue, compressor))
                .map_err(|cause| Error::io("start a thread", cause))?;
            lock(&pipeline.threads).push(thread);
        }
        Ok(pipeline)
    }

    /// Begins a volume, and gives the turn of its first frame.
    pub fn begin_volume(&self, archive: Archive) -> Receiver<VolumeUpload> {
        let number = self.volumes.fetch_add(1, Ordering::Relaxed) + 1;
        let (start, turn) = bounded(1);
        let _ =
            start.send(VolumeUpload { number, archive, upload: None, section: Section::default() });
        turn
    }

    /// An empty buffer for a frame.
    pub fn buffer(&self) -> Vec<u8> {
        let spare = lock(&self.shared.spare_buffers).pop();
        spare.unwrap_or_else(|| Vec::with_capacity(volume::FRAME_SIZE))
    }

    /// Blocks while all threads are busy.
    pub fn submit(&self, job: Job) -> Result<()> {
        let jobs = lock(&self.jobs).clone();
        let sent = jobs.is_some_and(|jobs| jobs.send(job).is_ok());
        self.check()?;
        if sent { Ok(()) } else { Err(Error::AlreadyFailed) }
    }

    /// Fails if a thread has, or if the backup is cancelled.
    pub fn check(&self) -> Result<()> {
        if !self.shared.stop.is_cancelled() {
            return Ok(());
        }
        // Several sinks may ask, and any one's answer may be what the user sees.
        let mut failure = lock(&self.shared.failure);
        let Some(error) = &mut *failure else { return Err(Error::Cancelled) };
        Err(std::mem::replace(error, Error::new(error.kind(), error.to_string())))
    }

    /// Waits until every volume is durable, and then publishes the index.
    pub fn finish(&self) -> Result<()> {
        self.join();
        self.check()?;
        let published = self.shared.objects.published();
        let volumes = published.iter().filter(|object| object.archive.is_some()).count();
        if volumes != self.volumes.load(Ordering::Relaxed) as usize {
            return Err(Error::other("an archive of the backup was not finished"));
        }
        lock(&self.shared.index).take().ok_or(Error::AlreadyFailed)?.finish()
    }

    /// Ends the threads, and discards what is not published.
    pub fn abort(&self) {
        self.shared.stop.cancel();
        self.join();
        lock(&self.shared.index).take();
    }

    fn join(&self) {
        lock(&self.jobs).take();
        for thread in lock(&self.threads).drain(..) {
            // A job's panic has been caught, and is the backup's failure.
            let _ = thread.join();
        }
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.abort();
    }
}

impl Shared {
    /// Goes on taking jobs after a failure, so that nobody waits for ever to submit one.
    fn work(&self, queue: &Receiver<Job>, mut compressor: Option<FrameCompressor>) {
        let mut compressed = Vec::new();
        for job in queue {
            let store = AssertUnwindSafe(|| self.store(job, compressor.as_mut(), &mut compressed));
            let panicked = |_| Err(Error::other("a thread that stores volumes panicked"));
            match catch_unwind(store).unwrap_or_else(panicked) {
                // Whoever dropped the volume reports why.
                Ok(()) | Err(Error::Aborted) => {}
                Err(error) => {
                    lock(&self.failure).get_or_insert(error);
                    self.stop.cancel();
                }
            }
        }
    }

    fn store(
        &self,
        job: Job,
        compressor: Option<&mut FrameCompressor>,
        compressed: &mut Vec<u8>,
    ) -> Result<()> {
        self.stop.check()?;
        let Job { mut plain, pieces, turn, next } = job;
        let digests: Vec<_> = pieces.into_iter().map(|it| volume::digest(&plain[it])).collect();
        let stored = match compressor {
            Some(compressor) => compressor.compress(&plain, compressed).map(|()| &*compressed)?,
            None => &plain,
        };
        let digest = volume::digest(stored);

        // Jobs are taken in order, so the frame before this one is with another thread already.
        let VolumeUpload { number, archive, upload, mut section } =
            turn.recv().map_err(|_| Error::Aborted)?;
        let repository = &self.objects.repository;
        let name = volume::name(number, repository.settings().compression().map(|it| it.codec()));
        let is_only_frame = upload.is_none() && matches!(next, Next::End(_));
        let hint = if is_only_frame { stored.len() as u64 } else { VOLUME_SIZE };
        let mut upload = match upload {
            Some(upload) => upload,
            None => self.objects.create(&name, hint)?,
        };
        upload.write(stored)?;
        section.push_frame(plain.len(), stored.len(), digest);
        section.digests.extend(digests);
        plain.clear();
        lock(&self.spare_buffers).push(plain);
        match next {
            Next::Frame(next) => {
                let volume = VolumeUpload { number, archive, upload: Some(upload), section };
                next.send(volume).map_err(|_| Error::Aborted)
            }
            Next::End(members) => {
                if !is_only_frame {
                    // The buffers go before the wait for the disk. A single frame goes in one request.
                    upload.finish()?;
                }
                section.members = members;
                let (size, archive) = (section.stored_size, Some(archive));
                let object = StoredObject { name, size, archive, blake3: None };
                self.objects.publish(&mut *upload, object)?;
                self.add_to_index(&section.encode(number)?)
            }
        }
    }

    /// The index goes out as it grows, so that memory does not follow the cluster's size.
    fn add_to_index(&self, section: &[u8]) -> Result<()> {
        let mut slot = lock(&self.index);
        let mut index = slot.take().ok_or(Error::Aborted)?;
        if index.size() + section.len() as u64 > MAX_INDEX_SIZE {
            let reason = format!("the backup's index is over the limit of {MAX_INDEX_SIZE} bytes");
            return Err(Error::new(ErrorKind::Unsupported, reason));
        }
        index.write(section)?;
        *slot = Some(index);
        Ok(())
    }
}
