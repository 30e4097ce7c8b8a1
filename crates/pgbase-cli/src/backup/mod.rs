//! `pgbase backup`.

mod args;
mod plan;
pub mod values;

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use pgbase::{
    Backup, BlackholeStore, BlackholeTarget, CancelToken, Checkpoint, DirectoryStore,
    DirectoryTarget, ManifestOptions, Result, ServerSource, Slot, StandbyConfig, Store,
    StreamTarget, TablespaceMapping, TarTarget, Target, WalMethod, WalStreaming,
};

pub use args::Args;

use crate::console::{Console, json, warn};
use crate::identity;
use args::{Format, Wal};
use plan::{Destination, Plan};

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    if args.json {
        json::enable(if args.names_stdout() { json::Stream::Stderr } else { json::Stream::Stdout });
    }
    let plan = Plan::new(&args)?;
    let console = Arc::new(Console::new(args.verbose > 0, args.progress));
    let observer = Arc::clone(&console);
    let mut backup =
        assemble(&args, &plan)?.cancel_token(cancel).observer(move |event| observer.show(event));
    let manifest = ManifestOptions::new(args.manifest_checksums.unwrap_or_default())
        .with_force_encode(args.manifest_force_encode);
    backup = backup.manifest((!args.no_manifest).then_some(manifest));
    backup = args.exclude.into_iter().fold(backup, Backup::exclude);
    if args.write_recovery_conf {
        backup = backup.standby(StandbyConfig::new());
    }
    if args.no_check {
        backup = backup.unchecked();
    }
    console.show_report(&backup.run()?);
    Ok(())
}

fn assemble(args: &Args, plan: &Plan) -> Result<Backup> {
    let source = source(args, plan)?;
    let disk = args.disk.options().keep_on_failure(args.no_clean);
    let mappings = args.tablespace_mapping.iter().map(TablespaceMapping::parse);
    let mut mappings = mappings.collect::<Result<Vec<_>, _>>()?;
    let target: Box<dyn Target> = match (&plan.destination, plan.format) {
        (Destination::Server(target), _) => return Ok(source.back_up_on_server(target.clone())),
        (Destination::Directory(path), Format::Plain) => {
            let target = DirectoryTarget::new(path).disk(disk);
            let target = args.waldir.iter().fold(target, DirectoryTarget::wal_directory);
            Box::new(mappings.drain(..).fold(target, DirectoryTarget::map_tablespace))
        }
        (Destination::Directory(path), Format::Tar) => {
            tar_target(DirectoryStore::new(path).disk(disk), plan)
        }
        (Destination::ClientBlackhole, Format::Plain) => Box::new(BlackholeTarget),
        (Destination::ClientBlackhole, Format::Tar) => tar_target(BlackholeStore, plan),
        (Destination::Stdout, _) => {
            let target =
                args.spool_dir.iter().fold(StreamTarget::stdout()?, StreamTarget::spool_directory);
            Box::new(
                plan.client_compression.iter().cloned().fold(target, StreamTarget::compression),
            )
        }
    };
    if !mappings.is_empty() {
        warn("tablespace mappings apply only to a plain backup in a directory");
    }
    Ok(Backup::from_boxes(Box::new(source), target))
}

fn tar_target(store: impl Store + 'static, plan: &Plan) -> Box<dyn Target> {
    Box::new(
        plan.client_compression.iter().cloned().fold(TarTarget::new(store), TarTarget::compression),
    )
}

fn source(args: &Args, plan: &Plan) -> Result<ServerSource> {
    let mut source = ServerSource::new(args.connection.config()?)
        .checkpoint(match args.checkpoint {
            args::Checkpoint::Fast => Checkpoint::Fast,
            args::Checkpoint::Spread => Checkpoint::Spread,
        })
        .wal(match plan.wal {
            Wal::None => WalMethod::None,
            Wal::Fetch => WalMethod::Fetch,
            Wal::Stream => WalMethod::Stream(streaming(args)),
        })
        .estimate_size(!args.no_estimate_size)
        .verify_page_checksums(!args.no_verify_checksums)
        .label(match &args.label {
            Some(label) => label.as_bytes().to_vec(),
            None => format!("{} base backup", identity::program()).into(),
        });
    if let Some(manifest) = &args.incremental {
        source = source.incremental(manifest);
    }
    if let Some(rate) = args.max_rate {
        source = source.max_rate(rate);
    }
    if let Some(compression) = &plan.server_compression {
        source = source.server_compression(compression.clone());
    }
    Ok(source)
}

fn streaming(args: &Args) -> WalStreaming {
    let slot = match args.slot.clone() {
        Some(name) if args.create_slot => Slot::Create(name),
        Some(name) => Slot::Existing(name),
        None if args.no_slot => Slot::None,
        None => Slot::Temporary,
    };
    let interval = Duration::from_secs(args.status_interval.into());
    WalStreaming::new().slot(slot).status_interval((!interval.is_zero()).then_some(interval))
}
