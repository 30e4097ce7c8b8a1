//! `pgbase extract`.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use pgbase::{CancelToken, Error, Extract, Result};

use crate::console::Console;
use crate::{disk, storage};

#[derive(clap::Args)]
pub struct Args {
    /// The archive, or - for standard input; its compression and encryption are found from its content
    archive: PathBuf,

    /// Unpack into this directory, which is created if need be; no file in it is replaced
    #[arg(short = 'C', long, value_name = "DIR", default_value = ".")]
    directory: PathBuf,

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
        let archive =
            File::open(&args.archive).map_err(|cause| Error::file("open", &args.archive, cause))?;
        Box::new(archive)
    };
    let archive = args.keys.decrypt(archive, &args.archive, cancel);
    let outcome = archive.and_then(|archive| {
        Extract::new(archive, args.directory)
            .disk(args.disk.options())
            .cancel_token(cancel)
            .observer(move |event| console.show(event))
            .run()
    });
    match outcome {
        Ok(_) => Ok(()),
        Err(Error::Cancelled) => Err(Error::Cancelled),
        Err(error) => Err(Error::other(format!("could not extract {:?}: {error}", args.archive))),
    }
}
