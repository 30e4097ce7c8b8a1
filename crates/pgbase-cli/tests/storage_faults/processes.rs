//! A process that is killed, short of resources, or not alone.

use pgbase_testkit::{effort, is_root, require_program};
use rustix::process::{Signal, kill_process};

use crate::calls::{CHANGES, Call};
use crate::job::Outcome;
use crate::operation::{Operation, Work};
use crate::program::{Launch, assert_names};
use crate::sweep::Sweep;

for_each_operation!(a_kill, a_second_run, few_descriptors, a_file_size_limit, no_locked_memory);

fn a_kill(operation: Operation) {
    let Some(mut sweep) = Sweep::anywhere(operation).and_then(Sweep::by_steps) else { return };
    let mut moments = sweep.moments(CHANGES, 0, 3);
    // The renames are where a run turns into a backup.
    moments.extend(sweep.moments(&[Call::Rename], 4, 0));
    for moment in moments {
        let job = sweep.job(&moment);
        let (outcome, _) = job.strike_at(&moment, |held| {
            kill_process(held.process(), Signal::KILL).unwrap();
            None
        });
        job.judge_remains(&outcome);
        sweep.count(&outcome);
    }
    assert!(sweep.failures() > 0);
}

/// A whole second run happens while the first is held at a step; and two are started at once.
fn a_second_run(operation: Operation) {
    let Some(mut sweep) = Sweep::anywhere(operation).and_then(Sweep::by_steps) else { return };
    let mut moments = sweep.moments(CHANGES, 0, 2);
    moments.extend(sweep.moments(&[Call::Remove], 1, 0));
    // `extract` may add to a directory, so what stops it is the first thing that is in its way.
    let refusal = match operation.work {
        Work::Extract => "another|not empty|exists",
        _ => "another|not empty",
    };
    for moment in moments.iter().map(Some).chain((0..effort()).map(|_| None)) {
        let (job, mut outcomes) = (sweep.job(moment), Vec::<Outcome>::new());
        if let Some(moment) = moment {
            let (first, _) = job.strike_at(moment, |_| {
                outcomes.push(job.run(""));
                None
            });
            // That would have the user remove a live run's files.
            assert!(outcomes.iter().all(|(_, said)| !said.contains("remove the")), "{outcomes:?}");
            outcomes.push(first);
        } else {
            outcomes.extend([(); 2].map(|()| job.command("").launch()).map(|mut it| it.finish()));
        }
        let (winners, losers): (Vec<_>, Vec<_>) = outcomes.iter().partition(|it| it.0.success());
        assert!(winners.len() == 1 || (winners.len() == 2 && operation.resumes()), "{outcomes:?}");
        for (_, said) in losers {
            assert_names(said, &[refusal, job.output.to_str().unwrap()]);
        }
        job.assert_complete();
        outcomes.iter().for_each(|outcome| sweep.count(outcome));
    }
}

fn limited(operation: Operation) -> Option<Sweep> {
    require_program("prlimit", "util-linux").and_then(|_| Sweep::anywhere(operation))
}

fn few_descriptors(operation: Operation) {
    const ENOUGH: usize = 64;
    let Some(mut sweep) = limited(operation) else { return };
    // With fewer than four, the program cannot be loaded.
    let mut limits: Vec<_> = (4..ENOUGH).collect();
    sweep.random.shuffle(&mut limits);
    limits.truncate(3 * effort());
    for limit in limits.into_iter().chain([ENOUGH]) {
        let job = sweep.job(limit);
        let outcome = job.run(&format!("prlimit --nofile={limit}"));
        assert!(outcome.0.success() || limit < ENOUGH, "{}", outcome.1);
        job.judge(&outcome, "too many open files");
        sweep.count(&outcome);
    }
}

/// The kernel cuts the write that reaches the limit short, and answers the next with a signal.
fn a_file_size_limit(operation: Operation) {
    let Some(mut sweep) = limited(operation) else { return };
    for _ in 0..effort() {
        // The limit holds for the file of its messages too.
        let limit = sweep.random.usize(4096..900_000);
        let job = sweep.job(limit);
        let outcome = job.run(&format!("prlimit --core=0 --fsize={limit}"));
        assert!(!outcome.0.success());
        job.judge(&outcome, "file too large");
        sweep.count(&outcome);
    }
}

fn no_locked_memory(operation: Operation) {
    let Some(mut sweep) = limited(operation) else { return };
    let unprivileged = if is_root() { "setpriv --bounding-set=-ipc_lock" } else { "" };
    // Too little for io_uring's queues, and then the least that systems allow by default.
    for limit in [0, 64 << 10].into_iter().take(effort()) {
        let job = sweep.job(limit);
        let outcome = job.run(&format!("{unprivileged} prlimit --memlock={limit}"));
        assert!(outcome.0.success(), "{}", outcome.1);
        job.assert_complete();
        sweep.count(&outcome);
    }
}
