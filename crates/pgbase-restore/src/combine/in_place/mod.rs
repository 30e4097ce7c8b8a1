//! Rolls a plain full backup forward where it stands.
//!
//! All is checked and the new manifest is worked out first, while the old blocks are still there.
//! Then a journal takes the control file's place, and from there on every step can be repeated.

mod journal;
mod patch;
mod resume;
mod site;
mod tablespaces;
mod vet;

use std::fs;

use pgbase_core::support::parallel;
use pgbase_core::{Event, Phase, Receipt, Result, names};

#[cfg(any(fuzzing, clippy))]
pub use self::journal::fuzzing;
pub(crate) use self::journal::is_under_way;
use self::journal::{Identity, Journal};
use self::patch::Patcher;
use self::site::Site;
use self::tablespaces::Placement;
use super::assemble::copier_for;
use super::chain::{Chain, Files, is_exempt, newest};
use super::listing::Listing;
use super::meter::Meter;
use super::papers::Papers;
use super::recipe::Recipe;
use super::report::{CombineReport, CombinedBytes};
use super::run::{Run, default_jobs};
use super::tree::Tree;
use super::wal::NeededWal;
use super::{Combine, CombineError, CopyMethod, pages};
use crate::BackupFormat;

pub(super) fn run(combine: &Combine) -> Result<CombineReport> {
    let (context, cancel) = (&combine.context, combine.context.cancel_token());
    check_request(combine)?;
    let mut site = Site::lock(&combine.output, combine.disk.synced_by())?;
    vet::check_no_server_ran(&site.root)?;
    let earlier =
        is_under_way(&site.root).then(|| Journal::load(&site.root, cancel)).transpose()?;

    let backups = load(combine, earlier.is_some())?;
    vet::check_separate(&site, &backups)?;
    vet::check_wal_survives(&site, combine, &backups)?;
    site.links()?.iter().try_for_each(|link| site.lock_another(link))?;
    let incrementals = backups[1..].iter().map(|backup| Identity::of(backup, cancel));
    let incrementals = incrementals.collect::<Result<Vec<_>>>()?;
    let papers = Papers::read(newest(&backups), cancel)?;
    let chain = match &earlier {
        Some(journal) if journal.incrementals == incrementals => {
            Chain { backups, papers, has_page_checksums: false }
        }
        Some(journal) => {
            let starts = journal.incrementals.iter().map(|it| it.start).collect();
            return Err(CombineError::OtherChain { backup: site.root, starts }.into());
        }
        None if is_result(&Papers::read(&backups[0], cancel)?, &papers) => {
            return confirm(combine, &site, &backups[0]);
        }
        None => Chain::check(backups, combine.skip_check, context)?,
    };
    let tree = Tree::scan(&chain.backups, &chain.papers, context)?;
    let run = Run::new(combine, chain, tree);

    context.emit(Event::Phase(Phase::Check));
    let is_first_attempt = earlier.is_none();
    let (journal, copied, is_written) = match earlier {
        Some(mut journal) => {
            run.needed_wal().check(run.tree.wal(run.chain.newest()))?;
            let is_amended = resume::check(&run, &site, &mut journal)?;
            (journal, Vec::new(), !is_amended)
        }
        None => {
            let (journal, copied) = prepare(&run, &site, incrementals)?;
            (journal, copied, false)
        }
    };
    if combine.dry_run {
        return Ok(run.meter.close(&run.chain.papers));
    }
    if is_first_attempt {
        make_room(combine, &mut site, &journal.tablespaces, &copied)?;
    }
    let begun = if is_written { site.sync_switch() } else { begin(&journal, &site) };
    let outcome = begun.and_then(|()| roll(&run, &journal, &mut site, is_first_attempt));
    if outcome.is_err() && is_under_way(&site.root) {
        let root = &site.root;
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
fn load(combine: &Combine, is_touched: bool) -> Result<Vec<Files>> {
    let (touched, whole) = combine.backups.split_at(is_touched.into());
    let mut backups = Vec::new();
    for stored in touched.iter().cloned() {
        backups.push(Files { root: stored.name().into(), stored, is_plain: true, manifest: None });
    }
    for stored in whole {
        backups.push(Files::load(stored, combine.context.cancel_token())?);
    }
    backups[1..].iter().try_for_each(require_manifest)?;
    Ok(backups)
}

fn require_manifest(backup: &Files) -> Result<(), CombineError> {
    let lacks = || CombineError::Unchecked { backup: backup.root.clone() };
    backup.manifest.as_ref().map(drop).ok_or_else(lacks)
}

fn is_result(full: &Papers, newest: &Papers) -> bool {
    full.label.incremental_from().is_none()
        && newest.label.incremental_from().is_some()
        && full.files() == newest.files()
}

/// Ends a combine that may have been stopped after its last rename.
fn confirm(combine: &Combine, site: &Site, full: &Files) -> Result<CombineReport> {
    combine.context.warn(format_args!("{:?} has been rolled forward already", site.root));
    if !combine.skip_check {
        let (cancel, jobs) =
            (combine.context.cancel_token(), combine.jobs.unwrap_or_else(default_jobs));
        let files = full.manifest.iter().flat_map(|manifest| manifest.files().iter());
        let paths = files.map(|file| file.path()).filter(|path| !is_exempt(path));
        parallel::run(jobs, cancel, paths, || (), |(), path| full.open(path, cancel)?.check())?;
        let papers = Papers::read(full, cancel)?;
        let tree = Tree::scan(std::slice::from_ref(full), &papers, &combine.context)?;
        NeededWal { combine, newest: full, papers: &papers }.check(tree.wal(full))?;
    }
    let meter = Meter::new(combine, 0);
    for file in full.manifest.iter().flat_map(|manifest| manifest.files().iter()) {
        meter.count_file(file.path(), CombinedBytes::with_kept(file.size(), file.size()), 1);
    }
    let mut report = meter.report();
    if !combine.dry_run {
        site.sync_all(combine.context.cancel_token())?;
        report.receipt = receipt(combine);
    }
    Ok(report)
}

/// Checks all that the file takes from incremental backups.
fn check_incoming(recipe: &Recipe, site: &Site) -> Result<()> {
    patch::incoming(recipe, site).try_for_each(|layer| layer.input.reopen()?.check())
}

/// Counts the file in a dry run, which has no later chance to.
fn forecast(recipe: &Recipe, run: &Run<'_>, site: &Site) {
    if run.combine.dry_run {
        run.meter.count_file(&recipe.path, patch::bytes_of(recipe, site), recipe.layers().count());
    }
}

/// Does all that needs the full backup as it was, and says which tablespaces are to be copied.
/// Writes nothing.
fn prepare(
    run: &Run<'_>,
    site: &Site,
    incrementals: Vec<Identity>,
) -> Result<(Journal, Vec<Placement>)> {
    let Run { combine, chain, tree, .. } = run;
    require_manifest(&chain.backups[0])?;
    pages::warn_of_missing_checksums(&chain.backups, &combine.context);
    vet::check_no_strays(site, &chain.backups[0])?;
    let placements = tablespaces::place(site, run)?;
    run.needed_wal().insist(tree.wal(chain.newest()))?;

    let listing = Listing::new(combine.manifest.as_ref());
    run.for_each_file(|recipe, buffer| {
        if combine.skip_check {
            check_incoming(&recipe, site)?;
        }
        run.check_pages(&recipe, buffer)?;
        forecast(&recipe, run, site);
        let (path, size) = (recipe.path.clone(), recipe.size);
        let algorithm = listing.algorithm_for(&path);
        let ((), sum) =
            recipe.checksum_after(algorithm, combine.skip_check, buffer, |_, _| Ok(()))?;
        listing.add(&path, size, &sum);
        Ok(())
    })?;
    let manifest = match chain.newest().manifest.as_ref().filter(|_| combine.manifest.is_some()) {
        Some(source) => listing.write(&chain.papers, source, Vec::new())?,
        None => Vec::new(),
    };
    combine.context.cancel_token().check()?;
    Ok((Journal { incrementals, tablespaces: placements.new, manifest }, placements.copied))
}

/// Creates the directories of `new` tablespaces and makes the copies, while the full backup is whole.
fn make_room(
    combine: &Combine,
    site: &mut Site,
    new: &[Placement],
    copied: &[Placement],
) -> Result<()> {
    vet::check_no_server_ran(&site.root)?;
    new.iter().try_for_each(|(_, location)| site.create_location(location))?;
    let (copier, cancel) = (copier_for(combine.method), combine.context.cancel_token());
    copied.iter().try_for_each(|space| tablespaces::copy(site, space, &copier, cancel))
}

fn begin(journal: &Journal, site: &Site) -> Result<()> {
    // The checks may have taken hours, and what fails after the switch leaves no usable backup.
    vet::check_no_server_ran(&site.root)?;
    let (next, (head, crc)) = (site.next_control_file(), journal.frame(&site.root)?);
    // If an earlier attempt's cannot be removed, creating ours fails.
    let _ = fs::remove_file(&next);
    let written = site
        .write_file(&next, &[&head, &journal.manifest, &crc])
        .and_then(|()| site.sync_path(&next));
    written.and_then(|()| site.switch()).inspect_err(|_| drop(fs::remove_file(&next)))
}

fn roll(
    run: &Run<'_>,
    journal: &Journal,
    site: &mut Site,
    is_first_attempt: bool,
) -> Result<CombineReport> {
    let Run { combine, chain, tree, meter } = run;
    combine.context.emit(Event::Phase(Phase::Transfer));
    vet::check_no_server_ran(&site.root)?;
    site.prune(tree, combine)?;
    site.create_directories(tree, &journal.tablespaces)?;
    let copier = copier_for(combine.method);
    let patcher =
        Patcher { site, copier, trusts_contents: is_first_attempt, drafts: Default::default() };
    run.for_each_file(|recipe, buffer| {
        meter.count_file(&recipe.path, patcher.patch(&recipe, buffer)?, recipe.layers().count());
        meter.advance(recipe.size);
        Ok(())
    })?;

    site.write_file(&site.root.join(names::LABEL), &[&chain.papers.label.without_incremental()])?;
    if !journal.manifest.is_empty() {
        site.write_file(&site.root.join(names::MANIFEST), &[&journal.manifest])?;
    }
    site.write_file(&site.next_control_file(), &[&chain.papers.control_bytes])?;
    let mut report = meter.close(&chain.papers);
    combine.context.emit(Event::Phase(Phase::Commit));
    site.sync_all(combine.context.cancel_token())?;
    site.switch()?;
    report.receipt = receipt(combine);
    Ok(report)
}

fn receipt(combine: &Combine) -> Receipt {
    combine.disk.synced_by().map_or_else(Receipt::not_durable, |_| Receipt::durable())
}
