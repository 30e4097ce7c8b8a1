//! What the rounds of one test share: the place, the random numbers and the count.

use std::fmt::Debug;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use fastrand::Rng;
use pgbase_testkit::{FileSystem, Mount, Scratch, effort, is_root};
use rustix::fs::StatVfs;

use crate::fixture::Fixture;
use crate::job::{Job, Outcome};
use crate::operation::Operation;

pub struct Sweep {
    pub operation: Operation,
    pub fixture: &'static Fixture,
    /// Seeded by the test's name and the effort.
    pub random: Rng,
    mount: Option<Mount>,
    scratch: Scratch,
    /// How many runs failed, and how many succeeded.
    counts: [usize; 2],
}

impl Sweep {
    /// For faults that need no particular file system, and so no root.
    pub fn anywhere(operation: Operation) -> Option<Self> {
        if is_root() { Self::on(FileSystem::Ext4, operation) } else { Self::new(operation, None) }
    }

    pub fn on(kind: FileSystem, operation: Operation) -> Option<Self> {
        let mount = match kind {
            FileSystem::Tmpfs => Mount::new(kind, 64),
            _ => Mount::in_memory(kind, 64),
        };
        Self::new(operation, Some(mount?))
    }

    fn new(operation: Operation, mount: Option<Mount>) -> Option<Self> {
        let (fixture, random) = (Fixture::get()?, seeded());
        Some(Self { operation, fixture, random, mount, scratch: Scratch::new(), counts: [0; 2] })
    }

    pub fn mount(&self) -> &Mount {
        self.mount.as_ref().expect("the sweep is on a mount")
    }

    fn place(&self) -> &Path {
        self.mount.as_ref().map_or(self.scratch.path(), Mount::path)
    }

    /// Begins a round, with all that is there so far on the disk. `case` is shown if the test fails.
    pub fn job(&self, case: impl Debug) -> Job {
        println!("round: {case:?}");
        let job = Job::new(self.operation, self.fixture, self.place());
        if let Some(mount) = &self.mount {
            rustix::fs::syncfs(File::open(mount.path()).unwrap()).unwrap();
        }
        job
    }

    pub fn count(&mut self, (status, _): &Outcome) {
        self.counts[usize::from(status.success())] += 1;
    }

    pub fn failures(&self) -> usize {
        self.counts[0]
    }
}

impl Drop for Sweep {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.fixture.assert_unharmed();
            let ([failed, succeeded], test) = (self.counts, std::thread::current());
            println!("{}: {failed} runs failed, {succeeded} succeeded", test.name().unwrap());
        }
    }
}

pub fn usage(mount: &Mount) -> StatVfs {
    rustix::fs::statvfs(mount.path()).unwrap()
}

/// Random numbers that follow from the test's name and the effort.
pub fn seeded() -> Rng {
    let mut seed = DefaultHasher::new();
    (std::thread::current().name(), effort()).hash(&mut seed);
    Rng::with_seed(seed.finish())
}
