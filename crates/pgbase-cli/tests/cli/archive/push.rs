use super::*;
use crate::encryption::Key;

/// A sound segment under the name of the recording's, with another byte after its last record.
fn variant(recording: &Recording, index: usize, directory: &Path, byte: u8) -> PathBuf {
    let (path, mut bytes) = (directory.join(&recording.segments[index]), recording.bytes(index));
    *bytes.last_mut().unwrap() = byte;
    fs::write(&path, bytes).unwrap();
    path
}

#[test]
fn the_same_bytes_succeed_again_and_others_replace_nothing() {
    let (Some(recording), Some(key)) = (recording(), Key::new()) else { return };
    let (name, scratch) = (&recording.segments[0], Scratch::new());
    let forms = [
        ("zstd", "", "zstd -d"),
        ("none", "", "cat"),
        ("gzip:1", &*key.encrypt_to(), "age -d -i \"$KEY\" | gzip -d"),
        ("lz4", &*key.encrypt_to(), "age -d -i \"$KEY\" | lz4 -d"),
    ];
    for (codec, encryption, stock_tools) in forms {
        let archive = Archive::new(&format!("-Z {codec} {encryption}"));
        archive.push(&recording.path(0)).succeeds();
        let stored = fs::read(archive.object(name)).unwrap();
        archive.push(&recording.path(0)).succeeds();
        let other = variant(recording, 0, scratch.path(), 1);
        archive.push(&other).fails_naming(&[name, "other contents"]);
        assert!(fs::read(archive.object(name)).unwrap() == stored);
        assert!(archive.get(name, &key.identity()) == recording.bytes(0));

        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{stock_tools} | cmp - \"$0\"")]).arg(recording.path(0));
        shell.env("KEY", &key.file).stdin(fs::File::open(archive.object(name)).unwrap());
        assert!(shell.status().unwrap().success(), "{stock_tools}");
    }
}

#[test]
fn what_a_recycled_file_has_kept_after_the_switch_is_no_difference() {
    let (Some(recording), Some(key)) = (recording(), Key::new()) else { return };
    let (name, scratch, mut bytes) = (&recording.segments[1], Scratch::new(), recording.bytes(1));
    let tail = bytes.len() / 2;
    assert!(bytes[tail..].iter().all(|byte| *byte == 0));
    let older = recording.bytes(0);
    for offset in (tail..bytes.len()).step_by(8192) {
        let page = &mut bytes[offset..][..8192];
        page.copy_from_slice(&older[8192..][..8192]);
        let address = u64::from_ne_bytes(older[8..16].try_into().unwrap()) + offset as u64;
        page[8..16].copy_from_slice(&address.to_ne_bytes());
    }
    fs::write(scratch.join(name), bytes).unwrap();
    let archive = Archive::new(&key.encrypt_to());
    archive.push(&scratch.join(name)).succeeds();
    archive.push(&recording.path(1)).succeeds();
    assert!(archive.get(name, &key.identity()) == recording.bytes(1));
}

#[test]
fn of_hosts_that_race_with_different_bytes_only_one_succeeds() {
    let (Some(recording), Some(key)) = (recording(), Key::new()) else { return };
    let (archive, hosts) = (Archive::new(&key.encrypt_to()), [(); 4].map(|()| Scratch::new()));
    let paths: Vec<_> = hosts
        .iter()
        .zip(0..)
        .map(|(host, byte)| variant(recording, 0, host.path(), byte))
        .collect();
    let running: Vec<_> = paths.iter().map(|path| archive.push(path).launch()).collect();
    let succeeded: Vec<_> = running.into_iter().map(|mut it| it.finish().0.success()).collect();
    let stored = archive.get(&recording.segments[0], &key.identity());
    let is_stored: Vec<_> = paths.iter().map(|path| fs::read(path).unwrap() == stored).collect();
    assert_eq!(succeeded, is_stored);
    assert!(succeeded.contains(&true));
}

#[test]
fn what_is_not_this_clusters_sound_wal_is_refused_and_binds_nothing() {
    let Some(recording) = recording() else { return };
    let (archive, scratch) = (Archive::new(""), Scratch::new());
    let (name, bytes) = (&*recording.segments[1], recording.bytes(1));
    let changed = |offset: usize| {
        let mut bytes = bytes.clone();
        bytes[offset] ^= 1;
        bytes
    };
    let unfinished = [&bytes[..8192], &vec![0; bytes.len() - 8192]].concat();
    let refuses = |name: &str, contents: &[u8], words: &[&str]| {
        let before = files_below(&archive.root);
        fs::write(scratch.join(name), contents).unwrap();
        archive.push(&scratch.join(name)).fails_naming(words);
        assert_eq!(files_below(&archive.root), before);
    };
    refuses(name, &changed(10_000), &[name, "checksum"]);
    refuses(name, &unfinished, &[name, "unfinished"]);
    refuses(name, &bytes[..bytes.len() - 1], &[name, "1048575 bytes"]);
    refuses(name, &recording.bytes(2), &[name, "belongs at"]);
    refuses(&format!("{name}.partial"), &vec![0; bytes.len()], &[name, "no record"]);
    refuses("RECOVERYXLOG", &bytes, &["not the name"]);
    refuses("00000002.history", b"", &["no timeline"]);
    refuses(&format!("{name}.00000028.backup"), b"text", &["backup"]);

    archive.push(&recording.path(0)).succeeds();
    // No checksum covers the system identifier.
    refuses(name, &changed(24), &["system identifier"]);
    fs::create_dir_all(scratch.join("global")).unwrap();
    fs::create_dir_all(scratch.join("pg_wal")).unwrap();
    fs::write(scratch.join("global/pg_control"), [7; 8192]).unwrap();
    refuses("pg_wal/00000002.history", b"1\t0/3000000\tno reason\n", &["system identifier"]);
}

