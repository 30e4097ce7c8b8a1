//! However an operation ends, it leaves no thread, descriptor, session, slot or unfinished output.

#![cfg(target_os = "linux")]

mod dropping;
mod failing;
#[path = "../network_faults/fixtures.rs"]
mod fixtures;
mod rig;
mod tripwire;

use std::sync::Mutex;

use pgbase_testkit::{NEWEST, Postgres};

use rig::Rig;

/// The whole process's threads and descriptors are counted, so sweeps take turns.
fn alone(sweep: fn(&Rig)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let Some(postgres) = Postgres::version(NEWEST) else { return };
    let rig = Rig::new(&postgres);
    sweep(&rig);
    rig.assert_inputs_unharmed();
}

#[test]
fn a_task_that_is_dropped() {
    alone(dropping::sweep);
}

#[test]
fn a_part_that_fails_in_a_backup() {
    alone(failing::sweep_backups);
}

#[test]
fn a_part_that_fails_in_another_operation() {
    alone(failing::sweep_the_rest);
}
