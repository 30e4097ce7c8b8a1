//! The WAL archive beside pgBackRest's. The scale is the number of segments in a backlog.

mod recording;
mod tool;

use std::fs;
use std::rc::Rc;

use pgbase_testkit::is_root;

use crate::Result;
use crate::bench::Bench;
use crate::bucket::Bucket;
use crate::case::{Case, Contender, Plan, Role};
use recording::Recording;
pub use tool::wrapped;
use tool::{Kind, Tool};

pub const PUSH: Case = Case {
    name: "wal-push",
    about: "Archive 20 segments in a directory, each when it is ready",
    plan: |bench| single_calls(bench, |tool| Ok(pushing(tool, false))),
};

pub const GET: Case = Case {
    name: "wal-get",
    about: "Fetch 20 segments from a directory, with no fetching ahead",
    plan: |bench| single_calls(bench, |tool| getting(tool, "fetched")),
};

pub const VERIFY: Case =
    Case { name: "wal-verify", about: "Verify 20 segments in a directory", plan: verifying };

pub const BACKLOG: Case = Case {
    name: "wal-backlog",
    about: "Archive a backlog in a bucket that is 30 ms away",
    plan: |bench| in_bucket(bench, |tool| Ok(pushing(tool, true))),
};

pub const FETCH: Case = Case {
    name: "wal-fetch",
    about: "Fetch that WAL as recovery asks for it, and replay none",
    plan: |bench| in_bucket(bench, |tool| getting(tool, "RECOVERYXLOG")),
};

pub const RECOVERY: Case = Case {
    name: "wal-recovery",
    about: "Recover a server through that WAL",
    plan: |bench| in_bucket(bench, recovering),
};

const SINGLE_CALLS: u32 = 20;
/// At the usual scale this makes 100,000.
const OLD_SEGMENTS_PER_SCALE: u32 = 500;

type Job = for<'a> fn(Rc<Tool<'a>>) -> Result<Contender<'a>>;

fn single_calls(bench: &Bench, job: Job) -> Result<Plan<'_>> {
    let recording = Recording::new(bench, bench.scale().min(SINGLE_CALLS))?;
    let tool = |kind| Tool::new(bench, &recording, kind, None);
    let (large, old_segments) = (tool(Kind::Ours)?, bench.scale() * OLD_SEGMENTS_PER_SCALE);
    large.add_old_segments(old_segments)?;
    let large = job(large)?;
    let label = format!("{}, after {old_segments} segments", large.label);
    Ok(Plan {
        bytes: recording.bytes(),
        ours: job(tool(Kind::Ours)?)?,
        peer: job(tool(Kind::Peer(None))?)?,
        others: vec![large.labelled(label).role(Role::Variant)],
    })
}

fn in_bucket(bench: &Bench, job: Job) -> Result<Plan<'_>> {
    let (bucket, recording) = (Bucket::shared()?, Recording::new(bench, bench.scale())?);
    let contender = |kind| job(Tool::new(bench, &recording, kind, Some(bucket))?);
    Ok(Plan {
        bytes: recording.bytes(),
        ours: contender(Kind::Ours)?,
        peer: contender(Kind::Peer(Some(4)))?,
        others: vec![contender(Kind::Peer(Some(8)))?.role(Role::Peer)],
    })
}

/// There is no output to judge: each side's exit status is its verdict.
fn verifying(bench: &Bench) -> Result<Plan<'_>> {
    let recording = Recording::new(bench, bench.scale().min(SINGLE_CALLS))?;
    let contender = |label, kind| -> Result<_> {
        let tool = Tool::new(bench, &recording, kind, None)?;
        tool.fill()?;
        Ok(Contender::new(label, tool.verify()).before(move || tool.recording.clear_stage()))
    };
    Ok(Plan {
        bytes: recording.bytes(),
        ours: contender("`pgbase repo verify -j 2`", Kind::Ours)?,
        peer: contender("`pgbackrest verify --process-max=2`", Kind::Peer(None))?,
        others: Vec::new(),
    })
}

fn pushing(tool: Rc<Tool<'_>>, is_behind: bool) -> Contender<'_> {
    let judge = Rc::clone(&tool);
    Contender::new(tool.label("push"), tool.push_all())
        .before(move || tool.reset().and_then(|()| tool.recording.stage_segments(is_behind)))
        .verify(move || judge.require_last())
}

fn getting<'a>(tool: Rc<Tool<'a>>, file: &str) -> Result<Contender<'a>> {
    tool.fill()?;
    let recording = Rc::clone(&tool.recording);
    Ok(Contender::new(tool.label("get"), tool.get_all(file))
        .before(move || tool.recording.clear_stage())
        .verify(move || recording.require_last(&recording.stage().join("pg_wal/last"))))
}

/// The server shuts down at the end of the last commit, and fails if it does not get there.
fn recovering(tool: Rc<Tool<'_>>) -> Result<Contender<'_>> {
    tool.fill()?;
    let (recording, get) = (&tool.recording, tool.command("get"));
    // The server's user may not be able to reach the program where it was built.
    let program = recording
        .scratch
        .join(std::path::Path::new(get.get_program()).file_name().unwrap_or_default());
    fs::copy(get.get_program(), &program)?;
    let words = [program.as_os_str()].into_iter().chain(get.get_args());
    let quoted: Vec<_> = words.map(|word| format!("'{}'", word.display())).collect();

    let mut command = wrapped("setpriv", &get);
    if is_root() {
        command.args(["--reuid=nobody", "--regid=nogroup", "--clear-groups"]);
    }
    command.arg(recording.cluster.postgres().bin_dir().join("postgres")).arg("-D");
    command.arg(recording.stage()).args(["-h", "", "-k"]).arg(recording.stage());
    command.arg(format!("--restore_command={} %f %p", quoted.join(" ")));
    command.arg(format!("--recovery_target_lsn={}", recording.end));
    command.arg("--fsync=on");
    command.args(["--recovery_target_action=shutdown", "--wal_keep_size=0"]).current_dir("/");
    Ok(Contender::new(tool.label("get"), command).before(move || tool.recording.stage_backup()))
}
