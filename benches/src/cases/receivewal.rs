//! Commits that each wait for the receiver, as their synchronous standby, to sync them.

use std::process::Command;
use std::rc::Rc;

use crate::Result;
use crate::bench::Bench;
use crate::case::{Case, Contender, Plan};

pub const CASE: Case = Case {
    name: "receivewal-sync",
    about: "4,000 commits of 1,000 bytes in a row, each synced by the receiver",
    plan,
};

const COMMITS: u64 = 4000;
const COMMIT_BYTES: u64 = 1000;

/// Runs the receiver that its arguments name for as long as the commits take. Without a receiver
/// they would wait for ever, hence the limit.
const SCRIPT: &str = r#"
    mkdir "$OUTPUT" || exit
    "$@" --synchronous --no-loop -D "$OUTPUT" & receiver=$!
    timeout 300 "$PSQL" -Xqc "$COMMITS" postgres; status=$?
    kill $receiver; wait $receiver && exit $status
"#;

/// The server does not sync, so the time is the receiver's. The commits' return is the check.
fn plan(bench: &Bench) -> Result<Plan<'_>> {
    let cluster =
        Rc::new(bench.postgres.cluster().setting("synchronous_standby_names", "*").start());
    let commits = format!(
        "DO $$ BEGIN FOR n IN 1..{COMMITS} LOOP \
         PERFORM pg_logical_emit_message(true, '', repeat('x', {COMMIT_BYTES})); COMMIT; \
         END LOOP; END $$"
    );
    let contender = |label: &str, receiver: Command| {
        let mut command = cluster.command("/bin/sh");
        command.args(["-c", SCRIPT, "sh"]).arg(receiver.get_program()).args(receiver.get_args());
        command.env("PSQL", bench.postgres.bin_dir().join("psql"));
        command.env("OUTPUT", bench.output()).env("COMMITS", &commits);
        // Each run begins a segment, so it has no older WAL to fetch.
        let cluster = Rc::clone(&cluster);
        Contender::new(format!("`{label} --synchronous`"), command).before(move || {
            cluster.try_sql("SELECT pg_switch_wal()")?;
            Ok(())
        })
    };
    Ok(Plan {
        bytes: COMMITS * COMMIT_BYTES,
        ours: contender("pgbase receivewal", bench.pgbase("receivewal")),
        peer: contender("pg_receivewal", bench.postgres.command("pg_receivewal")),
        others: Vec::new(),
    })
}
