//! Backups in a real S3 server on loopback. Every command here gets static credentials and a
//! loopback endpoint from [`Via::via`].

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use pgbase_testkit::{
    History, HttpFault, HttpProxy, Postgres, S3Prefix, S3Server, Scratch, Unpacked,
};

use crate::encryption::Key;
use crate::fixtures::{Source, simple, with_tablespace};
use crate::program::{Launch, Running, backup, pgbase};

trait Via {
    fn via(&mut self, port: u16) -> &mut Self;
}

impl Via for Command {
    fn via(&mut self, port: u16) -> &mut Self {
        self.envs(S3Server::variables(port))
    }
}

/// A full backup and two incremental ones: compressed, encrypted and with a tablespace.
fn a_chain_restores_through(server: &S3Server, port: u16, postgres: &Postgres, key: &Key) {
    let source = Source::new(History::cluster(postgres)).with_tablespace();
    source.create_noise_table("large", "space", 11_000);
    source.sql("VACUUM FREEZE");
    let prefixes = [(); 3].map(|()| server.prefix());
    let urls = prefixes.each_ref().map(S3Prefix::url);
    let priors =
        [String::new(), format!("-i {}", urls[0]), format!("-i {}/backup_manifest", urls[1])];
    for (url, prior) in urls.iter().zip(priors) {
        source.pgbench_run(20);
        source.sql("UPDATE large SET id = id + 1000001 WHERE id % 3000 = 1");
        let flags = format!("-Z zstd {} -D {url} {prior}", key.encrypt_to());
        // There is no local disk to use.
        backup(source.port(), &flags).via(port).env("TMPDIR", "/nonexistent").succeeds();
    }
    let oid = source.sql("SELECT oid FROM pg_tablespace WHERE spcname = 'space'");
    let space = format!("{oid}.tar.zst.age");
    for prefix in &prefixes {
        let manifests = ["backup_manifest.age", "backup_manifest.outline"];
        let rest = ["base.tar.zst.age", "pg_wal.tar.age"];
        assert_eq!(prefix.objects(), [&[&*space], &manifests[..], &rest].concat());
        assert!(prefix.uploads().is_empty());
        pgbase(&format!("verify {} {}", key.identity(), prefix.url())).via(port).succeeds();
    }
    assert!(prefixes[0].get(&space).len() > 8 << 20 && prefixes[2].get(&space).len() < 1 << 20);

    let scratch = Scratch::new();
    let (output, old) = (scratch.join("output"), source.tablespace.as_ref().unwrap());
    let mapping = format!("-T {}={}", old.display(), scratch.join("space").display());
    let mut combine = pgbase(&format!("combine -N {} {mapping} -o", key.identity()));
    combine.arg(&output).args(&urls).via(port).succeeds();
    postgres.verify_backup(&output).unwrap();
    std::fs::remove_dir_all(&output).unwrap();
    std::fs::remove_dir_all(scratch.join("space")).unwrap();

    // From bucket to bucket, where no local file can be as large as the full backup's big table.
    let merged = server.prefix();
    let flags =
        format!("combine {} {} -Z zstd -o {}", key.identity(), key.encrypt_to(), merged.url());
    let mut limited = pgbase_testkit::clean_command("prlimit");
    limited.arg(format!("--fsize={}", 10 << 20)).arg(env!("CARGO_BIN_EXE_pgbase"));
    limited.args(flags.split(' ')).args(&urls).via(port).succeeds();
    let mut combine = pgbase(&format!("combine -N {} {mapping} -o", key.identity()));
    combine.arg(&output).arg(merged.url()).via(port).succeeds();
    postgres.verify_backup(&output).unwrap();
    let restored = postgres.boot(&output);
    source.assert_restored_in(&restored);
    for table in ["large", "pgbench_accounts", "pgbench_history"] {
        assert_eq!(restored.table_digest(table), source.table_digest(table), "{table}");
    }
}

#[test]
fn an_encrypted_chain_restores_in_one_command() {
    let Some(server) = S3Server::shared() else { return };
    let Some((postgres, key)) = Postgres::at_least(17).zip(Key::new()) else { return };
    a_chain_restores_through(server, server.port(), &postgres, &key);
}

