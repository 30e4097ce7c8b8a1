//! `pgbase combine` on a real server's backups.

mod checks;
mod outputs;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use pgbase_testkit::{Cluster, Postgres, RunCommand, Scratch};

use crate::program::{Launch, assert_names, pgbase};

/// Three backups by `pg_basebackup`, of a source that has not changed since.
///
/// The table `t` is cut in half before the second, and before the third grows again by pages
/// that no WAL record mentions. The third has a linked `pg_wal` and a stale checksum for
/// `postgresql.auto.conf`.
struct Chain {
    source: Cluster,
    scratch: Scratch,
}

impl Chain {
    fn shared() -> Option<&'static Self> {
        static CHAIN: OnceLock<Chain> = OnceLock::new();
        let postgres = Postgres::at_least(17)?;
        Some(CHAIN.get_or_init(|| Self::new(&postgres)))
    }

    fn new(postgres: &Postgres) -> Self {
        let builder = postgres.cluster().initdb_arg("--wal-segsize=1").setting("autovacuum", "off");
        let source = builder.setting("summarize_wal", "on").setting("shared_buffers", "128MB");
        let chain = Self { source: source.start(), scratch: Scratch::new() };
        let (source, space) = (&chain.source, chain.source.create_tablespace("space"));
        let take = |name: &str, after: Option<&str>, flags: &[&str]| {
            let mut command = source.command("pg_basebackup");
            command.args(["-N", "-c", "fast", "-D"]).arg(chain.scratch.join(name)).args(flags);
            command.arg("-T").arg(mapping(&space, &chain.scratch.join(format!("{name}-space"))));
            if let Some(after) = after {
                command.arg("-i").arg(chain.scratch.join(after).join("backup_manifest"));
            }
            command.run();
        };
        source.create_noise_table("far", "space", 100);
        source.sql("CREATE TABLE t AS SELECT n, repeat('x', 100) FROM generate_series(1, 60000) n");
        source.sql("VACUUM FREEZE t");
        take("full", None, &[]);
        source.sql("DELETE FROM t WHERE n > 30000");
        source.sql("VACUUM t");
        take("second", Some("full"), &[]);
        source
            .sql("COPY t FROM PROGRAM 'yes \"0,$(printf %0100d 0)\" | head -n 8500' (FORMAT csv)");
        source.sql("DELETE FROM far WHERE ctid = '(0,1)'");
        take(
            "third",
            Some("second"),
            &["-R", "--waldir", chain.scratch.join("wal").to_str().unwrap()],
        );
        chain
    }

    /// Adds the chain, an output at `out` in `scratch`, and the mapping that it needs.
    fn give_to(&self, mut command: Command, scratch: &Scratch) -> Command {
        command.current_dir(self.scratch.path()).args(["full", "second", "third", "-N", "-o"]);
        command.arg(scratch.join("out")).arg("-T");
        command.arg(mapping(&self.scratch.join("third-space"), &scratch.join("space")));
        command
    }

    fn combine(&self, flags: &str, scratch: &Scratch) -> Command {
        self.give_to(pgbase(&format!("combine {flags}")), scratch)
    }
}

fn mapping(old: &Path, new: &Path) -> String {
    format!("{}={}", old.display(), new.display())
}

fn manifest_of(scratch: &Scratch) -> String {
    fs::read_to_string(scratch.join("out/backup_manifest")).unwrap()
}

#[test]
fn deleted_rows_stay_deleted_and_linked_wal_comes_along() {
    let (Some(chain), scratch) = (Chain::shared(), Scratch::new()) else { return };
    let (source, out) = (&chain.source, scratch.join("out"));
    assert_eq!(chain.combine("", &scratch).succeeds(), "");
    source.postgres().verify_backup(&out).unwrap();

    // The history is one that tempts: the table ends in pages that only the full backup has.
    let table = PathBuf::from(source.sql("SELECT pg_relation_filepath('t')"));
    let (old, new) = (chain.scratch.join("full").join(&table), out.join(&table));
    let (old, new) = (fs::read(old).unwrap(), fs::read(new).unwrap());
    assert!(!chain.scratch.join("third").join(&table).exists());
    assert!(new.len() < old.len() && new.ends_with(&[0; 8192]));

    fs::remove_file(out.join("standby.signal")).unwrap();
    let copy = source.postgres().boot(&out);
    assert_eq!(copy.sql("SELECT count(*) FROM t"), "38500");
    for table in ["t", "far"] {
        assert_eq!(copy.table_digest(table), source.table_digest(table), "{table}");
    }
}

