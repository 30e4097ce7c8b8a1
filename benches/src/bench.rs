//! What all cases share: the programs, the work directory and the loaded cluster.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use pgbase_testkit::{Cluster, NEWEST, Postgres, Run, Scratch, clean_command};

use crate::{Options, Result, disk};

pub struct Bench {
    // First, so that it stops before its directory goes.
    source: OnceCell<Cluster>,
    pub postgres: Postgres,
    pgbase: PathBuf,
    pgbase_args: Vec<String>,
    scale: u32,
    work_dir: PathBuf,
    _lock: File,
    _scratch: Scratch,
}

impl Bench {
    pub fn new(options: &Options) -> Result<Self> {
        let pgbase = match &options.pgbase {
            Some(path) => path.canonicalize().map_err(|e| format!("{}: {e}", path.display()))?,
            None => build_pgbase()?,
        };
        let scratch = Scratch::new();
        let work_dir = options.work_dir.as_deref().unwrap_or(scratch.path());
        let in_work_dir = |error| format!("{}: {error}", work_dir.display());
        fs::create_dir_all(work_dir).map_err(in_work_dir)?;
        let lock = File::create(work_dir.join("pgbase-benches.lock")).map_err(in_work_dir)?;
        lock.try_lock().map_err(|_| format!("another run is using {}", work_dir.display()))?;
        Ok(Self {
            source: OnceCell::new(),
            postgres: Postgres::find(NEWEST)?,
            pgbase,
            pgbase_args: options.pgbase_args.clone(),
            scale: options.scale,
            work_dir: work_dir.canonicalize()?,
            _lock: lock,
            _scratch: scratch,
        })
    }

    pub fn scale(&self) -> u32 {
        self.scale
    }

    pub fn work_dir(&self) -> &Path {
        &self.work_dir
    }

    /// Where a timed command writes its file or directory.
    pub fn output(&self) -> PathBuf {
        self.work_dir.join("pgbase-benches.output")
    }

    /// One of `pgbase`'s commands.
    pub fn pgbase(&self, subcommand: &str) -> Command {
        let mut command = clean_command(&self.pgbase);
        command.arg(subcommand).args(&self.pgbase_args);
        command
    }

    /// A running cluster with pgbench's tables, loaded only if the work directory lacks it.
    pub fn source(&self) -> Result<&Cluster> {
        if let Some(cluster) = self.source.get() {
            return Ok(cluster);
        }
        let cluster = self.loaded(&self.postgres)?;
        Ok(self.source.get_or_init(|| cluster))
    }

    /// Starts such a cluster of any version.
    pub fn loaded(&self, postgres: &Postgres) -> Result<Cluster> {
        let name = format!("pgbench-{}-scale-{}", postgres.major(), self.scale);
        let data_dir = self.work_dir.join(name);
        let loaded = data_dir.with_extension("loaded");
        Ok(if loaded.exists() && data_dir.exists() {
            postgres.try_boot(&data_dir)?
        } else {
            disk::remove(&loaded)?;
            disk::remove(&data_dir)?;
            let cluster = self.load(postgres, &data_dir)?;
            File::create(loaded)?;
            cluster
        })
    }

    fn load(&self, postgres: &Postgres, data_dir: &Path) -> Result<Cluster> {
        eprintln!("loading pgbench's tables at scale {}", self.scale);
        let builder = postgres.cluster().data_dir(data_dir);
        let mut cluster = builder.setting("shared_buffers", "128MB").start();
        cluster.command("pgbench").args(["-iq", "-s", &self.scale.to_string()]).try_run()?;
        // From here on it behaves as a real server does.
        cluster.configure("fsync", "on");
        cluster.configure("wal_init_zero", "on");
        cluster.restart();
        disk::settle(&self.work_dir)?;
        Ok(cluster)
    }

    /// The size of a backup of [`source`](Self::source), without WAL.
    pub fn source_bytes(&self) -> Result<u64> {
        let data_dir = self.source()?.data_dir();
        Ok(disk::size(data_dir)? - disk::size(&data_dir.join("pg_wal"))?)
    }

    /// The conditions that figures should be quoted with.
    pub fn describe(&self) -> String {
        let ask = |command: &mut Command| command.try_run().unwrap_or_else(|_| "unknown".into());
        let server = ask(self.postgres.command("postgres").arg("--version"));
        let file_system =
            ask(Command::new("findmnt").args(["-no", "FSTYPE", "-T"]).arg(&self.work_dir));
        let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find(|line| line.starts_with("model name"));
        format!(
            "{}, pgbench scale {}, loopback TCP; {} cores ({}), {}, {file_system}{}",
            server.replace("postgres (PostgreSQL)", "PostgreSQL"),
            self.scale,
            std::thread::available_parallelism().map_or(1, usize::from),
            model.and_then(|line| line.split_once(": ")).map_or("unknown", |(_, name)| name),
            ask(Command::new("uname").arg("-sr")),
            self.pgbase_args.iter().map(|arg| format!("; pgbase with `{arg}`")).collect::<String>(),
        )
    }
}

/// Builds the release binary, and asks cargo where it went.
fn build_pgbase() -> Result<PathBuf> {
    let messages = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
        .args(["build", "--release", "-p", "pgbase-cli", "--bin", "pgbase"])
        .arg("--message-format=json-render-diagnostics")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stderr(Stdio::inherit())
        .try_run()
        .map_err(|_| "could not build pgbase")?;
    let executable = messages.lines().rev().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    });
    Ok(executable.ok_or("cargo did not say where it put pgbase")?)
}
