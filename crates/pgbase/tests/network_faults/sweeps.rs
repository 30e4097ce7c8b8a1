//! One fault in each backup, at bytes all over both connections.

use std::path::PathBuf;
use std::time::Duration;

use pgbase::*;
use pgbase_testkit::{Cluster, Fault, NEWEST, Postgres, Proxy, effort};

use crate::fixtures::*;
use crate::judge::Output;

/// Short, since many faults show only as silence. A loaded machine then fails more rounds, no more.
pub const SHORT_STALL_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Cut,
    Stall,
    Flip,
}

impl Kind {
    pub fn fault(self, round: usize) -> Fault {
        match self {
            Self::Cut => Fault::cut(),
            Self::Stall => Fault::stall(),
            Self::Flip => Fault::flip(1 << pick(!round >> 1, 8)),
        }
    }

    /// Only a cut needs no timeout to show.
    pub fn config(self, proxy: &Proxy) -> Config {
        let config = config(proxy.port());
        if self == Self::Cut { config } else { config.stall_timeout(Some(SHORT_STALL_TIMEOUT)) }
    }
}

/// So many bytes of a connection, after a marker.
struct Region {
    connection: usize,
    marker: &'static str,
    length: u64,
    format: Option<BackupFormat>,
}

const fn data(marker: &'static str, length: u64) -> Region {
    Region { connection: 0, marker, length, format: None }
}

const WAL_COMMANDS: Region = Region { connection: 1, ..data("", 900) };
/// After CopyBothResponse: the framing, a page header, and the records that the backup needs.
const WAL_RECORDS: Region = Region { connection: 1, ..data("W\0\0\0\x07\0\0\0", 350) };

const SERVER: [Region; 11] = [
    // The login and the result rows. A plain backup would write to a damaged location.
    Region { format: Some(BackupFormat::Tar), ..data("", 800) },
    Region { format: Some(BackupFormat::Tar), ..data("recptr", 350) },
    // The headers of a file, a directory and a link, with the framing that follows.
    data("backup_label", 1100),
    data("pg_twophase/", 520),
    Region { format: Some(BackupFormat::Plain), ..data("pg_tblspc/1", 520) },
    data("backup_label", 7_000_000),
    data("global/pg_control", 9800),
    data("Manifest-Version", 30_000),
    // The end of the manifest, and the last result.
    data("WAL-Ranges", 290),
    WAL_COMMANDS,
    WAL_RECORDS,
];

/// The SQL session as a whole, and the result of stopping the backup.
const LOCAL: [Region; 4] = [data("", 1300), data("label\0", 1000), WAL_COMMANDS, WAL_RECORDS];

struct Sweep {
    cluster: Cluster,
    tablespace: PathBuf,
    is_local: bool,
}

impl Sweep {
    fn new(postgres: &Postgres, is_local: bool) -> Self {
        let cluster = shrunken(small(postgres));
        let tablespace = cluster.create_tablespace("extra");
        cluster.sql("ALTER TABLE noise SET TABLESPACE extra");
        Self { cluster, tablespace, is_local }
    }

    fn run(&self, kind: Kind, rounds_per_region: usize) {
        let regions = if self.is_local { &LOCAL[..] } else { &SERVER };
        let rounds = regions.len() * rounds_per_region * effort();
        let (mut failed, mut restored) = (0, 0);
        for (round, region) in regions.iter().cycle().take(rounds).enumerate() {
            let offset = pick(round * 3 + kind as usize, region.length);
            let fault =
                kind.fault(round).on_connection(region.connection).after(region.marker).at(offset);
            let format = region
                .format
                .unwrap_or([BackupFormat::Plain, BackupFormat::Tar][round / regions.len() % 2]);
            let (proxy, output) =
                (Proxy::start(self.cluster.port(), fault.clone()), Output::new(format));
            let (config, tablespace) = (kind.config(&proxy), Some(&*self.tablespace));
            let backup = match self.is_local {
                true => output.backup(local(config, &self.cluster), tablespace),
                false => output.backup(server(config), tablespace),
            };
            println!("{format:?}, {offset} after {:?}: {fault:?}", region.marker);
            let result = outcome(backup.spawn());
            let strikes = proxy.strikes();
            drop(proxy);
            match result {
                Ok(_) => {
                    assert!(
                        kind == Kind::Flip || region.connection == 1 || strikes == 0,
                        "the loss went unnoticed"
                    );
                    output.assert_restores(&self.cluster, restored % 8 == 0);
                    restored += strikes;
                }
                Err(error) => {
                    println!("  {error}");
                    assert!(!matches!(error, Error::Cancelled), "the cause is lost");
                    let is_mendable = kind == Kind::Cut && region.marker == WAL_RECORDS.marker;
                    assert!(!is_mendable, "a cut WAL stream must be opened again");
                    output.assert_absent();
                    failed += strikes;
                }
            }
        }
        let (major, is_local) = (self.cluster.postgres().major(), self.is_local);
        println!(
            "TALLY {major}, local: {is_local}, {kind:?}: {rounds} rounds, {failed} failed, {restored} restored"
        );
        assert!(failed > 0 && failed + restored > rounds / 3, "too few faults struck");
        assert_no_sessions(&self.cluster);
    }
}

fn sweep(major: u32, is_local: bool, plan: &[(Kind, usize)]) {
    let Some(postgres) = Postgres::version(major) else { return };
    let sweep = Sweep::new(&postgres, is_local);
    plan.iter().for_each(|&(kind, rounds_per_region)| sweep.run(kind, rounds_per_region));
}

const LOSSES: &[(Kind, usize)] = &[(Kind::Cut, 6), (Kind::Stall, 1)];
const FLIPS: &[(Kind, usize)] = &[(Kind::Flip, 6)];

#[test]
fn losses_from_a_server() {
    sweep(NEWEST, false, LOSSES);
}

#[test]
fn losses_from_a_server_before_15() {
    sweep(14, false, LOSSES);
}

#[test]
fn losses_from_a_local_directory() {
    sweep(NEWEST, true, LOSSES);
}

#[test]
fn flips_from_a_server() {
    sweep(NEWEST, false, FLIPS);
}

#[test]
fn flips_from_a_server_before_15() {
    sweep(14, false, FLIPS);
}

#[test]
fn flips_from_a_local_directory() {
    sweep(NEWEST, true, FLIPS);
}
