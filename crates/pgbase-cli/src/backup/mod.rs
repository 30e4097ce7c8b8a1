//! `pgbase backup`.

mod args;
mod plan;
mod values;

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use pgbase::{
    Backup, BlackholeStore, BlackholeTarget, CancelToken, Checkpoint, DirectoryStore,
    DirectoryTarget, Result, ServerSource, Store, StreamTarget, TablespaceMapping, TarTarget,
    Target, WalMethod,
};

pub use args::Args;

use crate::console::{Console, say};
use args::{Format, Wal};
use plan::{Destination, Plan};

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    let plan = Plan::new(&args)?;
    let console = Arc::new(Console::new(args.verbose > 0, args.progress));
    let observer = Arc::clone(&console);
    let mut backup =
        assemble(&args, &plan)?.cancel_token(cancel).observer(move |event| observer.show(event));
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
        (Destination::Directory(path), Format::Plain) => Box::new(
            mappings
                .drain(..)
                .fold(DirectoryTarget::new(path).disk(disk), DirectoryTarget::map_tablespace),
        ),
        (Destination::Directory(path), Format::Tar) => {
            tar_target(DirectoryStore::new(path).disk(disk), plan)
        }
        (Destination::ClientBlackhole, Format::Plain) => Box::new(BlackholeTarget),
        (Destination::ClientBlackhole, Format::Tar) => tar_target(BlackholeStore, plan),
        (Destination::Stdout, _) => Box::new(
            plan.client_compression
                .iter()
                .cloned()
                .fold(StreamTarget::stdout()?, StreamTarget::compression),
        ),
    };
    if !mappings.is_empty() {
        say("warning: tablespace mappings apply only to a plain backup in a directory");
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
            Wal::Stream => WalMethod::default(),
        });
    if let Some(manifest) = &args.incremental {
        source = source.incremental(manifest);
    }
    if let Some(label) = &args.label {
        source = source.label(label.as_bytes());
    }
    if let Some(compression) = &plan.server_compression {
        source = source.server_compression(compression.clone());
    }
    Ok(source)
}
