//! A third party's part that fails or panics, at the first and the last of each kind of call, and
//! with more effort at others between them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pgbase::*;
use pgbase_testkit::effort;

use super::fixtures::*;
use super::rig::{Rig, compressed};
use super::tripwire::{Tripped, Tripwire};

/// `judge` looks at what each failed run left.
fn fail_each_call<T: Send>(
    rig: &Rig,
    name: &str,
    spawn: impl Fn(&Tripwire) -> Task<T>,
    judge: impl Fn(),
) {
    let survey = Tripwire::default();
    outcome(spawn(&survey)).unwrap();
    let mut rounds = 0;
    for (call, count) in survey.calls() {
        let mut turns: Vec<_> =
            (1..effort() * 2 - 1).map(|seed| pick(seed, count)).chain([0, count - 1]).collect();
        turns.sort_unstable();
        turns.dedup();
        for (turn, panics) in turns.into_iter().flat_map(|turn| [(turn, false), (turn, true)]) {
            if !panics && Tripwire::cannot_fail(&call) {
                continue;
            }
            rig.clear();
            println!("{name}: {call} {turn} of {count}, panics: {panics}");
            let wire = Tripwire::armed(&call, turn, panics);
            let result = catch_unwind(AssertUnwindSafe(|| outcome(spawn(&wire)).map(drop)));
            rig.assert_at_rest();
            match result {
                // The number of calls varies with how data is split.
                Ok(Ok(())) => assert!(!wire.has_tripped(), "the failure was swallowed"),
                Ok(Err(error)) => assert!(!panics && names_the_cause(&error), "{error}"),
                Err(panic) => assert!(panics && panic.is::<Tripped>(), "another panic"),
            }
            if wire.has_tripped() {
                judge();
                rounds += 1;
            }
        }
    }
    rig.clear();
    assert_no_sessions(&rig.cluster);
    println!("TALLY failing {name}: {rounds} rounds over {} kinds of call", survey.calls().len());
    assert!(rounds > 0);
}

/// Verify gives what it cannot read to its handler, as one problem among others.
fn names_the_cause(error: &Error) -> bool {
    error.to_string().contains(&Tripped.to_string())
        || error.downcast_ref::<VerifyError>().is_some()
}

pub fn sweep_backups(rig: &Rig) {
    let absent = || assert!(!rig.out.exists(), "output was left");
    let staged = |backup: Backup, wire: &Tripwire| {
        let wire = wire.clone();
        backup.stage(move |place, next| {
            let name = format!("{} stage", place.archive());
            wire.call(&name).map(|()| wire.members(name, next))
        })
    };
    let own_ends = |wire: &Tripwire| {
        let backup = Backup::new(
            wire.around("source", rig.server()),
            wire.around("target", rig.directory()),
        );
        backup.observer(wire.observer()).spawn()
    };
    fail_each_call(rig, "source, target and observer", own_ends, absent);
    let parallel =
        |wire: &Tripwire| staged(Backup::new(rig.local(), rig.directory()), wire).spawn();
    fail_each_call(rig, "stages of a local backup", parallel, absent);
    let own_store = |wire: &Tripwire| {
        Backup::new(rig.server(), compressed(wire.around("store", rig.store()))).spawn()
    };
    fail_each_call(rig, "store", own_store, absent);
}

pub fn sweep_the_rest(rig: &Rig) {
    let absent = || assert!(!rig.out.exists(), "output was left");
    let stored = |wire: &Tripwire| {
        StoredBackup::in_store(wire.around("store", DirectoryStore::new(&rig.tar)))
    };
    let verify = |wire: &Tripwire| Verify::new(stored(wire)).observer(wire.observer()).spawn();
    fail_each_call(rig, "verify", verify, absent);
    let combine = |backups: Vec<StoredBackup>, wire: &Tripwire| {
        let (combine, files) = (Combine::new(backups, &rig.out).disk(unsynced()), wire.clone());
        combine.observer(wire.observer()).on_file(move |_| files.notify("file")).spawn()
    };
    fail_each_call(rig, "restore", |wire| combine(vec![stored(wire)], wire), absent);
    fail_each_call(
        rig,
        "combine",
        |wire| combine(rig.chain.iter().map(Into::into).collect(), wire),
        absent,
    );

    let finished =
        rig.cluster.sql("SELECT pg_walfile_name(pg_logical_emit_message(true, '', 'x'))");
    let end: Lsn = rig.cluster.sql("SELECT pg_switch_wal()").parse().unwrap();
    let receive = |wire: &Tripwire| {
        let (wire, receiver) = (wire.clone(), rig.receiver().stop_after(Lsn(end.0 | 0xF_FFFF)));
        std::fs::write(rig.out.join(format!("{finished}.partial")), "").unwrap();
        let name = |event: WalEvent<'_>| {
            if let WalEvent::Segment { .. } = event { "segment" } else { "stream" }
        };
        receiver.on_wal_event(move |event| wire.notify(name(event))).spawn()
    };
    fail_each_call(rig, "receivewal", receive, || {
        assert!(!rig.out.join("pgbase_receivewal.tmp").exists())
    });
}
