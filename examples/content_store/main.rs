//! A target and a source of your own: a store that keeps each distinct file once.
//!
//! ```text
//! STORE/objects/HASH    a file's contents, named by their SHA-256 and shared by all backups
//! STORE/backups/NAME/   a manifest, and tar archives whose files hold only such a name
//! ```
//!
//! A restore is a `Backup` too, so it is checked against the manifest and synced like any other. So is
//! `merge`, which restores a chain of ordinary backups, through a stage, into the store.

mod source;
mod target;

use std::path::PathBuf;

use pgbase::astreamer::Filter;
use pgbase::{
    Backup, ChainSource, Checkpoint, DirectoryStore, DirectoryTarget, Member, ServerSource,
};

use source::StoreSource;
use target::StoreTarget;

const USAGE: &str = "usage: content_store save STORE NAME CONNINFO \
                     | restore STORE NAME DIRECTORY | merge STORE NAME BACKUP...";

/// Holds the one fact that a restore needs and the manifest lacks.
const SEGMENT_SIZE: &str = "wal_segment_size";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [action, store, name, rest @ ..] = &arguments[..] else { return Err(USAGE.into()) };
    let store = PathBuf::from(store);
    let objects = store.join("objects");
    let index = DirectoryStore::new(store.join("backups").join(name));

    let backup = match (action.as_str(), rest) {
        ("save", [conninfo]) => {
            let source = ServerSource::new(conninfo.parse()?).checkpoint(Checkpoint::Fast);
            Backup::new(source, StoreTarget { objects, index })
        }
        ("restore", [directory]) => {
            Backup::new(StoreSource::open(objects, index)?, DirectoryTarget::new(directory))
        }
        ("merge", chain @ [_, ..]) => {
            // The store is shared, so private keys stay out of it.
            let is_no_key = |member: &Member| !member.path().ends_with(b".key");
            Backup::new(ChainSource::new(chain), StoreTarget { objects, index })
                .stage(move |_, next| Ok(Box::new(Filter::new(is_no_key, next))))
        }
        _ => return Err(USAGE.into()),
    };
    let report = backup.run()?;
    println!("{} bytes, consistent at {}", report.bytes(), report.end_lsn());
    Ok(())
}
