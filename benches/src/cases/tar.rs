//! An uncompressed tar backup with streamed WAL, synced.

use std::process::Command;

use pgbase_testkit::{Run, Scratch};

use super::backup::{disk_alone, ours, server_alone, stock};
use crate::Result;
use crate::bench::Bench;
use crate::case::{Case, Plan};

pub const CASE: Case = Case { name: "tar", about: "Tar, WAL streamed, synced", plan };

fn plan(bench: &Bench) -> Result<Plan<'_>> {
    let bytes = bench.source_bytes()?;
    Ok(Plan {
        bytes,
        ours: ours(bench, "-Ft -D OUT")?.verify(|| verify(bench)),
        peer: stock(bench, "-Ft -D OUT --sync-method=syncfs")?.verify(|| verify(bench)),
        limits: vec![disk_alone(bench, bytes), server_alone(bench)?],
    })
}

/// Judges a tar backup, compressed or not, without unpacking its data.
pub fn verify(bench: &Bench) -> Result<()> {
    let backup = bench.output();
    bench.postgres.command("pg_verifybackup").arg("--no-parse-wal").arg(&backup).try_run()?;

    // pg_verifybackup does not look into the archive of WAL.
    let wal = Scratch::new();
    let mut names =
        ["", ".gz", ".lz4", ".zst"].map(|codec| format!("pg_wal.tar{codec}")).into_iter();
    let archive = names.find(|name| backup.join(name).exists()).ok_or("there is no pg_wal.tar")?;
    Command::new("tar").arg("-xf").arg(backup.join(archive)).current_dir(&wal).try_run()?;

    let manifest = std::fs::read(backup.join("backup_manifest"))?;
    let manifest: serde_json::Value = serde_json::from_slice(&manifest)?;
    for range in manifest["WAL-Ranges"].as_array().ok_or("the manifest has no WAL ranges")? {
        let mut waldump = bench.postgres.command("pg_waldump");
        waldump.arg("--quiet").arg("--path").arg(wal.path());
        for (flag, key) in [("-t", "Timeline"), ("-s", "Start-LSN"), ("-e", "End-LSN")] {
            waldump.arg(flag).arg(range[key].to_string().trim_matches('"'));
        }
        waldump.try_run()?;
    }
    Ok(())
}
