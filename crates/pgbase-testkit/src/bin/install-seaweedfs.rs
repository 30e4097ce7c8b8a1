//! Makes sure that the S3 server is there, so that no test waits for an install.

use std::process::ExitCode;

fn main() -> ExitCode {
    match pgbase_testkit::find_seaweedfs() {
        Ok(program) => {
            println!("SeaweedFS: {}", program.display());
            ExitCode::SUCCESS
        }
        Err(missing) => {
            eprintln!("{missing}");
            ExitCode::FAILURE
        }
    }
}
