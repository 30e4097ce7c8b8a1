use super::*;

#[test]
fn recovery_stops_at_a_hole_and_does_not_promote() {
    let Some(recording) = recording() else { return };
    let (postgres, backup) = (&recording.postgres, recording.scratch.join("backup"));
    let archive = Archive::holding(recording, (0..12).filter(|index| *index != 7));
    let scratch = Scratch::new();
    let data = archive.restore(&backup, &scratch, "");
    let log = postgres.try_boot(&data).map_or_else(
        |log| log,
        |server| {
            pgbase_testkit::wait_until("the server ends", || !data.join("postmaster.pid").exists());
            server.log()
        },
    );
    assert_names(&log, &["hole", &recording.segments[7], "exit code 200"]);
    assert!(!data.join("pg_wal/00000002.history").exists());

    archive.push(&recording.path(7)).succeeds();
    assert_eq!(rows_after_recovery(postgres, &data), "12");
    assert_eq!(fetched_ahead(&data), 0);
}

fn fetched_ahead(data: &Path) -> usize {
    files_below(data).iter().filter(|name| name.contains("pgbase_fetched")).count()
}

#[test]
fn what_was_fetched_beyond_a_target_does_not_outlast_the_next_start() {
    let Some(recording) = recording() else { return };
    let (archive, scratch) = (Archive::holding(recording, 0..12), Scratch::new());
    let size = pgbase::WalSegmentSize::new(1 << 20).unwrap();
    let target = pgbase::format::WalSegment::parse(recording.segments[6].as_bytes(), size).unwrap();
    let settings = format!("recovery_prefetch = off\nrecovery_target_lsn = '{}'", target.start());
    let data = archive.restore(&recording.scratch.join("backup"), &scratch, &settings);
    let mut server = recording.postgres.boot(&data);
    server.wait_for("SELECT pg_is_wal_replay_paused()");
    server.stop();
    assert!(fetched_ahead(&data) > 1);
    fs::remove_file(data.join("recovery.signal")).unwrap();
    server.start();
    assert_eq!(fetched_ahead(&data), 0);
}

#[test]
fn a_server_archives_every_kind_of_file_and_recovery_follows_its_failover() {
    let Some(postgres) = Postgres::newest() else { return };
    let (archive, scratch) = (Archive::new(""), Scratch::new());
    let builder = roomy(&postgres).setting("archive_mode", "on");
    let mut primary = builder.setting("archive_command", &archive.setting("wal-push %p")).start();
    let await_archived = |server: &Cluster, name: &str| {
        let done = server.data_dir().join(format!("pg_wal/archive_status/{name}.done"));
        pgbase_testkit::wait_until("the segment is archived", || done.exists());
    };
    primary.sql("CREATE TABLE t (n int)");
    backup(primary.port(), "-X none -D").arg(scratch.join("backup")).succeeds();
    let standby = primary.standby();
    await_archived(&primary, &add_row_and_switch(&primary));
    primary.sql("INSERT INTO t VALUES (2)");
    standby.catch_up_with(&primary);
    primary.crash();
    standby.promote();
    let names = [(); 3].map(|()| add_row_and_switch(&standby));
    await_archived(&standby, &names[2]);

    let listing = archive.open().list_wal(&CancelToken::new()).unwrap();
    let stored: Vec<_> = listing.files().iter().map(|it| it.file.to_string()).collect();
    for suffix in [".history", ".partial", ".backup"] {
        let name = stored.iter().rfind(|name| name.ends_with(suffix)).expect(suffix);
        let owner = if suffix == ".backup" { &primary } else { &standby };
        let path = owner.data_dir().join("pg_wal").join(name);
        if suffix == ".backup" {
            // A server removes this file once it is archived.
            assert!(archive.get(name, "").starts_with(b"START WAL LOCATION"));
        } else {
            assert!(archive.get(name, "") == fs::read(&path).unwrap(), "{name}");
            archive.push(&path).succeeds();
        }
    }
    assert_eq!(archive.problems(), []);
    for (settings, rows) in [("", "5"), ("recovery_target_timeline = 1", "2")] {
        let place = Scratch::new();
        let data = archive.restore(&scratch.join("backup"), &place, settings);
        assert_eq!(rows_after_recovery(&postgres, &data), rows);
    }

    // The new timeline has nothing before its fork, but must have all from there on.
    archive.refuses(&format!("00000002{}", &stored[1][8..]), "", ABSENT, &[]);
    fs::remove_file(archive.object(&names[0])).unwrap();
    archive.refuses(&names[0], "", FAILED, &["hole"]);
    assert!(matches!(archive.problems()[..], [WalArchiveProblem::Hole { .. }]));

    // Archiving that begins after a promotion brings the history along.
    let late = Archive::new("");
    late.push(&standby.data_dir().join("pg_wal").join(&names[2])).succeeds();
    assert_eq!(late.get("00000002.history", ""), archive.get("00000002.history", ""));
}

#[test]
fn verify_and_combine_read_a_directory_of_compressed_wal() {
    let Some(recording) = recording() else { return };
    let (backup, scratch) = (recording.scratch.join("backup"), Scratch::new());
    let name = files_below(&backup.join("pg_wal")).swap_remove(0);
    let bare = scratch.join("bare");
    copy(&backup, &bare);
    fs::remove_file(bare.join("pg_wal").join(&name)).unwrap();
    for (program, extension) in [("gzip", "gz"), ("lz4", "lz4"), ("zstd", "zst")] {
        let wal = scratch.server_dir(program);
        let packed = wal.join(format!("{name}.{extension}"));
        let output =
            Command::new(program).arg("-c").arg(backup.join("pg_wal").join(&name)).output();
        let bytes = output.unwrap().stdout;
        fs::write(&packed, &bytes).unwrap();
        pgbase("verify -w").args([&wal, &bare]).succeeds();
        pgbase("combine -n -o").arg(scratch.join("out")).arg("-w").args([&wal, &bare]).succeeds();
        fs::write(&packed, &bytes[..bytes.len() - 1]).unwrap();
        pgbase("verify -w").args([&wal, &bare]).fails_naming(&[&name, "truncated"]);
    }
}
