//! `pgbase repo init`.

use pgbase::repo::Settings;
use pgbase::{CancelToken, Error, Result};
use serde_json::json;

use super::JsonArgs;
use crate::console::{json, say};
use crate::storage::RepositoryArgs;
use crate::values::{CompressionFlag, Side, parse_compression};

#[derive(clap::Args)]
pub struct Args {
    /// Compress backups and WAL with zstd, lz4, gzip or none
    #[arg(short = 'Z', long, value_name = "METHOD[:LEVEL]", default_value = "zstd")]
    #[arg(value_parser = parse_compression)]
    compress: CompressionFlag,

    /// Encrypt backups and WAL to this age public key; can be repeated
    // Parsed later, since clap would repeat a secret key that was given by mistake.
    #[arg(long, value_name = "RECIPIENT")]
    encrypt_to: Vec<String>,

    #[command(flatten)]
    output: JsonArgs,

    #[command(flatten)]
    repository: RepositoryArgs,
}

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    let is_json = args.output.enable();
    if args.compress.side == Some(Side::Server) {
        return Err(Error::other("a repository is compressed by pgbase, not by the server"));
    }
    let settings = Settings::new().with_compression(args.compress.compression);
    let repository = args.repository.init(settings, &args.encrypt_to, cancel)?;
    let settings = repository.settings();
    json::print(|| {
        json!({
            "event": "report",
            "location": repository.location(),
            "compression": settings.compression().map(ToString::to_string),
            "recipients": settings.recipients(),
        })
    });
    if !is_json {
        say(format_args!("the repository at {:?} is ready", repository.location()));
    }
    Ok(())
}
