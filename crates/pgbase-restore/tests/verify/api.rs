//! Observing and stopping a check.

use std::sync::mpsc;

use pgbase_core::{CancelToken, Error, Event};

use crate::support::{problems, shared};

#[test]
fn progress_ends_at_the_bytes_that_were_checked() {
    let Some(shared) = shared() else { return };
    let (sender, received) = mpsc::channel();
    let verify = shared.plain.verify().observer(move |event| {
        if let Event::Progress(progress) = event {
            sender.send(progress).unwrap();
        }
    });
    let report = verify.spawn().join().unwrap();
    let all: Vec<_> = received.try_iter().collect();
    assert!(all.iter().all(|it| it.estimated_bytes() == Some(report.checksummed_bytes())));
    let last = all.last().unwrap();
    assert_eq!((last.bytes(), last.files()), (report.checksummed_bytes(), report.files()));
}

#[test]
fn stopping_at_the_first_problem_reports_one_and_leaves_the_callers_token_alone() {
    let Some(shared) = shared() else { return };
    let copy = shared.plain.twin();
    copy.sh("touch a b c; rm marked");
    let (cancel, (sender, received)) = (CancelToken::new(), mpsc::channel());
    let verify = copy.verify().cancel_token(&cancel).stop_at_first_problem(true);
    let found = problems(verify.on_problem(move |problem| sender.send(problem.clone()).unwrap()));
    assert_eq!(found.len(), 1);
    assert_eq!(received.try_iter().collect::<Vec<_>>(), found);
    assert!(!cancel.is_cancelled());
}

#[test]
fn a_cancelled_check_gives_no_verdict() {
    let Some(shared) = shared() else { return };
    for copy in [&shared.plain, &shared.tar] {
        let cancel = CancelToken::new();
        let verify = copy.verify().cancel_token(&cancel).observer(move |_| cancel.cancel());
        assert!(matches!(verify.run(), Err(Error::Cancelled)));
    }
}
