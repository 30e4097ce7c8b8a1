//! `cluster.json`, which binds a repository to one cluster.

use pgbase_core::{CancelToken, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::{Repository, RepositoryError, document};

const CLUSTER: &str = "cluster.json";

#[derive(Serialize, Deserialize)]
struct Cluster {
    #[serde(with = "document::text")]
    system_identifier: u64,
}

impl Repository {
    /// The system identifier of the repository's cluster, or `None` before its first backup or WAL.
    pub fn system_identifier(&self, cancel: &CancelToken) -> Result<Option<u64>> {
        let cluster = document::read::<Cluster>(self.storage(), CLUSTER, cancel)?;
        Ok(cluster.map(|cluster| cluster.system_identifier))
    }

    /// Binds the repository to this cluster if it has none yet, and fails if it has another.
    pub(crate) fn bind_cluster(&self, system_identifier: u64, cancel: &CancelToken) -> Result<()> {
        let mut bound = self.system_identifier(cancel)?;
        if bound.is_none() {
            match document::write(self.storage(), CLUSTER, &Cluster { system_identifier }, cancel) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    bound = Some(self.system_identifier(cancel)?.ok_or(error)?);
                }
                outcome => return outcome,
            }
        }
        require_cluster(bound, system_identifier)
    }
}

/// Fails if a repository is `bound` to another cluster than `actual`.
pub(crate) fn require_cluster(bound: Option<u64>, actual: u64) -> Result<()> {
    match bound {
        Some(expected) if expected != actual => {
            Err(RepositoryError::OtherCluster { expected, actual }.into())
        }
        _ => Ok(()),
    }
}
