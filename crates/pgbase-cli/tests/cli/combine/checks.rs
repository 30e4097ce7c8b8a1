//! What `pgbase combine` finds and mends in the stock tool's backups, judged by a server.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase_testkit::{Cluster, ClusterBuilder, Postgres, Run, Scratch, wait_until};

use crate::program::{Launch, assert_names, pgbase};

/// The three ways to combine.
#[derive(Debug, Clone, Copy)]
enum Way {
    Plain,
    Tar,
    InPlace,
}

const WAYS: [Way; 3] = [Way::Plain, Way::Tar, Way::InPlace];

/// A source and its plain backups, which go by their names.
struct Site {
    source: Cluster,
    scratch: Scratch,
}

impl Site {
    fn new(builder: ClusterBuilder) -> Self {
        let builder = builder.initdb_arg("--wal-segsize=1").setting("summarize_wal", "on");
        let source = builder.setting("autovacuum", "off").setting("wal_keep_size", "64MB").start();
        Self { source, scratch: Scratch::new() }
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.scratch.join(name)
    }

    fn in_scratch(&self, mut command: Command) -> Command {
        command.current_dir(self.scratch.path());
        command
    }

    fn backup(&self, flags: &str) -> Command {
        let mut command = self.in_scratch(self.source.command("pg_basebackup"));
        command.args(["-N", "-c", "fast"]).args(flags.split(' '));
        command
    }

    fn shell(&self, script: &str) -> String {
        self.in_scratch(Command::new("sh")).args(["-ec", script]).run()
    }

    /// The command that makes `out` of `full` and `next`.
    fn combine(&self, way: Way, flags: &str) -> Command {
        self.shell("rm -rf out packed");
        let arguments = match way {
            Way::Plain => "full next -o out",
            Way::Tar => {
                self.shell(
                    "for it in full next; do
                         mkdir -p packed/$it; cp $it/backup_manifest packed/$it; cd $it
                         tar -cf ../packed/$it/base.tar --exclude backup_manifest *; cd ..
                     done",
                );
                "packed/full packed/next -o out"
            }
            Way::InPlace => {
                self.shell("cp -a full out");
                "--in-place out next"
            }
        };
        self.in_scratch(pgbase(&format!("combine -N {arguments} {flags}")))
    }

    /// Expects each way to fail, and to leave no output or else the full backup as it was.
    #[track_caller]
    fn assert_refused(&self, words: &[&str]) {
        for way in WAYS {
            self.combine(way, "").fails_naming(words);
            self.shell(if matches!(way, Way::InPlace) {
                "diff -r full out"
            } else {
                "! test -e out"
            });
        }
    }

    fn boot(&self) -> Cluster {
        self.source.postgres().verify_backup(self.path("out")).unwrap();
        self.source.postgres().boot(self.path("out"))
    }
}

/// A site with a table `t`, and a `full` backup of that.
fn with_a_table() -> Option<Site> {
    let site = Site::new(Postgres::at_least(17)?.cluster());
    site.source.create_noise_table("t", "pg_default", 200);
    site.source.create_noise_table("unchanged", "pg_default", 200);
    site.source.sql("VACUUM FREEZE t, unchanged");
    site.backup("-D full").run();
    site.source.sql("UPDATE t SET id = -id WHERE id = 1");
    Some(site)
}

fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
}

#[test]
fn visibility_maps_become_those_of_the_source() {
    const BY_INDEX: &str = "SET enable_seqscan = off; SET enable_bitmapscan = off;
                            SELECT count(*) FROM t WHERE id > 0";
    const MAPS: &str = "SELECT pg_visibility_map('t'); SELECT pg_visibility_map('cut')";
    let Some(postgres) = Postgres::version(17) else { return };
    for has_checksums in [true, false] {
        let site = Site::new(postgres.cluster().data_checksums(has_checksums));
        let source = &site.source;
        source.sql(
            "CREATE EXTENSION pg_visibility;
             CREATE TABLE t AS SELECT id, repeat('x', 80) FROM generate_series(1, 5000) id;
             CREATE INDEX ON t (id); CREATE TABLE cut AS TABLE t; DELETE FROM cut WHERE id > 2000",
        );
        source.sql("VACUUM (FREEZE, TRUNCATE false) t, cut");
        site.backup("-D full").run();
        source.sql("UPDATE t SET id = id WHERE id <= 100");
        source.sql("SELECT FROM t WHERE id = 3000 FOR UPDATE");
        source.sql("VACUUM cut");
        site.backup("-D next -i full/backup_manifest").run();

        if source.sql("SHOW server_version_num").parse::<u32>().unwrap() < 170_011 {
            let mut stock = site.in_scratch(postgres.command("pg_combinebackup"));
            stock.args(["-N", "full", "next", "-o", "out"]).run();
            assert_eq!(site.boot().sql(BY_INDEX), "5100", "the chain has no fault to mend");
        }
        let maps = source.sql(MAPS);
        assert_names(&maps, &["(0,f,f)", ",t,f)", ",t,t)"]);
        let flags = if has_checksums { ["", "", "--no-check"] } else { ["--no-check", "", ""] };
        for (way, flags) in WAYS.into_iter().zip(flags) {
            site.combine(way, flags).succeeds();
            let copy = site.boot();
            assert_eq!(copy.sql(MAPS), maps, "{way:?}");
            assert_eq!(copy.sql(BY_INDEX), "5000", "{way:?}");
            // A bit past the table's end would be wrong once it has grown again.
            copy.sql("INSERT INTO cut TABLE t");
            assert_eq!(copy.sql("SELECT pg_check_visible('cut'), pg_check_frozen('t')"), "");
        }
    }
}

