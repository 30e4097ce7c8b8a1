//! Histories that branch, crash and write during backups, under the command's default settings.

mod backups;
mod hold;
mod refusal;
mod restores;
mod server;
mod story;
mod tally;

use std::sync::Mutex;
use std::thread;

use pgbase_testkit::{History, Postgres};

use self::hold::Hold;
use self::story::Story;
use self::tally::Tally;

/// The major version of each seed in turn. Only 17 and 18 have incremental backups.
const MAJORS: [u32; 16] = [18, 17, 13, 18, 17, 18, 17, 16, 18, 17, 14, 18, 17, 18, 17, 15];

#[test]
fn every_backup_is_refused_for_a_cause_or_restores_the_source() {
    if !Hold::is_possible() {
        return;
    }
    let (seeds, tally) = (Mutex::new(History::seeds(0..4)), Tally::default());
    let failed = Mutex::new(Vec::new());
    let next_seed = || seeds.lock().unwrap().next();
    // A history often waits for a server, so three share each core.
    let players = 3 * thread::available_parallelism().unwrap().get();
    thread::scope(|scope| {
        for _ in 0..players {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    if !passes(seed, &tally) {
                        failed.lock().unwrap().push(seed);
                    }
                }
            });
        }
    });
    println!("{tally}");
    let mut failed = failed.into_inner().unwrap();
    failed.sort_unstable();
    assert!(failed.is_empty(), "the histories with these seeds failed: {failed:?}");
}

/// Plays a history on a thread that is named for its seed, so that a panic ends only this one.
fn passes(seed: u64, tally: &Tally) -> bool {
    let play = || {
        if let Some(postgres) = Postgres::version(MAJORS[seed as usize % MAJORS.len()]) {
            Story::play(&postgres, seed, tally);
        }
    };
    thread::scope(|scope| {
        let player = thread::Builder::new().name(format!("history {seed}"));
        player.spawn_scoped(scope, play).unwrap().join().is_ok()
    })
}
