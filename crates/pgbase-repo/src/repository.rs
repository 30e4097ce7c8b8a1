//! Making and opening a repository.

use std::fmt;
use std::sync::Arc;

#[cfg(feature = "age")]
use pgbase_age::{AgeKeys, AgeStorage, Identity};
use pgbase_core::{CancelToken, ErrorKind, Result};
use pgbase_storage::Storage;

use crate::settings::SETTINGS;
use crate::{RepositoryError, Settings, document, object};

/// One cluster's backups and WAL, in a [`Storage`]. Clones are cheap.
///
/// It holds no lock and caches nothing but its settings, so any number of processes and hosts may use
/// one repository at once. Every method that takes a [`CancelToken`] may block.
#[derive(Clone)]
pub struct Repository {
    storage: Arc<dyn Storage>,
    data: Arc<dyn Storage>,
    settings: Arc<Settings>,
    #[cfg(feature = "age")]
    keys: AgeKeys,
    /// Whether one of the identities is a recipient's.
    #[cfg(feature = "age")]
    has_key: bool,
}

impl Repository {
    /// Makes a repository in `storage`, which must be empty.
    ///
    /// If it holds a repository with the same settings, that one is opened, so that a script can
    /// call this each time.
    pub fn init(
        storage: impl Storage + 'static,
        settings: Settings,
        cancel: &CancelToken,
    ) -> Result<Self> {
        settings.compression().map_or(Ok(()), |compression| compression.validate())?;
        let repository = Self::new(Arc::new(storage), settings)?;
        let storage = repository.storage();
        let occupied = |reason: String| {
            Err(RepositoryError::Occupied { location: storage.location(), reason }.into())
        };
        let first_object = storage.list("", cancel).map(|mut listing| listing.next());
        if let Ok(None) = first_object {
            match document::write(storage, SETTINGS, repository.settings(), cancel) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                outcome => return outcome.map(|()| repository),
            }
        }
        match document::read::<Settings>(storage, SETTINGS, cancel)? {
            Some(found) if found == *repository.settings() => Ok(repository),
            Some(_) => occupied("it holds one already, with other settings".into()),
            None => {
                let name = first_object?.transpose()?.map(|entry| entry.name).unwrap_or_default();
                occupied(format!("it is not empty, but holds {name:?}"))
            }
        }
    }

    /// Opens the repository in `storage`. This reads one small object.
    pub fn open(storage: impl Storage + 'static, cancel: &CancelToken) -> Result<Self> {
        let Some(settings) = document::read(&storage, SETTINGS, cancel)? else {
            return Err(RepositoryError::NoRepository { location: storage.location() }.into());
        };
        Self::new(Arc::new(storage), settings)
    }

    #[cfg(not(feature = "age"))]
    fn new(storage: Arc<dyn Storage>, settings: Settings) -> Result<Self> {
        if settings.is_encrypted() {
            return Err(RepositoryError::EncryptionNotBuilt.into());
        }
        Ok(Self { data: Arc::clone(&storage), storage, settings: Arc::new(settings) })
    }

    #[cfg(feature = "age")]
    fn new(storage: Arc<dyn Storage>, settings: Settings) -> Result<Self> {
        let mut keys = AgeKeys::new();
        for text in settings.recipients() {
            let damaged =
                |cause| RepositoryError::damaged(object::describe(&*storage, SETTINGS), cause);
            keys = keys.recipient(text.parse().map_err(damaged)?);
        }
        if settings.is_encrypted() {
            keys.check_recipients()?;
        }
        let (data, settings) = (Arc::clone(&storage), Arc::new(settings));
        Ok(Self { storage, data, settings, keys: AgeKeys::new(), has_key: false }.with_keys(keys))
    }

    /// Adds a secret key to decrypt with. Backing up, archiving WAL, listing and expiring need none.
    #[cfg(feature = "age")]
    #[must_use]
    pub fn with_identity(mut self, identity: Identity) -> Self {
        self.has_key |= self.settings.recipients().contains(&identity.recipient().to_string());
        let keys = self.keys.clone().identity(identity);
        self.with_keys(keys)
    }

    #[cfg(feature = "age")]
    fn with_keys(mut self, keys: AgeKeys) -> Self {
        if self.settings.is_encrypted() {
            self.data = Arc::new(AgeStorage::new(Arc::clone(&self.storage), keys.clone()));
        }
        Self { keys, ..self }
    }

    /// Whether `error` says that no key fits an object, although one fits the repository. Then the
    /// object is at fault, and not the key.
    #[cfg(feature = "age")]
    pub(crate) fn is_undecryptable(&self, error: &pgbase_core::Error) -> bool {
        self.has_key && matches!(error.downcast_ref(), Some(pgbase_age::AgeError::WrongKey { .. }))
    }

    #[cfg(not(feature = "age"))]
    pub(crate) fn is_undecryptable(&self, _: &pgbase_core::Error) -> bool {
        false
    }

    /// How it stores things.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// What messages call it, such as its directory or URL.
    pub fn location(&self) -> String {
        self.storage.location()
    }

    /// The objects as they are stored. What is written here stays readable without a key.
    pub(crate) fn storage(&self) -> &dyn Storage {
        &*self.storage
    }

    /// The objects that hold the cluster's data. In an encrypted repository this encrypts and
    /// decrypts them, and their names here lack the `.age` that they have in the storage.
    pub(crate) fn data(&self) -> &Arc<dyn Storage> {
        &self.data
    }

    /// The keys, if the repository is encrypted.
    #[cfg(feature = "age")]
    pub(crate) fn keys(&self) -> Option<&AgeKeys> {
        self.settings.is_encrypted().then_some(&self.keys)
    }

    /// What messages call the object `name`.
    pub(crate) fn describe(&self, name: &str) -> String {
        object::describe(self.storage(), name)
    }
}

impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Repository").field("location", &self.location()).finish_non_exhaustive()
    }
}
