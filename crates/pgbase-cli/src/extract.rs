//! `pgbase extract`.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use pgbase::{Archive, CancelToken, Error, Extract, Result, TablespaceMapping, names};

use crate::console::Console;
use crate::{disk, storage};

#[derive(clap::Args)]
pub struct Args {
    /// The archive, or - for standard input; its compression and encryption are found from its content
    archive: PathBuf,

    /// Unpack into this directory, which is created if need be; no file in it is replaced
    #[arg(short = 'C', long, value_name = "DIR", default_value = ".")]
    directory: PathBuf,

    /// Link the tablespace that was in OLDDIR to NEWDIR, where its own archive is to be unpacked;
    /// needed for each tablespace
    #[arg(short = 'T', long, value_name = "OLDDIR=NEWDIR")]
    tablespace_mapping: Vec<OsString>,

    /// Go by this manifest [default: the one in the archive, or else the one beside it]
    #[arg(short, long, value_name = "PATH")]
    manifest_path: Option<PathBuf>,

    /// Do not check the files and the WAL against the manifest
    #[arg(long)]
    no_check: bool,

    #[command(flatten)]
    keys: storage::IdentityArgs,

    #[command(flatten)]
    disk: disk::Args,
}

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    let console = Console::new(false, false);
    let archive: Box<dyn Read + Send> = if args.archive.as_os_str() == "-" {
        Box::new(std::io::stdin())
    } else {
        open(&args.archive)?
    };
    let outcome = assemble(&args, archive, cancel).and_then(|extract| {
        extract.cancel_token(cancel).observer(move |event| console.show(event)).run()
    });
    match outcome {
        Ok(_) => Ok(()),
        Err(Error::Cancelled) => Err(Error::Cancelled),
        Err(error) => {
            Err(Error::new(error.kind(), format!("could not extract {:?}: {error}", args.archive)))
        }
    }
}

fn assemble(args: &Args, archive: Box<dyn Read + Send>, cancel: &CancelToken) -> Result<Extract> {
    let keys = args.keys.read()?;
    let mut extract = Extract::new(keys.decrypt(archive, &args.archive, cancel)?, &args.directory)
        .skip_checks(args.no_check)
        .disk(args.disk.options());
    for mapping in &args.tablespace_mapping {
        extract = extract.map_tablespace(TablespaceMapping::parse(mapping)?);
    }
    let part = part_of_backup(&args.archive);
    let beside = || part.and_then(|_| manifest_beside(&args.archive));
    if let Some(path) = args.manifest_path.clone().or_else(beside) {
        let manifest = keys.decrypt(open(&path)?, &path, cancel)?;
        extract = extract.manifest(part.unwrap_or(Archive::Base), manifest);
    }
    Ok(extract)
}

fn open(path: &Path) -> Result<Box<dyn Read + Send>> {
    Ok(Box::new(File::open(path).map_err(|cause| Error::file("open", path, cause))?))
}

/// Which archive of a tar backup this is, going by its name.
fn part_of_backup(archive: &Path) -> Option<Archive> {
    let name = archive.file_name()?.to_str()?;
    let name = name.strip_suffix(names::ENCRYPTED_SUFFIX).unwrap_or(name);
    Archive::from_file_name(name).map(|(part, _)| part)
}

/// The manifest of the same backup, which is encrypted if the archive is.
fn manifest_beside(archive: &Path) -> Option<PathBuf> {
    let is_encrypted = archive.to_string_lossy().ends_with(names::ENCRYPTED_SUFFIX);
    let suffix = if is_encrypted { names::ENCRYPTED_SUFFIX } else { "" };
    let manifest = archive.with_file_name(format!("{}{suffix}", names::MANIFEST));
    // After an error it may well be there, and opening it names the cause.
    manifest.try_exists().unwrap_or(true).then_some(manifest)
}
