//! Checks every stored byte of one backup, and its files and WAL against its manifest.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use astreamer::lock;
use pgbase_core::{CancelToken, Context, Error, ErrorKind, Event, ProgressMeter, Result};
use pgbase_core::{names, workers};
use pgbase_format::IncrementalHeader;
use pgbase_restore::{SeekableBackup, StoredBackup, Verify, VerifyError};

use super::is_damage;
use crate::stored::index::{Index, Volume};
use crate::stored::volumes::{FrameWatcher, StoredVolumes, frame_at};
use crate::volume::{FrameEntry, INDEX};
use crate::{BackupRecord, Repository};

/// How many of a backup's files are named, if they differ from its manifest.
const MOST_FILE_PROBLEMS: usize = 20;

/// What is wrong with one backup.
#[derive(Default)]
pub(super) struct Findings {
    pub problems: Vec<String>,
    /// Whether any of them is in what a restore may read.
    pub endangers_restores: bool,
    /// A file that a damaged frame has a part of, by its path in a restored cluster.
    pub damaged_file: Option<PathBuf>,
}

pub(super) struct Audit<'a> {
    pub repository: &'a Repository,
    pub record: &'a BackupRecord,
    pub jobs: NonZeroUsize,
    pub context: &'a Context,
    pub meter: &'a Arc<ProgressMeter>,
}

impl Audit<'_> {
    /// Fails only if it cannot tell.
    pub fn run(&self) -> Result<Findings> {
        let cancel = self.context.cancel_token();
        let ledger = Arc::new(Ledger { meter: Arc::clone(self.meter), state: Mutex::default() });
        // A lost index is a finding here, and not a warning.
        let volumes = StoredVolumes::new(self.repository, self.record, &Context::new());
        let volumes = volumes.watched_by(ledger.clone());
        let mut serious = Vec::from_iter(self.check_object(names::MANIFEST, &volumes)?);
        let (mut mismatches, mut damaged_file) = (Vec::new(), None);
        match volumes.index(cancel) {
            Ok(index) => {
                if serious.is_empty() {
                    mismatches = self.compare_with_manifest(&volumes)?;
                }
                self.read_other_frames(&volumes, index, &ledger)?;
                let first = lock(&ledger.state).first_damaged_frame;
                damaged_file = first.map(|it| file_in(index, it, cancel)).transpose()?.flatten();
            }
            Err(error) if error.kind() == ErrorKind::Corrupt => serious.push(error.to_string()),
            Err(error) => return Err(error),
        }
        let state = std::mem::take(&mut *lock(&ledger.state));
        for (name, size) in state.wrong_sizes.iter().filter(|it| !state.damage.contains_key(it.0)) {
            let reason =
                Error::other(format!("it has {} bytes, but should have {}", size.0, size.1));
            serious.push(volumes.blame(name, &reason).to_string());
        }
        // The comparison runs into the same damaged frames, and says so in other words.
        let objects =
            state.damage.keys().map(|it| self.repository.describe_object(&self.record.id, it));
        let objects: Vec<_> = objects.map(|object| format!("{object:?}")).collect();
        mismatches.retain(|problem| !objects.iter().any(|object| problem.contains(object)));
        serious.extend(state.damage.into_values().chain(mismatches));

        let mut findings =
            Findings { endangers_restores: !serious.is_empty(), damaged_file, problems: serious };
        match volumes.index_fault() {
            Some(fault) if findings.endangers_restores => findings.problems.push(fault.to_string()),
            Some(fault) => findings.problems.push(format!(
                "{fault}; the volumes are whole, so a restore makes the index again, and `pgbase repo \
                 merge` stores the backup anew with one"
            )),
            None => {}
        }
        let index = self.record.objects.iter().find(|object| object.name == INDEX);
        self.meter.add(index.map_or(0, |index| index.size), 0);
        if self.repository.settings().is_encrypted() {
            findings.problems.extend(self.check_object(names::MANIFEST_OUTLINE, &volumes)?);
        }
        Ok(findings)
    }

    /// What is wrong with an object whose hash is in the record.
    fn check_object(&self, name: &str, volumes: &StoredVolumes) -> Result<Option<String>> {
        let read = self.repository.open_hashed(self.record, name, self.context.cancel_token());
        let read = read.and_then(|input| {
            let mut input = io::BufReader::with_capacity(256 << 10, input);
            io::copy(&mut input, &mut io::sink())
                .map_err(|cause| Error::io("read an object", cause))
        });
        match read {
            Ok(size) => {
                self.meter.add(size, 0);
                Ok(None)
            }
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                Ok(Some(volumes.blame(name, &error).to_string()))
            }
            Err(error) => Err(error),
        }
    }

    fn compare_with_manifest(&self, volumes: &StoredVolumes) -> Result<Vec<String>> {
        let context = self.context.clone();
        let pass_on = move |event: Event<'_>| {
            if let Event::Warning { .. } = event {
                context.emit(event);
            }
        };
        let verify = Verify::new(StoredBackup::seekable(volumes.clone())).jobs(self.jobs);
        let error = match verify.cancel_token(self.context.cancel_token()).observer(pass_on).run() {
            Ok(report) => {
                self.meter.add(0, report.files());
                return Ok(Vec::new());
            }
            Err(error) if is_damage(&error) => error,
            Err(error) => return Err(error),
        };
        let Some(failure) = error.downcast_ref::<VerifyError>() else {
            return Ok(vec![error.to_string()]);
        };
        let named = failure.problems().iter().take(MOST_FILE_PROBLEMS);
        let mut problems: Vec<_> = named.map(ToString::to_string).collect();
        if let more @ 1.. = failure.count() - problems.len() as u64 {
            problems.push(format!("{more} more files differ from the manifest"));
        }
        Ok(problems)
    }

    /// Reads the frames that the comparison had no use for, or did not get to.
    fn read_other_frames(
        &self,
        volumes: &StoredVolumes,
        index: &Index,
        ledger: &Ledger,
    ) -> Result<()> {
        let cancel = self.context.cancel_token().child();
        let frames = index.volumes().iter().flat_map(|volume| match index.frames(volume) {
            Ok(frames) => frames.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        });
        let unread = frames.filter(|it| !it.as_ref().is_ok_and(|it| ledger.has_seen(it.0)));
        let read = |buffer: &mut Vec<u8>, frame: Result<(u64, FrameEntry)>| {
            let (position, entry) = frame?;
            buffer.resize(entry.size as usize, 0);
            match volumes.read_frame(frame_at(position, &entry), buffer, &cancel) {
                Err(error) if error.kind() != ErrorKind::Corrupt => Err(error),
                // The ledger has the outcome.
                _ => Ok(()),
            }
        };
        workers::for_each(self.jobs, &cancel, unread, Vec::new, read)
    }
}

