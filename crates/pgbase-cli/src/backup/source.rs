//! The source that the flags of `pgbase backup` describe.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pgbase::{
    BackupSlot, Checkpoint, LocalSource, PriorManifest, Result, ServerSource, Source, SqlSource,
    WalMethod, WalStreaming,
};

use super::args::{self, Args, Wal};
use super::plan::Plan;
use crate::identity;

pub fn any(args: &Args, plan: &Plan) -> Result<Box<dyn Source>> {
    Ok(match &args.source_dir {
        Some(data_dir) => Box::new(local(args, plan, data_dir)?),
        None if args.reads_files() => Box::new(sql(args, plan)?),
        None => Box::new(server(args, plan)?),
    })
}

fn sql(args: &Args, plan: &Plan) -> Result<SqlSource> {
    let source = SqlSource::new(args.connection.config()?)
        .checkpoint(checkpoint(args))
        .wal(wal(args, plan))
        .estimate_size(!args.no_estimate_size)
        .verify_page_checksums(!args.no_verify_checksums)
        .label(label(args));
    let source = prior(args)?.into_iter().fold(source, SqlSource::incremental);
    let source = max_rate(args).into_iter().fold(source, SqlSource::max_bytes_per_second);
    Ok(args.jobs.into_iter().fold(source, SqlSource::jobs))
}

fn local(args: &Args, plan: &Plan, data_dir: &Path) -> Result<LocalSource> {
    let source = LocalSource::new(args.connection.config()?, data_dir)
        .checkpoint(checkpoint(args))
        .wal(wal(args, plan))
        .estimate_size(!args.no_estimate_size)
        .verify_page_checksums(!args.no_verify_checksums)
        .label(label(args))
        .clone_files(args.clone);
    let source = prior(args)?.into_iter().fold(source, LocalSource::incremental);
    let source = max_rate(args).into_iter().fold(source, LocalSource::max_bytes_per_second);
    let source = args.jobs.into_iter().fold(source, LocalSource::jobs);
    let read_size = args.read_size.map(|kibibytes| usize::from(kibibytes) << 10);
    Ok(read_size.into_iter().fold(source, LocalSource::read_size))
}

pub fn server(args: &Args, plan: &Plan) -> Result<ServerSource> {
    let source = ServerSource::new(args.connection.config()?)
        .checkpoint(checkpoint(args))
        .wal(wal(args, plan))
        .estimate_size(!args.no_estimate_size)
        .verify_page_checksums(!args.no_verify_checksums)
        .label(label(args))
        .mend_incremental(!args.no_mend_incremental);
    let source = prior(args)?.into_iter().fold(source, ServerSource::incremental);
    let source = max_rate(args).into_iter().fold(source, ServerSource::max_bytes_per_second);
    Ok(plan.server_compression.iter().cloned().fold(source, ServerSource::server_compression))
}

fn prior(args: &Args) -> Result<Option<PriorManifest>> {
    args.incremental.as_ref().map(|place| args.storage.prior_manifest(place)).transpose()
}

fn max_rate(args: &Args) -> Option<u64> {
    args.max_rate.map(|kibibytes| u64::from(kibibytes) << 10)
}

fn checkpoint(args: &Args) -> Checkpoint {
    match args.checkpoint {
        args::Checkpoint::Fast => Checkpoint::Fast,
        args::Checkpoint::Spread => Checkpoint::Spread,
    }
}

fn label(args: &Args) -> Vec<u8> {
    match &args.label {
        Some(label) => label.as_bytes().to_vec(),
        None => format!("{} base backup", identity::program()).into(),
    }
}

fn wal(args: &Args, plan: &Plan) -> WalMethod {
    match plan.wal {
        Wal::None => WalMethod::None,
        Wal::Fetch => WalMethod::Fetch,
        Wal::Stream => WalMethod::Stream(streaming(args)),
    }
}

fn streaming(args: &Args) -> WalStreaming {
    let slot = match args.slot.clone() {
        Some(name) if args.create_slot => BackupSlot::Create(name),
        Some(name) => BackupSlot::Existing(name),
        None if args.no_slot => BackupSlot::None,
        None => BackupSlot::Temporary,
    };
    WalStreaming::new()
        .slot(slot)
        .status_interval(crate::values::status_interval(args.status_interval))
}
