//! The steps of a combine, in order.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};

use astreamer::ReadBuffer;
use pgbase_core::disk::Destinations;
use pgbase_core::support::{self, parallel};
use pgbase_core::{Context, Event, Phase, Result};
use rustix::process::{Resource, getrlimit};

use super::assemble::{Assembler, BUFFER_SIZE, copier_for};
use super::chain::{Chain, Files, newest};
use super::forecast::Forecast;
use super::layout::Layout;
use super::listing::Listing;
use super::meter::Meter;
use super::recipe::Recipe;
use super::report::CombineReport;
use super::tree::Tree;
use super::wal::NeededWal;
use super::{Combine, CombineError, pages, stream};

/// Jobs wait for the disk far more than they compute, so even few cores get this many.
const LEAST_DEFAULT_JOBS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

pub(super) fn default_jobs() -> NonZeroUsize {
    parallel::default_jobs().max(LEAST_DEFAULT_JOBS)
}

pub(super) fn run(combine: Combine) -> Result<CombineReport> {
    let context = &combine.context;
    let backups = Files::load_all(&combine.backups, context.cancel_token())?;
    pages::warn_of_missing_checksums(&backups, context);
    if !backups.iter().all(|backup| backup.is_plain) {
        return stream::run(combine, backups);
    }
    let chain = Chain::check(backups, combine.skip_check, context)?;
    check_manifest_is_possible(&combine, &chain.backups)?;
    let tree = Tree::scan(&chain.backups, &chain.papers, context)?;
    let mut layout = Layout::new(&combine.output, &chain.backups)?;
    layout.modes = tree.modes;
    for space in &tree.tablespaces {
        layout.place(space, &combine.mappings, &chain.backups)?;
    }
    layout.warn_of_unused(&combine.mappings, context);
    let run = Run::new(&combine, chain, tree);
    run.needed_wal().check(run.tree.wal(run.chain.newest()))?;
    if combine.dry_run {
        return run.forecast(&layout);
    }

    let mut destinations = layout.claim(&combine.disk, context)?;
    let outcome = catch_unwind(AssertUnwindSafe(|| run.write(&layout, &mut destinations)));
    conclude(outcome, destinations, context)
}

pub(super) fn check_manifest_is_possible(combine: &Combine, backups: &[Files]) -> Result<()> {
    let newest = newest(backups);
    if combine.manifest.is_some() && newest.manifest.is_none() {
        return Err(CombineError::NoManifest { backup: newest.root.clone() }.into());
    }
    Ok(())
}

/// Commits the destinations if they were filled, and removes them after an error or a panic.
pub(super) fn conclude(
    filled: std::thread::Result<Result<CombineReport>>,
    mut destinations: Destinations,
    context: &Context,
) -> Result<CombineReport> {
    let outcome = filled.and_then(|report| {
        catch_unwind(AssertUnwindSafe(|| {
            let mut report = report?;
            context.emit(Event::Phase(Phase::Commit));
            report.receipt = destinations.commit()?;
            Ok(report)
        }))
    });
    support::conclude(outcome, context, || destinations.abort())
}

/// A combine of plain backups, which makes one file at a time from all its versions.
pub(super) struct Run<'a> {
    pub combine: &'a Combine,
    pub chain: Chain,
    pub tree: Tree,
    pub meter: Meter,
}

impl<'a> Run<'a> {
    pub fn new(combine: &'a Combine, chain: Chain, tree: Tree) -> Self {
        Self { combine, meter: Meter::new(combine, tree.estimated_bytes()), chain, tree }
    }

    pub fn needed_wal(&self) -> NeededWal<'_> {
        NeededWal { combine: self.combine, newest: self.chain.newest(), papers: &self.chain.papers }
    }

    /// Lets page checksums stand in where a manifest has no checksum for an input of `recipe`.
    pub fn check_pages(&self, recipe: &Recipe, buffer: &mut [u8]) -> Result<()> {
        let is_vouched_for = recipe.layers().all(|layer| layer.input.has_checksum());
        if is_vouched_for || self.combine.skip_check || !self.chain.has_page_checksums {
            return Ok(());
        }
        pages::check(&recipe.path, recipe, &self.chain.papers, buffer)
    }

    fn forecast(&self, layout: &Layout) -> Result<CombineReport> {
        layout.check_empty()?;
        let forecast = Forecast::new(self.combine.method, layout);
        self.for_each_file(|recipe, _| {
            self.meter.advance(recipe.size);
            self.meter.count_file(&recipe.path, forecast.of(&recipe)?, recipe.layers().count());
            Ok(())
        })?;
        Ok(self.meter.close(&self.chain.papers))
    }

    fn write(&self, layout: &Layout, destinations: &mut Destinations) -> Result<CombineReport> {
        let Self { combine: Combine { context, method, manifest, .. }, chain, tree, meter } = self;
        destinations.set_cluster_mode(layout.modes.directory())?;
        for directory in &tree.directories {
            let modes = layout.modes.within(tree.mode_of(directory));
            layout.create_directory(directory, modes, destinations)?;
        }
        tree.file_paths().for_each(|path| layout.own(path, destinations));
        context.emit(Event::Phase(Phase::Transfer));

        let (method, cancel, listing) =
            (*method, context.cancel_token(), Listing::new(manifest.as_ref()));
        let (copier, skip_check) = (copier_for(method), self.combine.skip_check);
        let assembler =
            Assembler { method, skip_check, copier, layout, destinations, meter, cancel };
        self.for_each_file(|recipe, buffer| {
            self.check_pages(&recipe, buffer)?;
            let (path, sources) = (recipe.path.clone(), recipe.layers().count());
            let (bytes, sum) = assembler.assemble(recipe, listing.algorithm_for(&path), buffer)?;
            listing.add(&path, bytes.total(), &sum);
            meter.count_file(&path, bytes, sources);
            Ok(())
        })?;
        let source = chain.newest().manifest.as_ref();
        listing.complete(&chain.papers, source, layout.modes, destinations)?;
        Ok(meter.close(&chain.papers))
    }

    pub fn for_each_file(
        &self,
        work: impl Fn(Recipe, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let cancel = self.combine.context.cancel_token();
        let new_buffer = || ReadBuffer::new(BUFFER_SIZE);
        parallel::run(self.threads(), cancel, self.tree.jobs(), new_buffer, |buffer, stored| {
            work(Recipe::new(&self.chain, stored, cancel)?, buffer)
        })
    }

    /// Each job may have a visibility map and its table open in every backup, and the ring needs
    /// descriptors too.
    fn threads(&self) -> NonZeroUsize {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
        let room = descriptors / (2 * self.chain.backups.len() as u64);
        let room = NonZeroUsize::new(room.try_into().unwrap_or(usize::MAX));
        self.combine.jobs.unwrap_or_else(default_jobs).min(room.unwrap_or(NonZeroUsize::MIN))
    }
}
