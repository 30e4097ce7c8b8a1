//! Names a file without replacing another, on a share that has neither such a rename nor hard links.
//!
//! Those who want a name take turns, by creating a file. Each looks whether the name is free, and
//! then renames.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use astreamer::{CancelToken, attributes};

use super::unpublished::PREFIX;

/// A turn takes three calls, so one that lasts this long and is not locked is a killed process's.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);
/// So much of a name fits behind the prefix. Names that differ only later share their turns.
const NAME_BYTES: usize = 200;

/// Fails with [`ErrorKind::AlreadyExists`] if `to` is taken, and with [`ErrorKind::Interrupted`] if
/// it is cancelled while it waits.
pub(super) fn rename_if_free(
    from: &Path,
    to: &Path,
    patience: Duration,
    cancel: &CancelToken,
) -> io::Result<()> {
    let turn = path_of_turn(to);
    let held = take(&turn, patience, cancel)?;
    let renamed = match to.symlink_metadata() {
        Ok(_) => Err(ErrorKind::AlreadyExists.into()),
        Err(cause) if cause.kind() == ErrorKind::NotFound => fs::rename(from, to),
        Err(cause) => Err(cause),
    };
    end(&turn, held);
    renamed
}

fn end(turn: &Path, held: File) {
    // Some shares cannot remove an open file. If it stays, a later run or listing removes it.
    drop(held);
    let _ = fs::remove_file(turn);
}

fn path_of_turn(to: &Path) -> PathBuf {
    let name = to.file_name().unwrap_or_default().to_string_lossy();
    to.with_file_name(format!("{PREFIX}turn_{}", &name[..name.floor_char_boundary(NAME_BYTES)]))
}

fn take(turn: &Path, patience: Duration, cancel: &CancelToken) -> io::Result<File> {
    // The share's clock may be wrong, so its times only tell one holder from the next.
    let mut holder: (Option<SystemTime>, Instant) = (None, Instant::now());
    loop {
        match attributes::create_file(turn, 0o600) {
            Ok(file) => {
                let _ = file.try_lock();
                return Ok(file);
            }
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            Err(cause) => return Err(cause),
        }
        let created = creation_time(turn);
        if created != holder.0 {
            holder = (created, Instant::now());
        } else if holder.1.elapsed() > patience && !is_locked(turn) {
            remove_stale(turn, created, patience, cancel)?;
            holder.1 = Instant::now();
        }
        if cancel.is_cancelled() {
            return Err(ErrorKind::Interrupted.into());
        }
        std::thread::sleep(POLL);
    }
}

/// Removes the turn that began at `created`. Those who found it stale take turns at this too, since
/// a slow one would otherwise remove the turn that a quicker one has begun since.
fn remove_stale(
    turn: &Path,
    created: Option<SystemTime>,
    patience: Duration,
    cancel: &CancelToken,
) -> io::Result<()> {
    let removal = turn.with_added_extension("end");
    let held = take(&removal, patience, cancel)?;
    let removed = if creation_time(turn) == created { fs::remove_file(turn) } else { Ok(()) };
    end(&removal, held);
    match removed {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn creation_time(turn: &Path) -> Option<SystemTime> {
    turn.symlink_metadata().and_then(|metadata| metadata.modified()).ok()
}

fn is_locked(turn: &Path) -> bool {
    super::open_file(turn)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn of_rivals_for_a_name_exactly_one_gets_it() {
        const RIVALS: usize = 4;
        let (directory, start) = (tempfile::tempdir().unwrap(), Barrier::new(RIVALS));
        for round in 0..20 {
            let to = directory.path().join(format!("{round}{}", "é".repeat(120)));
            let contend = |rival: usize| {
                let from = directory.path().join(format!("rival{rival}"));
                fs::write(&from, rival.to_string()).unwrap();
                start.wait();
                match rename_if_free(&from, &to, PATIENCE, &CancelToken::new()) {
                    Err(cause) if cause.kind() == ErrorKind::AlreadyExists => None,
                    renamed => renamed.map(|()| Some(rival.to_string())).unwrap(),
                }
            };
            let winners: Vec<_> = thread::scope(|scope| {
                let rivals: Vec<_> =
                    (0..RIVALS).map(|it| scope.spawn(move || contend(it))).collect();
                rivals.into_iter().filter_map(|rival| rival.join().unwrap()).collect()
            });
            assert_eq!(winners, [fs::read_to_string(&to).unwrap()]);
            assert!(!path_of_turn(&to).exists());
        }
    }

    #[test]
    fn one_who_is_late_to_remove_a_stale_turn_spares_the_next() {
        let (directory, cancel) = (tempfile::tempdir().unwrap(), CancelToken::new());
        let turn = path_of_turn(&directory.path().join("to"));
        let killed = take(&turn, PATIENCE, &cancel).unwrap();
        killed.set_modified(SystemTime::now() - PATIENCE).unwrap();
        drop(killed);
        let stale = creation_time(&turn);
        remove_stale(&turn, stale, PATIENCE, &cancel).unwrap();
        assert!(!turn.exists());

        let _next = take(&turn, PATIENCE, &cancel).unwrap();
        remove_stale(&turn, stale, PATIENCE, &cancel).unwrap();
        assert!(turn.exists());
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn a_living_holder_is_waited_for_and_a_killed_one_is_not() {
        let (directory, cancel) = (tempfile::tempdir().unwrap(), CancelToken::new());
        let (from, to) = (directory.path().join("from"), directory.path().join("to"));
        fs::write(&from, "").unwrap();
        let held = take(&path_of_turn(&to), PATIENCE, &cancel).unwrap();
        thread::scope(|scope| {
            let waiting = scope.spawn(|| rename_if_free(&from, &to, Duration::ZERO, &cancel));
            thread::sleep(10 * POLL);
            cancel.cancel();
            assert_eq!(waiting.join().unwrap().unwrap_err().kind(), ErrorKind::Interrupted);
        });
        drop(held);
        rename_if_free(&from, &to, Duration::ZERO, &CancelToken::new()).unwrap();
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }
}
