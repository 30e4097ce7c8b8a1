//! Every supported server, under load and with a tablespace.

use std::fs::{self, File};

use pgbase_testkit::Postgres;

use crate::fixtures::Source;
use crate::output::Output;
use crate::program::{Launch, backup};

fn backs_up_under_load(major: u32) {
    let Some(postgres) = Postgres::version(major) else { return };
    let source = Source::new(postgres.cluster().setting("wal_keep_size", "1GB")).with_tablespace();
    let load = source.pgbench_load();
    for flags in ["-Fp", "-Ft", "-Ft -X fetch -Z lz4"] {
        let committed = source.pgbench_transactions();
        let output = Output::new(&source);
        output.backup(flags).succeeds();
        assert!(output.assert_restores().pgbench_transactions() >= committed, "{flags}");
    }
    load.stop();
    source.assert_restored_in(&source);
    source.wait_for("SELECT count(*) = 0 FROM pg_replication_slots");
}

macro_rules! versions {
    ($($name:ident: $major:literal,)*) => {
        $(#[test] fn $name() { backs_up_under_load($major) })*
    };
}

versions! {
    postgres_13: 13,
    postgres_14: 14,
    postgres_15: 15,
    postgres_16: 16,
    postgres_17: 17,
    postgres_18: 18,
}

#[test]
fn a_server_before_15_serves_standard_output_but_not_what_it_lacks() {
    let Some(postgres) = Postgres::version(14) else { return };
    let source = Source::new(postgres.cluster());
    let output = Output::new(&source);
    output.backup("-Ft -Z server-zstd").fails_naming(&["compress", "15"]);
    output.assert_absent();
    backup(source.port(), "-t server-blackhole -X none").fails_naming(&["15"]);
    backup(source.port(), "-t client-blackhole -X none").succeeds();

    fs::create_dir(&output.directory).unwrap();
    let archive = File::create(output.directory.join("base.tar")).unwrap();
    backup(source.port(), "-Ft -D - -X fetch").launch_into(archive).succeeds();
    output.assert_restores();
}
