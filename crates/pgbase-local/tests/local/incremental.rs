//! Incremental backups, our own and the server's mended ones.

use std::fs;
use std::path::Path;

use pgbase_client::{Checkpoint, ServerSource};
use pgbase_core::{Backup, DiskOptions, TablespaceMapping};
use pgbase_restore::Combine;
use pgbase_testkit::{Cluster, History, Postgres, RunCommand, Scratch};

use crate::{config, directory, discard, file_of, source, sql};

fn rows_after_combining(server: &Cluster, chain: &[&Path]) -> String {
    let (postgres, scratch) = (server.postgres(), Scratch::new());
    postgres.verify_backup(chain[chain.len() - 1]).unwrap();
    postgres.command("pg_combinebackup").args(chain).arg("-No").arg(scratch.join("data")).run();
    postgres.boot(scratch.join("data")).sql("SELECT count(*) FROM t")
}

#[test]
fn no_deleted_row_comes_back() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (server, scratch) = (History::cluster(&postgres).start(), Scratch::new());
    let take = |name: &str, prior: Option<&Path>| {
        let priors = prior.map(|prior| prior.join("backup_manifest")).into_iter();
        let source = priors.fold(source(&server), |source, prior| source.incremental(prior));
        Backup::new(source, directory(&scratch.join(name), &[])).run().unwrap();
        scratch.join(name)
    };
    server.sql(
        "CREATE TABLE t (id int, filler char(100) DEFAULT '');
         INSERT INTO t SELECT generate_series(1, 60000);
         CREATE TABLE steady AS TABLE t",
    );
    server.sql("VACUUM FREEZE");
    let full = take("full", None);
    server.sql("DELETE FROM t WHERE id > 30000; DELETE FROM steady WHERE id % 20000 = 1");
    server.sql("VACUUM t");
    let between = take("between", Some(&full));
    server.sql("COPY t (id) FROM PROGRAM 'seq 8500'");

    let direct = take("direct", Some(&full));
    assert_eq!(rows_after_combining(&server, &[&full, &direct]), "38500");
    let last = take("last", Some(&between));
    assert_eq!(rows_after_combining(&server, &[&full, &between, &last]), "38500");
    let fetched = scratch.join("fetched");
    Backup::new(sql::source(&server).incremental(&full), directory(&fetched, &[])).run().unwrap();
    assert_eq!(rows_after_combining(&server, &[&full, &fetched]), "38500");
    let steady = file_of(&server, "steady");
    let partial =
        steady.with_file_name(format!("INCREMENTAL.{}", steady.file_name().unwrap().display()));
    let partial = partial.strip_prefix(server.data_dir()).unwrap();
    let [local, fetched] = [direct, fetched].map(|it| fs::read(it.join(partial)).unwrap());
    assert_eq!(local.len(), 4 * 8192, "a header and three blocks");
    assert!(local == fetched);

    for mend in [false, true] {
        let path = scratch.join(format!("mend-{mend}"));
        let source = ServerSource::new(config(&server)).checkpoint(Checkpoint::Fast);
        let source = if mend { source } else { source.mend_incremental(false) }.incremental(&full);
        Backup::new(source, directory(&path, &[])).run().unwrap();
        let rows = rows_after_combining(&server, &[&full, &path]);
        // A server that has been put right needs no mending.
        let version: u32 = server.sql("SHOW server_version_num").parse().unwrap();
        if mend || matches!(version, 170_000..=170_010 | 180_000..=180_006) {
            assert_eq!(rows == "38500", mend, "{rows} rows");
        }
    }

    let summaries = fs::read_dir(server.data_dir().join("pg_wal/summaries")).unwrap();
    fs::remove_file(summaries.map(|entry| entry.unwrap().path()).max().unwrap()).unwrap();
    let error =
        discard(source(&server).incremental(full.join("backup_manifest"))).run().unwrap_err();
    assert!(error.to_string().contains("WAL summaries are missing"), "{error}");
}

#[test]
fn histories_that_the_server_gets_wrong() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let scratch = Scratch::new();
    for seed in History::seeds(5..6) {
        let history = History::new(&postgres, seed);
        let history = history.copy_after_truncation(true).truncation_before_promotion(true);
        let chain = history.run(scratch.path(), |step| {
            let source = step
                .prior_manifest
                .iter()
                .fold(source(step.source), |it, path| it.incremental(path));
            Backup::new(source, directory(&step.directory, &step.tablespaces)).run().unwrap();
        });
        chain.assert_combines(scratch.path(), |step| {
            let combine = Combine::new(step.inputs.clone(), &step.output)
                .disk(DiskOptions::new().skip_sync(true));
            let mappings =
                step.tablespaces.iter().map(|(old, new)| TablespaceMapping::new(old, new).unwrap());
            mappings.fold(combine, Combine::map_tablespace).run().unwrap();
        });
        chain.assert_combines(scratch.path(), |step| {
            postgres.command("pg_combinebackup").arg("-N").args(step.arguments()).run();
        });
    }
}
