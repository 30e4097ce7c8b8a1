//! The labels and control files of a chain, and whether its backups fit together.

mod ancestry;

use pgbase_core::{CancelToken, Context, Result, names};
use pgbase_format::{BackupLabel, ControlFile, Lsn};

use super::CombineError;
use super::chain::ChainBackup;

/// The label and the control file of one backup.
pub(super) struct Metadata {
    pub label: BackupLabel,
    pub control: ControlFile,
    pub control_bytes: Vec<u8>,
}

impl Metadata {
    /// Those of one plain backup.
    pub fn read(backup: &ChainBackup, cancel: &CancelToken) -> Result<Self> {
        Ok(ChainMetadata(vec![PartialMetadata::read(backup, cancel)?])
            .metadata(std::slice::from_ref(backup), 0)?)
    }

    /// What a full backup has in their place, which is written from memory, where it was checked.
    pub fn files(&self) -> [(&'static str, Vec<u8>); 2] {
        [
            (names::LABEL, self.label.without_incremental()),
            (names::CONTROL_FILE, self.control_bytes.clone()),
        ]
    }
}

#[derive(Default)]
struct PartialMetadata {
    label: Option<BackupLabel>,
    control: Option<ControlFile>,
    control_bytes: Vec<u8>,
}

/// What is known so far of each backup's metadata. That of an archive becomes known as it is read.
pub(super) struct ChainMetadata(Vec<PartialMetadata>);

impl ChainMetadata {
    /// The two files' names, and the most bytes that each may have.
    pub const FILES: [(&str, usize); 2] =
        [(names::LABEL, BackupLabel::MAX_SIZE), (names::CONTROL_FILE, ControlFile::SIZE)];

    /// Reads the metadata of the plain backups, and checks all that they and the manifests tell.
    pub fn open(backups: &[ChainBackup], cancel: &CancelToken) -> Result<Self> {
        let known = backups.iter().map(|backup| PartialMetadata::read(backup, cancel));
        let chain_metadata = Self(known.collect::<Result<_>>()?);
        chain_metadata.check(backups).map(|()| chain_metadata)
    }

    /// Takes one of the [`FILES`](Self::FILES) of the backup at `index`, and checks again.
    pub fn add(
        &mut self,
        backups: &[ChainBackup],
        index: usize,
        name: &str,
        bytes: Vec<u8>,
    ) -> Result<()> {
        self.0[index].learn(&backups[index], name, bytes)?;
        self.check(backups)
    }

    /// Does nothing unless every label is known. The evidence can mislead, as when someone has
    /// removed `backup_label.old`, so with `skip_check` it is only a warning.
    fn check_ancestry(
        &self,
        backups: &[ChainBackup],
        skip_check: bool,
        context: &Context,
    ) -> Result<()> {
        let labels: Option<Vec<_>> = self.0.iter().map(|known| known.label.as_ref()).collect();
        let outcome = labels.map_or(Ok(()), |labels| ancestry::check(backups, &labels));
        match &outcome {
            Err(error)
                if skip_check
                    && matches!(error.downcast_ref(), Some(CombineError::Diverged { .. })) =>
            {
                context.warn(error);
                Ok(())
            }
            _ => outcome,
        }
    }

    /// The metadata of the backup at `index`, which has been read.
    pub fn metadata(
        &self,
        backups: &[ChainBackup],
        index: usize,
    ) -> Result<Metadata, CombineError> {
        let lacks = |name| CombineError::NotABackup { backup: backups[index].root.clone(), name };
        let PartialMetadata { label, control, control_bytes } = &self.0[index];
        Ok(Metadata {
            label: label.clone().ok_or_else(|| lacks(names::LABEL))?,
            control: control.clone().ok_or_else(|| lacks(names::CONTROL_FILE))?,
            control_bytes: control_bytes.clone(),
        })
    }

    /// Once all have been read, warns of what is odd, and gives the newest backup's metadata.
    pub fn close(
        &self,
        backups: &[ChainBackup],
        skip_check: bool,
        context: &Context,
    ) -> Result<Metadata> {
        self.check_ancestry(backups, skip_check, context)?;
        let last = backups.len() - 1;
        let metadata = self.metadata(backups, last)?;
        let page_checksums = metadata.control.checksum_version();
        let differs = |known: &PartialMetadata| {
            known.control.as_ref().is_some_and(|it| it.checksum_version() != page_checksums)
        };
        if let Some(index) = self.0.iter().rposition(differs).filter(|_| page_checksums != 0) {
            context.warn(format_args!(
                "{:?} has page checksums, but {:?} does not, so pages of the output may have wrong \
                 ones; turn them off and on again with pg_checksums once it has recovered",
                backups[last].root, backups[index].root,
            ));
        }
        for ChainBackup { root, .. } in backups[..last].iter().filter(|it| it.manifest.is_none()) {
            context.warn(format_args!("{root:?} has no manifest, so damage in it goes unnoticed"));
        }
        Ok(metadata)
    }

