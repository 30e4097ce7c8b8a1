//! A combine whose output is archives, or is changed on the way: the chain is a backup's source.

use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pgbase::{
    Backup, BlackholeStore, BlackholeTarget, CancelToken, ChainSource, Context, DirectoryTarget,
    Error, Event, Phase, Result, StandbyConfig, StoredBackup, TarTarget, Target, Upstream,
};

use super::Args;
use crate::console::{Console, say};
use crate::values::Format;

pub fn run(args: &Args, backups: Vec<StoredBackup>, cancel: &CancelToken) -> Result<()> {
    let source = ChainSource::new(backups).require_mappings(true);
    let source = args.mappings()?.into_iter().fold(source, ChainSource::map_tablespace);
    let source = args.jobs.into_iter().fold(source, ChainSource::jobs);
    let source = args.spool_dir.iter().fold(source, ChainSource::spool_directory);
    let source = args.wal_directory.iter().fold(source, ChainSource::wal_directory);

    let console = Console::new(false, args.progress);
    let show = move |event: Event<'_>| {
        // A chain has no checkpoint to wait for.
        if !matches!(event, Event::Phase(Phase::Checkpoint)) {
            console.show(event);
        }
    };
    let backup =
        Backup::new(source, if args.dry_run { stand_in(args, cancel)? } else { target(args)? })
            .manifest(args.manifest())
            .skip_checks(args.no_check)
            .cancel_token(cancel)
            .observer(show);
    let mut backup = args.exclude.iter().cloned().fold(backup, Backup::exclude);
    if args.write_recovery_conf {
        let conninfo = args.primary_conninfo.as_deref().unwrap_or_default();
        backup = backup.standby(StandbyConfig::new().upstream(Upstream::new(conninfo.as_bytes())));
    }
    let report = backup.run()?;
    super::check_configuration(args);

    let (files, bytes) = (report.files().unwrap_or(0), report.bytes() + report.wal_bytes());
    super::print_report(args, files, [0, bytes, 0, 0], report.is_durable());
    if args.dry_run && !args.json {
        return writeln!(std::io::stdout(), "output: {bytes} bytes in {files} files")
            .map_err(|cause| Error::io("print the result", cause));
    } else if args.verbose || args.debug {
        let durable = if report.is_durable() { "synced" } else { "not synced" };
        say(format_args!("combined {files} files, {bytes} bytes; {durable}"));
    }
    Ok(())
}

/// The target of a dry run, which first reserves the real one for a moment to see that it can.
fn stand_in(args: &Args, cancel: &CancelToken) -> Result<Box<dyn Target>> {
    let mut real = target(args)?;
    let prepared = real.prepare(&Context::new().with_cancel_token(cancel));
    prepared.and(real.abort())?;
    Ok(match args.format() {
        Format::Plain => Box::new(BlackholeTarget),
        Format::Tar => Box::new(TarTarget::new(BlackholeStore)),
    })
}

fn target(args: &Args) -> Result<Box<dyn Target>> {
    let (output, disk) = (args.output.as_deref().unwrap_or(Path::new("")), args.disk.options());
    match args.format() {
        Format::Plain => Ok(Box::new(DirectoryTarget::new(output).disk(disk))),
        Format::Tar if args.names_stdout() => {
            args.storage.stream_target(args.spool_dir.as_deref(), args.compression())
        }
        Format::Tar => {
            let store = args.storage.store(output, disk, args.spool_dir.as_deref())?;
            args.storage.tar_target(store, args.compression())
        }
    }
}
