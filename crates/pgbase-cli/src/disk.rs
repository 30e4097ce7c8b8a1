//! The flags that say how files are written.

use clap::ValueEnum;
use pgbase::{DiskOptions, Engine, SyncMethod};

#[derive(Clone, Copy, ValueEnum)]
enum Io {
    Auto,
    Uring,
    Threads,
    Buffered,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sync {
    Fsync,
    Syncfs,
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Disk")]
pub struct Args {
    /// Write engine; auto chooses for each file system, unless DIO_WRITER_ENGINE is set
    #[arg(long, value_name = "ENGINE", default_value = "auto")]
    io: Io,

    /// Do not wait for the output to be safely on disk
    #[arg(short = 'N', long)]
    no_sync: bool,

    /// How the output is synced [default: fsync, and syncfs for very many small files]
    #[arg(long, value_name = "METHOD")]
    sync_method: Option<Sync>,
}

impl Args {
    pub fn options(&self) -> DiskOptions {
        let options = DiskOptions::new().skip_sync(self.no_sync);
        let options = match self.sync_method {
            Some(Sync::Fsync) => options.sync_method(SyncMethod::Fsync),
            Some(Sync::Syncfs) => options.sync_method(SyncMethod::Syncfs),
            None => options,
        };
        match self.io {
            Io::Auto => options,
            Io::Uring => options.engine(Engine::Uring),
            Io::Threads => options.engine(Engine::Threads),
            Io::Buffered => options.engine(Engine::Buffered),
        }
    }
}
