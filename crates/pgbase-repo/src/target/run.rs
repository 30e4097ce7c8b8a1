//! A backup from its first member to its record.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use astreamer::{ByteSink, MemberSink, Tee, lock};
use jiff::Timestamp;
use pgbase_core::{Archive, BackupInfo, CancelToken, Error, ErrorKind, Result, names, workers};
use pgbase_format::BackupLabel;

use super::manifest::{self, PendingSummary};
use super::objects::Objects;
use super::pipeline::Pipeline;
use super::sink::Volumes;
use super::survey::{Survey, Surveyor};
use crate::{BackupId, BackupRecord, Lease, Repository};

/// With these, the buffers stay under 256 MiB even if nothing compresses and a bucket is slow.
const MOST_DEFAULT_THREADS: usize = 8;
const DEFAULT_OPEN_VOLUMES: usize = 4;

pub(super) struct Run {
    info: BackupInfo,
    stop: CancelToken,
    objects: Arc<Objects>,
    pipeline: Arc<Pipeline>,
    open_volumes: usize,
    archives: Mutex<HashMap<Archive, Arc<Volumes>>>,
    survey: Arc<Mutex<Survey>>,
    /// When the manifest began, and what it says.
    manifest: Mutex<Option<(Timestamp, PendingSummary)>>,
}

impl Run {
    pub fn start(
        repository: &Repository,
        id: &BackupId,
        info: &BackupInfo,
        lease: &Lease,
        jobs: Option<NonZeroUsize>,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let jobs = jobs.map(|jobs| jobs.get().min(workers::MAX_THREADS));
        let configured = repository.settings().compression().and_then(|it| it.workers());
        let threads = jobs
            .or(configured.map(|workers| workers as usize))
            .unwrap_or_else(|| workers::default_jobs().get().min(MOST_DEFAULT_THREADS));
        let stop = cancel.child();
        let objects = Objects::new(repository, id, &stop);
        // One more stands in for a thread that waits for its turn, or for a volume to be synced.
        let pipeline = Arc::new(Pipeline::start(&objects, threads + 1, &stop)?);
        let open_volumes = jobs.unwrap_or(DEFAULT_OPEN_VOLUMES);
        let (archives, manifest) = Default::default();
        let survey = Arc::new(Mutex::new(Survey::new(lease.name().map(|name| name.document()))));
        let info = info.clone();
        Ok(Self { info, stop, objects, pipeline, open_volumes, archives, survey, manifest })
    }

    pub fn info(&self) -> &BackupInfo {
        &self.info
    }

    pub fn sink(&self, archive: Archive, is_first: bool) -> Box<dyn MemberSink> {
        let new = || Volumes::new(&self.pipeline, archive, self.open_volumes);
        let volumes = lock(&self.archives).entry(archive).or_insert_with(new).sink(is_first);
        let surveyor: Box<dyn MemberSink> =
            Box::new(Surveyor::new(&self.survey, archive, self.info.is_incremental()));
        Box::new(Tee::new(volumes, surveyor))
    }

    pub fn manifest(&self, size: u64) -> Result<Box<dyn ByteSink>> {
        let end_time = Timestamp::now();
        // First, so that a volume's failure is reported as that, and not as a cancelled manifest.
        self.pipeline.finish()?;
        let (sink, summary) = manifest::begin(&self.objects, size, &self.stop)?;
        *lock(&self.manifest) = Some((end_time, summary));
        Ok(sink)
    }

    /// The record of the backup, whose objects are all durable.
    pub fn finish(
        &self,
        id: &BackupId,
        parent: Option<&BackupRecord>,
        start_time: Timestamp,
    ) -> Result<BackupRecord> {
        let lacks = |what| Error::other(format!("a backup in a repository must have {what}"));
        let objects = self.objects.published();
        let is_stored = objects.iter().any(|object| object.name == names::MANIFEST);
        let manifest = lock(&self.manifest).take().filter(|_| is_stored);
        let (end_time, summary) = manifest.ok_or_else(|| lacks("a manifest"))?;
        let summary = summary.wait(&self.stop, None)?.ok_or(Error::Aborted)??;
        let last = summary.wal_ranges().iter().max_by_key(|range| range.timeline);
        let last = last.ok_or_else(|| lacks("a manifest that lists its WAL"))?;

        let (survey, info) = (lock(&self.survey), &self.info);
        let label = survey.label.as_ref().ok_or_else(|| lacks(names::LABEL))?;
        require_parent(label, parent)?;
        let system_identifier = survey.control_file.as_ref().map(|it| it.system_identifier());
        let system_identifier = system_identifier.or(info.system_identifier());
        // A recovery target is a time on the server's clock, and must not come before the backup's end.
        let end_time = Timestamp::new(
            end_time.as_second().saturating_add(survey.clock_lead),
            end_time.subsec_nanosecond(),
        );
        let record = BackupRecord {
            id: id.clone(),
            parent: parent.map(|parent| parent.id.clone()),
            label: text_of(label),
            system_identifier: system_identifier.ok_or_else(|| lacks(names::CONTROL_FILE))?,
            major_version: info.major_version().ok_or_else(|| lacks("a known major version"))?,
            wal_segment_size: info.wal_segment_size(),
            start_time,
            end_time: end_time.map_err(Error::other)?,
            ordered_at: None,
            start_lsn: info.start_lsn(),
            start_timeline: info.start_timeline(),
            end_lsn: last.end,
            end_timeline: last.timeline,
            cluster_size: survey.cluster_size(),
            objects,
        };
        match record.fault(id) {
            Some(reason) => Err(Error::other(format!("the backup cannot be recorded: {reason}"))),
            None => Ok(record),
        }
    }

    /// Removes all that was stored.
    pub fn abort(self) -> Result<()> {
        self.pipeline.abort();
        drop(self.archives);
        self.objects.remove()
    }
}

/// Fails unless the backup with this `label` builds on `parent`, or with `None` on nothing.
fn require_parent(label: &BackupLabel, parent: Option<&BackupRecord>) -> Result<()> {
    let expected = parent.map(|parent| (parent.start_timeline, parent.start_lsn));
    let reason = match (label.incremental_from(), parent) {
        (actual, _) if actual == expected => return Ok(()),
        (_, Some(parent)) => format!("the backup does not build on {}, its parent", parent.id),
        (_, None) => "the backup is incremental, but its source said that it is full".into(),
    };
    Err(Error::new(ErrorKind::Corrupt, reason))
}

/// The text that the user gave the backup, which may have several lines.
fn text_of(label: &BackupLabel) -> String {
    let file = String::from_utf8_lossy(label.as_bytes());
    let rest = file.split_once("\nLABEL: ").map_or("", |(_, rest)| rest);
    rest.rsplit_once("\nSTART TIMELINE: ").map_or("", |(text, _)| text).into()
}
