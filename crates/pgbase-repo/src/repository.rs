//! Making and opening a repository.

use std::fmt;
use std::sync::Arc;

#[cfg(feature = "age")]
use pgbase_age::{AgeKeys, AgeStorage, Identity};
use pgbase_core::{CancelToken, ErrorKind, Result, names};
use pgbase_storage::Storage;

use crate::id::BACKUPS;
use crate::settings::SETTINGS;
use crate::{BackupId, RepositoryError, Settings, document, object, volume};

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
    /// call this each time. If it holds backups with this codec and encryption that have lost their
    /// `repository.json`, that is written again.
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
        if matches!(first_object, Ok(None)) || repository.has_lost_settings(cancel)? {
            storage.check_write_once(cancel)?;
            match document::write(storage, SETTINGS, repository.settings(), cancel) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                outcome => return outcome.map(|()| repository),
            }
        }
        match document::read::<Settings>(storage, SETTINGS, cancel)? {
            Some(found) if found == *repository.settings() => Ok(repository),
            Some(_) => occupied("it holds one already, with other settings".into()),
            None => {
                if let Some(name) = repository.any_volume(cancel)? {
                    return occupied(format!(
                        "it holds backups without their {SETTINGS}, and {name:?} was stored with \
                         another codec or encryption; give the settings that it had"
                    ));
                }
                let name = first_object?.transpose()?.map(|entry| entry.name).unwrap_or_default();
                occupied(format!("it is not empty, but holds {name:?}"))
            }
        }
    }

    /// Whether there is no `repository.json`, but a volume that these settings would give its name.
    fn has_lost_settings(&self, cancel: &CancelToken) -> Result<bool> {
        if document::read::<Settings>(self.storage(), SETTINGS, cancel)?.is_some() {
            return Ok(false);
        }
        let codec = self.settings.compression().map(|it| it.codec());
        let suffix = if self.settings.is_encrypted() { names::ENCRYPTED_SUFFIX } else { "" };
        let found = self.any_volume(cancel)?;
        let Some((_, name)) = found.as_deref().and_then(BackupId::of_object) else {
            return Ok(false);
        };
        Ok(volume::number_of(name).is_some_and(|it| name == volume::name(it, codec) + suffix))
    }

    fn any_volume(&self, cancel: &CancelToken) -> Result<Option<String>> {
        for entry in self.storage.list(BACKUPS, cancel)? {
            let name = entry?.name;
            if BackupId::of_object(&name).is_some_and(|it| volume::number_of(it.1).is_some()) {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    /// Fails if the repository has gone since it was opened.
    pub(crate) fn require_present(&self, cancel: &CancelToken) -> Result<()> {
        Self::open(Arc::clone(&self.storage), cancel).map(drop)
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
