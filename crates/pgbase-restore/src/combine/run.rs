//! The steps of a combine, in order.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use astreamer::{OpenWriter, SinkWriter};
use pgbase_core::disk::Destinations;
use pgbase_core::{Error, Event, Phase, Result, names};
use pgbase_format::manifest::{self, Checksum, ChecksumAlgorithm, FileEntry};
use rustix::process::{Resource, getrlimit};

use super::assemble::{Assembler, BUFFER_SIZE, copier_for};
use super::chain::{Chain, as_path, is_wal};
use super::forecast::Forecast;
use super::input::Summer;
use super::layout::Layout;
use super::recipe::Recipe;
use super::report::{CombineReport, CombinedBytes, CombinedFile, Meter};
use super::tree::Tree;
use super::{Combine, CombineError};
use crate::parallel::{self, lock};

/// Jobs wait for the disk far more than they compute, so the cores do not set their number.
const DEFAULT_JOBS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

pub(super) fn run(combine: &Combine) -> Result<CombineReport> {
    let context = &combine.context;
    let chain = Chain::load(&combine.backups, context)?;
    let newest = &chain.newest().files;
    if combine.manifest.is_some() && newest.manifest.is_none() {
        return Err(CombineError::NoManifest { backup: newest.root.clone() }.into());
    }
    let tree = Tree::scan(&chain, context)?;
    let mut layout = Layout::new(&combine.output, &combine.mappings, &chain, &tree, context)?;
    let meter = Meter::new(context, tree.estimated_bytes());
    let run = Run { combine, chain, tree, meter };
    if combine.dry_run {
        return run.forecast(&layout);
    }

    let mut destinations = Destinations::claim(&combine.output, &combine.disk, context)?;
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        layout.create(&run.tree, &mut destinations)?;
        context.emit(Event::Phase(Phase::Transfer));
        let mut report = run.write(&layout, &destinations)?;
        context.emit(Event::Phase(Phase::Commit));
        report.receipt = destinations.commit()?;
        Ok(report)
    }));
    if !matches!(outcome, Ok(Ok(_)))
        && let Err(error) = destinations.abort()
    {
        context.warn(format_args!("the clean-up is incomplete: {error}"));
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

struct Run<'a> {
    combine: &'a Combine,
    chain: Chain,
    tree: Tree,
    meter: Meter<'a>,
}

impl Run<'_> {
    fn forecast(&self, layout: &Layout) -> Result<CombineReport> {
        layout.check_empty()?;
        for (name, contents) in self.special_files() {
            self.count(name.as_bytes(), CombinedBytes::with_cloned(contents.len() as u64, 0), 1);
        }
        let forecast = Forecast::new(self.combine.method, layout);
        self.for_each_file(|recipe, _| {
            self.meter.advance(recipe.size);
            forecast.of(&recipe)
        })?;
        Ok(self.meter.close())
    }

    fn write(&self, layout: &Layout, destinations: &Destinations) -> Result<CombineReport> {
        let algorithm = self.combine.manifest.unwrap_or(ChecksumAlgorithm::None);
        let mode = layout.file_mode();
        let mut special = Vec::new();
        for (name, contents) in self.special_files() {
            let size = contents.len() as u64;
            let mut sink = if name == names::CONTROL_FILE {
                // Named only at commit, so that an unfinished output cannot be started.
                destinations.create_withheld(name, mode, Some(size))?
            } else {
                let path = destinations.root().join(name);
                destinations.own(destinations.root(), name.as_ref());
                destinations.ring().open(layout.create_file(&path)?, &path, Some(size))?
            };
            sink.write(&contents)?;
            sink.finish()?;
            let mut summer = Summer::new(algorithm);
            summer.update(&contents);
            special.push((name, size, summer.finish()?));
            self.count(name.as_bytes(), CombinedBytes::with_cloned(size, 0), 1);
        }

        let source = self.chain.newest().files.manifest.as_ref();
        let manifest = source.filter(|_| self.combine.manifest.is_some()).map(|source| {
            let sink =
                SinkWriter::new(destinations.create_withheld(names::MANIFEST, mode, None)?);
            Result::<_>::Ok(Mutex::new(manifest::Writer::new(sink, source.system_identifier())))
        });
        let manifest = manifest.transpose()?;
        // The sink's own error names the file, and may be a cancellation.
        let unwritable = |cause: std::io::Error| {
            cause.downcast().unwrap_or_else(|cause| Error::io("write the manifest", cause))
        };
        let list = |path: &[u8], size, checksum: Checksum| match &manifest {
            Some(writer) if !is_wal(path) => {
                let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
                let entry = FileEntry::new(path, size, now.as_secs() as i64, checksum);
                lock(writer).add(&entry).map_err(unwritable)
            }
            _ => Ok(()),
        };
        special.into_iter().try_for_each(|(name, size, sum)| list(name.as_bytes(), size, sum))?;

        let (method, cancel) = (self.combine.method, self.combine.context.cancel_token());
        let (copier, meter) = (copier_for(method), &self.meter);
        let assembler = Assembler { method, copier, layout, destinations, meter, cancel };
        self.for_each_file(|recipe, buffer| {
            let path = recipe.path.clone();
            // WAL has checksums of its own, and manifests leave it out.
            let algorithm = if is_wal(&path) { ChecksumAlgorithm::None } else { algorithm };
            let (bytes, checksum) = assembler.assemble(recipe, algorithm, buffer)?;
            list(&path, bytes.total(), checksum).map(|()| bytes)
        })?;

        if let Some((writer, source)) = manifest.zip(source) {
            let writer = writer.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner);
            writer.finish(source.wal_ranges()).map_err(unwritable)?.finish()?;
        }
        Ok(self.meter.close())
    }

    /// The files that are written from memory, where they have been checked.
    fn special_files(&self) -> [(&'static str, Vec<u8>); 2] {
        let newest = self.chain.newest();
        [
            (names::LABEL, newest.label.without_incremental()),
            (names::CONTROL_FILE, newest.control_bytes.clone()),
        ]
    }

    fn for_each_file(
        &self,
        work: impl Fn(Recipe, &mut [u8]) -> Result<CombinedBytes> + Sync,
    ) -> Result<()> {
        let cancel = self.combine.context.cancel_token();
        let new_buffer = || vec![0; BUFFER_SIZE];
        parallel::run(self.threads(), cancel, self.tree.jobs(), new_buffer, |buffer, stored| {
            let recipe = Recipe::new(&self.chain, stored, cancel)?;
            let (path, sources) = (recipe.path.clone(), recipe.layers().count());
            self.count(&path, work(recipe, buffer)?, sources);
            Ok(())
        })
    }

    /// Each job may have a file of every backup open, and the ring needs descriptors too.
    fn threads(&self) -> NonZeroUsize {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
        let room = descriptors / (self.chain.links().len() as u64 + 1);
        let room = NonZeroUsize::new(room.try_into().unwrap_or(usize::MAX));
        self.combine.jobs.unwrap_or(DEFAULT_JOBS).min(room.unwrap_or(NonZeroUsize::MIN))
    }

    fn count(&self, path: &[u8], bytes: CombinedBytes, sources: usize) {
        self.meter.count_file(bytes);
        if let Some(on_file) = &self.combine.on_file {
            on_file(CombinedFile { path: as_path(path), bytes, sources });
        }
    }
}