#[test]
fn the_recovery_settings_get_a_true_checksum() {
    let (Some(chain), scratch) = (Chain::shared(), Scratch::new()) else { return };
    chain.combine("--manifest-checksums sha256", &scratch).succeeds();
    chain.source.postgres().verify_backup(scratch.join("out")).unwrap();
    let settings = scratch.join("out/postgresql.auto.conf");
    assert!(fs::read_to_string(&settings).unwrap().contains("primary_conninfo"));
    let sum = Command::new("sha256sum").arg(settings).run();
    let manifest = manifest_of(&scratch);
    let entry = manifest.lines().find(|line| line.contains("postgresql.auto.conf")).unwrap();
    assert!(entry.contains(&sum[..64]), "{entry}");
}

#[test]
fn the_last_method_wins_and_links_are_warned_of() {
    let Some(chain) = Chain::shared() else { return };
    for (flags, linked) in [("--clone --copy -k", true), ("--link --clone --copy -j1", false)] {
        let scratch = Scratch::new();
        let said = chain.combine(flags, &scratch).succeeds();
        assert_eq!(said.contains("warning: the output shares files"), linked, "{said}");
        assert_eq!(scratch.join("out/PG_VERSION").metadata().unwrap().nlink() > 1, linked);
        chain.source.postgres().verify_backup(scratch.join("out")).unwrap();
    }
    for input in ["full", "third"] {
        chain.source.postgres().verify_backup(chain.scratch.join(input)).unwrap();
    }
}

#[test]
fn a_dry_run_prints_what_the_real_one_reports() {
    let (Some(chain), scratch) = (Chain::shared(), Scratch::new()) else { return };
    let told = chain.combine("--dry-run --copy", &scratch).run();
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
    let size = told.split(' ').nth(1).unwrap();
    assert_names(&told, &["would clone: 0 bytes", &format!("would copy: {size} bytes")]);

    let flags = "--copy -d -P --no-manifest --sync-method syncfs";
    let said = chain.combine(flags, &scratch).succeeds();
    assert_names(&said, &[&format!("{size} copied"), "\"PG_VERSION\": from 1", "100%"]);
    assert!(!scratch.join("out/backup_manifest").exists());
}

#[test]
fn what_the_stock_tool_refuses_is_refused() {
    let (Some(chain), scratch) = (Chain::shared(), Scratch::new()) else { return };
    for (arguments, words) in [
        ("full second", &["--output"][..]),
        ("-o OUT", &["DIRECTORY"]),
        ("-o OUT full third", &["\"full\"", "\"third\"", "missing"]),
        ("-o OUT second full", &["\"second\"", "\"full\"", "oldest first"]),
        ("-o OUT second third", &["\"second\"", "must be a full"]),
        ("-o OUT full nowhere", &["nowhere"]),
        ("-o OUT full second", &["second-space", "needs a tablespace mapping"]),
        ("-o OUT full -T a=/b", &["absolute"]),
        ("-o OUT full -T /a", &["OLDDIR=NEWDIR"]),
        ("-o OUT full --manifest-checksums md5", &["md5", "SHA512"]),
        ("-o OUT full --sync-method never", &["never"]),
    ] {
        let out = scratch.join("out");
        let with_arguments = |mut command: Command| {
            let words =
                arguments.split(' ').map(|it| if it == "OUT" { &out } else { Path::new(it) });
            command.current_dir(chain.scratch.path()).args(words);
            command
        };
        with_arguments(pgbase("combine")).fails_naming(words);
        assert!(!out.exists(), "{arguments}");
        let stock = with_arguments(chain.source.postgres().command("pg_combinebackup")).try_run();
        assert!(stock.is_err(), "{arguments}");
        let _ = fs::remove_dir_all(out);
    }
}