/// A file that has a piece in the frame at `position`.
fn file_in(index: &Index, position: u64, cancel: &CancelToken) -> Result<Option<PathBuf>> {
    let mut found = None;
    let mut visit = |archive: pgbase_core::Archive, member: astreamer::Member, number| {
        if found.is_none() && index.pieces(number)?.iter().any(|piece| piece.position == position) {
            let stored = [archive.path_prefix().as_bytes(), member.path()].concat();
            found = Some(names::as_path(&IncrementalHeader::whole_path(&stored)).to_owned());
        }
        Ok(())
    };
    index.members(&mut visit, cancel)?;
    Ok(found)
}

/// Which frames have been read, and what was wrong with them.
struct Ledger {
    meter: Arc<ProgressMeter>,
    state: Mutex<LedgerState>,
}

#[derive(Default)]
struct LedgerState {
    /// One bit for each place in the index that a frame's entry can have.
    seen: Vec<u8>,
    /// The first fault of each volume that has one.
    damage: BTreeMap<String, String>,
    /// The actual and the expected length of each volume where they differ.
    wrong_sizes: BTreeMap<String, (u64, u64)>,
    first_damaged_frame: Option<u64>,
}

fn bit_of(position: u64) -> (usize, u8) {
    let slot = position / FrameEntry::SIZE as u64;
    ((slot / 8) as usize, 1 << (slot % 8))
}

impl Ledger {
    fn has_seen(&self, position: u64) -> bool {
        let (byte, bit) = bit_of(position);
        lock(&self.state).seen.get(byte).is_some_and(|bits| bits & bit != 0)
    }
}

impl FrameWatcher for Ledger {
    fn saw(&self, position: u64, volume: &Volume, frame: &FrameEntry, outcome: &Result<u64>) {
        let mut state = lock(&self.state);
        match outcome {
            Ok(size) if *size == volume.size => {}
            Ok(size) => drop(state.wrong_sizes.insert(volume.name.clone(), (*size, volume.size))),
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                state.damage.entry(volume.name.clone()).or_insert_with(|| error.to_string());
                state.first_damaged_frame.get_or_insert(position);
            }
            Err(_) => return,
        }
        let (byte, bit) = bit_of(position);
        if state.seen.len() <= byte {
            state.seen.resize(byte + 1, 0);
        }
        let is_news = state.seen[byte] & bit == 0;
        state.seen[byte] |= bit;
        drop(state);
        if is_news {
            self.meter.add(frame.stored_size.into(), 0);
        }
    }
}
