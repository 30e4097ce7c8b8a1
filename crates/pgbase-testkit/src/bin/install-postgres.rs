//! Makes sure that every supported PostgreSQL is there, so that no test waits for an install.

use std::process::ExitCode;

use pgbase_testkit::{MAJORS, Postgres};

fn main() -> ExitCode {
    let mut status = ExitCode::SUCCESS;
    for major in MAJORS {
        match Postgres::find(major) {
            Ok(postgres) => println!("PostgreSQL {major}: {}", postgres.bin_dir().display()),
            Err(missing) => {
                eprintln!("{missing}");
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}
