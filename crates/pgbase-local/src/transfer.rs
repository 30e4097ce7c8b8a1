//! A backup from the moment that the server is in backup mode.

use std::cmp::Reverse;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::time::Instant;

use astreamer::{Member, send_bytes};
use pgbase_core::{
    BackupEnd, BackupFormat, BackupInfo, Error, Intake, Result, WalDelivery, names, workers,
};
use pgbase_format::{Lsn, WalRange};

use crate::archives::OpenArchive;
use crate::copy::Copier;
use crate::data_dir::{Control, DataDir};
use crate::incremental::Increment;
use crate::listing::{self, Listing, described};
use crate::server::Server;
use crate::{LocalError, lock};

pub(crate) struct Transfer<'a> {
    pub data_dir: &'a DataDir,
    pub intake: &'a Intake<'a>,
    pub info: &'a BackupInfo,
    pub format: BackupFormat,
    pub copier: Copier<'a>,
    pub jobs: usize,
    pub began: Instant,
}

impl<'a> Transfer<'a> {
    /// Sends the archives, of which the base is the last, and stops the backup.
    pub fn run(&self, mut server: Server, listings: Vec<Listing>) -> Result<BackupEnd> {
        let cancel = self.intake.context().cancel_token();
        let base = self.send_files(listings)?;
        // A backup of a standby takes its end from this copy, so no file may be read after it.
        let control = self.data_dir.control(cancel)?;
        let (end, label) = server.stop_backup(self.info.wal() == WalDelivery::None)?;
        let in_backup_mode = self.began.elapsed();
        drop(server);
        if (label.start_lsn(), label.start_timeline())
            != (self.info.start_lsn(), self.info.start_timeline())
        {
            return Err(LocalError::refused("the server's label is not that of this backup"));
        }
        let wal = self.wal_ranges(end)?;

        let lines = self.copier.increment.map(Increment::label_lines).unwrap_or_default();
        let label = [label.as_bytes(), lines.as_bytes()].concat();
        self.add_file(&base, &control, names::LABEL, &label)?;
        match self.format {
            BackupFormat::Plain => self.send_links(&base, &control)?,
            // The server's own map need not name the tablespaces that have archives.
            _ => {
                self.add_file(&base, &control, names::TABLESPACE_MAP, &self.info.tablespace_map()?)?
            }
        }
        if self.info.wal() == WalDelivery::Fetch {
            self.fetch_wal(&base, &control, &wal)?;
        }
        base.finish_files()?;
        if self.info.clones() {
            self.check_clones(end)?;
        }
        let member = Member::file(names::CONTROL_FILE, control.bytes.len() as u64);
        base.with_first(|sink| {
            send_bytes(sink, &described(member, &control.status), &control.bytes)
        })?;
        base.finish()?;

        let timeline = wal.first().map_or(self.info.start_timeline(), |newest| newest.timeline);
        Ok(BackupEnd::new(end, timeline).with_wal_ranges(wal).with_backup_mode_time(in_backup_mode))
    }

