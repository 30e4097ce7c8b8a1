//! An incremental chain in object storage, on PostgreSQL 17 or later with `summarize_wal` on.
//!
//! Give the chain's URLs oldest first. `save` writes the last one, on top of the one before it if
//! there is one. `restore` combines them all. Credentials come from variables such as `AWS_*`.

use std::error::Error;

use pgbase::{
    Backup, BucketStore, Checkpoint, Codec, Combine, Compression, PriorManifest, ServerSource,
    StoredBackup, TarTarget, Verify,
};

const USAGE: &str = "usage: bucket_chain save CONNINFO URL... | restore DIRECTORY URL...";

fn save(conninfo: &str, prior: Option<&String>, url: &str) -> Result<(), Box<dyn Error>> {
    let mut source = ServerSource::new(conninfo.parse()?).checkpoint(Checkpoint::Fast);
    if let Some(prior) = prior {
        source = source.incremental(PriorManifest::in_store(BucketStore::from_env(prior)?));
    }
    let target =
        TarTarget::new(BucketStore::from_env(url)?).compression(Compression::new(Codec::Zstd));
    let report = Backup::new(source, target).run()?;
    println!("Saved {} bytes to {url}", report.bytes());
    Ok(())
}

fn restore(directory: &str, urls: &[String]) -> Result<(), Box<dyn Error>> {
    let mut chain = Vec::new();
    for url in urls {
        chain.push(StoredBackup::in_store(BucketStore::from_env(url)?));
    }
    Combine::new(chain, directory).run()?;
    println!("Restored and verified {} files", Verify::new(directory).run()?.files());
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [action, conninfo, earlier @ .., url] if action == "save" => {
            save(conninfo, earlier.last(), url)
        }
        [action, directory, urls @ ..] if action == "restore" => restore(directory, urls),
        _ => Err(USAGE.into()),
    }
}
