//! Rolls a plain full backup forward where it stands.
//!
//! All is checked and the new manifest is worked out first, while the old blocks are still there.
//! Then a journal takes the control file's place, and from there on every step can be repeated.

mod directory;
mod journal;
mod patch;
mod preflight;
mod resume;
mod tablespaces;

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use astreamer::{OpenWriter, StdWriter};
use pgbase_core::check::is_exempt;
use pgbase_core::{Error, Event, ManifestSpoolWriter, Phase, Receipt, Result, names, workers};

use self::directory::BackupDirectory;
#[cfg(any(fuzzing, clippy))]
pub use self::journal::fuzzing;
pub(crate) use self::journal::is_under_way;
use self::journal::{Identity, Journal};
use self::patch::Patcher;
use self::tablespaces::Placement;
use super::assemble::copier_for;
use super::chain::{Chain, ChainBackup, newest};
use super::file_plan::FilePlan;
use super::listing::Listing;
use super::metadata::Metadata;
use super::meter::Meter;
use super::plain::{PlainCombine, default_jobs};
use super::report::{CombineReport, CombinedBytes};
use super::tree::Tree;
use super::wal::NeededWal;
use super::{Combine, CombineError, CopyMethod, links, pages};
use crate::seekable::Fetcher;
use crate::table::TableSpool;
use crate::{BackupFormat, BackupReader};

pub(super) fn run(combine: &Combine) -> Result<CombineReport> {
    let (context, cancel) = (&combine.context, combine.context.cancel_token());
    check_request(combine)?;
    let mut target = BackupDirectory::lock(&combine.output, combine.disk.synced_by())?;
    preflight::check_no_server_ran(&target.root)?;
    let earlier =
        is_under_way(&target.root).then(|| Journal::load(&target.root, cancel)).transpose()?;

    let backups = load(combine, earlier.is_some())?;
    preflight::check_separate(&target, &backups)?;
    preflight::check_wal_survives(&target, combine, &backups)?;
    target.links()?.iter().try_for_each(|link| target.lock_another(link))?;
    let incrementals = backups[1..].iter().map(|backup| Identity::of(backup, cancel));
    let incrementals = incrementals.collect::<Result<Vec<_>>>()?;
    let metadata = Metadata::read(newest(&backups))?;
    let chain = match &earlier {
        Some(journal) if journal.incrementals == incrementals => {
            Chain { backups: backups.into(), metadata }
        }
        Some(journal) => {
            let starts = journal.incrementals.iter().map(|it| it.start).collect();
            return Err(CombineError::OtherChain { backup: target.root, starts }.into());
        }
        None if is_result(&Metadata::read(&backups[0])?, &metadata) => {
            return confirm(combine, &target, &backups[0]);
        }
        None => Chain::check(backups, combine.skip_checks, context)?,
    };
    let tree = Tree::scan(&chain.backups, &chain.metadata, context)?;
    let run = PlainCombine::new(combine, chain, tree);

    context.emit(Event::Phase(Phase::Check));
    let is_first_attempt = earlier.is_none();
    let (journal, copied, is_written) = match earlier {
        Some(mut journal) => {
            run.needed_wal().check(run.tree.wal(run.chain.newest()))?;
            let is_amended = resume::check(&run, &target, &mut journal)?;
            (journal, Vec::new(), !is_amended)
        }
        None => {
            let (journal, copied) = prepare(&run, &target, incrementals)?;
            (journal, copied, false)
        }
    };
    if combine.dry_run {
        return Ok(run.meter.close(&run.chain.metadata));
    }
    if is_first_attempt {
        make_room(combine, &mut target, &journal.tablespaces, &copied)?;
    }
    let begun = if is_written { target.sync_switch() } else { begin(&journal, &target) };
    let outcome = begun.and_then(|()| roll(&run, &journal, &mut target, is_first_attempt));
    if outcome.is_err() && is_under_way(&target.root) {
        let root = &target.root;
        context.warn(format_args!("{root:?} is unusable until the same combine is run again"));
    }
    outcome
}