    /// Finishes the tablespaces' archives, and returns the base archive.
    fn send_files(&self, listings: Vec<Listing>) -> Result<OpenArchive<'a>> {
        // An open tar archive holds buffers and a compressor, so those go one at a time.
        let together = if self.format == BackupFormat::Plain { listings.len() } else { 1 };
        let mut last = None;
        for batch in listings.chunks(together.max(1)) {
            last.take().map_or(Ok(()), OpenArchive::finish)?;
            let open = |listing| OpenArchive::open(self.intake, listing, self.jobs);
            let mut archives = batch.iter().map(open).collect::<Result<Vec<_>>>()?;
            self.copy(batch, &archives)?;
            last = archives.pop();
            archives.into_iter().try_for_each(OpenArchive::finish)?;
        }
        last.ok_or_else(|| LocalError::refused("there is no archive to send"))
    }

    fn copy(&self, listings: &[Listing], archives: &[OpenArchive<'_>]) -> Result<()> {
        let files = listings
            .iter()
            .zip(archives)
            .flat_map(|(listing, archive)| listing.files.iter().map(move |file| (file, archive)));
        // The largest first, so that jobs end together. Small files keep their directory's order, and
        // may be too many to list a second time.
        let mut large: Vec<_> = files.clone().filter(|(file, _)| file.size >> 20 > 0).collect();
        large.sort_by_key(|(file, _)| Reverse(file.size >> 20));
        let small = files.filter(|(file, _)| file.size >> 20 == 0);
        let queue = Mutex::new(large.into_iter().chain(small));
        let next = || lock(&queue).next();
        workers::on_threads(self.jobs, self.intake.context().cancel_token(), || {
            self.copier.with_reader(|reader| {
                while let Some((file, archive)) = next() {
                    self.copier.send(reader, archive, &file.path)?;
                }
                Ok(())
            })
        })
    }

    fn check_clones(&self, end: Lsn) -> Result<()> {
        workers::on_threads(self.jobs, self.intake.context().cancel_token(), || {
            self.copier.with_reader(|reader| {
                while let Some(clone) = self.intake.next_clone()? {
                    self.copier.check_clone(reader, clone, end)?;
                }
                Ok(())
            })
        })
    }

    /// The WAL that recovery needs, newest first. A standby may have followed a promotion upstream.
    fn wal_ranges(&self, end: Lsn) -> Result<Vec<WalRange>> {
        let now = self.data_dir.control(self.intake.context().cancel_token())?.fields;
        let (first, start) = (self.info.start_timeline(), self.info.start_lsn());
        let newest = self.data_dir.history(now.recovery_timeline().max(first), first)?;
        let last = newest.timeline_at(Lsn(end.0.saturating_sub(1))).max(first);
        self.data_dir.history(last, first)?.ranges(first, start, end).map_err(Error::other)
    }

    /// A member that is not on disk, owned as the control file is.
    fn new_member(&self, member: Member, control: &Control) -> Member {
        member
            .with_owner(control.status.uid().into(), control.status.gid().into())
            .with_current_mtime()
    }

    fn add_file(
        &self,
        base: &OpenArchive<'_>,
        control: &Control,
        name: &str,
        bytes: &[u8],
    ) -> Result<()> {
        let member = Member::file(name, bytes.len() as u64).with_mode(self.info.file_mode());
        base.with_first(|sink| send_bytes(sink, &self.new_member(member, control), bytes))
    }

    /// As they are at the end, which lets the target warn of a tablespace that recovery will create.
    fn send_links(&self, base: &OpenArchive<'_>, control: &Control) -> Result<()> {
        listing::tablespaces(&self.data_dir.0)?.iter().try_for_each(|space| {
            let path = format!("{}/{}", names::TABLESPACE_DIRECTORY, space.oid());
            let member = match space.is_in_place() {
                true => Member::directory(path).with_mode(self.info.directory_mode()),
                false => Member::symlink(path, space.location().as_os_str().as_bytes()),
            };
            base.with_first(|sink| send_bytes(sink, &self.new_member(member, control), &[]))
        })
    }

    /// The driver's check of the WAL notices a segment that is recycled while it is read.
    fn fetch_wal(&self, base: &OpenArchive<'_>, control: &Control, wal: &[WalRange]) -> Result<()> {
        let directory = self.data_dir.0.join(names::WAL_DIRECTORY);
        let segments =
            wal.iter().rev().flat_map(|range| range.segments(self.info.wal_segment_size()));
        let mut wanted: Vec<String> = segments.map(|segment| segment.to_string()).collect();
        let unreadable = |cause| Error::file("read directory", &directory, cause);
        for entry in fs::read_dir(&directory).map_err(unreadable)? {
            let name = entry.map_err(unreadable)?.file_name().into_string().ok();
            wanted.extend(name.filter(|name| name.len() == 16 && name.ends_with(".history")));
        }
        self.copier.with_reader(|reader| {
            wanted.iter().try_for_each(|name| {
                if !self.copier.send(reader, base, format!("pg_wal/{name}").as_bytes())? {
                    return Err(LocalError::WalRemoved { path: directory.join(name) }.into());
                }
                // Without this mark, a restored server would archive it again.
                self.add_file(base, control, &format!("pg_wal/archive_status/{name}.done"), &[])
            })
        })
    }
}
