//! `pgbase combine`, with the flags of `pg_combinebackup`.

mod args;
mod through_target;

use std::io::Write;

use pgbase::{
    CancelToken, Combine, CombineReport, CombinedBytes, CombinedFile, Error, Result, StoredBackup,
};
use serde_json::json;

pub use args::Args;

use crate::configuration;
use crate::console::{Console, json, say, warn};
use crate::values::Format;

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    if args.json {
        json::enable(if args.names_stdout() { json::Stream::Stderr } else { json::Stream::Stdout });
    }
    args.check()?;
    let backups = args.storage.backups(&args.keys, &args.backups)?;
    if args.needs_target() {
        through_target::run(&args, backups, cancel)
    } else {
        into_directory(&args, backups, cancel)
    }
}

/// The faster way, which can clone, but can change nothing.
fn into_directory(args: &Args, backups: Vec<StoredBackup>, cancel: &CancelToken) -> Result<()> {
    let console = Console::new(false, args.progress);
    let combine = match &args.output {
        Some(output) => Combine::new(backups, output),
        None => Combine::in_place(backups),
    };
    let mut combine = combine
        .method(args.method())
        .manifest(args.manifest())
        .disk(args.disk.options())
        .skip_checks(args.no_check)
        .dry_run(args.dry_run)
        .cancel_token(cancel)
        .observer(move |event| console.show(event));
    combine = args.mappings()?.into_iter().fold(combine, Combine::map_tablespace);
    if let Some(path) = &args.wal_directory {
        combine = combine.wal_directory(path);
    }
    combine = args.spool_dir.iter().fold(combine, Combine::spool_directory);
    if let Some(jobs) = args.jobs {
        combine = combine.jobs(jobs);
    }
    if args.debug {
        combine = combine.on_file(show_file);
    }
    let report = combine.run()?;
    check_configuration(args);
    let bytes = report.bytes();
    let methods = [bytes.cloned(), bytes.copied(), bytes.linked(), bytes.kept()];
    print_report(args, report.files(), methods, report.is_durable());
    if args.dry_run && args.json {
        return Ok(());
    } else if args.dry_run {
        return print_dry_run(&report).map_err(|cause| Error::io("print the result", cause));
    }
    if args.link {
        warn(
            "the output shares files with the inputs; changing either, as a server \
             started there does, damages the other",
        );
    }
    if args.verbose || args.debug {
        report.engines().iter().for_each(|choice| say(format_args!("write engine: {choice}")));
        let durable = if report.is_durable() { "synced" } else { "not synced" };
        say(format_args!(
            "combined {} files, {}; {durable}",
            report.files(),
            shares(report.bytes())
        ));
    }
    Ok(())
}

/// Only a new plain directory is a restore; the other outputs stay backups.
fn check_configuration(args: &Args) {
    if let Some(output) = &args.output
        && args.format() == Format::Plain
        && !args.dry_run
    {
        configuration::warn_if_absent(output);
    }
}

fn print_report(args: &Args, files: u64, [cloned, copied, linked, kept]: [u64; 4], durable: bool) {
    json::print(|| {
        json!({
            "event": "report",
            "files": files,
            "bytes": cloned + copied + linked + kept,
            "cloned_bytes": cloned,
            "copied_bytes": copied,
            "linked_bytes": linked,
            "kept_bytes": kept,
            "durable": durable,
            "dry_run": args.dry_run,
        })
    });
}

fn show_file(file: CombinedFile<'_>) {
    let (path, sources) = (file.path(), file.sources());
    say(format_args!("{path:?}: from {sources} backup(s), {}", shares(file.bytes())));
}

fn shares(bytes: CombinedBytes) -> String {
    let (cloned, copied, linked) = (bytes.cloned(), bytes.copied(), bytes.linked());
    match bytes.kept() {
        0 => format!("{} bytes: {cloned} cloned, {copied} copied, {linked} linked", bytes.total()),
        kept => format!("{} bytes: {kept} kept, {copied} copied", bytes.total()),
    }
}

fn print_dry_run(report: &CombineReport) -> std::io::Result<()> {
    let (mut out, bytes) = (std::io::stdout().lock(), report.bytes());
    writeln!(out, "output: {} bytes in {} files", bytes.total(), report.files())?;
    if bytes.kept() > 0 {
        writeln!(out, "would keep: {} bytes", bytes.kept())?;
    }
    writeln!(out, "would clone: {} bytes", bytes.cloned())?;
    writeln!(out, "would copy: {} bytes", bytes.copied())?;
    writeln!(out, "would link: {} bytes", bytes.linked())
}
