//! Starts a throwaway cluster, loads it and backs it up. On PostgreSQL 17 or later it then takes an
//! incremental backup and combines the two. It verifies the result, boots it and compares the data.

use std::error::Error;

use pgbase::{Backup, Checkpoint, Combine, Config, DirectoryTarget, ServerSource, Verify};
use pgbase_testkit::{Postgres, Scratch};

const TABLE: &str = "pgbench_accounts";

fn main() -> Result<(), Box<dyn Error>> {
    let postgres = Postgres::find_newest().map_err(|missing| missing.to_string())?;
    let has_incrementals = postgres.major() >= 17;
    println!("Starting PostgreSQL {} and loading a million rows", postgres.major());
    let mut cluster = postgres.cluster();
    if has_incrementals {
        cluster = cluster.setting("summarize_wal", "on");
    }
    let cluster = cluster.start();
    cluster.pgbench_init(10);
    let config: Config = cluster.conninfo().parse()?;
    let source = || ServerSource::new(config.clone()).checkpoint(Checkpoint::Fast);
    let scratch = Scratch::new();

    let full = scratch.join("full");
    let report = Backup::new(source(), DirectoryTarget::new(&full)).run()?;
    println!(
        "Backed up {} MiB at {:.0} MiB/s, WAL from {} to {}",
        report.bytes() >> 20,
        report.bytes_per_second() / f64::from(1 << 20),
        report.start_lsn(),
        report.end_lsn(),
    );

    let backup = if has_incrementals {
        cluster.sql(&format!("UPDATE {TABLE} SET abalance = 1 WHERE aid <= 1000"));
        let changes = scratch.join("incremental");
        let source = source().incremental(&full);
        let report = Backup::new(source, DirectoryTarget::new(&changes)).run()?;
        println!("Changed 1,000 rows; the incremental backup has {} MiB", report.bytes() >> 20);

        let combined = scratch.join("combined");
        let bytes = Combine::new([&full, &changes], &combined).run()?.bytes();
        println!(
            "Combined the two: {} MiB cloned, {} MiB copied",
            bytes.cloned() >> 20,
            bytes.copied() >> 20,
        );
        combined
    } else {
        println!("Skipping the incremental backup, which needs PostgreSQL 17");
        full
    };

    let report = Verify::new(&backup).run()?;
    println!("Verified {} files and the WAL", report.files());
    postgres.verify_backup(&backup)?;
    println!("pg_verifybackup accepts the backup too");

    let restored = postgres.try_boot(&backup)?;
    if restored.table_digest(TABLE) != cluster.table_digest(TABLE) {
        return Err("the restored rows differ from the source's".into());
    }
    println!("The backup boots, and holds the same rows as the source");
    Ok(())
}
