//! `pgbase receivewal`.

use std::path::PathBuf;

use clap::ArgAction;
use pgbase::repo::RepositoryWalSink;
use pgbase::{CancelToken, Error, Lsn, ReceiveWal, ReplicationSlot, Result, WalEvent, WalSync};

use crate::connection;
use crate::console::{Console, say};
use crate::storage::RepositoryArgs;
use crate::values::{CompressionFlag, parse_compression};

#[derive(clap::Args)]
pub struct Args {
    /// Receive WAL files into this directory, which must exist
    #[arg(short = 'D', long, value_name = "DIR")]
    directory: Option<PathBuf>,

    /// Start with the segment that holds this position [default: where the stored WAL ends]
    #[arg(long, value_name = "LSN")]
    from: Option<Lsn>,

    /// Exit after receiving this position
    #[arg(short = 'E', long, value_name = "LSN")]
    endpos: Option<Lsn>,

    /// Exit when the connection is lost
    #[arg(short, long)]
    no_loop: bool,

    /// Do not wait for WAL to reach the disk
    #[arg(long)]
    no_sync: bool,

    /// Store WAL without checking its records' CRCs
    #[arg(long)]
    no_check: bool,

    /// Seconds between status messages to the server, or 0 for only when needed
    #[arg(short, long, value_name = "SECS", default_value_t = 10)]
    #[arg(value_parser = crate::values::status_seconds())]
    status_interval: u32,

    /// Use this replication slot
    #[arg(short = 'S', long, value_name = "SLOTNAME")]
    slot: Option<String>,

    /// Sync WAL as soon as it is written, as a synchronous standby must
    #[arg(long)]
    synchronous: bool,

    /// Say what is being done
    #[arg(short, long, action = ArgAction::Count)]
    verbose: u8,

    /// Compress each segment with gzip, lz4, zstd or none
    #[arg(short = 'Z', long, value_name = "METHOD[:DETAIL]", value_parser = parse_compression)]
    compress: Option<CompressionFlag>,

    /// Create the slot that --slot names, and exit
    #[arg(long)]
    create_slot: bool,

    /// With --create-slot, do not fail if the slot exists
    #[arg(long)]
    if_not_exists: bool,

    /// Drop the slot that --slot names, and exit
    #[arg(long)]
    drop_slot: bool,

    #[command(flatten)]
    connection: connection::Args,

    #[command(flatten)]
    repository: RepositoryArgs,
}

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    if args.create_slot && args.drop_slot {
        return Err(Error::other("cannot use --create-slot together with --drop-slot"));
    }
    if args.synchronous && args.no_sync {
        return Err(Error::other("cannot use --synchronous together with --no-sync"));
    }
    if args.compress.as_ref().is_some_and(|flag| flag.side.is_some()) {
        return Err(Error::other("WAL is always compressed here, so name only the method"));
    }
    if args.create_slot || args.drop_slot {
        manage_slot(&args, cancel)
    } else {
        receive(args, cancel)
    }
}

fn manage_slot(args: &Args, cancel: &CancelToken) -> Result<()> {
    let (flag, doing) =
        if args.drop_slot { ("--drop-slot", "dropping") } else { ("--create-slot", "creating") };
    let no_name = || Error::other(format!("{flag} needs a slot to be specified using --slot"));
    let name = args.slot.as_ref().ok_or_else(no_name)?;
    let console = Console::new(false, false);
    let slot = ReplicationSlot::new(args.connection.config()?, name)
        .cancel_token(cancel)
        .observer(move |event| console.show(event));
    if args.verbose > 0 {
        say(format_args!("{doing} replication slot {name:?}"));
    }
    match args {
        Args { drop_slot: true, .. } => slot.remove(),
        Args { if_not_exists: true, .. } => slot.create_if_absent().map(drop),
        _ => slot.create(),
    }
}

/// A run into the directory, or else into the repository.
fn destination(args: &Args, cancel: &CancelToken) -> Result<ReceiveWal> {
    match (&args.directory, &args.repository.repo) {
        (Some(_), Some(_)) => {
            return Err(Error::other("cannot use --directory together with --repo"));
        }
        (Some(directory), None) => {
            return Ok(ReceiveWal::new(args.connection.config()?, directory));
        }
        (None, _) if !args.repository.is_named() => {
            return Err(Error::other("no target directory or repository specified"));
        }
        (None, _) => {}
    }
    let flags = [
        (args.compress.is_some(), "--compress"),
        (args.no_sync, "--no-sync"),
        (args.no_check, "--no-check"),
    ];
    if let Some((_, flag)) = flags.iter().find(|(is_given, _)| *is_given) {
        return Err(Error::other(format!(
            "cannot use {flag} with a repository, whose WAL is always checked, durable and \
             compressed as its backups are"
        )));
    }
    let sink = RepositoryWalSink::new(&args.repository.open(cancel)?);
    Ok(ReceiveWal::with_sink(args.connection.config()?, sink))
}

fn receive(args: Args, cancel: &CancelToken) -> Result<()> {
    let console = Console::new(false, false);
    let mut receive = destination(&args, cancel)?
        .sync(match (args.synchronous, args.no_sync) {
            (true, _) => WalSync::Immediate,
            (_, true) => WalSync::Never,
            _ => WalSync::Periodic,
        })
        .status_interval(crate::values::status_interval(args.status_interval))
        .skip_checks(args.no_check)
        .reconnect(!args.no_loop)
        .cancel_token(cancel)
        .observer(move |event| console.show(event));
    if let Some(slot) = args.slot {
        receive = receive.slot(slot);
    }
    if let Some(compression) = args.compress.and_then(|flag| flag.compression) {
        receive = receive.compression(compression);
    }
    if let Some(lsn) = args.from {
        receive = receive.start_at(lsn);
    }
    // To the stock tool, 0/0 means no end.
    if let Some(lsn) = args.endpos.filter(|lsn| lsn.0 != 0) {
        receive = receive.stop_after(lsn);
    }
    if args.verbose == 0 {
        return receive.run().map(drop);
    }
    let report = receive.on_wal_event(show).run()?;
    if cancel.is_cancelled() {
        say("received interrupt signal, exiting");
    }
    if let Some((timeline, end)) = report.end_timeline().zip(report.end_lsn()) {
        say(format_args!("stopped log streaming at {end} (timeline {timeline})"));
    }
    Ok(())
}

fn show(event: WalEvent<'_>) {
    match event {
        WalEvent::Streaming { timeline, start, .. } => {
            say(format_args!("starting log streaming at {start} (timeline {timeline})"))
        }
        WalEvent::Segment { timeline, end, .. } => {
            say(format_args!("finished segment at {end} (timeline {timeline})"))
        }
        WalEvent::History { timeline, .. } => {
            say(format_args!("stored the history of timeline {timeline}"))
        }
        _ => {}
    }
}
