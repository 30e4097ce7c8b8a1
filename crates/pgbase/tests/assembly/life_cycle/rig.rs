//! A server, stored backups of it, and the count of what this process holds.

use std::fs;
use std::path::{Path, PathBuf};

use pgbase::*;
use pgbase_testkit::{Cluster, Postgres, Scratch, wait_until};

use super::fixtures::*;

pub struct Rig {
    pub cluster: Cluster,
    /// A full backup and an incremental one, both plain.
    pub chain: [PathBuf; 2],
    /// A full backup in compressed archives.
    pub tar: PathBuf,
    /// Where each round writes.
    pub out: PathBuf,
    at_rest: [usize; 2],
    _scratch: Scratch,
}

fn threads_and_descriptors() -> [usize; 2] {
    ["task", "fd"].map(|kind| fs::read_dir(Path::new("/proc/self").join(kind)).unwrap().count())
}

impl Rig {
    pub fn new(postgres: &Postgres) -> Self {
        let (cluster, scratch) =
            (shrunken(small(postgres).setting("summarize_wal", "on")), Scratch::on_disk());
        let rig = Self {
            at_rest: threads_and_descriptors(),
            cluster,
            chain: [scratch.join("full"), scratch.join("incremental")],
            tar: scratch.join("tar"),
            out: scratch.join("out"),
            _scratch: scratch,
        };
        let [full, incremental] = &rig.chain;
        let take = |backup: Backup| drop(outcome(backup.spawn()).unwrap());
        take(Backup::new(rig.server(), DirectoryTarget::new(full)));
        rig.cluster.sql("UPDATE noise SET id = -id");
        take(Backup::new(
            rig.server().incremental(full.join("backup_manifest")),
            DirectoryTarget::new(incremental),
        ));
        take(Backup::new(rig.server(), compressed(DirectoryStore::new(&rig.tar))));
        rig
    }

    pub fn server(&self) -> ServerSource {
        server(config(self.cluster.port()))
    }

    pub fn local(&self) -> LocalSource {
        local(config(self.cluster.port()), &self.cluster)
    }

    /// With the default engine, whose threads and rings are the point.
    pub fn directory(&self) -> DirectoryTarget {
        DirectoryTarget::new(&self.out).disk(DiskOptions::new().skip_sync(true))
    }

    pub fn store(&self) -> DirectoryStore {
        DirectoryStore::new(&self.out).disk(DiskOptions::new().skip_sync(true))
    }

    pub fn receiver(&self) -> ReceiveWal {
        fs::create_dir_all(&self.out).unwrap();
        ReceiveWal::new(config(self.cluster.port()), &self.out).sync(WalSync::Never)
    }

    /// Waits until the process holds no more than before the first operation.
    #[track_caller]
    pub fn assert_at_rest(&self) {
        wait_until("all threads end and all descriptors close", || {
            threads_and_descriptors() == self.at_rest
        });
    }

    pub fn clear(&self) {
        if self.out.exists() {
            fs::remove_dir_all(&self.out).unwrap();
        }
    }

    pub fn assert_inputs_unharmed(&self) {
        self.chain.iter().for_each(|backup| self.cluster.postgres().verify_backup(backup).unwrap());
        Verify::new(&self.tar).run().unwrap();
    }
}

pub fn compressed<S: Store>(store: S) -> TarTarget<S> {
    TarTarget::new(store).compression(Compression::new(Codec::Lz4).with_workers(2))
}
