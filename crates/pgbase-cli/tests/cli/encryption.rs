//! `--encrypt-to` and `--identity`, judged by the `age` program.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase_testkit::{History, Postgres, RunCommand, Scratch, Unpacked, require_program};

use crate::fixtures::{simple, with_tablespace};
use crate::program::{Launch, backup, pgbase};

/// A pair from `age-keygen`.
pub struct Key {
    pub public: String,
    pub file: PathBuf,
    _scratch: Scratch,
}

impl Key {
    pub fn new() -> Option<Self> {
        let (keygen, scratch) = (require_program("age-keygen", "age")?, Scratch::new());
        let file = scratch.join("key.txt");
        Command::new(&keygen).arg("-o").arg(&file).run();
        let public = Command::new(&keygen).arg("-y").arg(&file).run();
        Some(Self { public, file, _scratch: scratch })
    }

    pub fn encrypt_to(&self) -> String {
        format!("--encrypt-to {}", self.public)
    }

    pub fn identity(&self) -> String {
        format!("--identity {}", self.file.display())
    }

    fn decrypt(&self, from: &Path, to: &Path) -> Result<String, String> {
        Command::new("age").args(["-d", "-i"]).arg(&self.file).arg("-o").args([to, from]).try_run()
    }

    /// Has `age` make an ordinary tar backup of an encrypted one, and unpacks that.
    pub fn unpack(&self, backup: &Path) -> Unpacked {
        let plain = Scratch::new();
        for name in names_in(backup) {
            match name.strip_suffix(".age") {
                Some(stem) => drop(self.decrypt(&backup.join(&name), &plain.join(stem)).unwrap()),
                None => assert_eq!(name, "backup_manifest.outline"),
            }
        }
        Unpacked::new(plain.path())
    }
}

fn names_in(directory: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
    fs::read_dir(directory).unwrap().map(|entry| name(entry).unwrap()).collect()
}

