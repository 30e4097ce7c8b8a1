//! `pgbase combine --in-place` on a real server's backups.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use pgbase_testkit::{
    CombineStep, FileSystem, History, Mount, Postgres, RunCommand, Scratch, clean_command, noise,
    require_program,
};

use crate::program::{Launch, backup, pgbase};

/// Copies the full backup and its tablespaces to the step's output, and gives the command.
fn prepare(step: &CombineStep) -> impl Fn(&str) -> Command {
    let copy = |from: &Path, to: &Path| Command::new("cp").arg("-a").args([from, to]).run();
    copy(&step.inputs[0], &step.output);
    let mut kept = Vec::new();
    for link in fs::read_dir(step.output.join("pg_tblspc")).unwrap().map(Result::unwrap) {
        let location = step.output.with_file_name(link.file_name());
        copy(&link.path().read_link().unwrap(), &location);
        fs::remove_file(link.path()).unwrap();
        symlink(&location, link.path()).unwrap();
        kept.push(format!("-T{0}={0}", location.display()));
    }
    Command::new("sync").arg("-f").arg(&step.output).run();
    move |flags| {
        let mut command = pgbase(&format!("combine --in-place {flags}"));
        // Without `-o OUTPUT` and the full backup.
        let arguments = step.arguments().into_iter().skip(2).take(step.tablespaces.len());
        command.args(arguments).args(&kept).arg(&step.output).args(&step.inputs[1..]);
        command
    }
}

/// Runs `command` until just before its second rename. The first puts the journal in force.
fn kill_midway(strace: &Path, command: &Command) {
    const RENAMES: &str = "?rename,?renameat,?renameat2";
    let mut traced = clean_command(strace);
    traced.args(["-fqq", "-o/dev/null", &format!("-etrace={RENAMES}")]);
    traced.arg(format!("-einject={RENAMES}:signal=KILL:when=2"));
    traced.arg(command.get_program()).args(command.get_args()).launch().finish();
}

fn is_under_way(full: &Path) -> bool {
    fs::read(full.join("global/pg_control")).is_ok_and(|bytes| bytes.starts_with(b"pgbase"))
}

#[test]
fn random_histories_survive_kills_and_power_losses() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let Some(strace) = require_program("strace", "strace") else { return };
    let (scratch, xfs) = (Scratch::new(), Mount::new(FileSystem::Xfs, 1024));
    for seed in History::seeds(4..5) {
        let chain = History::new(&postgres, seed).run(scratch.path(), |step| {
            backup(step.source.port(), "--no-sync").args(step.arguments()).succeeds();
        });
        chain.assert_combines(xfs.as_ref().map_or(scratch.path(), Mount::path), |step| {
            let (command, full) = (prepare(step), &step.output);
            kill_midway(&strace, &command("-j1"));
            assert!(is_under_way(full), "the run was not stopped midway");
            pgbase("verify").arg(full).fails_naming(&["in place", "again"]);
            postgres.verify_backup(full).unwrap_err();
            assert!(postgres.try_boot(full).is_err());

            for (turn, delay) in noise(seed, 6).into_iter().enumerate() {
                // Without the check, the delay is mostly spent on writes.
                let running = command("--no-check").launch();
                std::thread::sleep(Duration::from_millis(u64::from(delay) * turn as u64));
                drop(running);
                xfs.iter().filter(|_| turn % 3 > 0).for_each(|xfs| xfs.cut_power(turn % 3 == 1));
            }
            command("").succeeds();
            xfs.iter().for_each(|xfs| xfs.cut_power(false));
            pgbase("verify").arg(full).succeeds();
        });

        chain.assert_combines(scratch.path(), |step| {
            let (command, wal) = (prepare(step), step.inputs.last().unwrap().join("pg_wal"));
            for flag in ["--clone", "--link", "--copy-file-range", "--io=buffered", "-o out"] {
                command(flag).fails_naming(&["--in-place", "cannot be used with"]);
            }
            let segments = fs::read_dir(wal).unwrap().map(|entry| entry.unwrap().path());
            let segment = segments.filter(|it| it.file_name().unwrap().len() == 24).max().unwrap();
            let sound = fs::read(&segment).unwrap();
            fs::write(&segment, vec![0; sound.len()]).unwrap();
            command("-N").fails_naming(&["pg_wal"]);
            postgres.verify_backup(&step.output).unwrap();
            fs::write(segment, sound).unwrap();
            command("-N --manifest-checksums SHA256").succeeds();
        });

        let home = Scratch::new();
        let full = home.join("full");
        let mut take = backup(chain.source().port(), "--no-sync -Ft");
        take.arg("-D").arg(home.join("tar")).succeeds();
        let mut restore = pgbase("combine -N -o");
        restore.arg(&full).arg(home.join("tar"));
        let locations = "SELECT pg_tablespace_location(oid) FROM pg_tablespace WHERE oid > 9999";
        for (number, old) in chain.source().sql(locations).lines().enumerate() {
            restore.arg(format!("-T{old}={}", home.join(number.to_string()).display()));
        }
        restore.succeeds();
        postgres.boot(&full).stop();
        let mut command = pgbase("combine --in-place");
        command.arg(&full).arg(&chain.backups()[1]).fails_naming(&["a server has run"]);
    }
}
