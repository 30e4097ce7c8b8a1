//! A queue served by a bounded number of threads, each started when first needed.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::lock;

pub(crate) struct ThreadPool<T> {
    name: &'static str,
    max_threads: usize,
    work: fn(T),
    idle_sleep: Option<Duration>,
    queue: Mutex<Queue<T>>,
    arrived: Condvar,
}

struct Queue<T> {
    tasks: VecDeque<T>,
    threads: Vec<JoinHandle<()>>,
    idle: usize,
    stopping: bool,
}

impl<T: Send + 'static> ThreadPool<T> {
    pub fn new(name: &'static str, max_threads: usize, work: fn(T)) -> Arc<Self> {
        Self::with_idle_sleep(name, max_threads, None, work)
    }

    /// A thread that runs out of tasks first sleeps for `idle_sleep`, and nothing wakes it
    /// meanwhile. That suits tasks that cost little more than a wake-up does.
    pub fn with_idle_sleep(
        name: &'static str,
        max_threads: usize,
        idle_sleep: Option<Duration>,
        work: fn(T),
    ) -> Arc<Self> {
        let queue = Queue { tasks: VecDeque::new(), threads: Vec::new(), idle: 0, stopping: false };
        Arc::new(Self {
            name,
            max_threads,
            work,
            idle_sleep,
            queue: queue.into(),
            arrived: Condvar::new(),
        })
    }

    pub fn push(self: &Arc<Self>, task: T) {
        self.add(task, VecDeque::push_back);
    }

    /// Puts `task` first, because a caller is waiting for it.
    pub fn push_urgent(self: &Arc<Self>, task: T) {
        self.add(task, VecDeque::push_front);
    }

    pub fn backlog(&self) -> usize {
        lock(&self.queue).tasks.len()
    }

    fn add(self: &Arc<Self>, task: T, insert: fn(&mut VecDeque<T>, T)) {
        let mut queue = lock(&self.queue);
        if queue.tasks.len() >= queue.idle && queue.threads.len() < self.max_threads {
            let pool = Arc::clone(self);
            match thread::Builder::new().name(self.name.into()).spawn(move || pool.serve()) {
                Ok(thread) => queue.threads.push(thread),
                // Out of threads: slow is better than lost.
                Err(_) if queue.threads.is_empty() => {
                    drop(queue);
                    return (self.work)(task);
                }
                Err(_) => {}
            }
        }
        insert(&mut queue.tasks, task);
        let anyone_idle = queue.idle > 0;
        drop(queue);
        if anyone_idle {
            self.arrived.notify_one();
        }
    }

    fn serve(&self) {
        let mut queue = lock(&self.queue);
        let mut idle_sleep = None;
        loop {
            if let Some(task) = queue.tasks.pop_front() {
                drop(queue);
                (self.work)(task);
                idle_sleep = self.idle_sleep;
                queue = lock(&self.queue);
            } else if queue.stopping {
                return;
            } else if let Some(idle_sleep) = idle_sleep.take() {
                drop(queue);
                thread::sleep(idle_sleep);
                queue = lock(&self.queue);
            } else {
                queue.idle += 1;
                queue = self.arrived.wait(queue).unwrap_or_else(PoisonError::into_inner);
                queue.idle -= 1;
            }
        }
    }

    /// Ends the threads, once no task is left.
    pub fn stop(&self) {
        let mut queue = lock(&self.queue);
        queue.stopping = true;
        let threads = mem::take(&mut queue.threads);
        drop(queue);
        self.arrived.notify_all();
        for thread in threads {
            let _ = thread.join();
        }
    }
}
