//! Judging a backup with the stock tools: verifying, unpacking and booting it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::cluster::LOG_NAME;
use crate::scratch::set_mode;
use crate::{Cluster, Postgres, RunCommand, Scratch, give_to_server};

impl Postgres {
    /// Runs `pg_verifybackup` on a plain backup, WAL included; the error is its complaint.
    pub fn verify_backup(&self, directory: impl AsRef<Path>) -> Result<(), String> {
        self.command("pg_verifybackup").arg(directory.as_ref()).try_run().map(drop)
    }

    /// Starts a server in a plain backup or a stopped data directory, and waits for its recovery.
    /// That changes the directory, so verify first. The directory stays the caller's to remove.
    #[track_caller]
    pub fn boot(&self, directory: impl AsRef<Path>) -> Cluster {
        match self.try_boot(directory) {
            Ok(cluster) => cluster,
            Err(why) => panic!("{why}"),
        }
    }

    /// As [`boot`](Self::boot), but returns the log of a server that does not start. A backup
    /// whose links or `tablespace_map` lead into another cluster's tablespace is refused.
    pub fn try_boot(&self, directory: impl AsRef<Path>) -> Result<Cluster, String> {
        boot(self, directory.as_ref(), Scratch::new())
    }
}

pub(crate) fn boot(postgres: &Postgres, data_dir: &Path, home: Scratch) -> Result<Cluster, String> {
    let metadata = data_dir.metadata().map_err(|why| format!("{}: {why}", data_dir.display()))?;
    let mut trees = vec![data_dir.to_owned()];
    trees.extend(data_dir.join("pg_wal").canonicalize());
    for location in tablespace_locations(data_dir) {
        // A cluster keeps its tablespaces beside its log, and this one has no log yet.
        if location.parent().is_some_and(|parent| parent.join(LOG_NAME).exists()) {
            return Err(format!("the backup points at a live tablespace, {}", location.display()));
        }
        trees.extend(location.canonicalize());
    }
    trees.iter().for_each(give_to_server);
    if metadata.mode() & 0o027 != 0 {
        // A directory that the test made itself; the server takes only 0700 and 0750.
        set_mode(data_dir, 0o700);
    }
    Cluster::launch(postgres, data_dir, home)
}

/// Every place where a server started here might look for a tablespace.
fn tablespace_locations(data_dir: &Path) -> Vec<PathBuf> {
    let links = fs::read_dir(data_dir.join("pg_tblspc")).into_iter().flatten().flatten();
    let mut locations: Vec<_> = links.filter_map(|link| link.path().canonicalize().ok()).collect();
    let map = fs::read_to_string(data_dir.join("tablespace_map")).unwrap_or_default();
    locations.extend(map.lines().filter_map(|line| Some(line.split_once(' ')?.1.into())));
    locations
}

/// A tar backup, unpacked by the system's `tar`, `gzip`, `lz4` and `zstd`.
#[derive(Debug)]
pub struct Unpacked {
    data_dir: PathBuf,
    map: String,
    scratch: Scratch,
}

impl Unpacked {
    /// Unpacks the archives in a directory (`base`, `pg_wal` and tablespaces), taking each one's
    /// codec from its name, and copies the manifest. Panics at any other file, and at any
    /// complaint from the programs.
    #[track_caller]
    pub fn new(backup: impl AsRef<Path>) -> Self {
        let backup = backup.as_ref();
        let scratch = Scratch::new();
        let data_dir = scratch.server_dir("data");
        let entries = fs::read_dir(backup).unwrap_or_else(|e| panic!("{}: {e}", backup.display()));
        let mut names: Vec<String> =
            entries.map(|entry| entry.unwrap().file_name().to_string_lossy().into()).collect();
        // The others go into directories that the main archive makes.
        names.sort_by_key(|name| !name.starts_with("base."));

        let mut map = String::new();
        for name in names {
            let file = backup.join(&name);
            match name.split_once(".tar") {
                Some(("base", codec)) => untar(&file, codec, &data_dir),
                Some(("pg_wal", codec)) => untar(&file, codec, &data_dir.join("pg_wal")),
                Some((oid, codec)) if oid.parse::<u32>().is_ok() => {
                    let link = data_dir.join("pg_tblspc").join(oid);
                    // An in-place tablespace is a real directory there already.
                    if !link.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
                        let location = scratch.server_dir(oid);
                        let _ = fs::remove_file(&link);
                        std::os::unix::fs::symlink(&location, &link).expect("a tablespace link");
                        map += &format!("{oid} {}\n", location.display());
                    }
                    untar(&file, codec, &link);
                }
                None if name == "backup_manifest" => {
                    fs::copy(&file, data_dir.join(&name)).expect("a copy of the manifest");
                }
                _ => panic!("{} is not part of a tar backup", file.display()),
            }
        }
        Self { data_dir, map, scratch }
    }

    /// The data directory, fit for [`Postgres::verify_backup`]. Its links lead to the unpacked
    /// tablespaces, while its `tablespace_map` is as the server sent it.
    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// Points `tablespace_map` at the unpacked tablespaces, and starts a server that owns it all.
    #[track_caller]
    pub fn boot(self, postgres: &Postgres) -> Cluster {
        let map = self.data_dir.join("tablespace_map");
        if map.exists() {
            fs::write(map, &self.map).expect("a new tablespace_map");
        }
        boot(postgres, &self.data_dir, self.scratch).unwrap_or_else(|why| panic!("{why}"))
    }
}

#[track_caller]
fn untar(archive: &Path, suffix: &str, into: &Path) {
    let input = File::open(archive).unwrap_or_else(|why| panic!("{}: {why}", archive.display()));
    let decoder = match suffix {
        "" => "cat",
        ".gz" => "gzip",
        ".lz4" => "lz4",
        ".zst" => "zstd",
        _ => panic!("{} has an unknown suffix", archive.display()),
    };
    let mut decoding = Command::new(decoder)
        .args((!suffix.is_empty()).then_some("-dc"))
        .stdin(input)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("could not run {decoder}: {error}"));
    let decoded = decoding.stdout.take().expect("a pipe");
    // With --ignore-zeros tar reads to the end, so the decoder gets to check its trailer.
    let tar = Command::new("tar")
        .args(["--ignore-zeros", "-xpf-", "-C"])
        .arg(into)
        .stdin(decoded)
        .output();
    let decoded = decoding.wait().expect("the decoder's status");
    let tar = tar.expect("could not run tar");
    assert!(
        decoded.success() && tar.status.success() && tar.stderr.is_empty(),
        "could not unpack {} ({decoder}: {decoded}; tar: {}): {}",
        archive.display(),
        tar.status,
        String::from_utf8_lossy(&tar.stderr),
    );
}
