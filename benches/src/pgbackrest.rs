//! Commands of pgBackRest, which is the peer of the repository.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase_testkit::{Cluster, S3Prefix, S3Server, clean_command, find_program};

use crate::Result;
use crate::bucket::Bucket;

/// The newest version of PostgreSQL that Debian's pgBackRest knows.
pub const SERVER: u32 = 15;

/// Options go in the environment, where a command ignores those that it does not take.
#[derive(Clone)]
pub struct PgBackRest {
    program: PathBuf,
    options: BTreeMap<String, OsString>,
}

impl PgBackRest {
    /// For `cluster`, with no repository yet.
    pub fn new(cluster: &Cluster) -> Result<Self> {
        let program = find_program("pgbackrest").ok_or("install the package pgbackrest")?;
        Ok(Self { program, options: BTreeMap::new() }
            .with("stanza", "bench")
            .with("log-level-file", "off")
            .with("pg1-user", "postgres")
            .with("pg1-port", cluster.port().to_string())
            .with("pg1-path", cluster.data_dir())
            .with("pg1-socket-path", cluster.socket_dir())
            .with("lock-path", cluster.socket_dir()))
    }

    pub fn with(mut self, option: &str, value: impl Into<OsString>) -> Self {
        let variable = format!("PGBACKREST_{}", option.to_uppercase().replace('-', "_"));
        self.options.insert(variable, value.into());
        self
    }

    pub fn in_directory(self, path: &Path) -> Self {
        self.with("repo1-path", path)
    }

    pub fn in_bucket(self, bucket: &Bucket, prefix: &S3Prefix<'_>) -> Self {
        let variables: BTreeMap<_, _> = S3Server::variables(bucket.port()).into_iter().collect();
        let path = prefix.url().replacen(&format!("s3://{}", S3Server::BUCKET), "", 1);
        self.with("repo1-type", "s3")
            .with("repo1-path", path)
            .with("repo1-s3-bucket", S3Server::BUCKET)
            .with("repo1-s3-endpoint", "127.0.0.1")
            .with("repo1-storage-port", bucket.port().to_string())
            // It does not look for an address among a certificate's names.
            .with("repo1-storage-verify-tls", "n")
            .with("repo1-s3-uri-style", "path")
            .with("repo1-s3-region", &variables["AWS_REGION"])
            .with("repo1-s3-key", &variables["AWS_ACCESS_KEY_ID"])
            .with("repo1-s3-key-secret", &variables["AWS_SECRET_ACCESS_KEY"])
    }

    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = clean_command(&self.program);
        command.args([subcommand, "--no-config"]).envs(&self.options);
        command
    }
}
