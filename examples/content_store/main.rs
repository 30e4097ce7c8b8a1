//! A target and a source of your own: a store that keeps each distinct file once.
//!
//! ```text
//! STORE/objects/HASH    a file's contents, named by their SHA-256 and shared by all backups
//! STORE/backups/NAME/   a manifest, and tar archives whose files hold only such a name
//! ```
//!
//! A restore is a `Backup` too, so it is checked against the manifest and synced like any other.

mod source;
mod target;

use std::path::PathBuf;

use pgbase::{Backup, Checkpoint, DirectoryStore, DirectoryTarget, ServerSource};

use source::StoreSource;
use target::StoreTarget;

const USAGE: &str = "usage: content_store save STORE NAME CONNINFO | restore STORE NAME DIRECTORY";

/// Holds the one fact that a restore needs and the manifest lacks.
const SEGMENT_SIZE: &str = "wal_segment_size";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [action, store, name, other] = &arguments[..] else { return Err(USAGE.into()) };
    let store = PathBuf::from(store);
    let objects = store.join("objects");
    let index = DirectoryStore::new(store.join("backups").join(name));

    let backup = match action.as_str() {
        "save" => {
            let source = ServerSource::new(other.parse()?).checkpoint(Checkpoint::Fast);
            Backup::new(source, StoreTarget { objects, index })
        }
        "restore" => Backup::new(StoreSource::open(objects, index)?, DirectoryTarget::new(other)),
        _ => return Err(USAGE.into()),
    };
    let report = backup.run()?;
    println!("{} bytes, consistent at {}", report.bytes(), report.end_lsn());
    Ok(())
}