#[test]
fn larger_segments_work_but_not_in_an_archive_of_smaller_ones() {
    let Some(postgres) = Postgres::version(pgbase_testkit::MAJORS[0]) else { return };
    let mut cluster = roomy(&postgres).start();
    cluster.sql("CREATE TABLE t (n int)");
    let (small, large) = (Archive::new(""), Archive::new(""));
    let wal = cluster.data_dir().join("pg_wal");
    small.push(&wal.join(add_row_and_switch(&cluster))).succeeds();
    cluster.stop();
    postgres.server_command("pg_resetwal").arg("--wal-segsize=64").arg(cluster.data_dir()).run();
    cluster.configure("min_wal_size", "128MB");
    cluster.configure("max_wal_size", "1GB");
    cluster.start();
    write_wal(&cluster, 2500);
    let name = add_row_and_switch(&cluster);
    small.push(&wal.join(&name)).fails_naming(&["1048576", "67108864"]);
    large.push(&wal.join(&name)).succeeds();
    let bytes = fs::read(wal.join(&name)).unwrap();
    assert!(large.get(&name, "") == bytes);

    // An object of many frames can be cut between two, or be mended with the stock tool's one.
    let (object, stored) = (large.object(&name), fs::read(large.object(&name)).unwrap());
    let first_frame = pgbase::astreamer::frame_length(pgbase::Codec::Zstd, &stored).unwrap();
    for damaged in [&stored[..first_frame], &[&stored, &stored[..first_frame]].concat()] {
        fs::write(&object, damaged).unwrap();
        large.refuses(&name, "", FAILED, &["damaged"]);
    }
    Command::new("zstd").arg("-f").arg(wal.join(&name)).arg("-o").arg(&object).run();
    assert!(large.get(&name, "") == bytes);
}

#[test]
fn a_backlog_goes_in_one_call_and_each_repository_gets_its_own() {
    let Some(recording) = recording() else { return };
    let (archives, scratch) = ([Archive::new(""), Archive::new("-Z lz4")], Scratch::new());
    let wal = recording.backlog(&scratch, 0..12);
    let before = files_below(&wal);
    for (index, name) in recording.segments.iter().enumerate() {
        for archive in &archives {
            archive.push(&wal.join(name)).succeeds();
            let listing = archive.open().list_wal(&CancelToken::new()).unwrap();
            assert_eq!(listing.files().len(), 12);
            assert!(archive.get(name, "") == recording.bytes(index));
        }
    }
    assert_eq!(files_below(&wal), before);
    assert!(!wal.join("archive_status/pgbase_pushed").exists());
    assert!(!archives[0].root.join("wal/pushing").exists());
    assert_eq!(archives[0].problems(), []);
}

#[test]
fn a_backlog_that_stops_short_ends_the_archive_and_is_no_hole() {
    let Some(recording) = recording() else { return };
    let (archive, scratch, names) = (Archive::new(""), Scratch::new(), &recording.segments);
    let wal = recording.backlog(&scratch, 0..8);
    flip(&wal.join(&names[3]), 10_000);
    archive.push(&wal.join(&names[0])).succeeds();
    let listing = archive.open().list_wal(&CancelToken::new()).unwrap();
    assert_eq!((listing.files().len(), listing.pending().len()), (3, 4));
    archive.refuses(&names[3], "", ABSENT, &[&names[3]]);
    assert_eq!(archive.problems(), []);
    archive.push(&wal.join(&names[3])).fails_naming(&["checksum"]);

    // A segment that changed after it was pushed ahead is not taken for done.
    variant(recording, 4, &wal, 1);
    archive.push(&wal.join(&names[4])).fails_naming(&["other contents"]);

    archive.push(&recording.path(8)).succeeds();
    archive.refuses(&names[3], "", FAILED, &["hole"]);
}

#[test]
fn a_server_that_parts_from_the_archive_takes_none_of_its_later_names() {
    let Some(recording) = recording() else { return };
    let (archive, scratch) = (Archive::holding(recording, 0..2), Scratch::new());
    let (wal, before) = (recording.backlog(&scratch, 0..6), files_below(&archive.root));
    variant(recording, 1, &wal, 1);
    archive.push(&wal.join(&recording.segments[0])).succeeds();
    archive.push(&wal.join(&recording.segments[1])).fails_naming(&["other contents"]);
    assert_eq!(files_below(&archive.root), before);
}
