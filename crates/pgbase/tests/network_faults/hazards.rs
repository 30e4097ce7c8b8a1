//! Commands during a backup that recovery would replay wrongly, and their harmless neighbours.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use pgbase::*;
use pgbase_testkit::{Cluster, MAJORS, Postgres, RunCommand, Scratch, Unpacked, give_to_server};

use crate::fixtures::*;
use crate::judge::Output;

const ROWS: &str = "SELECT count(*) FROM rows";

const RATE: u64 = 32 << 20;

/// A cluster with a tablespace, which a backup reads before the databases.
struct Fixture {
    cluster: Cluster,
    ballast: PathBuf,
}

impl Fixture {
    fn new(postgres: &Postgres) -> Self {
        let cluster = small(postgres).with_templates().start();
        let ballast = cluster.create_tablespace("ballast");
        Self { cluster, ballast }
    }

    /// Keeps a backup at [`RATE`] busy for a minute, or until the result is dropped. A backup that
    /// stood still would hold up `DROP DATABASE`.
    fn weigh_down(&self) -> Scratch {
        let scratch =
            Scratch::inside(self.ballast.read_dir().unwrap().next().unwrap().unwrap().path());
        for number in 0..500 {
            File::create(scratch.join(format!("b{number}"))).unwrap().set_len(RATE / 8).unwrap();
        }
        give_to_server(&scratch);
        scratch
    }

    /// Takes a backup with `commands` early in it.
    fn run(&self, backup: Backup, commands: Commands) -> Task<BackupReport> {
        let (_weight, (arrived, has_arrived)) = (self.weigh_down(), mpsc::channel());
        let observer = move |event: Event<'_>| {
            if let Event::Archive(_) = event {
                let _ = arrived.send(());
            }
        };
        let task = backup.observer(observer).spawn();
        has_arrived.recv().unwrap();
        commands(self);
        task
    }

    fn copy(&self, name: &str, template: &str) {
        let strategy = if self.cluster.postgres().major() < 15 { "" } else { "STRATEGY FILE_COPY" };
        self.cluster.sql(&format!("CREATE DATABASE {name} TEMPLATE {template} {strategy}"));
    }

    /// Leaves one database of our own: `model`, with 1,000 rows.
    fn reset(&self) {
        self.cluster.sql("DROP DATABASE IF EXISTS made");
        self.cluster.sql("DROP DATABASE IF EXISTS model");
        self.copy("model", "template1");
        self.cluster.sql_in("model", "CREATE TABLE rows AS SELECT generate_series(1, 1000) n");
    }

    /// The eight pairings of a source, a way to get the WAL, and a format.
    fn backup(&self, kind: usize) -> (Backup, Output) {
        let output = Output::new([BackupFormat::Plain, BackupFormat::Tar][kind % 2]);
        let wal = if kind / 2 % 2 == 1 { WalMethod::Fetch } else { WalMethod::default() };
        let (config, ballast) = (config(self.cluster.port()), Some(&*self.ballast));
        let backup = match kind / 4 % 2 {
            0 => output.backup(server(config).wal(wal).max_bytes_per_second(RATE), ballast),
            _ => output
                .backup(local(config, &self.cluster).wal(wal).max_bytes_per_second(RATE), ballast),
        };
        (backup, output)
    }

    /// Has `pg_basebackup` take a backup into `scratch`, with `commands` early in it.
    fn stock(&self, scratch: &Scratch, flags: &str, commands: Commands) -> PathBuf {
        let weight = self.weigh_down();
        let mut command = self.cluster.command("pg_basebackup");
        command.args(["-N", "-c", "fast"]).args(flags.split_whitespace());
        command.arg(format!("-r{}", RATE >> 10)).arg("-D").arg(scratch.join("data"));
        command.arg(format!("-T{}={}", self.ballast.display(), scratch.join("space").display()));
        std::thread::scope(|scope| {
            scope.spawn(|| command.run());
            self.cluster.wait_for(
                "SELECT EXISTS (SELECT FROM pg_stat_progress_basebackup WHERE backup_streamed > 0)",
            );
            commands(self);
            drop(weight);
        });
        scratch.join("data")
    }
}

type Commands = fn(&Fixture);

/// Each with words of the refusal.
const HARMFUL: [(Commands, &str); 4] = [
    (
        |fixture| {
            fixture.copy("made", "model");
            fixture.cluster.sql_in("model", "TRUNCATE rows");
            fixture.cluster.sql("CHECKPOINT");
        },
        "was then changed or dropped",
    ),
    (
        |fixture| {
            fixture.copy("made", "model");
            fixture.cluster.sql("DROP DATABASE model");
        },
        "was then changed or dropped",
    ),
    (
        |fixture| {
            fixture.cluster.sql("ALTER DATABASE model SET TABLESPACE ballast");
            fixture.cluster.sql("ALTER DATABASE model RENAME TO made");
        },
        "was moved to another tablespace",
    ),
    (
        |fixture| {
            let location = fixture.cluster.create_tablespace("late");
            fixture.cluster.sql("DROP TABLESPACE late");
            fs::remove_dir(location).unwrap();
        },
        "a tablespace was created during the backup",
    ),
];