fn check_request(combine: &Combine) -> Result<()> {
    let refuse = |what| Err(CombineError::NotInPlace { what }.into());
    if !matches!(combine.method, CopyMethod::Automatic | CopyMethod::ReadWrite) {
        return refuse("be made to clone, link or use copy_file_range");
    } else if combine.backups.len() < 2 {
        return refuse("do without a full backup and at least one incremental");
    }
    for backup in &combine.backups {
        if backup.format()? != BackupFormat::Plain {
            let (backup, what) = (backup.name().into(), "combining in place");
            return Err(CombineError::NotPlain { backup, what }.into());
        }
    }
    Ok(())
}

/// Once it has been touched, the full backup is just the files that are there.
fn load(combine: &Combine, is_touched: bool) -> Result<Vec<ChainBackup>> {
    let (touched, whole) = combine.backups.split_at(is_touched.into());
    let (fetcher, cancel) = (Fetcher::new(None), combine.context.cancel_token());
    let tables = TableSpool::new(&combine.spool_directory, whole.len());
    let mut backups = ChainBackup::open_all(whole, &fetcher, &tables, cancel)?;
    for stored in touched {
        links::check(stored.name(), cancel)?;
        let reader = BackupReader::new(stored, BackupFormat::Plain, None, &fetcher, cancel)?;
        backups.insert(0, ChainBackup::new(reader));
    }
    backups[1..].iter().try_for_each(require_manifest)?;
    Ok(backups)
}

fn require_manifest(backup: &ChainBackup) -> Result<(), CombineError> {
    let lacks = || CombineError::Unchecked { backup: backup.root.clone() };
    backup.manifest().map(drop).ok_or_else(lacks)
}

fn is_result(full: &Metadata, newest: &Metadata) -> bool {
    full.label.incremental_from().is_none()
        && newest.label.incremental_from().is_some()
        && full.files() == newest.files()
}

/// Ends a combine that may have been stopped after its last rename.
fn confirm(
    combine: &Combine,
    target: &BackupDirectory,
    full: &ChainBackup,
) -> Result<CombineReport> {
    combine.context.warn(format_args!("{:?} has been rolled forward already", target.root));
    if !combine.skip_checks {
        let (cancel, jobs) =
            (combine.context.cancel_token(), combine.jobs.unwrap_or_else(default_jobs));
        let files = full.listed_files();
        let paths = files.map(|file| file.path()).filter(|path| !is_exempt(path));
        workers::for_each(
            jobs,
            cancel,
            paths,
            || (),
            |(), path| full.open(&path, cancel)?.check(),
        )?;
        let metadata = Metadata::read(full)?;
        let tree = Tree::scan(std::slice::from_ref(full), &metadata, &combine.context)?;
        NeededWal::of(combine, full, &metadata).check(tree.wal(full))?;
    }
    let meter = Meter::new(combine, 0);
    for file in full.listed_files() {
        meter.count_file(&file.path(), CombinedBytes::with_kept(file.size(), file.size()), 1);
    }
    let mut report = meter.report();
    if !combine.dry_run {
        target.sync_all(combine.context.cancel_token())?;
        report.receipt = receipt(combine);
    }
    Ok(report)
}

/// Checks all that the file takes from incremental backups.
fn check_incoming(plan: &FilePlan, target: &BackupDirectory) -> Result<()> {
    patch::incoming(plan, target).try_for_each(|layer| layer.input.check_anew())
}

/// Counts the file in a dry run, which has no later chance to.
fn predict(plan: &FilePlan, run: &PlainCombine<'_>, target: &BackupDirectory) {
    if run.combine.dry_run {
        run.meter.count_file(&plan.path, patch::bytes_of(plan, target), plan.layers().count());
    }
}

