//! Starts a throwaway cluster, loads it, backs it up, boots the backup and compares the data.

use std::error::Error;

use pgbase::{Backup, Checkpoint, DirectoryTarget, ServerSource};
use pgbase_testkit::{Cluster, Postgres, Scratch};

const TABLE: &str = "pgbench_accounts";

fn main() -> Result<(), Box<dyn Error>> {
    let postgres = Postgres::find_newest().map_err(|missing| missing.to_string())?;
    println!("Starting PostgreSQL {} and loading a million rows", postgres.major());
    let cluster = Cluster::new(&postgres);
    cluster.pgbench_init(10);
    let scratch = Scratch::new();
    let full = scratch.join("full");

    let source = ServerSource::new(cluster.conninfo().parse()?).checkpoint(Checkpoint::Fast);
    let report = Backup::new(source, DirectoryTarget::new(&full)).run()?;
    println!(
        "Backed up {} MiB at {:.0} MiB/s, WAL from {} to {}",
        report.bytes() >> 20,
        report.bytes_per_second() / f64::from(1 << 20),
        report.start_lsn(),
        report.end_lsn(),
    );

    postgres.verify_backup(&full)?;
    println!("pg_verifybackup accepts the backup");

    let restored = postgres.try_boot(&full)?;
    if restored.table_digest(TABLE) != cluster.table_digest(TABLE) {
        return Err("the restored rows differ from the source's".into());
    }
    println!("The backup boots, and holds the same rows as the source");
    Ok(())
}
