//! Starts a cluster, and runs each argument as a shell command that is to back up `$CONNINFO` into
//! `$DIRECTORY`. It fails unless `pg_verifybackup` accepts every result.

use std::process::ExitCode;

use pgbase_testkit::{Postgres, RunCommand, Scratch, clean_command};

fn judge(commands: &[String]) -> Result<(), String> {
    if commands.is_empty() {
        return Err("usage: judge-backups COMMAND...".into());
    }
    let postgres = Postgres::find_newest().map_err(|missing| missing.to_string())?;
    let cluster = postgres.cluster().start();
    for command in commands {
        let scratch = Scratch::new();
        let directory = scratch.join("backup");
        clean_command("sh")
            .args(["-c", command])
            .env("CONNINFO", cluster.conninfo())
            .env("DIRECTORY", &directory)
            .try_run()?;
        postgres.verify_backup(&directory)?;
        println!("pg_verifybackup accepts the backup of: {command}");
    }
    Ok(())
}

fn main() -> ExitCode {
    match judge(&std::env::args().skip(1).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("{failure}");
            ExitCode::FAILURE
        }
    }
}
