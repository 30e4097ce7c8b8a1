//! The io_uring engine. The kernel cancels a thread's requests when it exits, so one thread of the
//! ring's own submits them all.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use io_uring::{IoUring, opcode, squeue, types::Fd};
use rustix::event::{EventfdFlags, eventfd};

use crate::job::Job;
use crate::lock;

const DOORBELL: u64 = u64::MAX;
const MAX_DEPTH: u16 = 127;
/// With this many writes in flight the disk has work, and new ones wait for the next batch.
const BUSY_DEPTH: usize = 8;

/// The handle to the submitting thread.
pub(crate) struct Uring {
    inbox: Arc<Inbox>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Inbox {
    queue: Mutex<Queue>,
    doorbell: OwnedFd,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    /// The thread wants to be woken for the next job.
    listening: bool,
    stopping: bool,
}

impl Uring {
    /// Fails if the kernel lacks or refuses io_uring.
    pub fn start(buffers: u16) -> io::Result<Self> {
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let inbox = Arc::new(Inbox { queue: Mutex::default(), doorbell });
        let (report, started) = mpsc::channel();
        let theirs = Arc::clone(&inbox);
        let thread =
            thread::Builder::new().name("dio-uring".into()).spawn(move || match Submitter::new(
                theirs, buffers,
            ) {
                Ok(submitter) => {
                    let _ = report.send(Ok(()));
                    submitter.run();
                }
                Err(error) => drop(report.send(Err(error))),
            })?;
        let uring = Self { inbox, thread: Mutex::new(Some(thread)) };
        started.recv().map_err(io::Error::other).flatten().inspect_err(|_| uring.stop())?;
        Ok(uring)
    }

    pub fn push(&self, job: Job) {
        let mut queue = lock(&self.inbox.queue);
        queue.jobs.push_back(job);
        if mem::take(&mut queue.listening) {
            drop(queue);
            self.ring_doorbell();
        }
    }

    /// Ends the thread, once it has no job left.
    pub fn stop(&self) {
        lock(&self.inbox.queue).stopping = true;
        self.ring_doorbell();
        if let Some(thread) = lock(&self.thread).take() {
            let _ = thread.join();
        }
    }

    fn ring_doorbell(&self) {
        // Fails only on a counter so high that the thread is being woken anyway.
        let _ = rustix::io::write(&self.inbox.doorbell, &1u64.to_ne_bytes());
    }
}

struct Submitter {
    ring: IoUring,
    inbox: Arc<Inbox>,
    /// Jobs whose buffers the kernel may be reading, by the `user_data` of their requests.
    in_flight: Vec<Option<Job>>,
    vacant: Vec<usize>,
    doorbell_armed: bool,
}

impl Submitter {
    fn new(inbox: Arc<Inbox>, buffers: u16) -> io::Result<Self> {
        let depth = usize::from(buffers.min(MAX_DEPTH));
        // One more for the doorbell, so that the submission queue cannot be full.
        let entries = depth as u32 + 1;
        let mut ring: IoUring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .build(entries)
            .or_else(|_| IoUring::new(entries))?;
        // This feature came with the plain write operation.
        if !ring.params().is_feature_rw_cur_pos() {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "it needs Linux 5.6"));
        }
        // A sandbox may allow the set-up and refuse the use.
        // SAFETY: the request refers to nothing.
        unsafe { ring.submission().push(&opcode::Nop::new().build()) }.map_err(io::Error::other)?;
        enter(&ring, 1)?;
        ring.completion().for_each(drop);

        Ok(Self {
            ring,
            inbox,
            in_flight: (0..depth).map(|_| None).collect(),
            vacant: (0..depth).collect(),
            doorbell_armed: false,
        })
    }

    fn run(mut self) {
        if let Err(error) = self.serve() {
            self.give_up(&error);
        }
    }

    fn depth(&self) -> usize {
        self.in_flight.len() - self.vacant.len()
    }

    fn serve(&mut self) -> io::Result<()> {
        loop {
            let mut queue = lock(&self.inbox.queue);
            if let Some(&index) = self.vacant.last()
                && let Some(job) = queue.jobs.pop_front()
            {
                drop(queue);
                self.enqueue(job, index)?;
                continue;
            }
            if queue.stopping && self.depth() == 0 {
                return Ok(());
            }
            queue.listening = self.depth() < BUSY_DEPTH;
            drop(queue);

            self.arm_doorbell()?;
            enter(&self.ring, (self.depth() / 4).max(1))?;
            self.reap();
        }
    }

    fn enqueue(&mut self, job: Job, index: usize) -> io::Result<()> {
        let fd = match job.prepare_for_kernel() {
            Ok(Some(fd)) => Fd(fd),
            Ok(None) => {
                job.run();
                return Ok(());
            }
            Err(error) => {
                job.complete(Err(error));
                return Ok(());
            }
        };
        let (start, len) = (job.bytes().as_ptr(), job.bytes().len() as u32);
        let request = opcode::Write::new(fd, start, len).offset(job.offset).build();
        self.vacant.pop();
        self.in_flight[index] = Some(job);
        // SAFETY: the job stays in `in_flight` until its completion is reaped. It owns the buffer,
        // and its file is not closed before it completes.
        unsafe { self.push(&request.user_data(index as u64)) }
    }

    fn arm_doorbell(&mut self) -> io::Result<()> {
        if mem::replace(&mut self.doorbell_armed, true) {
            return Ok(());
        }
        let poll = opcode::PollAdd::new(Fd(self.inbox.doorbell.as_raw_fd()), libc::POLLIN as u32);
        // SAFETY: the request refers to no memory, and `inbox` keeps the descriptor open.
        unsafe { self.push(&poll.build().user_data(DOORBELL)) }
    }

    /// # Safety
    /// What the request refers to must stay valid until it completes.
    unsafe fn push(&mut self, request: &squeue::Entry) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.ring.submission().push(request) }.map_err(io::Error::other)
    }

    fn reap(&mut self) {
        for completion in self.ring.completion() {
            if completion.user_data() == DOORBELL {
                let _ = rustix::io::read(&self.inbox.doorbell, &mut [0; 8]);
                self.doorbell_armed = false;
                continue;
            }
            let index = completion.user_data() as usize;
            if let Some(job) = self.in_flight[index].take() {
                self.vacant.push(index);
                let written = usize::try_from(completion.result());
                job.resume(written.map_err(|_| io::Error::from_raw_os_error(-completion.result())));
            }
        }
    }

    /// The ring itself broke: fails what was in it, and writes whatever follows without it.
    fn give_up(mut self, error: &io::Error) {
        for job in self.in_flight.drain(..).flatten() {
            job.abandon(io::Error::new(error.kind(), format!("io_uring failed: {error}")));
        }
        loop {
            let mut queue = lock(&self.inbox.queue);
            let (job, stopping) = (queue.jobs.pop_front(), queue.stopping);
            drop(queue);
            match job {
                Some(job) => job.run(),
                None if stopping => return,
                None => thread::sleep(Duration::from_millis(10)),
            }
        }
    }
}

/// Submits what is queued and waits for `completions`.
fn enter(ring: &IoUring, completions: usize) -> io::Result<()> {
    loop {
        let Err(error) = ring.submit_and_wait(completions) else { return Ok(()) };
        match error.raw_os_error() {
            Some(libc::EINTR) => {}
            Some(libc::EAGAIN) => thread::sleep(Duration::from_millis(1)),
            _ => return Err(error),
        }
    }
}
