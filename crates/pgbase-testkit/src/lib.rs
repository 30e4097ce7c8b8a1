//! Real PostgreSQL, S3 and Azure servers, real file systems and faulty networks for tests.
//!
//! ```no_run
//! use pgbase_testkit::{Postgres, RunCommand, Scratch};
//!
//! let Some(postgres) = Postgres::newest() else { return };
//! let source = postgres.cluster().start();
//! source.pgbench_init(1);
//!
//! let scratch = Scratch::new();
//! let backup = scratch.join("backup");
//! source.command("pg_basebackup").args(["-c", "fast", "-D"]).arg(&backup).run();
//! postgres.verify_backup(&backup).unwrap();
//! postgres.boot(&backup).assert_pgbench_consistent();
//! ```
//!
//! Everything here blocks, and panics with the cause when set-up fails. What a machine may lack (a
//! server version, the right to mount) comes as an `Option`: `None` means that [`skip`] has given
//! the reason, and the test should return. Servers, mounts and directories go away on drop, and
//! also when the process exits or is killed, so they can be shared through a `static`.
//! Only [`S3Server::shared`] lasts until `cargo test` ends.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `PGBASE_PG_BIN` | PostgreSQL `bin` directories to try first, separated by `:` |
//! | `PGBASE_WEED` | SeaweedFS's `weed` program, in place of installing it |
//! | `PGBASE_AZURITE` | Azurite's `azurite-blob` program, in place of installing it |
//! | `PGBASE_TEST_CACHE` | Where servers are installed; by default `/var/tmp/pgbase-testkit-UID` |
//! | `TMPDIR` | Where clusters and scratch files go; see [`Scratch::new`] for the default |
//! | `PGBASE_HISTORY_SEEDS` | Which random histories to play, such as `0..50` |
//! | `PGBASE_EFFORT` | A factor for the rounds of random and sweeping tests; by default 1 |
//! | `CI` | When set, a test fails where it would skip |
//!
//! PostgreSQL refuses to run as root, so root's servers run as `nobody`, who must be able to reach
//! all three places.

#![forbid(unsafe_code)]

mod account;
mod azurite;
mod backup;
mod builder;
mod cache;
mod cluster;
mod effort;
mod history;
mod http;
mod http_mock;
mod http_proxy;
mod listener;
mod mount;
mod pgbench;
mod postgres;
mod process;
mod proxy;
mod s3;
mod scratch;
mod scripted;
mod seaweedfs;
mod server;
mod skip;
mod tls;

pub use account::{give_to_server, is_root};
pub use azurite::{AzureContainer, Azurite, find_azurite};
pub use backup::Unpacked;
pub use builder::ClusterBuilder;
pub use cluster::Cluster;
pub use effort::effort;
pub use history::{
    Chain, Change, CombineStep, Contents, Dice, Effect, History, SqlClient, Steps, TakeStep,
    Workload,
};
pub use http::HttpRequest;
pub use http_mock::HttpMock;
pub use http_proxy::{HttpFault, HttpProxy};
pub use mount::{FileSystem, Mount};
pub use pgbench::Load;
pub use postgres::{MAJORS, Missing, NEWEST, Postgres};
pub use process::{RunCommand, clean_command, find_program, in_own_process, wait_until};
pub use proxy::{Fault, Proxy};
pub use s3::{S3Prefix, S3Server};
pub use scratch::{Scratch, noise};
pub use scripted::{ScriptedServer, Session};
pub use seaweedfs::find_seaweedfs;
pub use skip::{require_program, skip, skip_unsupported};
pub use tls::Certificate;