/// Leaves 900 rows in `made`.
fn harmless(fixture: &Fixture) {
    let cluster = &fixture.cluster;
    cluster.sql_in("model", "DELETE FROM rows WHERE n > 950");
    fixture.copy("made", "model");
    cluster.sql_in("made", "DELETE FROM rows WHERE n > 900");
    fixture.copy("passing", "template1");
    if cluster.postgres().major() >= 15 {
        cluster.sql("CREATE DATABASE logged TEMPLATE passing STRATEGY WAL_LOG");
    }
    cluster.sql("DROP DATABASE passing");
    cluster.sql("CHECKPOINT");
}

#[test]
fn a_backup_fails_for_each_harmful_command_and_restores_after_harmless_ones() {
    try_every_command(|major| major >= 16);
}

#[test]
fn a_backup_does_so_before_16_too() {
    try_every_command(|major| major < 16);
}

fn try_every_command(is_chosen: fn(u32) -> bool) {
    for (round, major) in MAJORS.into_iter().enumerate().filter(|&(_, major)| is_chosen(major)) {
        let Some(postgres) = Postgres::version(major) else { continue };
        let fixture = Fixture::new(&postgres);
        for (index, (commands, words)) in HARMFUL.into_iter().enumerate() {
            fixture.reset();
            let (backup, output) = fixture.backup(round + 2 * index);
            output.assert_fails(fixture.run(backup, commands), words);
        }
        fixture.reset();
        let (backup, output) = fixture.backup(round + 1);
        outcome(fixture.run(backup, harmless)).unwrap();
        Verify::new(output.data()).run().unwrap();
        let restored = match output.format() {
            BackupFormat::Plain => postgres.boot(output.data()),
            _ => Unpacked::new(output.data()).boot(&postgres),
        };
        assert_eq!(restored.sql_in("made", ROWS), "900");
        assert_eq!(restored.sql_in("model", ROWS), "950");
        if major >= 15 {
            restored.sql_in("logged", "SELECT count(*) FROM pg_class");
        }
    }
}

#[track_caller]
fn assert_only_hazard(verify: Verify, words: &str) {
    let error = verify.run().unwrap_err();
    let problems = error.downcast_ref::<VerifyError>().unwrap().problems();
    assert!(matches!(problems, [Problem::Hazard(it)] if it.to_string().contains(words)), "{error}");
}

/// The backup's tablespace is at `location`.
#[track_caller]
fn assert_not_combined(backup: &Path, location: &Path, wal: Option<&Path>, words: &str) {
    let scratch = Scratch::new();
    let mapping = TablespaceMapping::new(location, scratch.join("space")).unwrap();
    let mut combine = Combine::new([backup], scratch.join("data")).map_tablespace(mapping);
    if let Some(wal) = wal {
        combine = combine.wal_directory(wal);
    }
    let message = combine.disk(unsynced()).run().unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}

fn rows_after_restore(postgres: &Postgres, data: &Path) -> Option<String> {
    let restored = postgres.try_boot(data).ok()?;
    restored.command("psql").args(["-XAt", "-d", "made", "-c", ROWS]).try_run().ok()
}

#[test]
fn verify_and_combine_refuse_such_a_backup_of_another_tool_which_restores_wrongly() {
    let Some(postgres) = Postgres::newest() else { return };
    let fixture = Fixture::new(&postgres);
    for (commands, words) in &HARMFUL[..3] {
        fixture.reset();
        let scratch = Scratch::new();
        let data = fixture.stock(&scratch, "", *commands);
        postgres.verify_backup(&data).unwrap();
        assert_only_hazard(Verify::new(&data), words);
        assert_not_combined(&data, &scratch.join("space"), None, words);
        assert_eq!(fixture.cluster.sql_in("made", ROWS), "1000");
        assert_ne!(rows_after_restore(&postgres, &data).as_deref().map(str::trim), Some("1000"));
    }
    let (commands, words) = HARMFUL[3];
    for flags in ["-Ft", "-Ft -X fetch"] {
        let scratch = Scratch::new();
        let data = fixture.stock(&scratch, flags, commands);
        assert_only_hazard(Verify::new(&data), words);
        assert_not_combined(&data, &fixture.ballast, None, words);
    }
}

#[test]
fn a_backup_without_wal_is_judged_by_the_archive_up_to_its_end() {
    let Some(postgres) = Postgres::newest() else { return };
    let fixture = Fixture::new(&postgres);
    let archive = fixture.cluster.data_dir().join("pg_wal");
    fixture.cluster.configure("wal_keep_size", "1GB");
    let take = |commands: Commands| {
        fixture.reset();
        let output = Output::new(BackupFormat::Plain);
        let source = server(config(fixture.cluster.port())).wal(WalMethod::None);
        outcome(fixture.run(
            output.backup(source.max_bytes_per_second(RATE), Some(&fixture.ballast)),
            commands,
        ))
        .unwrap();
        output
    };
    let sound = take(harmless);
    for (commands, words) in [HARMFUL[0], HARMFUL[3]] {
        let output = take(commands);
        assert_only_hazard(Verify::new(output.data()).wal_directory(&archive), words);
        let location = output.data().with_file_name("moved");
        assert_not_combined(&output.data(), &location, Some(&archive), words);
    }
    Verify::new(sound.data()).wal_directory(&archive).run().unwrap();

    // A restored server would replay all that lies in its own directory.
    for entry in fs::read_dir(&archive).unwrap().map(Result::unwrap) {
        if entry.file_type().unwrap().is_file() {
            fs::copy(entry.path(), sound.data().join("pg_wal").join(entry.file_name())).unwrap();
        }
    }
    assert_only_hazard(Verify::new(sound.data()), HARMFUL[3].1);
}
