//! Builds tools from the public API alone, with a stage, a store and a source of their own.

mod cancelling;
mod checks;
mod extracting;
mod faulty_stages;
mod incremental;
#[cfg(all(target_os = "linux", not(pgbase_portable)))]
mod life_cycle;
mod memory;
mod own_parts;
#[cfg(all(feature = "age", feature = "object-store"))]
mod reading;
mod receive_wal;
mod standby;
mod threads;
mod wal_sink;
mod wal_stream;

use pgbase::{Checkpoint, ServerSource};
use pgbase_testkit::Cluster;

fn source(cluster: &Cluster) -> ServerSource {
    ServerSource::new(cluster.conninfo().parse().unwrap()).checkpoint(Checkpoint::Fast)
}