#[test]
fn an_encrypted_chain_restores_over_a_bad_network() {
    use HttpFault::{CutReply, DropReply, DropRequest};
    let Some(server) = S3Server::shared() else { return };
    let Some((postgres, key)) = Postgres::at_least(17).zip(Key::new()) else { return };
    let proxy = HttpProxy::flaky(server.port());
    a_chain_restores_through(server, proxy.port(), &postgres, &key);
    for fault in [HttpFault::BUSY, DropRequest, DropReply, CutReply] {
        assert!(proxy.count(&fault) > 10, "{fault:?}");
    }
}

#[test]
fn stock_tools_read_a_downloaded_copy_and_it_is_never_overwritten() {
    let Some((source, server)) = with_tablespace().zip(S3Server::shared()) else { return };
    let (prefix, scratch, port) = (server.prefix(), Scratch::new(), server.port());
    let flags = format!("-Z server-lz4 -D {}", prefix.url());
    backup(source.port(), &flags).via(port).succeeds();
    backup(source.port(), &flags).via(port).fails_naming(&[&prefix.url(), "not empty"]);

    prefix.download(&scratch.join("copy"));
    let unpacked = Unpacked::new(scratch.join("copy"));
    source.postgres().verify_backup(unpacked.data_dir()).unwrap();
    source.assert_restored_in(&unpacked.boot(source.postgres()));

    let verify = || pgbase(&format!("verify {}", prefix.url())).via(port).launch();
    verify().succeeds();
    let base = prefix.get("base.tar.lz4");
    prefix.put("base.tar.lz4", &base[..base.len() / 2]);
    verify().fails_naming(&["base.tar.lz4", "truncated"]);
}

/// Starts a backup through `source_port`, and waits until its uploads are open.
fn begin(source_port: u16, server: &S3Server, prefix: &S3Prefix<'_>) -> Running {
    let flags = format!("-D {}", prefix.url());
    let mut running = backup(source_port, &flags).via(server.port()).launch();
    running.wait_until("both uploads are open", || prefix.uploads().len() == 2);
    running
}

#[test]
fn an_interrupted_backup_leaves_nothing_and_a_killed_one_says_what_to_remove() {
    let Some((source, server)) = simple().zip(S3Server::shared()) else { return };
    let (prefix, proxy, port) = (server.prefix(), source.stalling_proxy(), server.port());
    let mut running = begin(proxy.port(), server, &prefix);
    running.signal("INT");
    assert_eq!(running.finish().0.signal(), Some(2));
    prefix.assert_empty();

    drop(begin(proxy.port(), server, &prefix));
    let [claim] = prefix.objects().try_into().unwrap();
    let run = |flags: String| backup(source.port(), &flags).via(port).launch();
    let url = prefix.url();
    run(format!("-D {url}")).fails_naming(&[&claim, "killed", "remove"]);
    if source.postgres().major() >= 17 {
        let summarizing = source.postgres().cluster().setting("summarize_wal", "on").start();
        backup(summarizing.port(), &format!("-D {} -i {url}", server.prefix().url()))
            .via(port)
            .fails_naming(&["not a finished backup"]);
    }
    pgbase(&format!("verify {url}")).via(port).fails_naming(&[&claim]);
    prefix.delete(&claim);
    run(format!("-D {url} -Z lz4")).succeeds();
}

#[test]
fn a_service_that_stays_busy_fails_the_backup_and_its_uploads_are_aborted() {
    let Some((source, server)) = simple().zip(S3Server::shared()) else { return };
    let proxy = HttpProxy::start(server.port(), |request| {
        if request.is("PUT", "base.tar?partNumber=2&") { HttpFault::BUSY } else { HttpFault::None }
    });
    let prefix = server.prefix();
    backup(source.port(), &format!("--bucket-patience 1 -D {}", prefix.url()))
        .via(proxy.port())
        .fails_naming(&[&format!("{}/base.tar", prefix.url()), "503"]);
    prefix.assert_empty();
}

