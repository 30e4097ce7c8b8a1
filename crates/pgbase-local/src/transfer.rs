//! A backup from the moment that the server is in backup mode.

use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::time::Instant;

use astreamer::{Member, send_bytes};
use pgbase_core::{BackupEnd, BackupFormat, BackupInfo, Error, Intake, Result, WalDelivery, names};
use pgbase_format::{Lsn, WalRange};

use crate::archives::OpenArchive;
use crate::copy::Copier;
use crate::copy_local::LocalCopier;
use crate::data_dir::DataDir;
use crate::fetch::Fetcher;
use crate::files::FileStatus;
use crate::incremental::Increment;
use crate::listing::{ListedFile, Listing, described};
use crate::server::Server;
use crate::{LocalError, label, lock};

pub(crate) struct Transfer<'a> {
    data_dir: &'a DataDir,
    intake: &'a Intake<'a>,
    info: &'a BackupInfo,
    format: BackupFormat,
    copier: &'a Copier<'a>,
    /// Set if this process can open the files itself.
    local: Option<LocalCopier<'a>>,
}

impl<'a> Transfer<'a> {
    pub fn new(copier: &'a Copier<'a>, intake: &'a Intake<'a>, format: BackupFormat) -> Self {
        let Copier { data_dir, info, .. } = copier;
        let local = data_dir.local_path().map(|_| LocalCopier::new(copier));
        Self { data_dir, intake, info, format, copier, local }
    }

    /// Sends the archives, of which the base is the last, and stops the backup that `began` then.
    pub fn run(
        &self,
        server: &Mutex<Server>,
        listings: Vec<Listing>,
        began: Instant,
    ) -> Result<BackupEnd> {
        let files = listings.iter().flat_map(|listing| &listing.files);
        self.intake.announce_files(files.map(|file| names::as_path(&file.path)))?;
        let base = self.send_files(listings)?;
        let path = names::CONTROL_FILE.as_bytes();
        let control = self.data_dir.status(path)?.ok_or_else(|| self.data_dir.missing(path))?;
        // A backup of a standby takes its end from this copy, so no file may be read after it.
        let control_bytes = self.data_dir.control()?.bytes;
        let (end, label) = lock(server).stop_backup(self.info.wal() == WalDelivery::None)?;
        let in_backup_mode = began.elapsed();
        if (label.start_lsn(), label.start_timeline())
            != (self.info.start_lsn(), self.info.start_timeline())
        {
            return Err(LocalError::refused("the server's label is not that of this backup"));
        }
        let wal = self.wal_ranges(end)?;

        let lines = self.copier.increment.map(Increment::label_lines).unwrap_or_default();
        let mut label = label::put_into(label.as_bytes(), &self.copier.options.label);
        label.extend(lines.as_bytes());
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
        if let Some(local) = self.local.as_ref().filter(|_| self.info.clones()) {
            local.check_clones(self.intake, end)?;
        }
        let member = Member::file(names::CONTROL_FILE, control_bytes.len() as u64);
        let member = described(member, &control, self.info.file_mode());
        base.with_first(|sink| send_bytes(sink, &member, &control_bytes))?;
        base.finish()?;

        let timeline = wal.first().map_or(self.info.start_timeline(), |newest| newest.timeline);
        Ok(BackupEnd::new(end, timeline).with_wal_ranges(wal).with_backup_mode_time(in_backup_mode))
    }