    fn check(&self, backups: &[ChainBackup]) -> Result<()> {
        for (known, backups) in self.0.windows(2).zip(backups.windows(2)) {
            let (earlier, later) = ((&backups[0], &known[0]), (&backups[1], &known[1]));
            check_same_cluster(earlier, later)?;
            check_follows(earlier, later)?;
        }
        if self.0[0].label.as_ref().is_some_and(|label| label.incremental_from().is_some()) {
            let backup = backups[0].root.clone();
            return Err(CombineError::FirstIsIncremental { backup }.into());
        }
        Ok(())
    }
}

impl PartialMetadata {
    fn read(backup: &ChainBackup, cancel: &CancelToken) -> Result<Self> {
        let mut known = Self::default();
        for (name, limit) in
            ChainMetadata::FILES.into_iter().filter(|_| backup.has_metadata_at_hand())
        {
            known.learn(backup, name, backup.read(name, limit, cancel)?)?;
        }
        Ok(known)
    }

    fn learn(&mut self, backup: &ChainBackup, name: &str, bytes: Vec<u8>) -> Result<()> {
        let invalid = |cause| CombineError::invalid(backup.root.join(name), cause);
        if name == names::LABEL {
            self.label = Some(BackupLabel::parse(&bytes).map_err(invalid)?);
        } else {
            self.control = Some(ControlFile::parse(&bytes).map_err(invalid)?);
            self.control_bytes = bytes;
        }
        Ok(self.check_manifest_is_own(backup)?)
    }

    /// Checksums would show this too, but a manifest need not have them.
    fn check_manifest_is_own(&self, backup: &ChainBackup) -> Result<(), CombineError> {
        let Some(manifest) = &backup.manifest else { return Ok(()) };
        // A version 1 manifest has no identifier, and some start their WAL before the backup.
        let Some(identifier) = manifest.system_identifier() else { return Ok(()) };
        let starts_at = |start| manifest.wal_ranges().iter().any(|range| range.start == start);
        let what = if self.control.as_ref().is_some_and(|it| it.system_identifier() != identifier) {
            "system identifier"
        } else if self.label.as_ref().is_some_and(|label| !starts_at(label.start_lsn())) {
            "start in the WAL"
        } else {
            return Ok(());
        };
        Err(CombineError::ForeignManifest { backup: backup.root.clone(), what })
    }

    /// The timeline and place where the backup starts, by its label or else by its manifest.
    fn start(&self, backup: &ChainBackup) -> Option<(u32, Lsn)> {
        if let Some(label) = &self.label {
            return Some((label.start_timeline(), label.start_lsn()));
        }
        let manifest = backup.manifest.as_ref().filter(|it| it.system_identifier().is_some())?;
        let first = manifest.wal_ranges().iter().min_by_key(|it| (it.start, it.timeline))?;
        Some((first.timeline, first.start))
    }

    fn identity(&self, backup: &ChainBackup) -> [(&'static str, Option<u64>); 5] {
        let control = self.control.as_ref();
        let listed = || backup.manifest.as_ref()?.system_identifier();
        [
            ("system identifier", control.map(ControlFile::system_identifier).or_else(listed)),
            ("control file version", control.map(|it| it.version().into())),
            ("catalog version", control.map(|it| it.catalog_version().into())),
            ("block size", control.map(|it| it.block_size().into())),
            ("number of blocks per segment", control.map(|it| it.blocks_per_segment().into())),
        ]
    }
}

type Side<'a> = (&'a ChainBackup, &'a PartialMetadata);

fn check_same_cluster((first, known): Side<'_>, (second, next): Side<'_>) -> Result<()> {
    for ((what, one), (_, other)) in known.identity(first).into_iter().zip(next.identity(second)) {
        if let Some((earlier_value, later_value)) = one.zip(other).filter(|(a, b)| a != b) {
            let (earlier, later) = (first.root.clone(), second.root.clone());
            let error = CombineError::DifferentClusters {
                earlier,
                later,
                what,
                earlier_value,
                later_value,
            };
            return Err(error.into());
        }
    }
    Ok(())
}

fn check_follows((first, known): Side<'_>, (second, next): Side<'_>) -> Result<(), CombineError> {
    let (earlier, later) = (first.root.clone(), second.root.clone());
    let from = next.label.as_ref().map(BackupLabel::incremental_from);
    if from == Some(None) {
        return Err(CombineError::LaterIsFull { earlier, later });
    }
    let (Some((timeline, start)), Some((_, next_start))) = (known.start(first), next.start(second))
    else {
        return Ok(());
    };
    Err(match from.flatten() {
        None if next_start >= start => return Ok(()),
        Some(from) if from == (timeline, start) => return Ok(()),
        Some((wanted, _)) if next_start > start && wanted != timeline => {
            CombineError::Timeline { earlier, later, expected: wanted, actual: timeline }
        }
        Some((_, wanted)) if next_start > start => {
            CombineError::Gap { earlier, later, expected: wanted, actual: start }
        }
        _ => CombineError::OutOfOrder { earlier, later },
    })
}
