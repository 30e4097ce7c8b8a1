//! One system call fails, or does only part of its work.

use libc::{EAGAIN, EIO, EPERM};
use pgbase_testkit::effort;

use crate::calls::{CHANGES, Call, LOOKS, Step};
use crate::operation::{Operation, Work};
use crate::program::assert_names;
use crate::sweep::Sweep;

for_each_operation!(a_failed_change, a_failed_look, no_thread, short_writes, no_io_uring);

const IO_ERROR: &str = "(os error 5)";

/// Whether a run that outlives this step's failure cannot know that its result is on the disk.
fn is_vital(step: &Step) -> bool {
    match step.call {
        // Preallocation is a hint, and a directory that stays too open is a warning.
        Call::Allocate | Call::Permit => false,
        Call::Close => !step.path.to_str().unwrap().contains("pgbase_unfinished"),
        call => CHANGES.contains(&call),
    }
}

/// What a message must have to be about the step's file.
fn name_of(step: &Step) -> String {
    let name = step.path.file_name().unwrap().to_str().unwrap();
    match name {
        // These are known by their directory, or by the name that they are to get.
        "pgbase_unfinished" | "pgbase_receivewal.tmp" => {
            step.path.parent().unwrap().display().to_string()
        }
        // A tablespace may be known by its link.
        "tablespace" | "0" | "1" => format!("/{name}|pg_tblspc/"),
        _ => name.trim_end_matches(".partial").into(),
    }
}

fn fail_each(operation: Operation, calls: &[Call], last: usize, random: usize) {
    let Some(mut sweep) = Sweep::anywhere(operation).and_then(Sweep::by_steps) else { return };
    for moment in sweep.moments(calls, last, random) {
        let job = sweep.job(&moment);
        let (outcome, struck) = job.strike_at(&moment, |_| Some(Err(EIO)));
        let (status, said) = &outcome;
        match struck {
            Some(step) if status.success() => assert!(!is_vital(&step), "{step:?} was ignored"),
            Some(step) if is_vital(&step) => assert_names(said, &[&name_of(&step)]),
            Some(_) => assert_names(said, &["\"/"]),
            None => assert!(status.success(), "{said}"),
        }
        job.judge(&outcome, IO_ERROR);
        sweep.count(&outcome);
    }
    assert!(sweep.failures() > 0);
}

fn a_failed_change(operation: Operation) {
    fail_each(operation, CHANGES, 3, 7);
}

fn a_failed_look(operation: Operation) {
    fail_each(operation, LOOKS, 0, 6);
}

fn no_thread(operation: Operation) {
    let Some(mut sweep) = Sweep::anywhere(operation).and_then(Sweep::by_steps) else { return };
    for _ in 0..2 * effort() {
        // Most runs have all their essential threads among the first few.
        let mut left = sweep.random.usize(..8);
        let job = sweep.job(left);
        let outcome = job.run_by_steps(&[Call::StartThread], |_, _| {
            left.checked_sub(1).map(|fewer| left = fewer).is_none().then_some(Err(EAGAIN))
        });
        job.judge(&outcome, "(os error 11)");
        sweep.count(&outcome);
    }
}

fn short_writes(operation: Operation) {
    let Some(mut sweep) = Sweep::anywhere(operation).and_then(Sweep::by_steps) else { return };
    let (job, mut shortened) = (sweep.job("two writes in three are halved"), 0);
    let outcome = job.run_by_steps(&[Call::Write], |_, held| {
        let written = (sweep.random.u8(..3) > 0).then(|| held.write_half())??;
        shortened += 1;
        Some(Ok(written))
    });
    assert!(outcome.0.success() && shortened > 0, "{}", outcome.1);
    job.assert_complete();
    job.assert_boots();
    sweep.count(&outcome);
}

fn no_io_uring(operation: Operation) {
    let Some(mut sweep) = Sweep::anywhere(operation).and_then(Sweep::by_steps) else { return };
    let (job, mut was_refused) = (sweep.job("io_uring is refused"), false);
    let outcome = job.run_by_steps(&[Call::StartUring], |_, _| {
        was_refused = true;
        Some(Err(EPERM))
    });
    assert!(outcome.0.success(), "{}", outcome.1);
    let has_no_ring = matches!(operation.work, Work::ReceiveWal | Work::InPlace);
    assert!(was_refused || has_no_ring || operation.flags.contains("--io"));
    job.assert_complete();
    sweep.count(&outcome);
}