    /// Finishes the tablespaces' archives, and returns the base archive.
    fn send_files(&self, listings: Vec<Listing>) -> Result<OpenArchive<'a>> {
        // An open tar archive holds buffers and a compressor, so those go one at a time. So do
        // archives that are fetched, since any one of them keeps all connections busy.
        let is_local = self.local.is_some();
        let together =
            if is_local && self.format == BackupFormat::Plain { listings.len() } else { 1 };
        let mut last = None;
        for batch in listings.chunks(together.max(1)) {
            last.take().map_or(Ok(()), OpenArchive::finish)?;
            let open = |listing| OpenArchive::open(self.intake, listing);
            let mut archives = batch.iter().map(open).collect::<Result<Vec<_>>>()?;
            match &self.local {
                Some(local) => local.send_all(self.intake, batch, &archives)?,
                None => Fetcher(self.copier).send_all(self.intake, &batch[0], &archives[0])?,
            }
            last = archives.pop();
            archives.into_iter().try_for_each(OpenArchive::finish)?;
        }
        last.ok_or_else(|| LocalError::refused("there is no archive to send"))
    }

    /// The WAL that recovery needs, newest first. A standby may have followed a promotion upstream.
    fn wal_ranges(&self, end: Lsn) -> Result<Vec<WalRange>> {
        let now = self.data_dir.control()?.fields;
        let (first, start) = (self.info.start_timeline(), self.info.start_lsn());
        let newest = self.data_dir.history(now.recovery_timeline().max(first), first)?;
        let last = newest.timeline_at(Lsn(end.0.saturating_sub(1))).max(first);
        self.data_dir.history(last, first)?.ranges(first, start, end).map_err(Error::other)
    }

    /// A member that is not on disk, owned as the control file is.
    fn new_member(&self, member: Member, control: &FileStatus) -> Member {
        let mode = member.mode();
        described(member, control, mode).with_mode(mode).with_current_mtime()
    }

    fn add_file(
        &self,
        base: &OpenArchive<'_>,
        control: &FileStatus,
        name: &str,
        bytes: &[u8],
    ) -> Result<()> {
        let member = Member::file(name, bytes.len() as u64).with_mode(self.info.file_mode());
        base.with_first(|sink| send_bytes(sink, &self.new_member(member, control), bytes))
    }

    /// As they are at the end, which lets the target warn of a tablespace that recovery will create.
    fn send_links(&self, base: &OpenArchive<'_>, control: &FileStatus) -> Result<()> {
        self.data_dir.tablespaces()?.iter().try_for_each(|space| {
            let path = format!("{}/{}", names::TABLESPACE_DIRECTORY, space.oid());
            let member = match space.is_in_place() {
                true => Member::directory(path).with_mode(self.info.directory_mode()),
                false => Member::symlink(path, space.location().as_os_str().as_bytes()),
            };
            base.with_first(|sink| send_bytes(sink, &self.new_member(member, control), &[]))
        })
    }

    /// The driver's check of the WAL notices a segment that is recycled while it is read.
    fn fetch_wal(
        &self,
        base: &OpenArchive<'_>,
        control: &FileStatus,
        wal: &[WalRange],
    ) -> Result<()> {
        let segments =
            wal.iter().rev().flat_map(|range| range.segments(self.info.wal_segment_size()));
        let mut wanted: Vec<String> = segments.map(|segment| segment.to_string()).collect();
        let present = self.data_dir.list(&[names::WAL_DIRECTORY.as_bytes()])?.into_iter().flatten();
        let present = present.filter_map(|name| String::from_utf8(name.into()).ok());
        wanted.extend(present.filter(|name| name.len() == 16 && name.ends_with(".history")));

        let paths = Vec::from_iter(wanted.iter().map(|name| format!("pg_wal/{name}")));
        let paths = Vec::from_iter(paths.iter().map(String::as_bytes));
        let mut files = Vec::new();
        for (&path, status) in paths.iter().zip(self.data_dir.statuses(&paths)?) {
            let removed = || LocalError::WalRemoved { path: self.data_dir.full(path) };
            let FileStatus { size, mtime, .. } = status.ok_or_else(removed)?;
            files.push(ListedFile { path: path.into(), size, mtime });
        }
        match &self.local {
            Some(local) => local.send_wal(self.intake, &files, base)?,
            None => Fetcher(self.copier).send_wal(&files, base)?,
        }
        // Without these marks, a restored server would archive the files again.
        wanted.iter().try_for_each(|name| {
            self.add_file(base, control, &format!("pg_wal/archive_status/{name}.done"), &[])
        })
    }
}
