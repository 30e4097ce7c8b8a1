//! The steps of a combine, in order.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};

use astreamer::ReadBuffer;
use pgbase_core::names::as_path;
use pgbase_core::{Context, Event, Phase, Result, StagedDirectory, workers};
use rustix::process::{Resource, getrlimit};

use super::assemble::{Assembler, BUFFER_SIZE, copier_for};
use super::chain::{Chain, ChainBackup, newest};
use super::dry_run::DryRun;
use super::file_plan::FilePlan;
use super::layout::Layout;
use super::listing::Listing;
use super::meter::Meter;
use super::report::CombineReport;
use super::tree::Tree;
use super::wal::NeededWal;
use super::{Combine, CombineError, pages, stream};
use crate::seekable::Fetcher;
use crate::table::TableSpool;

/// Jobs wait for the disk far more than they compute, so even few cores get this many.
const LEAST_DEFAULT_JOBS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

pub(super) fn default_jobs() -> NonZeroUsize {
    workers::default_jobs().max(LEAST_DEFAULT_JOBS)
}

/// As many of `jobs` as can each have `descriptors` open. Half of the limit is left for the ring.
pub(super) fn within_descriptor_limit(jobs: NonZeroUsize, descriptors: usize) -> NonZeroUsize {
    let room = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2 / descriptors as u64;
    let room = NonZeroUsize::new(room.try_into().unwrap_or(usize::MAX));
    jobs.min(room.unwrap_or(NonZeroUsize::MIN))
}

pub(super) fn run(combine: Combine) -> Result<CombineReport> {
    let context = &combine.context;
    let tables = TableSpool::new(&combine.spool_directory, combine.backups.len());
    let (fetcher, cancel) = (Fetcher::new(None), context.cancel_token());
    let backups = ChainBackup::open_all(&combine.backups, &fetcher, &tables, cancel)?;
    pages::warn_of_missing_checksums(&backups, context);
    if !backups.iter().all(ChainBackup::is_plain) {
        return stream::run(combine, backups);
    }
    let chain = Chain::check(backups, combine.skip_checks, context)?;
    check_manifest_is_possible(&combine, &chain.backups)?;
    let tree = Tree::scan(&chain.backups, &chain.metadata, context)?;
    let mut layout = Layout::new(&combine.output, &chain.backups)?;
    layout.modes = tree.modes;
    for space in &tree.tablespaces {
        layout.place(space, &combine.mappings, &chain.backups)?;
    }
    layout.warn_of_unused(&combine.mappings, context);
    let run = PlainCombine::new(&combine, chain, tree);
    run.needed_wal().check(run.tree.wal(run.chain.newest()))?;
    if combine.dry_run {
        return run.predict(&layout);
    }

    let mut destinations = layout.claim(&combine.disk, context)?;
    let outcome = catch_unwind(AssertUnwindSafe(|| run.write(&layout, &mut destinations)));
    conclude(outcome, destinations, context)
}

pub(super) fn check_manifest_is_possible(combine: &Combine, backups: &[ChainBackup]) -> Result<()> {
    let newest = newest(backups);
    if combine.manifest.is_some() && newest.manifest().is_none() {
        return Err(CombineError::NoManifest { backup: newest.root.clone() }.into());
    }
    Ok(())
}

/// Commits the destinations if they were filled, and removes them after an error or a panic.
pub(super) fn conclude(
    filled: std::thread::Result<Result<CombineReport>>,
    mut destinations: StagedDirectory,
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
    context.abort_on_failure(outcome, || destinations.abort())
}

/// A combine of plain backups, which makes one file at a time from all its versions.
pub(super) struct PlainCombine<'a> {
    pub combine: &'a Combine,
    pub chain: Chain,
    pub tree: Tree,
    pub meter: Meter,
}

impl<'a> PlainCombine<'a> {
    pub fn new(combine: &'a Combine, chain: Chain, tree: Tree) -> Self {
        Self { combine, meter: Meter::new(combine, tree.estimated_bytes()), chain, tree }
    }

    pub fn needed_wal(&self) -> NeededWal<'_> {
        NeededWal::of(self.combine, self.chain.newest(), &self.chain.metadata)
    }

    /// Lets page checksums stand in where a manifest has no checksum for an input of `plan`.
    pub fn check_pages(&self, plan: &FilePlan, buffer: &mut [u8]) -> Result<()> {
        if plan.is_vouched_for()
            || self.combine.skip_checks
            || !pages::have_checksums(&self.chain.backups)
        {
            return Ok(());
        }
        pages::check(&plan.path, plan, &self.chain.metadata, buffer)
    }

    fn predict(&self, layout: &Layout) -> Result<CombineReport> {
        layout.check_empty()?;
        let dry_run = DryRun::new(self.combine.method, layout);
        self.for_each_file(|plan, _| {
            self.meter.advance(plan.size);
            self.meter.count_file(&plan.path, dry_run.bytes_of(&plan)?, plan.layers().count());
            Ok(())
        })?;
        Ok(self.meter.close(&self.chain.metadata))
    }

    fn write(&self, layout: &Layout, destinations: &mut StagedDirectory) -> Result<CombineReport> {
        let Self { combine: Combine { context, method, manifest, .. }, chain, tree, meter } = self;
        destinations.set_cluster_mode(layout.modes.directory())?;
        for directory in &tree.directories {
            let modes = layout.modes.within(tree.mode_of(directory));
            layout.create_directory(directory, modes, destinations)?;
        }
        tree.files.iter().for_each(|file| layout.own(as_path(&file.path()), destinations));
        context.emit(Event::Phase(Phase::Transfer));

        let (method, cancel, listing) =
            (*method, context.cancel_token(), Listing::new(manifest.as_ref()));
        let (copier, skip_checks) = (copier_for(method), self.combine.skip_checks);
        let assembler =
            Assembler { method, skip_checks, copier, layout, destinations, meter, cancel };
        self.for_each_file(|plan, buffer| {
            self.check_pages(&plan, buffer)?;
            let (path, sources) = (plan.path.clone(), plan.layers().count());
            let (bytes, sum) = assembler.assemble(plan, listing.algorithm_for(&path), buffer)?;
            listing.add(&path, bytes.total(), &sum);
            meter.count_file(&path, bytes, sources);
            Ok(())
        })?;
        let source = chain.newest().manifest();
        listing.complete(&chain.metadata, source, layout.modes, destinations)?;
        Ok(meter.close(&chain.metadata))
    }

    pub fn for_each_file(
        &self,
        work: impl Fn(FilePlan, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let cancel = self.combine.context.cancel_token();
        let new_buffer = || ReadBuffer::new(BUFFER_SIZE);
        workers::for_each(self.threads(), cancel, self.tree.jobs(), new_buffer, |buffer, stored| {
            work(FilePlan::new(&self.chain, &stored.path(), cancel)?, buffer)
        })
    }

    /// Each job may have a visibility map and its table open in every backup.
    fn threads(&self) -> NonZeroUsize {
        let jobs = self.combine.jobs.unwrap_or_else(default_jobs);
        within_descriptor_limit(jobs, 2 * self.chain.backups.len())
    }
}
