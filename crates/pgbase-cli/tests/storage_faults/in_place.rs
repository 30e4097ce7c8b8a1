//! What an in-place combine must notice before it touches the full backup, and what it creates.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use pgbase_testkit::{RunCommand, give_to_server, is_root, skip};

use crate::calls::{Call, Step};
use crate::fixture::fingerprint;
use crate::operation::IN_PLACE;
use crate::program::assert_names;
use crate::sweep::Sweep;

fn is_incoming_segment(step: &Step) -> bool {
    step.path.parent().is_some_and(|it| it.ends_with("incremental/pg_wal"))
        && step.path.file_name().is_some_and(|name| name.len() == 24)
}

#[test]
fn a_server_that_starts_during_the_checks_keeps_its_control_file() {
    let Some(sweep) = Sweep::anywhere(IN_PLACE).and_then(Sweep::by_steps) else { return };
    let (job, mut with_server) = (sweep.job("a server starts"), None);
    let (status, said) = job.run_by_steps(&[Call::Open], |step, _| {
        if is_incoming_segment(&step) && with_server.is_none() {
            // A real one would go on to change files, and the checks might notice that instead.
            fs::write(job.output.join("postmaster.pid"), "1\n").unwrap();
            with_server = Some(fingerprint(job.home.path()));
        }
        None
    });
    assert!(!status.success());
    assert_names(&said, &["a server has run"]);
    assert!(with_server == Some(fingerprint(job.home.path())), "something was written");
}

#[test]
fn wal_that_cannot_be_read_for_its_check_is_refused() {
    let Some(sweep) = Sweep::anywhere(IN_PLACE).and_then(Sweep::by_steps) else { return };
    for call in [Call::Open, Call::Read] {
        let (job, mut has_failed) = (sweep.job(call), false);
        let before = fingerprint(job.home.path());
        let (status, said) = job.run_by_steps(&[call], |step, _| {
            let fails = is_incoming_segment(&step) && !std::mem::replace(&mut has_failed, true);
            fails.then_some(Err(libc::EIO))
        });
        assert!(!status.success());
        assert_names(&said, &["pg_wal", "(os error 5)"]);
        assert!(before == fingerprint(job.home.path()), "something was written");
    }
}

#[test]
fn a_file_that_cannot_be_inspected_is_not_taken_for_absent() {
    let Some(sweep) = Sweep::anywhere(IN_PLACE).and_then(Sweep::by_steps) else { return };
    for name in ["postmaster.pid", "output/pg_tblspc", "tablespace_map", "new/parents/1"] {
        let job = sweep.job(name);
        let before = fingerprint(job.home.path());
        let (status, said) = job.run_by_steps(&[Call::Inspect], |step, _| {
            step.path.ends_with(name).then_some(Err(libc::EIO))
        });
        assert!(!status.success());
        assert_names(&said, &[name, "(os error 5)"]);
        assert!(before == fingerprint(job.home.path()), "something was written");
    }
}

#[test]
fn all_that_root_creates_belongs_to_the_backups_owner() {
    if !is_root() {
        return skip("only root can give files away");
    }
    let Some(sweep) = Sweep::anywhere(IN_PLACE) else { return };
    let job = sweep.job("another owner");
    give_to_server(&job.home);
    assert!(job.run("").0.success());
    assert!(job.home.join("new/parents/1").is_dir());
    let owner = job.output.metadata().unwrap().uid().to_string();
    assert_eq!(Command::new("find").arg(job.home.path()).args(["!", "-uid", &owner]).run(), "");
}
