//! A whole backup daemon: it streams WAL into a repository, takes backups on a schedule, expires
//! old ones, and stops cleanly at SIGINT or SIGTERM. It also restores, to any time.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use pgbase::repo::{
    BackupKind, Expire, Fetched, OccupiedTablespace, Recovery, RecoveryTarget, RepositoryBackup,
    RepositoryRestore, RepositoryWalSink, RestoreCommand, Retention, Settings, ShellCommand,
    Timestamp, parse_duration, parse_time,
};
use pgbase::{
    CancelToken, Checkpoint, Config, DirectoryStorage, Event, ReceiveWal, ReplicationSlot,
    Repository, ServerSource, WalEvent,
};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

const USAGE: &str = "usage: daemon run REPOSITORY CONNINFO INTERVAL FULL_BACKUPS_TO_KEEP
       daemon restore REPOSITORY DIRECTORY [TIME]";
const SLOT: &str = "pgbase_daemon";
/// A chain that has this many backups is followed by a full one.
const CHAIN_LENGTH: usize = 7;
const RETRY_PAUSE: Duration = Duration::from_secs(60);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    dispatch(&arguments).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        // A recovering server takes any status up to 125 for the end of the WAL, and promotes.
        ExitCode::from(200)
    })
}

fn dispatch(arguments: &[&str]) -> Result<ExitCode> {
    let cancel = cancel_on_signal()?;
    let open = |path: &str| Repository::open(DirectoryStorage::new(path), &cancel);
    match *arguments {
        ["run", path, conninfo, interval, keep] => {
            let (config, interval) = (conninfo.parse()?, parse_duration(interval)?);
            let retention = Retention::FullBackups(keep.parse()?);
            let storage = DirectoryStorage::new(path);
            let repository = Repository::init(storage, Settings::new(), &cancel)?;
            Daemon { repository, config, interval, retention, cancel }.run()?;
        }
        ["restore", path, directory, ref time @ ..] if time.len() <= 1 => {
            let time = time.first().map(|text| parse_time(text)).transpose()?;
            let recovery =
                recovery_from(path)?.target(time.map(RecoveryTarget::Time).unwrap_or_default());
            let restore = RepositoryRestore::new(&open(path)?, directory).recovery(recovery);
            let restored = restore.observer(log).cancel_token(&cancel).run()?;
            println!("restored {}; start the server", restored.recovery().backup().id);
        }
        // The restored server runs these two.
        ["wal-get", path, name, destination] => {
            let command = RestoreCommand::new(open(path)?);
            if command.run(name, Path::new(destination), &cancel)? == Fetched::Absent {
                return Ok(ExitCode::from(1));
            }
            if let Some(occupied) = OccupiedTablespace::find(name, Path::new(destination))? {
                return Err(occupied.into());
            }
        }
        ["release", path, lease] => open(path)?.release_recovery(lease, &cancel)?,
        _ => return Err(USAGE.into()),
    }
    Ok(ExitCode::SUCCESS)
}

/// Has the restored server call this program for its WAL.
fn recovery_from(path: &str) -> Result<Recovery> {
    let (program, path) =
        (ShellCommand::new(std::env::current_exe()?)?, std::path::absolute(path)?);
    Ok(Recovery::new()
        .fetch_command(program.clone().arg("wal-get").arg(&path))
        .release_command(program.arg("release").arg(&path)))
}

fn cancel_on_signal() -> Result<CancelToken> {
    let (cancel, mut signals) = (CancelToken::new(), Signals::new([SIGINT, SIGTERM])?);
    let token = cancel.clone();
    std::thread::spawn(move || signals.forever().for_each(|_| token.cancel()));
    Ok(cancel)
}

fn log(event: Event<'_>) {
    if let Event::Notice { message, .. } | Event::Warning { message, .. } = event {
        eprintln!("{message}");
    }
}

struct Daemon {
    repository: Repository,
    config: Config,
    interval: Duration,
    retention: Retention,
    cancel: CancelToken,
}

impl Daemon {
    /// Ends at a signal, or when the WAL can no longer be received.
    fn run(&self) -> Result<()> {
        // The slot makes the server keep its WAL while the daemon is down.
        let slot = ReplicationSlot::new(self.config.clone(), SLOT).cancel_token(&self.cancel);
        slot.create_if_absent()?;
        let (streaming, is_streaming) = mpsc::sync_channel(1);
        let sink = RepositoryWalSink::new(&self.repository);
        let receiver = ReceiveWal::with_sink(self.config.clone(), sink)
            .slot(SLOT)
            .observer(log)
            .cancel_token(&self.cancel)
            .on_wal_event(move |event| {
                if let WalEvent::Streaming { .. } = event {
                    let _ = streaming.try_send(());
                }
            });
        let report = std::thread::scope(|scope| {
            // A backup from before the archive begins could not be recovered past its own end.
            scope.spawn(move || is_streaming.recv().map(|()| self.keep_schedule()));
            let outcome = receiver.run();
            self.cancel.cancel();
            outcome
        })?;
        println!("stopped after {} segments", report.segments());
        Ok(())
    }

    fn keep_schedule(&self) {
        while !self.cancel.is_cancelled() {
            if let Err(error) = self.next_round()
                && !self.cancel.is_cancelled()
            {
                eprintln!("trying again soon, after this failure: {error}");
                let _ = self.cancel.sleep(RETRY_PAUSE.min(self.interval));
            }
        }
    }

    /// The repository is the only state, so a restart neither skips a backup nor repeats one.
    fn next_round(&self) -> pgbase::Result<()> {
        let catalog = self.repository.catalog(&self.cancel)?;
        let newest = catalog.backups().last();
        if let Some(newest) = newest {
            let age = Duration::try_from(Timestamp::now().duration_since(newest.start_time));
            self.cancel.sleep(self.interval.saturating_sub(age.unwrap_or_default()))?;
        }

        let config = self.config.clone();
        let mut backup =
            RepositoryBackup::new(&self.repository, config.clone()).source(move |prior| {
                let source = ServerSource::new(config.clone()).checkpoint(Checkpoint::Fast);
                Ok(prior.into_iter().fold(source, ServerSource::incremental))
            });
        let chain = newest.and_then(|newest| catalog.chain(&newest.id).ok());
        if chain.is_some_and(|chain| chain.len() >= CHAIN_LENGTH) {
            backup = backup.kind(BackupKind::Full);
        }
        let taken = backup.observer(log).cancel_token(&self.cancel).run()?;
        println!("took {} backup {}", taken.record().kind(), taken.record().id);

        let expiry = Expire::new(&self.repository, self.retention).cancel_token(&self.cancel);
        expiry.run()?.backups().iter().for_each(|id| println!("expired {id}"));
        Ok(())
    }
}
