//! Judging what a run said and what it left.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase::Lsn;
use pgbase_testkit::{RunCommand, Unpacked};

use crate::fixture::{SEGMENT_SIZE, listed_files};
use crate::job::{Job, Outcome};
use crate::operation::Work;
use crate::program::{assert_names, pgbase};

const MARKER: &str = "pgbase_unfinished";
const CONTROL_FILE: &str = "global/pg_control";

impl Job {
    /// Judges a run that could clean up. If it failed, it must name `cause`, and a file.
    #[track_caller]
    pub fn judge(&self, (status, said): &Outcome, cause: &str) {
        if status.success() {
            return self.assert_complete();
        }
        assert_eq!(status.code(), Some(1), "{said}");
        assert_names(said, &[cause]);
        if self.operation.resumes() {
            self.assert_resumes();
        } else {
            assert_eq!(entries(self.home.path()), [] as [PathBuf; 0], "left after: {said}");
        }
    }

    /// Judges a run that was denied its clean-up, and runs it again.
    #[track_caller]
    pub fn judge_remains(&self, (status, _): &Outcome) {
        if status.success() {
            return self.assert_complete();
        } else if self.operation.resumes() {
            return self.assert_resumes();
        }
        let signs = [CONTROL_FILE, "base.tar", "backup_manifest"];
        if signs.iter().any(|name| self.output.join(name).exists()) {
            // Stopped among its last steps, which only change names.
            let last = match self.operation.work {
                Work::Extract => self.output.join(CONTROL_FILE),
                _ => self.output.join("backup_manifest"),
            };
            let _named_already = fs::rename(last.with_extension("partial"), last);
            Command::new("find").arg(self.home.path()).args(["-name", MARKER, "-delete"]).run();
            return self.assert_complete();
        }
        assert!(pgbase("verify").arg(&self.output).try_run().is_err());
        // Each refusal names directories, which the user then empties.
        for _ in 0..5 {
            let (status, said) = self.run("");
            if status.success() {
                return self.assert_complete();
            }
            if self.operation.work == Work::Extract {
                // It adds to a directory, so it names the first file that it would replace.
                assert_names(&said, &["exists", self.output.to_str().unwrap()]);
                fs::remove_dir_all(&self.output).unwrap();
                continue;
            }
            assert_names(&said, &["not empty"]);
            let named = said.split('"').map(Path::new).filter(|it| it.starts_with(&self.home));
            named.for_each(|directory| drop(fs::remove_dir_all(directory)));
        }
        panic!("doing as the messages say does not get a rerun through");
    }

    #[track_caller]
    fn assert_resumes(&self) {
        if self.operation.work == Work::ReceiveWal {
            self.check_wal(self.reported_as_flushed()).unwrap();
        } else if self.operation.work == Work::Delta {
            self.assert_update_left_nothing_false();
        } else {
            self.assert_old_or_new_or_unusable();
        }
        let (status, said) = self.run("");
        assert!(status.success(), "the rerun failed: {said}");
        self.assert_complete();
    }

    #[track_caller]
    fn assert_old_or_new_or_unusable(&self) {
        let control = fs::read(self.output.join(CONTROL_FILE)).unwrap();
        let postgres = self.fixture.source.postgres();
        if control.starts_with(b"pgbase") {
            postgres.verify_backup(&self.output).unwrap_err();
        } else if control == fs::read(self.fixture.backup("full").join(CONTROL_FILE)).unwrap() {
            let mut verify = postgres.command("pg_verifybackup");
            verify.arg("--ignore=global/pgsql_tmp.pgbase").arg(&self.output).run();
        } else {
            self.assert_complete();
        }
    }

    #[track_caller]
    pub fn assert_complete(&self) {
        self.check_complete().unwrap();
    }

    pub fn check_complete(&self) -> Result<(), String> {
        let postgres = self.fixture.source.postgres();
        match self.operation.work {
            Work::ReceiveWal => return self.check_wal(self.fixture.wal.end),
            Work::Tar => {
                // The stock tool cannot read WAL in an archive.
                postgres.command("pg_verifybackup").arg("-n").arg(&self.output).try_run()?;
                pgbase("verify").arg(&self.output).try_run()?;
            }
            Work::Extract => {
                self.unpack_tablespaces()?;
                postgres.verify_backup(&self.output)?;
            }
            _ => postgres.verify_backup(&self.output)?,
        }
        // A manifest of our own making would not miss a file that we skipped.
        let listed = listed_files(&self.output);
        match listed.symmetric_difference(&self.fixture.files).next() {
            Some(path) => Err(format!("the backup and its source disagree on {path}")),
            None => Ok(()),
        }
    }

    /// Does what is left to the user after a base archive is extracted.
    fn unpack_tablespaces(&self) -> Result<(), String> {
        for archive in entries(&self.fixture.backup("whole.tar")) {
            let name = archive.file_stem().unwrap();
            if name.to_str().unwrap().parse::<u32>().is_ok() {
                let link = self.output.join("pg_tblspc").join(name);
                Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(link).try_run()?;
            }
        }
        Ok(())
    }

    /// Starts a server in the result, which spoils it as a backup.
    #[track_caller]
    pub fn assert_boots(&self) {
        let postgres = self.fixture.source.postgres();
        self.fixture.assert_has_the_data(&match self.operation.work {
            Work::ReceiveWal => return,
            Work::Tar => Unpacked::new(&self.output).boot(postgres),
            _ => {
                pgbase_testkit::give_to_server(&self.home);
                postgres.boot(&self.output)
            }
        });
    }

    /// Expects the server's WAL up to `end`, and every segment with a final name to be whole.
    fn check_wal(&self, end: Lsn) -> Result<(), String> {
        let (wal, files) = (&self.fixture.wal, entries(&self.output));
        // A slot that has not moved says nothing.
        let end = if end == wal.start { 0 } else { end.0 };
        for number in wal.start.0 / SEGMENT_SIZE..=wal.end.0 / SEGMENT_SIZE {
            let (name, original) = wal.segment(number);
            let needed = end.saturating_sub(number * SEGMENT_SIZE).min(SEGMENT_SIZE) as usize;
            let mut has_needed = needed == 0;
            for file in files.iter().filter(|file| file.to_str().unwrap().contains(&name)) {
                let ours = decode(file);
                if !file.to_str().unwrap().ends_with(".partial") && ours != original {
                    return Err(format!("{file:?} is not the server's segment"));
                }
                has_needed |= ours.starts_with(&original[..needed]);
            }
            if !has_needed {
                return Err(format!("no file has the first {needed} bytes of {name}: {files:?}"));
            }
        }
        Ok(())
    }
}

/// As much of a segment as can be read.
fn decode(file: &Path) -> Vec<u8> {
    if !file.to_str().unwrap().contains(".lz4") {
        return fs::read(file).unwrap();
    }
    Command::new("lz4").arg("-dc").stdin(File::open(file).unwrap()).output().unwrap().stdout
}

pub fn entries(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}
