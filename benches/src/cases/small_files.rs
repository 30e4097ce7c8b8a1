//! A plain backup of very many relations of one page each.

use std::fs;
use std::rc::Rc;

use pgbase_testkit::{Cluster, give_to_server};

use super::backup::{Source, verify_plain};
use crate::Result;
use crate::bench::Bench;
use crate::case::{Case, Plan};

pub const CASE: Case = Case {
    name: "small-files",
    about: "Plain, synced, with files of 8 KiB: 50,000 at scale 200",
    plan,
};

const FILES_PER_SCALE: u32 = 250;
/// Beyond those that the cluster has given out.
const FIRST_FILE_NUMBER: u32 = 1_000_000;

pub fn source(bench: &Bench) -> Result<Source<'_>> {
    let load = |cluster: &Cluster| add_files(cluster, FILES_PER_SCALE * bench.scale());
    let cluster = Rc::new(bench.kept(&bench.postgres, "small-files", bench.scale(), load)?);
    Ok(Source { bench, cluster })
}

fn plan(bench: &Bench) -> Result<Plan<'_>> {
    let (source, verify) = (source(bench)?, || verify_plain(bench));
    let with_syncfs = "-Fp -D OUT --sync-method=syncfs";
    Ok(Plan {
        bytes: source.bytes()?,
        ours: source.ours("-Fp -D OUT").verify(verify),
        peer: source.stock(with_syncfs).verify(verify),
        others: vec![source.ours(with_syncfs).verify(verify)],
    })
}

/// Copies of one table's file. A backup treats them as it does tables, page checksums included.
fn add_files(cluster: &Cluster, count: u32) -> Result<()> {
    cluster
        .try_sql("CREATE TABLE page AS SELECT n, md5(n::text) FROM generate_series(1, 100) n")?;
    cluster.try_sql("CHECKPOINT")?;
    let table = cluster.data_dir().join(cluster.try_sql("SELECT pg_relation_filepath('page')")?);
    for number in FIRST_FILE_NUMBER..FIRST_FILE_NUMBER + count {
        fs::copy(&table, table.with_file_name(number.to_string()))?;
    }
    give_to_server(cluster.data_dir());
    Ok(())
}