/// Does all that needs the full backup as it was, and says which tablespaces are to be copied.
/// Writes nothing.
fn prepare(
    run: &PlainCombine<'_>,
    target: &BackupDirectory,
    incrementals: Vec<Identity>,
) -> Result<(Journal, Vec<Placement>)> {
    let PlainCombine { combine, chain, tree, .. } = run;
    require_manifest(&chain.backups[0])?;
    pages::warn_of_missing_checksums(&chain.backups, &combine.context);
    preflight::check_no_strays(target, &chain.backups[0])?;
    let placements = tablespaces::place(target, run)?;
    run.needed_wal().insist(tree.wal(chain.newest()))?;

    let listing = Listing::new(combine.manifest.as_ref());
    run.for_each_file(|plan, buffer| {
        if combine.skip_checks {
            check_incoming(&plan, target)?;
        }
        run.check_pages(&plan, buffer)?;
        predict(&plan, run, target);
        let (path, size) = (plan.path.clone(), plan.size);
        let algorithm = listing.algorithm_for(&path);
        let ((), sum) =
            plan.checksum_after(algorithm, combine.skip_checks, buffer, |_, _| Ok(()))?;
        listing.add(&path, size, &sum);
        Ok(())
    })?;
    let manifest = match chain.newest().manifest().filter(|_| combine.manifest.is_some()) {
        Some(source) => listing.write(&chain.metadata, source, ManifestSpoolWriter::new())?,
        None => ManifestSpoolWriter::new(),
    };
    let manifest = manifest.finish()?;
    combine.context.cancel_token().check()?;
    Ok((Journal { incrementals, tablespaces: placements.new, manifest }, placements.copied))
}

/// Creates the directories of `new` tablespaces and makes the copies, while the full backup is whole.
fn make_room(
    combine: &Combine,
    target: &mut BackupDirectory,
    new: &[Placement],
    copied: &[Placement],
) -> Result<()> {
    preflight::check_no_server_ran(&target.root)?;
    new.iter().try_for_each(|(_, location)| target.create_location(location))?;
    let (copier, cancel) = (copier_for(combine.method), combine.context.cancel_token());
    copied.iter().try_for_each(|space| tablespaces::copy(target, space, &copier, cancel))
}

fn begin(journal: &Journal, target: &BackupDirectory) -> Result<()> {
    // The checks may have taken hours, and what fails after the switch leaves no usable backup.
    preflight::check_no_server_ran(&target.root)?;
    let (next, contents) = (target.next_control_file(), journal.reader(&target.root)?);
    // If an earlier attempt's cannot be removed, creating ours fails.
    let _ = fs::remove_file(&next);
    let written = write_from(contents, &next, target).and_then(|()| target.sync_path(&next));
    written.and_then(|()| target.switch()).inspect_err(|_| drop(fs::remove_file(&next)))
}

/// Creates a file that is too large to hold in memory.
fn write_from(mut contents: impl Read, path: &Path, target: &BackupDirectory) -> Result<()> {
    let mut file = target.create_file(path, 0o640)?;
    io::copy(&mut contents, &mut file).map_err(|cause| Error::file("write", path, cause))?;
    StdWriter.close(file, path)
}

fn roll(
    run: &PlainCombine<'_>,
    journal: &Journal,
    target: &mut BackupDirectory,
    is_first_attempt: bool,
) -> Result<CombineReport> {
    let PlainCombine { combine, chain, tree, meter } = run;
    combine.context.emit(Event::Phase(Phase::Transfer));
    preflight::check_no_server_ran(&target.root)?;
    target.prune(tree, combine)?;
    target.create_directories(tree, &journal.tablespaces)?;
    let copier = copier_for(combine.method);
    let patcher =
        Patcher { target, copier, trusts_contents: is_first_attempt, drafts: Default::default() };
    run.for_each_file(|plan, buffer| {
        meter.count_file(&plan.path, patcher.patch(&plan, buffer)?, plan.layers().count());
        meter.advance(plan.size);
        Ok(())
    })?;

    target.write_file(
        &target.root.join(names::LABEL),
        &[&chain.metadata.label.without_incremental()],
    )?;
    if journal.manifest.length() > 0 {
        write_from(journal.manifest.reader(), &target.root.join(names::MANIFEST), target)?;
    }
    target.write_file(&target.next_control_file(), &[&chain.metadata.control_bytes])?;
    let mut report = meter.close(&chain.metadata);
    combine.context.emit(Event::Phase(Phase::Commit));
    target.sync_all(combine.context.cancel_token())?;
    target.switch()?;
    report.receipt = receipt(combine);
    Ok(report)
}

fn receipt(combine: &Combine) -> Receipt {
    combine.disk.synced_by().map_or_else(Receipt::not_durable, |_| Receipt::durable())
}
