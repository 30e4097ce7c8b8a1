//! Listing many backups in a bucket.

use std::fs;
use std::process::Command;

use pgbase_testkit::{RunCommand, Scratch};

use crate::Result;
use crate::bench::Bench;
use crate::bucket::Bucket;
use crate::case::{Case, Contender, Plan};

pub const CASE: Case = Case {
    name: "repo-list",
    about: "Repository: list five backups for each unit of scale, in a bucket that is 30 ms away",
    plan,
};

const BACKUPS_PER_SCALE: usize = 5;

/// pgBackRest keeps one catalog file, so the peer here is the same listing without the delay.
fn plan(bench: &Bench) -> Result<Plan<'_>> {
    let (bucket, home) = (Bucket::shared()?, Scratch::new());
    let (repository, prefix) = (home.join("repo"), bucket.prefix());
    let cluster = bench.postgres.cluster().start();
    bench.pgbase("repo").args(["init", "--repo"]).arg(&repository).try_run()?;
    let mut backup = bench.pgbase("repo");
    backup.args(["backup", "-j", "2", "-c", "fast", "-d", &cluster.conninfo(), "--repo"]);
    backup.arg(&repository).try_run()?;
    let count = BACKUPS_PER_SCALE * bench.scale() as usize;
    multiply(&repository.join("backups"), count)?;
    prefix.upload(&repository);

    let list = |admit: fn(&Bucket, &mut Command)| {
        let mut command = bench.pgbase("repo");
        admit(bucket, command.args(["list", "--repo", &prefix.url()]));
        command
    };
    let listed = list(Bucket::admit_directly).try_run()?;
    if listed.lines().filter(|line| line.contains(" full ")).count() != count {
        return Err(format!("the list does not have {count} backups").into());
    }
    Ok(Plan {
        bytes: listed.len() as u64,
        ours: Contender::new(format!("`pgbase repo list` of {count} backups"), list(Bucket::admit)),
        peer: Contender::new("the same without the delay and TLS", list(Bucket::admit_directly)),
        others: Vec::new(),
    })
}

/// Replaces the one backup in `backups` by copies of its record, each beside empty objects.
fn multiply(backups: &std::path::Path, count: usize) -> Result<()> {
    let original = fs::read_dir(backups)?.next().ok_or("there is no backup")??;
    let id = original.file_name().into_string().map_err(|_| "the id is not text")?;
    let record = fs::read_to_string(original.path().join("backup.json"))?;
    let (body, _) = record.rsplit_once("  \"blake3\"").ok_or("the record has no checksum")?;
    // An object that is shorter than its record says would count as damage, and be looked at again.
    let body = without_sizes(body);
    for number in 0..count {
        let new_id = format!("{id}{number:05}");
        let (directory, body) = (backups.join(&new_id), body.replace(&id, &new_id));
        fs::create_dir(&directory)?;
        for object in fs::read_dir(original.path())? {
            fs::write(directory.join(object?.file_name()), "")?;
        }
        let checksum = blake3::hash(body.as_bytes());
        fs::write(
            directory.join("backup.json"),
            format!("{body}  \"blake3\": \"{checksum}\"\n}}\n"),
        )?;
    }
    Ok(fs::remove_dir_all(original.path())?)
}

fn without_sizes(record: &str) -> String {
    let zeroed = |line: &str| match line.split_once("\"size\": ") {
        Some((indent, rest)) => {
            format!("{indent}\"size\": 0{}", rest.trim_start_matches(char::is_numeric))
        }
        None => line.into(),
    };
    record.split_inclusive('\n').map(zeroed).collect()
}