#[test]
fn an_outage_is_not_taken_for_damage_and_damage_is() {
    let Some((source, server)) = simple().zip(S3Server::shared()) else { return };
    let Some(key) = Key::new() else { return };
    for (encrypt, object) in
        [(String::new(), "base.tar.lz4"), (key.encrypt_to(), "base.tar.lz4.age")]
    {
        let prefix = server.prefix();
        let flags = format!("-Z lz4 {encrypt} -D {}", prefix.url());
        backup(source.port(), &flags).via(server.port()).succeeds();
        let verify = format!("verify --bucket-patience 1 {} {}", key.identity(), prefix.url());
        let denied = HttpFault::Reply(403, "<Error><Code>AccessDenied</Code></Error>");
        for (name, fault) in [
            ("base.tar", HttpFault::BUSY),
            ("pg_wal.tar", denied),
            ("backup_manifest", HttpFault::DropReply),
        ] {
            let proxy = HttpProxy::start(server.port(), move |request| {
                if request.is("GET", name) { fault.clone() } else { HttpFault::None }
            });
            let words = ["could not read the backup \"", name];
            let said = pgbase(&verify).via(proxy.port()).fails_naming(&words);
            assert!(!said.contains("failed verification"), "{said}");
        }
        let sound = prefix.get(object);
        for damaged in [&sound[..sound.len() / 2], &sound[..30], &sound[1..]] {
            prefix.put(object, damaged);
            pgbase(&verify).via(server.port()).fails_naming(&["failed verification", "base.tar"]);
        }
    }
}

#[test]
fn an_archive_that_cannot_fit_is_refused_at_the_start() {
    let Some((postgres, server)) = Postgres::newest().zip(S3Server::shared()) else { return };
    let (source, prefix) = (postgres.cluster().start(), server.prefix());
    let sparse = std::fs::File::options().write(true).open(source.write_file("sparse", ""));
    sparse.unwrap().set_len(60 << 30).unwrap();
    backup(source.port(), &format!("--bucket-part-size 5 -D {}", prefix.url()))
        .via(server.port())
        .fails_naming(&["base.tar", "can hold only 52428800000"]);
    prefix.assert_empty();
}

#[test]
fn a_backup_of_100_gb_takes_under_256_mib_with_all_its_parts_in_flight() {
    let Some((postgres, server)) = Postgres::newest().zip(S3Server::shared()) else { return };
    let Some(key) = Key::new() else { return };
    let (source, prefix) = (postgres.cluster().start(), server.prefix());
    let sparse = std::fs::File::options().write(true).open(source.write_file("sparse", ""));
    sparse.unwrap().set_len(100_000_000_000).unwrap();
    let proxy = HttpProxy::start(server.port(), |request| {
        if request.is("PUT", "partNumber") { HttpFault::Stall } else { HttpFault::None }
    });
    let flags = format!("{} -D {}", key.encrypt_to(), prefix.url());
    let mut running = backup(source.port(), &flags).via(proxy.port()).launch();
    running.wait_until("all parts are in flight", || proxy.count(&HttpFault::Stall) >= 5);
    // Time to fill the next part, or for a writer that does not wait to show it.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let status = std::fs::read_to_string(format!("/proc/{}/status", running.child.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak: u64 = peak.trim_end_matches("kB").trim().parse().unwrap();
    assert!((80 << 10..256 << 10).contains(&peak), "{peak} KiB");
    running.signal("TERM");
    running.finish();
    prefix.assert_empty();
}

#[test]
fn bad_uses_are_refused_before_anything_is_written() {
    let Some((source, server)) = simple().zip(S3Server::shared()) else { return };
    let (prefix, scratch) = (server.prefix(), Scratch::new());
    for (flags, words) in [
        (format!("-Fp -D {}", prefix.url()), "only tar"),
        (format!("--bucket-part-size 1 -D {}", prefix.url()), "5 to 5120 MiB"),
        ("--bucket-concurrency 2 -D out".into(), "URL"),
        ("-D S3://backups/a".into(), "s3://, gs:// or az://"),
    ] {
        backup(source.port(), &flags)
            .via(server.port())
            .current_dir(&scratch)
            .fails_naming(&[words]);
    }
    prefix.assert_empty();
    assert_eq!(std::fs::read_dir(&scratch).unwrap().count(), 0);
}
