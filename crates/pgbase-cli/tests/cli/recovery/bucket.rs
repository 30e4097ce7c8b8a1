//! The settings for a repository in a bucket.

use std::fs;

use pgbase_testkit::{Postgres, RunCommand, S3Server, Scratch, clean_command, give_to_server};

use crate::program::{Launch, assert_names, pgbase};

#[test]
fn restore_command_names_the_endpoint_and_no_credentials() {
    let (Some(postgres), Some(service)) = (Postgres::newest(), S3Server::shared()) else { return };
    let (prefix, variables) = (service.prefix(), S3Server::variables(service.port()));
    let command = |arguments: &str| {
        let mut command = pgbase(&format!("repo {arguments} --repo {}", prefix.url()));
        command.envs(variables.iter().cloned());
        command
    };
    let builder = postgres.cluster().initdb_arg("--wal-segsize=1");
    let (server, scratch) = (builder.setting("wal_keep_size", "64MB").start(), Scratch::new());
    command("init").succeeds();
    command(&format!("backup -c fast -h 127.0.0.1 -p {} -U postgres", server.port())).succeeds();
    server.sql("CREATE TABLE t (n int)");
    let segment = server.sql("SELECT pg_walfile_name(pg_switch_wal())");
    let original = server.data_dir().join("pg_wal").join(&segment);
    command("wal-push").arg(&original).succeeds();

    let directory = scratch.join("copy");
    assert_names(
        &command("restore -N").arg("-D").arg(&directory).succeeds(),
        &["AWS_SECRET_ACCESS_KEY"],
    );
    give_to_server(&directory);
    let settings = fs::read_to_string(directory.join("postgresql.auto.conf")).unwrap();
    let mut show = postgres.server_command("postgres");
    let fetch = show.args(["-C", "restore_command", "-D"]).arg(&directory).run();
    let is_written = |name: &str| ["AWS_ENDPOINT_URL", "AWS_REGION"].contains(&name);
    for (name, value) in &variables {
        assert_eq!(fetch.contains(&format!("{name}={value}")), is_written(name), "{fetch}");
        assert!(!name.contains("KEY") || !settings.contains(name), "{settings}");
    }

    let mut shell = clean_command("/bin/sh");
    shell.arg("-c").arg(fetch.replace("%f", &segment).replace("%p", "fetched"));
    shell.envs(variables.iter().filter(|it| !is_written(it.0)).cloned());
    shell.current_dir(scratch.path()).run();
    assert!(fs::read(scratch.join("fetched")).unwrap() == fs::read(original).unwrap());
}
