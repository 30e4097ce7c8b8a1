//! What a backup holds, and how it reaches the stages.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use astreamer::{Filter, Member, MemberSink};
use pgbase_core::{Backup, Event};
use pgbase_local::LocalError;
use pgbase_testkit::{Postgres, RunCommand, Scratch, give_to_server, noise};

use crate::{damage, directory, discard, small, source, sql};

/// Each entry's type, mode and path, through links and without WAL segments.
fn entries(backup: &Path) -> BTreeSet<String> {
    let listing = Command::new("find").arg("-L").arg(backup).args(["-printf", "%y %m %P\n"]).run();
    listing.lines().filter(|line| !line.contains("00000001")).map(String::from).collect()
}

fn lists_what_the_server_lists(major: u32) {
    let Some(postgres) = Postgres::version(major) else { return };
    let (server, scratch) = (small(&postgres).initdb_arg("-g").start(), Scratch::new());
    let (data, outside) = (server.data_dir(), server.create_tablespace("outside"));
    for name in ["inside", "log/pg_notify", "base/pgsql_tmp", "log/empty"] {
        fs::create_dir_all(data.join(name)).unwrap();
    }
    fs::create_dir(outside.join("PG_9_1")).unwrap();
    give_to_server(data);
    let files = "log/a log/backup_label log/pg_notify/x base/pgsql_tmp/x log/t1_2 \
                 base/1/099 pg_subtrans/x backup_manifest global/pg_internal.init.7 pg_wal/x";
    files.split(' ').for_each(|name| drop(server.write_file(name, "")));
    if major >= 17 {
        // Older servers have left it out only since a minor release.
        server.write_file(".DS_Store", "");
    }
    std::os::unix::fs::symlink("log/a", data.join("link")).unwrap();
    server.sql(&format!("CREATE TABLESPACE inside LOCATION '{}/inside'", data.display()));
    server.sql(
        "CREATE UNLOGGED TABLE unlogged TABLESPACE outside AS SELECT 1 id;
         CREATE TABLE kept TABLESPACE inside AS SELECT 1 id",
    );
    let mut session =
        server.command("psql").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    writeln!(session.stdin.as_ref().unwrap(), "CREATE TEMP TABLE brief AS SELECT 1;").unwrap();
    server.wait_for("SELECT count(*) = 1 FROM pg_class WHERE relname = 'brief'");
    server.sql("CHECKPOINT");

    let spaces = |tool: &str| {
        [
            (outside.clone(), scratch.join(format!("{tool}-1"))),
            (data.join("inside"), scratch.join(format!("{tool}-2"))),
        ]
    };
    let (ours, stock) = (scratch.join("ours"), scratch.join("stock"));
    let flags = spaces("stock").map(|(from, to)| format!("-T{}={}", from.display(), to.display()));
    server.command("pg_basebackup").args(["-Nc", "fast", "-D"]).arg(&stock).args(flags).run();
    let warnings = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&warnings);
    let backup = Backup::new(source(&server), directory(&ours, &spaces("ours")));
    let backup = backup.observer(move |event| {
        if let Event::Warning { message: text, .. } = event {
            seen.lock().unwrap().push(text.to_owned());
        }
    });
    backup.run().unwrap();
    postgres.verify_backup(&ours).unwrap();
    let (ours, stock) = (entries(&ours), entries(&stock));
    assert_eq!(ours.symmetric_difference(&stock).collect::<Vec<_>>(), [""; 0]);
    assert_eq!(*warnings.lock().unwrap(), ["skipping special file \"link\""]);

    Backup::new(sql::source(&server), directory(&scratch.join("sql"), &spaces("sql")))
        .run()
        .unwrap();
    postgres.verify_backup(scratch.join("sql")).unwrap();
    // SQL shows neither links nor modes.
    let differences = &entries(&scratch.join("sql")) ^ &stock;
    let (added, odd): (Vec<_>, Vec<_>) = differences.iter().partition(|it| it.ends_with(" link"));
    assert_eq!(added, ["f 640 link"]);
    let with_modes = |it: &&&String| it.starts_with("f 640 ") || it.starts_with("d 750 ");
    let paths = |keep: bool| {
        BTreeSet::from_iter(odd.iter().filter(|it| with_modes(it) == keep).map(|it| &it[6..]))
    };
    assert_eq!(paths(true), paths(false));
    drop(session.stdin.take());
    session.wait().unwrap();
}

#[test]
fn lists_what_13_lists() {
    lists_what_the_server_lists(13);
}

#[test]
fn lists_what_18_lists() {
    lists_what_the_server_lists(18);
}

#[test]
fn files_may_vanish_shrink_and_grow_and_only_the_first_sink_gets_the_top() {
    let Some(postgres) = Postgres::newest() else { return };
    let (server, scratch) = (small(&postgres).start(), Scratch::new());
    let (data, contents) = (scratch.join("data"), noise(1, 1 << 20));
    let [gone, shrinks, grows] =
        ["gone", "shrinks", "grows"].map(|name| server.write_file(name, &contents));
    let first_sinks = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&first_sinks);
    let backup = Backup::new(source(&server), directory(&data, &[]))
        .observer(move |event| {
            if let Event::Started(_) = event {
                fs::remove_file(&gone).unwrap();
            }
        })
        .stage(move |place, next| {
            let (is_first, shrinks, grows) =
                (place.is_first_sink(), shrinks.clone(), grows.clone());
            counter.fetch_add(is_first.into(), Ordering::Relaxed);
            let resize = |path: &Path, size| File::options().write(true).open(path)?.set_len(size);
            let watch = move |member: &Member| {
                match member.path() {
                    b"shrinks" => resize(&shrinks, 300_000).unwrap(),
                    b"grows" => resize(&grows, 2 << 20).unwrap(),
                    b"base/1/1259" => assert!(!is_first),
                    b"base" | b"backup_label" | b"PG_VERSION" | b"global/pg_control" => {
                        assert!(is_first)
                    }
                    _ => {}
                }
                true
            };
            Ok(Box::new(Filter::new(watch, next)) as Box<dyn MemberSink>)
        });
    backup.run().unwrap();
    assert_eq!(first_sinks.load(Ordering::Relaxed), 2, "one for the base, one for the WAL");
    postgres.verify_backup(&data).unwrap();
    let padded = [&contents[..300_000], &vec![0; contents.len() - 300_000]].concat();
    assert!(fs::read(data.join("shrinks")).unwrap() == padded);
    assert!(fs::read(data.join("grows")).unwrap() == contents && !data.join("gone").exists());
}

#[test]
fn a_damaged_page_fails_the_backup_by_file_and_block() {
    let Some(postgres) = Postgres::newest() else { return };
    let (server, scratch) = (small(&postgres).start(), Scratch::new());
    server.create_noise_table("noise", "pg_default", 1000);
    server.sql("CHECKPOINT");
    let file = damage(&server, "noise", 77);
    let error =
        Backup::new(source(&server), directory(&scratch.join("data"), &[])).run().unwrap_err();
    let named = error.downcast_ref();
    assert!(
        matches!(named, Some(LocalError::PageChecksum { path, block: 77, .. }) if *path == file),
        "{error}"
    );
    assert!(!scratch.join("data").exists());
    discard(source(&server).verify_page_checksums(false)).run().unwrap();

    // A page's checksum holds its number in the whole table.
    damage(&server, "noise", 77);
    discard(source(&server)).run().unwrap();
    fs::copy(&file, file.with_extension("1")).unwrap();
    assert!(discard(source(&server)).run().unwrap_err().to_string().contains(".1\", block 0"));
}
