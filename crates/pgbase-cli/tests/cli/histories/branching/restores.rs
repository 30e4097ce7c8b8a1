//! Restoring a backup by any means that fits it, and judging the result.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase_testkit::{Dice, Postgres, RunCommand, Scratch, Steps};

use super::backups::{Backup, mappings, run};
use super::server::{Server, entries, links};
use crate::program::pgbase;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// A plain full backup is started as it is.
    Copy,
    Extract,
    Combine,
    CombineInPlace,
    /// The same in a copy of the full backup that still links to the original's tablespaces.
    CombineInPlaceInShallowCopy,
}

impl Method {
    pub fn choose(dice: &mut Dice, backup: &Backup) -> Self {
        let chain = backup.chain();
        let special = match &chain[1..] {
            [] if backup.is_tar => Self::Extract,
            [] => Self::Copy,
            incrementals if incrementals.iter().any(|it| it.is_tar) => Self::Combine,
            _ if !chain[0].is_tar && !chain[0].tablespaces.is_empty() && dice.chance(50) => {
                Self::CombineInPlaceInShallowCopy
            }
            _ => Self::CombineInPlace,
        };
        if dice.chance(65) { special } else { Self::Combine }
    }
}

/// A data directory in the making, with each tablespace beside it under its OID.
pub struct Restore<'a> {
    backup: &'a Backup,
    steps: &'a Steps,
    data: PathBuf,
    home: Scratch,
}

impl<'a> Restore<'a> {
    pub fn new(backup: &'a Backup, method: Method, steps: &'a Steps) -> Self {
        steps.note(format!("restore of backup {} by {method:?}", backup.number));
        let home = Scratch::new();
        let restore = Self { backup, steps, data: home.join("data"), home };
        let full = backup.chain()[0];
        match method {
            Method::Copy => restore.copy(backup),
            Method::Extract => restore.extract(),
            Method::Combine => backup.combine_into(&restore.data, steps),
            Method::CombineInPlace => {
                if full.is_tar {
                    full.combine_into(&restore.data, steps);
                } else {
                    restore.copy(full);
                }
                restore.combine_in_place();
            }
            Method::CombineInPlaceInShallowCopy => {
                copy(&full.directory, &restore.data);
                restore.combine_in_place();
            }
        }
        restore
    }

    /// Starts a primary in it, and panics unless that holds what the source did.
    pub fn boot(self, postgres: &Postgres, on_new_timeline: bool) -> Server {
        // What `extract` makes has no manifest beside it.
        if self.data.join("backup_manifest").exists() {
            postgres.verify_backup(&self.data).unwrap_or_else(|why| panic!("{why}"));
        }
        for (_, location) in links(&self.data) {
            assert!(location.starts_with(&self.home), "the restore links to {location:?}");
        }
        let map = fs::read_to_string(self.data.join("tablespace_map")).unwrap_or_default();
        let home = self.home.path().to_str().unwrap();
        assert!(map.lines().all(|line| line.contains(home)), "the restore's map is\n{map}");

        // A backup of a standby has this file.
        let _ = fs::remove_file(self.data.join("standby.signal"));
        if on_new_timeline {
            File::create(self.data.join("recovery.signal")).unwrap();
        }
        let cluster = postgres.boot(&self.data);
        let unsummarized = self.backup.past.len() - 1;
        let server = Server::new(cluster, unsummarized, Some(self.home));
        server.sql().wait_for("SELECT NOT pg_is_in_recovery()");
        self.backup.contents.assert_restored_in(&server.cluster);
        server
    }

    fn copy(&self, backup: &Backup) {
        copy(&backup.directory, &self.data);
        for (oid, old) in &backup.tablespaces {
            let (new, link) = (self.home.join(oid), self.data.join("pg_tblspc").join(oid));
            copy(old, &new);
            fs::remove_file(&link).unwrap();
            symlink(new, link).unwrap();
        }
    }

    fn extract(&self) {
        let mut archives = entries(&self.backup.directory);
        // The others go into directories that the main archive makes.
        archives.sort_by_key(|archive| archive.file_prefix().unwrap() != "base");
        for archive in archives {
            let mut command = pgbase("extract");
            command.arg(&archive).arg("-C");
            match archive.file_prefix().unwrap().to_str().unwrap() {
                "backup_manifest" => continue,
                "base" => {
                    command.arg(&self.data).args(mappings(&self.backup.tablespaces, &self.home))
                }
                "pg_wal" => command.arg(self.data.join("pg_wal")),
                oid if self.backup.tablespaces.iter().any(|(linked, _)| linked == oid) => {
                    command.arg(self.home.join(oid))
                }
                in_place => command.arg(self.data.join("pg_tblspc").join(in_place)),
            };
            run(self.steps, &mut command);
        }
    }

    fn combine_in_place(&self) {
        let chain = self.backup.chain();
        let mut command = pgbase("combine --in-place");
        command.args(mappings(&self.backup.tablespaces, &self.home)).arg(&self.data);
        run(self.steps, command.args(chain[1..].iter().map(|it| &it.directory)));
    }
}

fn copy(from: &Path, to: &Path) {
    Command::new("cp").arg("-a").args([from, to]).run();
}
