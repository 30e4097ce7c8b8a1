//! However an operation ends, it leaves no thread, descriptor, session, slot or unfinished output.

mod dropping;
mod failing;
#[path = "../../network_faults/fixtures.rs"]
mod fixtures;
mod rig;
mod tripwire;

use pgbase_testkit::{NEWEST, Postgres, in_own_process};

use rig::Rig;

/// The whole process's threads and descriptors are counted.
fn alone(sweep: fn(&Rig)) {
    in_own_process(|| {
        let Some(postgres) = Postgres::version(NEWEST) else { return };
        let rig = Rig::new(&postgres);
        sweep(&rig);
        rig.assert_inputs_unharmed();
    });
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
