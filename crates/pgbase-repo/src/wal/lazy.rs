//! A repository that is opened only if a call needs it.

use std::fmt;

use pgbase_core::Result;

use crate::Repository;

/// A repository for [`ArchiveCommand`](crate::ArchiveCommand) and
/// [`RestoreCommand`](crate::RestoreCommand). A call whose work an earlier one has done does not open
/// it, and so makes no request.
pub struct LazyRepository<'a> {
    address: blake3::Hash,
    open: Box<dyn FnOnce() -> Result<Repository> + 'a>,
    is_nearby: bool,
}

impl<'a> LazyRepository<'a> {
    /// The repository that `open` gives. `address` must differ wherever that could give another, so
    /// for a bucket it includes the endpoint and the account. Only a digest of it is stored.
    pub fn new(address: &[u8], open: impl FnOnce() -> Result<Repository> + 'a) -> Self {
        Self { address: blake3::hash(address), open: Box::new(open), is_nearby: false }
    }

    /// Says that requests cost next to nothing, so that each call opens the repository and makes
    /// sure that its file is still there.
    #[must_use]
    pub fn nearby(self, is_nearby: bool) -> Self {
        Self { is_nearby, ..self }
    }

    pub(super) fn address(&self) -> blake3::Hash {
        self.address
    }

    pub(super) fn is_nearby(&self) -> bool {
        self.is_nearby
    }

    pub(super) fn open(self) -> Result<Repository> {
        (self.open)()
    }
}

/// One that is open already, and counts as [nearby](LazyRepository::nearby).
impl From<Repository> for LazyRepository<'_> {
    fn from(repository: Repository) -> Self {
        let address = repository.location();
        Self::new(address.as_bytes(), move || Ok(repository)).nearby(true)
    }
}

impl fmt::Debug for LazyRepository<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LazyRepository").finish_non_exhaustive()
    }
}
