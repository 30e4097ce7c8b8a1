//! Copies files that are a round trip away: in batches, of which many are on their way at once.
//!
//! Each thread takes a batch, fills its own buffer, checks the pages, and waits for its turn at the
//! batch's sink. So a large file is spread over all threads, and small ones share a call.

mod batch;
mod gaps;
mod lane;

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use astreamer::{Blackhole, ByteSink, ReadBuffer, Throttle};
use pgbase_core::{Archive, Intake, Result, Survey, workers};

use crate::LocalError;
use crate::archives::{OpenArchive, needs_first_sink};
use crate::copy::Copier;
use crate::files::{FileKind, FileStatus};
use crate::listing::{ListedFile, Listing, largest_first};
use batch::{BATCH_PARTS, BATCH_SIZE, Batch, Batches, Cursor, Files};
use gaps::{Contents, Existing};
use lane::Lane;

/// Each sink may hold buffers and a compressor, and more than this would only wait for the cores.
const MOST_SINKS: usize = 16;

pub(crate) struct Fetcher<'a>(pub &'a Copier<'a>);

impl<'a> Fetcher<'a> {
    pub fn send_all(
        &self,
        intake: &Intake<'_>,
        listing: &Listing,
        archive: &OpenArchive<'_>,
    ) -> Result<()> {
        let batches = listing.estimate() / BATCH_SIZE as u64;
        let batches = batches.max((listing.files.len() / BATCH_PARTS) as u64) + 1;
        let mut lanes = vec![Lane::new(None)];
        while lanes.len() as u64 <= batches.min(self.0.options.jobs().min(MOST_SINKS) as u64)
            && let Some(sink) = archive.take_sink()?
        {
            lanes.push(Lane::new(Some(sink)));
        }
        let is_shared = lanes.len() > 1;
        let files = [true, false].map(|first| {
            self.cursors(archive.archive, &listing.files, move |path| {
                first == (!is_shared || needs_first_sink(path))
            })
        });
        let existing = |path: &Path| intake.existing(archive.archive, path);
        let existing = intake.has_existing().then_some(&existing as Existing<'_>);

        self.for_each(files, lanes.len(), |batch, buffer| {
            let contents = self.fetch(batch, existing, buffer)?;
            let counts = lanes[batch.lane].deliver(self.0, archive, batch, &contents, buffer)?;
            if existing.is_some() {
                intake.count_reuse(counts.fetched, counts.reused);
            }
            Ok(())
        })?;
        lanes.iter().filter_map(Lane::take_sink).for_each(|sink| archive.return_sink(sink));
        Ok(())
    }

    /// Sends WAL files one after another.
    pub fn send_wal(&self, files: &[ListedFile], base: &OpenArchive<'_>) -> Result<()> {
        let lane = Lane::new(base.take_sink()?);
        let files = [true, false].map(|first| self.cursors(Archive::Base, files, move |_| first));
        self.for_each(files, 1, |batch, buffer| {
            let contents = self.fetch(batch, None, buffer)?;
            if let Some(gone) = contents.iter().position(|contents| contents.length.is_none()) {
                let path = self.0.data_dir.full(batch.parts[gone].file.path);
                return Err(LocalError::WalRemoved { path }.into());
            }
            lane.deliver(self.0, base, batch, &contents, buffer).map(drop)
        })?;
        lane.take_sink().into_iter().for_each(|sink| base.return_sink(sink));
        Ok(())
    }

    /// Tells `survey` how much of each file would be fetched.
    pub fn survey(&self, survey: &Survey<'_>, listing: &Listing) -> Result<()> {
        let Listing { archive, files, .. } = listing;
        let missing: Vec<_> = files.iter().map(|_| AtomicU64::new(0)).collect();
        let existing = |path: &Path| survey.existing(*archive, path);
        let cursors = [true, false].map(|first| self.cursors(*archive, files, move |_| first));
        self.for_each(cursors, 1, |batch, buffer| {
            let contents = gaps::find(self.0.data_dir, Some(&existing), &batch.parts, buffer)?;
            for (part, contents) in batch.parts.iter().zip(contents) {
                let size = part.place.len() - usize::from(part.file.is_snapshot);
                missing[part.file.index].fetch_add(contents.missing_of(size), Relaxed);
            }
            Ok(())
        })?;
        files.iter().zip(missing).try_for_each(|(file, missing)| {
            let member = self.0.layout(*archive, &file.path, &status_of(file)).member;
            survey.member(*archive, &member, missing.into_inner())
        })
    }

    fn cursors<'f>(
        &self,
        archive: Archive,
        files: &'f [ListedFile],
        is_wanted: impl Fn(&[u8]) -> bool + Clone + Send + 'f,
    ) -> Files<'f>
    where
        'a: 'f,
    {
        let copier: &'f Copier<'f> = self.0;
        let wanted = files.iter().zip(0..).filter(move |(file, _)| is_wanted(&file.path));
        Box::new(largest_first(wanted).map(move |(file, index)| {
            let layout = copier.layout(archive, &file.path, &status_of(file));
            Cursor::new(index, &file.path, layout)
        }))
    }

    fn for_each(
        &self,
        files: [Files<'_>; 2],
        lanes: usize,
        work: impl Fn(&Batch<'_>, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let Copier { data_dir, options, context, .. } = self.0;
        // Under a limit, what all threads have asked for together is a quarter of a second's worth.
        let share = |rate: u64| rate / 4 / data_dir.threads.get() as u64;
        let size = options.max_bytes_per_second.map_or(u64::MAX, share).min(BATCH_SIZE as u64);
        let batches = Batches::new(files, lanes, size as usize);
        let work = |buffer: &mut Option<ReadBuffer>, batch: Batch<'_>| {
            let needed = batch.parts.last().map_or(0, |part| part.place.end);
            if needed > BATCH_SIZE {
                return work(&batch, &mut vec![0; needed]);
            }
            work(&batch, buffer.get_or_insert_with(|| ReadBuffer::new(BATCH_SIZE)))
        };
        workers::for_each(data_dir.threads, context.cancel_token(), batches, || None, work)
    }

    /// Fills `buffer` with the batch's parts, and checks their pages, wherever they came from.
    fn fetch(
        &self,
        batch: &Batch<'_>,
        existing: Option<Existing<'_>>,
        buffer: &mut [u8],
    ) -> Result<Vec<Contents>> {
        let Copier { data_dir, context, rate, .. } = self.0;
        let mut contents = gaps::find(data_dir, existing, &batch.parts, buffer)?;
        let fetched = gaps::fill(data_dir, &batch.parts, &mut contents, buffer)?;
        for part in &batch.parts {
            if let Some(check) = self.0.page_check(part.file.path, None) {
                check.run(&mut buffer[part.place.clone()], part.offset)?;
            }
        }
        if let Some(rate) = rate {
            let mut throttle =
                Throttle::new(rate.clone(), context.cancel_token(), Box::new(Blackhole));
            ByteSink::write(&mut throttle, &buffer[..fetched])?;
        }
        Ok(contents)
    }
}

fn status_of(file: &ListedFile) -> FileStatus {
    FileStatus::new(FileKind::File, file.size, file.mtime)
}
