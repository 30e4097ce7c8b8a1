//! A chain of three backups that tests copy and then damage.

use std::sync::{Arc, OnceLock};

use pgbase_repo::BackupRecord;
use pgbase_storage::MemoryStorage;

use crate::support::*;

pub struct Shelf {
    storage: Arc<MemoryStorage>,
    pub keys: Keys,
    /// A full backup and two incremental ones. The table `far` is dropped before the last.
    pub chain: [BackupRecord; 3],
}

impl Shelf {
    /// Encrypted, if this build can do that.
    pub fn shared() -> Option<&'static Self> {
        static SHELF: OnceLock<Option<Shelf>> = OnceLock::new();
        SHELF.get_or_init(|| Self::new(Keys::generate())).as_ref()
    }

    pub fn new(keys: Keys) -> Option<Self> {
        let (cluster, (storage, repository)) = (cluster()?, in_memory(keys.settings()));
        let full = back_up(&repository, &cluster, None).unwrap();
        cluster.sql("DELETE FROM big WHERE id = 7");
        let second = back_up(&repository, &cluster, Some(&full.id)).unwrap();
        cluster.sql("DROP TABLE far");
        let third = back_up(&repository, &cluster, Some(&second.id)).unwrap();
        Some(Self { storage, keys, chain: [full, second, third] })
    }

    pub fn copy(&self) -> Arc<MemoryStorage> {
        let copy = Arc::new(MemoryStorage::new());
        for name in names(&*self.storage, "") {
            put(&*copy, &name, &get(&*self.storage, &name));
        }
        copy
    }
}
