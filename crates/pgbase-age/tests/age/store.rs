//! What an encrypted store leaves in the one beneath it.

use std::fs;

use pgbase_age::{AgeKeys, AgeStore, Identity};
use pgbase_core::{BackupInfo, CancelToken, Context, DirectoryStore, NewObject, Result, Store};
use pgbase_format::manifest::{self, Checksum, FileEntry, Writer};
use pgbase_format::{Lsn, WalRange};
use pgbase_testkit::Scratch;

use crate::support::{keys_of, read_all};

fn write(store: &mut impl Store, objects: &[(&str, &[u8])]) -> Result<()> {
    store.prepare(&Context::new())?;
    store.begin(&BackupInfo::new(Lsn(1), 1))?;
    for (name, bytes) in objects {
        let mut sink = store.create(&NewObject::new(name))?;
        sink.write(bytes)?;
        sink.finish()?;
    }
    store.commit().map(drop)
}

#[test]
fn only_an_outline_of_the_manifest_stays_readable() {
    let ranges = [WalRange::new(2, Lsn(0x100), Lsn(0x200))];
    let paths =
        ["postgresql.auto.conf", "base/5/1259", "global/1262", "pg_tblspc/9/x/5/77", "based"];
    let mut writer = Writer::new(Vec::new(), Some(42));
    for path in paths {
        writer.add(&FileEntry::new(path, 8192, 1_700_000_000, Checksum::from_crc32c(7))).unwrap();
    }
    let whole = writer.finish(&ranges).unwrap();
    let (scratch, identity, cancel) = (Scratch::new(), Identity::generate(), CancelToken::new());
    let files = || DirectoryStore::new(scratch.path());
    let mut store = AgeStore::new(files(), AgeKeys::new().recipient(identity.recipient()));
    write(&mut store, &[("base.tar", b"data"), ("backup_manifest", &whole)]).unwrap();

    let stored = ["backup_manifest.age", "backup_manifest.outline", "base.tar.age"];
    assert_eq!(files().list(&cancel).unwrap(), stored);
    let mut listed = Vec::new();
    let outline = manifest::read(fs::File::open(scratch.join(stored[1])).unwrap(), |file| {
        listed.push(file.clone());
        Ok::<(), pgbase_format::Error>(())
    });
    let outline = outline.unwrap();
    assert_eq!((outline.system_identifier(), outline.wal_ranges()), (Some(42), &ranges[..]));
    let bare = paths[1..4].iter().map(|path| FileEntry::new(*path, 8192, 0, Checksum::NONE));
    assert_eq!(listed, bare.collect::<Vec<_>>());

    fs::write(scratch.join("pg_wal.tar"), "never encrypted").unwrap();
    let store = AgeStore::new(files(), keys_of(&identity));
    assert_eq!(store.list(&cancel).unwrap(), ["backup_manifest", "base.tar", "pg_wal.tar"]);
    let read = |name| store.open(name, &cancel).and_then(read_all);
    assert_eq!(read("backup_manifest").unwrap(), whole);
    assert_eq!(read("pg_wal.tar").unwrap(), b"never encrypted");
    assert!(read("1.tar").unwrap_err().to_string().contains("No such file"));
}

#[test]
fn a_store_without_recipients_or_with_a_bad_manifest_keeps_nothing() {
    let scratch = Scratch::new();
    let junk = vec![b'x'; 2 << 20];
    for (keys, manifest, words) in [
        (AgeKeys::new(), &b""[..], "no recipient"),
        (keys_of(&Identity::generate()), b"{", "could not outline"),
        (keys_of(&Identity::generate()), &junk, "could not outline"),
    ] {
        let mut store = AgeStore::new(DirectoryStore::new(scratch.join("backup")), keys);
        let error = write(&mut store, &[("backup_manifest", manifest)]).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
        store.abort().unwrap();
        assert!(!scratch.join("backup").exists());
    }
}
