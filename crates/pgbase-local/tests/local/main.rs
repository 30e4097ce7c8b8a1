//! Backups of the files of real servers, judged by the stock tools.

mod cache;
mod cloning;
mod contents;
mod incremental;
mod live;
mod refusals;
mod sql;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use pgbase_client::{Checkpoint, Config, WalMethod};
use pgbase_core::{Backup, BlackholeTarget, DirectoryTarget, DiskOptions, TablespaceMapping};
use pgbase_local::LocalSource;
use pgbase_testkit::{Cluster, ClusterBuilder, Postgres};

fn small(postgres: &Postgres) -> ClusterBuilder {
    postgres.cluster().initdb_arg("--wal-segsize=1")
}

fn config(server: &Cluster) -> Config {
    server.conninfo().parse::<Config>().unwrap().without_environment()
}

fn source_in(server: &Cluster, data_dir: &Path) -> LocalSource {
    let jobs = NonZeroUsize::new(3).unwrap();
    LocalSource::new(config(server), data_dir).checkpoint(Checkpoint::Fast).jobs(jobs)
}

fn source(server: &Cluster) -> LocalSource {
    source_in(server, server.data_dir())
}

fn discard(source: LocalSource) -> Backup {
    Backup::new(source.wal(WalMethod::None), BlackholeTarget)
}

fn directory(path: &Path, tablespaces: &[(PathBuf, PathBuf)]) -> DirectoryTarget {
    let target = DirectoryTarget::new(path).disk(DiskOptions::new().skip_sync(true));
    let mappings = tablespaces.iter().map(|(from, to)| TablespaceMapping::new(from, to).unwrap());
    mappings.fold(target, DirectoryTarget::map_tablespace)
}

fn file_of(server: &Cluster, table: &str) -> PathBuf {
    server.data_dir().join(server.sql(&format!("SELECT pg_relation_filepath('{table}')")))
}

/// Flips a byte in a block of a table, which must have been checkpointed.
fn damage(server: &Cluster, table: &str, block: u64) -> PathBuf {
    use std::os::unix::fs::FileExt;
    let path = file_of(server, table);
    let file = std::fs::File::options().read(true).write(true).open(&path).unwrap();
    let (mut byte, offset) = ([0], block * 8192 + 5000);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
    path
}
