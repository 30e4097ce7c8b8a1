//! Backups that read the data directory, with a job for each core.

mod setup;

use std::rc::Rc;

use pgbase_testkit::{Postgres, RunCommand};

use super::limits::disk_reading;
use crate::Result;
use crate::bench::Bench;
use crate::case::{Case, Contender, Plan, Role};
use crate::disk::Cache;
use crate::pgbackrest::{self, PgBackRest};
use setup::Setup;

const NO_CHECKSUMS: &str = "--manifest-checksums=NONE --no-verify-checksums";

pub const HOT: Case = Case {
    name: "local-hot",
    about: "Local: read, checksummed and discarded, hot cache",
    plan: |bench| discarded(bench, Cache::Hot, &[]),
};

pub const COLD: Case = Case {
    name: "local-cold",
    about: "Local: read, checksummed and discarded, cold cache",
    plan: |bench| discarded(bench, Cache::Cold, &[]),
};

pub const SWEEP: Case = Case {
    name: "local-read-sizes",
    about: "As local-hot, with reads of 32 KiB to 1 MiB beside the default of 256 KiB",
    plan: |bench| discarded(bench, Cache::Hot, &[32, 64, 128, 512, 1024]),
};

pub const INCREMENTAL: Case = Case {
    name: "local-incremental",
    about: "Local: incremental, one row in 2,000 updated, cold cache, synced",
    plan: incremental,
};

pub const PGBACKREST: Case = Case {
    name: "local-pgbackrest",
    about: "Local: to disk against pgBackRest, PostgreSQL 15, two jobs, no WAL, synced",
    plan: against_pgbackrest,
};

pub const CLONE: Case = Case {
    name: "local-clone",
    about: "Local: by reflink on XFS, with page and manifest checksums, synced",
    plan: |bench| cloned(bench, ""),
};

pub const CLONE_UNCHECKED: Case = Case {
    name: "local-clone-no-checksums",
    about: "Local: by reflink on XFS, without checksums, synced",
    plan: |bench| cloned(bench, NO_CHECKSUMS),
};

/// Both sides verify page checksums and take a CRC-32C of each file.
fn discarded<'a>(bench: &'a Bench, cache: Cache, read_sizes: &[u32]) -> Result<Plan<'a>> {
    let setup = Setup::shared(bench, cache)?;
    let flags = "-t client-blackhole -X none";
    let sized = |size| setup.ours(&format!("{flags} --read-size {size}")).role(Role::Variant);
    Ok(Plan {
        bytes: setup.bytes()?,
        ours: setup.ours(flags),
        peer: setup.stock("-t blackhole -X none"),
        others: read_sizes.iter().map(sized).collect(),
    })
}

fn incremental(bench: &Bench) -> Result<Plan<'_>> {
    let (setup, prior) = Setup::changed(bench)?;
    let [mut ours, mut peer] = [setup.ours("-D OUT"), setup.stock("-D OUT --sync-method=syncfs")];
    for contender in [&mut ours, &mut peer] {
        contender.command.arg("-i").arg(&prior);
    }
    Ok(Plan {
        bytes: setup.bytes()?,
        ours: setup.verified(ours, &[]),
        peer: setup.verified(peer, &[]),
        others: Vec::new(),
    })
}

/// The peer reads a hot cache. Clones have no cached pages, so they are read from the disk.
fn cloned<'a>(bench: &'a Bench, flags: &str) -> Result<Plan<'a>> {
    let setup = Setup::on_xfs(bench)?;
    Ok(Plan {
        bytes: setup.bytes()?,
        ours: setup.verified(setup.ours(&format!("--clone -D OUT {flags}")), &[]),
        peer: setup.verified(setup.stock(&format!("-D OUT --sync-method=syncfs {flags}")), &[]),
        others: vec![disk_reading(&setup.cluster().data_dir().join("base"))?],
    })
}

/// Both verify page checksums. For files, pgBackRest has only SHA-1, and pgbase takes CRC-32C.
fn against_pgbackrest(bench: &Bench) -> Result<Plan<'_>> {
    let setup = Setup::of_version(bench, &Postgres::find(pgbackrest::SERVER)?)?;
    let pgbackrest = PgBackRest::new(setup.cluster())?.in_directory(&bench.output());
    let flags =
        "--type=full --process-max=2 --compress-type=none --repo1-bundle --no-archive-check";
    let mut backup = pgbackrest.command("backup");
    backup.arg("--start-fast").args(flags.split(' '));
    let inner = Rc::clone(&setup);
    let peer = Contender::new(format!("`pgbackrest backup {flags}`"), backup).before(move || {
        pgbackrest.command("stanza-create").try_run()?;
        inner.prepare()
    });
    let ours = setup.verified(setup.ours("-j 2 -D OUT -X none"), &["--no-parse-wal"]);
    Ok(Plan { bytes: setup.bytes()?, ours, peer, others: Vec::new() })
}