fn holds(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

#[test]
fn each_recipient_restores_with_stock_tools_and_damage_is_named() {
    let Some(source) = with_tablespace() else { return };
    let [Some(first), Some(second), Some(other)] = [(); 3].map(|()| Key::new()) else { return };
    let scratch = Scratch::new();
    let directory = scratch.join("backup");
    let flags = format!("--no-sync -Z lz4 {} {} -D", first.encrypt_to(), second.encrypt_to());
    backup(source.port(), &flags).arg(&directory).succeeds();
    assert_eq!(names_in(&directory).len(), 5);
    let outline = fs::read(directory.join("backup_manifest.outline")).unwrap();
    assert!(!holds(&outline, "CRC32C") && !holds(&outline, ".conf"));
    let unpacked = second.unpack(&directory);
    source.postgres().verify_backup(unpacked.data_dir()).unwrap();
    source.assert_restored_in(&unpacked.boot(source.postgres()));

    let verify = |flags: &str| {
        let mut command = pgbase(&format!("verify {flags}"));
        command.arg(&directory);
        command
    };
    verify(&format!("{} {}", other.identity(), first.identity())).succeeds();
    verify("").fails_naming(&["backup/backup_manifest.age", "no identity"]);
    verify(&other.identity()).fails_naming(&["backup_manifest.age", "wrong key"]);
    let (base, wal) = (directory.join("base.tar.lz4.age"), directory.join("pg_wal.tar.age"));
    let mut bytes = fs::read(&base).unwrap();
    bytes[1 << 20] ^= 1;
    fs::write(&base, bytes).unwrap();
    let wal = File::options().write(true).open(wal).unwrap();
    wal.set_len(wal.metadata().unwrap().len() - 1).unwrap();
    verify(&first.identity()).fails_naming(&["base.tar.lz4.age", "pg_wal.tar.age", "or altered"]);
}

#[test]
fn we_read_a_stock_backup_that_age_encrypted() {
    let Some((source, key)) = simple().zip(Key::new()) else { return };
    let scratch = Scratch::new();
    let directory = scratch.join("backup");
    source.command("pg_basebackup").args(["-NFt", "-cfast", "-Zlz4", "-D"]).arg(&directory).run();
    for name in ["base.tar.lz4", "pg_wal.tar"] {
        let (plain, encrypted) = (directory.join(name), directory.join(format!("{name}.age")));
        Command::new("age").args(["-r", &key.public, "-o"]).args([&encrypted, &plain]).run();
        fs::remove_file(plain).unwrap();
    }
    pgbase(&format!("verify {}", key.identity())).arg(&directory).succeeds();
}

#[test]
fn a_stream_and_its_wal_spool_are_encrypted() {
    let Some((source, key)) = simple().zip(Key::new()) else { return };
    let (scratch, spool) = (Scratch::new(), Scratch::new());
    let (stream, proxy) = (scratch.join("stream.age"), source.stalling_proxy());
    let flags = format!("-D - -Z zstd {} --spool-dir", key.encrypt_to());
    let mut running =
        backup(proxy.port(), &flags).arg(spool.path()).launch_into(File::create(&stream).unwrap());
    running.wait_until("the backup stalls", || proxy.strikes() > 0);
    let secret = "a secret in the WAL";
    source.sql(&format!("SELECT pg_logical_emit_message(true, '', repeat('{secret}', 200000))"));
    // The spool has no name, but its owner's descriptor leads to it.
    let descriptors = format!("/proc/{}/fd", running.child.id());
    let spooled = || {
        let mut links = fs::read_dir(&descriptors).ok()?.flatten().map(|entry| entry.path());
        fs::read(links.find(|it| it.read_link().is_ok_and(|to| to.starts_with(&spool)))?).ok()
    };
    running.wait_until("WAL is spooled", || spooled().is_some_and(|bytes| bytes.len() > 2 << 20));
    let spooled = spooled().unwrap();
    assert!(spooled.starts_with(b"age-encryption.org/v1\n") && !holds(&spooled, secret));
    proxy.resume();
    running.succeeds();

    let (plain, data) = (scratch.join("plain"), scratch.join("data"));
    fs::create_dir(&plain).unwrap();
    key.decrypt(&stream, &plain.join("base.tar.zst")).unwrap();
    source.postgres().verify_backup(Unpacked::new(&plain).data_dir()).unwrap();

    let extract = |flags: &str| {
        let mut command = pgbase(&format!("extract --no-sync {flags} - -C"));
        command.arg(&data).stdin(File::open(&stream).unwrap());
        command
    };
    extract("").fails_naming(&["encrypted", "no identity"]);
    extract(&Key::new().unwrap().identity()).fails_naming(&["wrong key"]);
    let whole = fs::read(&stream).unwrap();
    fs::write(&stream, &whole[..whole.len() - 1]).unwrap();
    extract(&key.identity()).fails_naming(&["truncated or altered"]);
    assert!(!data.exists());
    fs::write(&stream, whole).unwrap();
    extract(&key.identity()).succeeds();
    source.assert_restored_in(&source.postgres().boot(&data));
}

#[test]
fn an_incremental_needs_only_the_public_key() {
    let Some((postgres, key)) = Postgres::at_least(17).zip(Key::new()) else { return };
    let (scratch, source) = (Scratch::new(), History::cluster(&postgres).start());
    source.create_noise_table("noise", "pg_default", 2000);
    source.sql("VACUUM FREEZE noise");
    let take = |name: &str, flags: &str| {
        let flags = format!("--no-sync -Z lz4 {} -D {name} {flags}", key.encrypt_to());
        backup(source.port(), &flags).current_dir(&scratch).launch()
    };
    take("full", "").succeeds();
    source.sql("UPDATE noise SET id = -id WHERE id = 7");
    take("ours", "-i full").succeeds();
    take("as_usual", "-i full/backup_manifest -X none").succeeds();
    take("nothing", "-i .").fails_naming(&["not a finished backup"]);
    let mut stock = source.command("pg_basebackup");
    stock
        .args(["-Ncfast", "-Dstock", "-ifull/backup_manifest.outline"])
        .current_dir(&scratch)
        .run();

    let (full, ours) = (key.unpack(&scratch.join("full")), key.unpack(&scratch.join("ours")));
    let file = source.sql("SELECT pg_relation_filepath('noise')");
    let (directory, name) = file.rsplit_once('/').unwrap();
    for incremental in [ours.data_dir(), &scratch.join("stock")] {
        assert!(incremental.join(format!("{directory}/INCREMENTAL.{name}")).exists());
    }
    let output = scratch.join("output");
    let mut combine = postgres.command("pg_combinebackup");
    combine.arg("-No").args([&output, full.data_dir(), ours.data_dir()]).run();
    assert_eq!(postgres.boot(&output).table_digest("noise"), source.table_digest("noise"));
}

#[test]
fn bad_uses_are_refused_before_anything_is_written() {
    let Some((source, key)) = simple().zip(Key::new()) else { return };
    let scratch = Scratch::new();
    let text = fs::read_to_string(&key.file).unwrap();
    let secret = text.lines().last().unwrap();
    for (flags, words) in [
        (format!("-D out -Fp {}", key.encrypt_to()), "only tar"),
        (format!("-t blackhole -X none {}", key.encrypt_to()), "cannot be encrypted"),
        (format!("-D out {} --encrypt-to age1x", key.encrypt_to()), "number 2"),
        (format!("-D - --encrypt-to {secret}"), "secret key"),
    ] {
        let message = backup(source.port(), &flags).current_dir(&scratch).fails_naming(&[words]);
        assert!(!message.contains(secret) && names_in(scratch.path()).is_empty());
    }
    pgbase("verify . --identity absent").current_dir(&scratch).fails_naming(&["\"absent\""]);
}
