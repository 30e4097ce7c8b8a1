//! Puts the libraries and their peers to work, as processes that the harness can time alike.

mod disk;
mod socket;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use pgbase::{Backup, Checkpoint, DirectoryTarget, DiskOptions, Engine, ServerSource};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// One job for pgbase-benches to time.
#[derive(Parser)]
enum Job {
    /// A plain backup through the library
    Backup(BackupJob),
    /// COPY TO, through pgwire-copy
    CopyPgwire(socket::CopyTo),
    /// The same, with a pause between short reads
    CopyPgwirePausing(socket::CopyTo),
    /// COPY TO, through tokio-postgres
    CopyTokioPostgres(socket::CopyTo),
    /// Read from a loopback port until it closes
    ReadSocket {
        port: u16,
        expected_bytes: u64,
        #[arg(long)]
        low_water: bool,
    },
    /// Write a file through dio-writer
    WriteDio(disk::Repeat),
    /// Write a file through std::fs::File
    WriteStd(disk::Repeat),
    /// Extract a tar archive through astreamer
    ExtractAstreamer(disk::Extract),
    /// Extract a tar archive through the tar crate
    ExtractTarCrate(disk::Extract),
}

#[derive(clap::Args)]
struct BackupJob {
    conninfo: String,
    output: PathBuf,
    #[arg(long)]
    engine: Option<Engine>,
    #[arg(long, num_args = 2, value_names = ["COUNT", "BYTES"])]
    buffers: Vec<usize>,
}

impl BackupJob {
    fn run(self) -> Result {
        let mut disk = self.engine.into_iter().fold(DiskOptions::new(), DiskOptions::engine);
        if let [count, bytes_each] = self.buffers[..] {
            disk = disk.buffers(count, bytes_each);
        }
        let source = ServerSource::new(self.conninfo.parse()?).checkpoint(Checkpoint::Fast);
        Backup::new(source, DirectoryTarget::new(self.output).disk(disk)).run()?;
        Ok(())
    }
}

fn main() -> ExitCode {
    let done = match Job::parse() {
        Job::Backup(job) => job.run(),
        Job::CopyPgwire(job) => job.with_pgwire_copy(Duration::ZERO),
        Job::CopyPgwirePausing(job) => job.with_pgwire_copy(Duration::from_millis(1)),
        Job::CopyTokioPostgres(job) => job.with_tokio_postgres(),
        Job::ReadSocket { port, expected_bytes, low_water } => {
            socket::read_to_end(port, expected_bytes, low_water)
        }
        Job::WriteDio(job) => job.with_dio_writer(),
        Job::WriteStd(job) => job.with_std(),
        Job::ExtractAstreamer(job) => job.with_astreamer(),
        Job::ExtractTarCrate(job) => job.with_tar_crate(),
    };
    if let Err(error) = done {
        eprintln!("pgbase-contender: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