#[test]
fn damage_is_refused_and_lost_directories_are_made() {
    let Some(site) = with_a_table() else { return };
    site.backup("-D next -i full/backup_manifest").run();
    let table = site.source.sql("SELECT pg_relation_filepath('unchanged')");
    let label = fs::read_to_string(site.path("next/backup_label")).unwrap();
    let (start, segment) = label.split_once(" (file ").unwrap();
    let start: pgbase::Lsn = start.rsplit(' ').next().unwrap().parse().unwrap();
    let segment = &segment[..24];
    for (file, offset, name) in [
        (format!("full/{table}"), 10 * 8192 + 4000, &*table),
        (format!("next/pg_wal/{segment}"), start.0 % (1 << 20) + 20, segment),
    ] {
        flip(&site.path(&file), offset);
        site.assert_refused(&[name]);
        site.combine(Way::Plain, "--link").fails_naming(&[name]);
        site.combine(Way::Plain, "--link --no-check").succeeds();
        pgbase("verify").arg(site.path("out")).fails_naming(&[name]);
        flip(&site.path(&file), offset);
    }

    site.shell("find full next -type d -empty -delete");
    for way in WAYS {
        assert_eq!(site.combine(way, "").succeeds(), "");
        let copy = site.boot();
        copy.sql("CHECKPOINT");
        assert_eq!(copy.table_digest("t"), site.source.table_digest("t"), "{way:?}");
    }
}

#[test]
fn wal_that_is_kept_elsewhere_is_named_and_checked() {
    let Some(site) = with_a_table() else { return };
    site.backup("-D next -i full/backup_manifest -X none").run();
    site.source.sql("SELECT pg_switch_wal()");
    let wal = site.source.data_dir().join("pg_wal");
    site.shell(&format!("mkdir archive empty; cp {}/0* archive", wal.display()));
    let label = fs::read_to_string(site.path("next/backup_label")).unwrap();
    let words = ["has no WAL", label.split(' ').nth(3).unwrap()];

    assert_names(&site.combine(Way::Plain, "").succeeds(), &words);
    assert_names(&site.combine(Way::Tar, "").succeeds(), &words);
    site.combine(Way::InPlace, "").fails_naming(&[&words[..], &["-w", "--no-check"]].concat());
    site.shell("diff -r full out");
    site.combine(Way::InPlace, "-w empty").fails_naming(&["empty", "WAL"]);
    site.shell("diff -r full out");
    site.combine(Way::InPlace, "--no-check").succeeds();
    site.combine(Way::InPlace, "-w archive").succeeds();
    site.shell("cp archive/* out/pg_wal");
    assert_eq!(site.boot().table_digest("t"), site.source.table_digest("t"));
}

#[test]
fn a_tablespace_made_during_the_newest_backup_is_refused() {
    let Some(site) = with_a_table() else { return };
    let mut running = site.backup("-D next -i full/backup_manifest -r 4M").launch();
    wait_until("the backup has begun", || site.path("next/backup_label").exists());
    let sender = site.source.sql("SELECT pid FROM pg_stat_progress_basebackup");
    site.shell(&format!("kill -s STOP {sender}"));
    site.source.create_tablespace("late");
    site.source.sql("DROP TABLESPACE late");
    site.shell(&format!("kill -s CONT {sender}"));
    assert!(running.finish().0.success());
    site.assert_refused(&["tablespace"]);
}

#[test]
fn a_copy_is_rolled_forward_without_the_originals_tablespaces() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let site = Site::new(postgres.cluster());
    let spaces = ["used", "empty"].map(|name| (name, site.source.create_tablespace(name)));
    let mapping =
        |old: &Path, new: String| format!("-T{}={}", old.display(), site.path(new).display());
    let take = |flags: &str, backup: &str| {
        let mappings = spaces.iter().map(|(name, old)| mapping(old, format!("{backup}-{name}")));
        site.backup(flags).args(mappings).run();
    };
    site.source.create_noise_table("t", "used", 200);
    take("-D full", "full");
    site.source.sql("UPDATE t SET id = -id WHERE id = 1");
    take("-D next -i full/backup_manifest", "next");
    site.shell("rmdir full-empty/PG_* next-empty/PG_*");

    site.combine(Way::InPlace, "").fails_naming(&["full-used|full-empty", "-T"]);
    let to_copy =
        |(name, _): &(&str, _)| mapping(&site.path(format!("full-{name}")), format!("out-{name}"));
    site.combine(Way::InPlace, "").args(spaces.iter().map(to_copy)).succeeds();
    let copy = site.boot();
    assert_eq!(copy.table_digest("t"), site.source.table_digest("t"));
    copy.sql("CREATE TABLE more TABLESPACE empty AS TABLE t");
    postgres.verify_backup(site.path("full")).unwrap();
}

#[test]
fn a_gap_in_a_tar_chain_is_called_one() {
    let Some(site) = with_a_table() else { return };
    site.source.create_noise_table("late", "pg_default", 50);
    site.backup("-Ft -D lost -i full/backup_manifest").run();
    site.backup("-Ft -z -D last -i lost/backup_manifest").run();
    let mut command = site.in_scratch(pgbase("combine full last -o out"));
    command.fails_naming(&["\"last\" builds on", "a backup is missing"]);
}
