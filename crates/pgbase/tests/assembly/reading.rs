//! A `BackupReader` on backups that are encrypted, in a bucket, or both.

use pgbase::age::{AgeKeys, AgeStore, Identity};
use pgbase::{
    Backup, BucketStore, CancelToken, ChainSource, Codec, Compression, DirectoryStore, ErrorKind,
    Store, StoredBackup, TarTarget,
};
use pgbase_testkit::{Postgres, S3Server, Scratch};

use crate::source;

fn read(stored: &StoredBackup, path: &str) -> pgbase::Result<Vec<u8>> {
    let mut contents = Vec::new();
    stored.open(&CancelToken::new())?.read_file(path, &mut contents).map(|()| contents)
}

/// Copies `original` into a store from `open`, and asks the same of both.
fn compare<S: Store + 'static>(
    original: &StoredBackup,
    open: impl Fn() -> S,
    codec: Option<Codec>,
) {
    let target = codec
        .map(Compression::new)
        .into_iter()
        .fold(TarTarget::new(open()), TarTarget::compression);
    Backup::new(ChainSource::new([original.clone()]), target).run().unwrap();
    let copy = StoredBackup::in_store(open());
    let [expected, found] = [original, &copy].map(|it| it.open(&CancelToken::new()).unwrap());
    assert_eq!(found.can_seek().unwrap(), codec.is_none(), "{copy:?}");
    assert_eq!(found.label().unwrap().as_bytes(), expected.label().unwrap().as_bytes());
    assert_eq!(found.wal_ranges(), expected.wal_ranges());
    assert_eq!(found.major_version().unwrap(), expected.major_version().unwrap());
    assert_eq!(
        found.control_file().unwrap().system_identifier(),
        expected.system_identifier().unwrap()
    );
    assert_eq!(found.archives(), expected.archives());
    assert!(found.tablespaces().unwrap().is_empty() && found.end_time().is_none());
    assert_eq!(read(&copy, "pg_hba.conf").unwrap(), read(original, "pg_hba.conf").unwrap());
    assert_eq!(read(&copy, "absent").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn encryption_and_buckets_change_no_answer() {
    let Some((postgres, server)) = Postgres::at_least(15).zip(S3Server::shared()) else { return };
    let (cluster, scratch) = (postgres.cluster().start(), Scratch::new());
    let target = TarTarget::new(DirectoryStore::new(scratch.join("original")));
    Backup::new(source(&cluster), target).run().unwrap();
    let original = StoredBackup::directory(scratch.join("original"));

    let identity = Identity::generate();
    let keys = AgeKeys::new().recipient(identity.recipient()).identity(identity);
    let bucket =
        |url: &str| BucketStore::from_variables(url, S3Server::variables(server.port())).unwrap();
    let (bare, encrypted) = (server.prefix(), server.prefix());
    let local = || DirectoryStore::new(scratch.join("encrypted"));
    compare(&original, || AgeStore::new(local(), keys.clone()), None);
    compare(&original, || bucket(&bare.url()), None);
    compare(&original, || AgeStore::new(bucket(&encrypted.url()), keys.clone()), Some(Codec::Zstd));

    let stranger = AgeStore::new(local(), AgeKeys::new().identity(Identity::generate()));
    let error = read(&StoredBackup::in_store(stranger), "pg_hba.conf").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
}
