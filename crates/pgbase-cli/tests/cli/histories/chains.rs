//! Chains of backups by either tool, combined by every method.

use std::fs;
use std::path::Path;

use pgbase_testkit::{
    Chain, CombineStep, FileSystem, History, Mount, Postgres, RunCommand, Scratch, TakeStep, noise,
};

use crate::program::{Launch, backup, pgbase};

fn take(step: &TakeStep, stock: bool) {
    if stock {
        let mut command = step.source.command("pg_basebackup");
        command.args(["-c", "fast", "--no-sync"]).args(step.arguments()).run();
    } else {
        backup(step.source.port(), "--no-sync").args(step.arguments()).succeeds();
    }
    pgbase("verify").arg(&step.directory).succeeds();
}

fn combine(step: &CombineStep, flags: &str) {
    println!("  combine {flags}");
    pgbase(&format!("combine --no-sync {flags}")).args(step.arguments()).succeeds();
    pgbase("verify").arg(&step.output).succeeds();
}

/// Where backups go: on XFS if that can be mounted.
struct Disk {
    xfs: Option<Mount>,
    elsewhere: Scratch,
}

impl Disk {
    fn new(megabytes: u64) -> Self {
        Self { xfs: Mount::new(FileSystem::Xfs, megabytes), elsewhere: Scratch::new() }
    }

    fn path(&self) -> &Path {
        self.xfs.as_ref().map_or(self.elsewhere.path(), Mount::path)
    }

    fn assert_every_method_combines(&self, chain: &Chain) {
        chain.assert_combines(self.elsewhere.path(), |step| combine(step, ""));
        if self.xfs.is_some() {
            chain.assert_combines(self.path(), |step| combine(step, ""));
            chain.assert_combines(self.path(), |step| combine(step, "--clone"));
        }
        if cfg!(all(target_os = "linux", not(pgbase_portable))) {
            chain.assert_combines(self.path(), |step| combine(step, "--copy-file-range"));
        }
        for flags in ["--copy", "--link"] {
            chain.assert_combines(self.path(), |step| combine(step, flags));
        }
    }
}

/// How many files of a backup, outside tablespaces, hold changed blocks only.
fn partial_files(backup: &Path) -> usize {
    let entries = |path: &Path| fs::read_dir(path).unwrap().map(Result::unwrap);
    entries(&backup.join("base"))
        .flat_map(|database| entries(&database.path()))
        .filter(|file| file.file_name().to_string_lossy().starts_with("INCREMENTAL."))
        .filter(|file| file.metadata().unwrap().len() > 8192)
        .count()
}

fn play(major: u32, seeds: std::ops::Range<u64>) {
    let Some(postgres) = Postgres::version(major) else { return };
    let disk = Disk::new(2048);
    for seed in History::seeds(seeds) {
        // The first two backups are always by different tools.
        let mut by_stock: Vec<_> = noise(seed, 5).iter().map(|byte| byte % 2 == 0).collect();
        by_stock[1] = !by_stock[0];
        let history = History::new(&postgres, seed);
        let chain = history.run(disk.path(), |step| take(step, by_stock[step.index]));
        assert!(chain.backups()[1..].iter().all(|backup| partial_files(backup) > 0));
        disk.assert_every_method_combines(&chain);
    }
}

#[test]
fn random_histories_on_17() {
    play(17, 3..4);
}

#[test]
fn random_histories_on_18() {
    play(18, 0..2);
}

#[test]
#[ignore = "writes about 15 GB"]
fn a_table_that_crosses_the_segment_boundary_both_ways() {
    const SEGMENT: u32 = 131_072;
    let Some(postgres) = Postgres::at_least(17) else { return };
    let disk = Disk::new(8192);
    let mut chain = Chain::new(History::cluster(&postgres).start(), disk.path());
    let insert = |first, last| format!("INSERT INTO big SELECT generate_series({first}, {last})");
    let update = |n| format!("UPDATE big SET version = version + 1 WHERE id % 997 = {n}");
    let cut = |top| format!("DELETE FROM big WHERE id > {top}");
    let vacuum = || "VACUUM (FREEZE, INDEX_CLEANUP ON) big".to_owned();
    // One row to a page, so that rows count blocks and there is little WAL.
    let create = "CREATE TABLE big (id int PRIMARY KEY, version int DEFAULT 0,
                  filler char(500) DEFAULT '') WITH (fillfactor = 10)";
    let copy = format!("COPY big (id) FROM PROGRAM 'seq {} {}'", SEGMENT - 8999, SEGMENT + 700);
    let rounds = [
        (vec![create.into(), insert(1, SEGMENT + 5000), vacuum()], true),
        (vec![update(1), insert(SEGMENT + 5001, SEGMENT + 6000)], true),
        (vec![cut(SEGMENT - 9000), vacuum(), update(2)], false),
        (vec![copy, update(3)], true),
        (vec![cut(SEGMENT - 8500), vacuum(), insert(SEGMENT - 8499, SEGMENT + 300)], true),
    ];
    for (statements, has_second_segment) in rounds {
        for statement in statements {
            chain.source().sql(&statement);
        }
        let crosses = chain.source().sql("SELECT pg_relation_size('big') > 1024 ^ 3");
        assert_eq!(crosses == "t", has_second_segment);
        chain.back_up(|step| take(step, step.index % 2 == 1));
        if !has_second_segment {
            chain.assert_combines(disk.path(), |step| combine(step, ""));
        }
    }
    disk.assert_every_method_combines(&chain);
}
