//! A backup in a repository, as an input.

pub(crate) mod index;
mod objects;
pub(crate) mod rebuild;
mod run;
pub(crate) mod volumes;

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use pgbase_core::{CancelToken, Context, Error, ProgressMeter, Result, names};
use pgbase_restore::{ChainSource, StoredBackup};

use self::volumes::StoredVolumes;
use crate::{BackupId, BackupRecord, Lease, Needs, Repository};

impl Repository {
    /// One backup as an input, for a [`Verify`](pgbase_restore::Verify) or a
    /// [`BackupReader`](pgbase_restore::BackupReader). Nothing is opened yet.
    ///
    /// Every frame that is read is checked. If the index is lost, it is made again from the volumes,
    /// which takes a pass over them. Hold a [`Lease`], or an expiry may remove the backup meanwhile.
    pub fn stored(&self, record: &BackupRecord) -> StoredBackup {
        StoredBackup::seekable(StoredVolumes::new(self, record, &Context::new()))
    }

    /// The backup `id` and its parents, as the source of a restore or a copy. It reads them as
    /// [`stored`](Self::stored) does, and warns through `context` if an index is lost.
    pub fn chain_source(&self, id: &BackupId, context: &Context) -> Result<ChainSource> {
        Ok(self.source_of(self.catalog(context.cancel_token())?.chain(id)?, context))
    }

    pub(crate) fn source_of<'a>(
        &self,
        chain: impl IntoIterator<Item = &'a BackupRecord>,
        context: &Context,
    ) -> ChainSource {
        let stored = |record| StoredBackup::seekable(StoredVolumes::new(self, record, context));
        ChainSource::new(chain.into_iter().map(stored))
    }

    /// Writes a file to `output`, as a restore of the backup `id`, or of the newest, would have it.
    /// `path` is relative to the data directory. `backup_manifest` is the backup's own, as it is stored.
    ///
    /// It holds a lease meanwhile, and reports progress through `context`. It fails with the kind
    /// `NotFound` if there is no such file. After any other error, what was written is to be discarded.
    pub fn read_file(
        &self,
        id: Option<&BackupId>,
        path: impl AsRef<Path>,
        output: impl Write + Send + 'static,
        context: &Context,
    ) -> Result<BackupRecord> {
        let cancel = context.cancel_token();
        let (_lease, parents, record) = self.lease_chain(id, cancel)?;
        let meter = Arc::new(ProgressMeter::new(context, None));
        let mut output = Metered { output, meter: meter.clone() };
        if path.as_ref() == Path::new(names::MANIFEST) {
            let mut manifest = self.open_hashed(&record, names::MANIFEST, cancel)?;
            let copied = std::io::copy(&mut manifest, &mut output).and_then(|_| output.flush());
            copied.map_err(|cause| Error::io("copy the manifest", cause))?;
        } else {
            self.source_of(parents.iter().chain([&record]), context)
                .read_file(path, output, cancel)?;
        }
        meter.add(0, 1);
        meter.finish();
        Ok(record)
    }

    /// Keeps the backup `id`, or the newest, from expiring. Gives its parents, oldest first, and it.
    pub(crate) fn lease_chain(
        &self,
        id: Option<&BackupId>,
        cancel: &CancelToken,
    ) -> Result<(Lease, Vec<BackupRecord>, BackupRecord)> {
        let id = match id {
            Some(id) => id.clone(),
            None => self.catalog(cancel)?.choose(None)?.id.clone(),
        };
        let lease = self.lease_for_reading(Needs::new().backup(id.clone()), cancel)?;
        let catalog = self.catalog(cancel)?;
        let parents = catalog.chain(&id)?.into_iter().filter(|record| record.id != id);
        Ok((lease, parents.cloned().collect(), catalog.get(&id)?.clone()))
    }
}

struct Metered<W> {
    output: W,
    meter: Arc<ProgressMeter>,
}

impl<W: Write> Write for Metered<W> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.output.write(bytes).inspect(|&count| self.meter.add(count as u64, 0))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.output.flush()
    }
}
