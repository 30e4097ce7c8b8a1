//! A small cluster to back up, and repositories to put it in.

use std::io::Read;
use std::sync::Arc;

use pgbase_client::{Checkpoint, ServerSource};
use pgbase_core::{Backup, CancelToken, Context, Result};
use pgbase_repo::{BackupId, BackupRecord, Repository, RepositoryTarget, Settings};
use pgbase_storage::{MemoryStorage, Storage};
use pgbase_testkit::{Cluster, Postgres, RunCommand, require_program};

pub fn never() -> CancelToken {
    CancelToken::new()
}

/// A server that can take incremental backups. Its table `big` takes several frames, and its table
/// `far` is in a tablespace.
pub fn cluster() -> Option<Cluster> {
    let builder = Postgres::at_least(17)?.cluster().initdb_arg("--wal-segsize=1");
    let cluster = builder.setting("summarize_wal", "on").start();
    cluster.create_tablespace("space");
    cluster.create_noise_table("big", "pg_default", 9000);
    cluster.create_noise_table("far", "space", 200);
    // Otherwise the first scan would change every page.
    cluster.sql("VACUUM FREEZE big");
    Some(cluster)
}

pub fn source(cluster: &Cluster) -> ServerSource {
    ServerSource::new(cluster.conninfo().parse().unwrap()).checkpoint(Checkpoint::Fast)
}

pub fn in_memory(settings: Settings) -> (Arc<MemoryStorage>, Repository) {
    let storage = Arc::new(MemoryStorage::new());
    (Arc::clone(&storage), Repository::init(storage, settings, &never()).unwrap())
}

pub fn back_up(
    repository: &Repository,
    cluster: &Cluster,
    parent: Option<&BackupId>,
) -> Result<BackupRecord> {
    let (mut source, mut target) = (source(cluster), RepositoryTarget::new(repository)?);
    if let Some(parent) = parent {
        source = source.incremental(repository.prior_manifest(parent, &never())?);
        target = target.parent(parent.clone());
    }
    let id = target.id().clone();
    Backup::new(source, target).run()?;
    repository.record(&id, &never())
}

/// The names of the objects under `prefix`, in order.
pub fn names(storage: &dyn Storage, prefix: &str) -> Vec<String> {
    let listing = storage.list(prefix, &never()).unwrap();
    let mut names: Vec<_> = listing.map(|entry| entry.unwrap().name).collect();
    names.sort();
    names
}

pub fn get(storage: &dyn Storage, name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    storage.read(name, 0..u64::MAX, &never()).unwrap().read_to_end(&mut bytes).unwrap();
    bytes
}

/// Makes or replaces an object.
pub fn put(storage: &dyn Storage, name: &str, bytes: &[u8]) {
    storage.delete(name, &never()).unwrap();
    let mut upload = storage.create(name, Some(bytes.len() as u64), &never()).unwrap();
    upload.write(bytes).unwrap();
    upload.publish().unwrap();
}

/// The file at `path` in the backup `id`, or in the newest.
pub fn cat(repository: &Repository, id: Option<&BackupId>, path: &str) -> Result<Vec<u8>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    repository.read_file(id, path, file.reopen().unwrap(), &Context::new())?;
    Ok(std::fs::read(file.path()).unwrap())
}

/// A repository's secret key, if it has one.
pub struct Keys(pub Option<String>);

impl Keys {
    pub fn none() -> Self {
        Self(None)
    }

    /// A key from the stock tool, or none in a build without encryption.
    pub fn generate() -> Self {
        let program = require_program("age-keygen", "age").filter(|_| cfg!(feature = "age"));
        let text = program.map(|program| std::process::Command::new(program).run());
        Self(text.map(|text| text.lines().last().unwrap().into()))
    }

    pub fn settings(&self) -> Settings {
        #[cfg(feature = "age")]
        if let Some(key) = &self.0 {
            return Settings::new()
                .with_recipient(&key.parse::<pgbase_age::Identity>().unwrap().recipient());
        }
        Settings::new()
    }

    pub fn unlock(&self, repository: Repository) -> Repository {
        #[cfg(feature = "age")]
        if let Some(key) = &self.0 {
            return repository.with_identity(key.parse().unwrap());
        }
        repository
    }

    pub fn open(&self, storage: Arc<dyn Storage>) -> Repository {
        self.unlock(Repository::open(storage, &never()).unwrap())
    }
}
