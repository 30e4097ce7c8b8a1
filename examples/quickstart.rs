//! Starts a throwaway cluster that archives into a repository, loads it and backs it up; on
//! PostgreSQL 17 or later, incrementally too. It then drops a table, and gets it back.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use pgbase::repo::{
    Check, Fetched, Recovery, RecoveryTarget, RepositoryBackup, RepositoryRestore, Settings,
    ShellCommand, parse_time,
};
use pgbase::{CancelToken, Checkpoint, Config, DirectoryStorage, Repository, ServerSource};
use pgbase_testkit::{Postgres, Scratch};

const TABLE: &str = "pgbench_accounts";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match &arguments[..] {
        [] => demonstrate().map(|()| ExitCode::SUCCESS),
        [repository, words @ ..] => serve(repository, words),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        // A recovering server takes any status up to 125 for the end of the WAL.
        ExitCode::from(200)
    })
}

/// The servers call this program as they would `pgbase repo wal-push` and `wal-get`.
fn serve(path: &str, words: &[String]) -> Result<ExitCode, Box<dyn Error>> {
    let cancel = CancelToken::new();
    let repository = Repository::open(DirectoryStorage::new(path), &cancel)?;
    match words {
        [file] => drop(repository.push_wal(Path::new(file), &cancel)?),
        [name, file] => {
            if repository.get_wal(name, Path::new(file), &cancel)? == Fetched::Absent {
                return Ok(ExitCode::from(1));
            }
        }
        _ => return Err("the quickstart takes no arguments".into()),
    }
    Ok(ExitCode::SUCCESS)
}

fn demonstrate() -> Result<(), Box<dyn Error>> {
    let postgres = Postgres::find_newest().map_err(|missing| missing.to_string())?;
    let (scratch, cancel) = (Scratch::new(), CancelToken::new());
    let path = scratch.server_dir("repository");
    let repository = Repository::init(DirectoryStorage::new(&path), Settings::new(), &cancel)?;
    // The server's user may not be allowed into the directory where this was built.
    std::fs::copy(std::env::current_exe()?, scratch.join("quickstart"))?;
    let this_program = ShellCommand::new(scratch.join("quickstart"))?.arg(&path);

    println!("Starting PostgreSQL {} and loading a million rows", postgres.major());
    let archive_command = String::from_utf8(this_program.to_setting())? + " %p";
    let mut cluster = postgres
        .cluster()
        .setting("archive_mode", "on")
        .setting("archive_command", &archive_command);
    if postgres.major() >= 17 {
        cluster = cluster.setting("summarize_wal", "on");
    }
    let cluster = cluster.start();
    cluster.pgbench_init(10);
    let config: Config = cluster.conninfo().parse()?;

    for round in 1..=2 {
        let server = config.clone();
        let backup = RepositoryBackup::new(&repository, config.clone()).source(move |prior| {
            let source = ServerSource::new(server.clone()).checkpoint(Checkpoint::Fast);
            Ok(prior.into_iter().fold(source, ServerSource::incremental))
        });
        let taken = backup.run()?;
        let (record, bytes) = (taken.record(), taken.report().bytes());
        let stored = record.stored_size() >> 10;
        println!(
            "Backup {round} is {}: {} MiB, stored in {stored} KiB",
            record.kind(),
            bytes >> 20
        );
        cluster.sql(&format!("UPDATE {TABLE} SET abalance = {round} WHERE aid <= 1000"));
        println!("Changed 1,000 rows");
    }

    let (rows, before) = (cluster.table_digest(TABLE), cluster.sql("SELECT now()"));
    cluster.sql(&format!("DROP TABLE {TABLE}"));
    println!("Dropped {TABLE} just after {before}");
    // This also makes the server archive the segment that it is writing.
    if let Some(problem) = Check::new(&repository).server(Some(config)).run()?.problems().first() {
        return Err(problem.clone().into());
    }

    let target = RecoveryTarget::Time(parse_time(&before)?);
    let recovery = Recovery::new().target(target).fetch_command(this_program);
    let directory = scratch.server_dir("restored");
    RepositoryRestore::new(&repository, &directory).recovery(recovery).run()?;
    postgres.verify_backup(&directory)?;
    println!("Restored the newest backup, and pg_verifybackup accepts it");

    let restored = postgres.try_boot(&directory)?;
    restored.wait_for("SELECT NOT pg_is_in_recovery()");
    if restored.table_digest(TABLE) != rows {
        return Err("the recovered rows differ from those that were dropped".into());
    }
    println!("It recovered to that time, and has the table back with every row");
    Ok(())
}
