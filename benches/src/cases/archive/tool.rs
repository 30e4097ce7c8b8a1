//! One tool with one archive.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;

use pgbase_testkit::{RunCommand, S3Prefix, Scratch, clean_command};

use super::recording::{FIRST_LOG, Recording};
use crate::bench::Bench;
use crate::bucket::{self, Bucket};
use crate::pgbackrest::PgBackRest;
use crate::{Result, disk};

/// Asks for each segment in turn, as a server's archiver does.
const PUSH: &str = r#"
    for name in $SEGMENTS; do
        "$@" pg_wal/$name || exit
        status=pg_wal/archive_status/$name
        if [ -e $status.ready ]; then mv $status.ready $status.done; fi
    done
"#;
/// Asks for each in turn, as recovery does. Only with its name for the file is WAL fetched ahead.
/// A rename over the last one would make ext4 write the file out.
const GET: &str = r#"
    for name in $SEGMENTS; do
        "$@" $name pg_wal/$FILE && rm -f pg_wal/last && mv pg_wal/$FILE pg_wal/last || exit
    done
"#;

#[derive(Clone, Copy)]
pub enum Kind {
    Ours,
    /// pgBackRest, asynchronous with this many processes if any are given.
    Peer(Option<u32>),
}

enum Place {
    Directory(PathBuf),
    Bucket(&'static Bucket, S3Prefix<'static>),
}

/// Both tools compress with zstd at level 3, and neither encrypts.
pub struct Tool<'a> {
    bench: &'a Bench,
    pub recording: Rc<Recording>,
    kind: Kind,
    place: Place,
    peer: PgBackRest,
    _scratch: Scratch,
}

impl<'a> Tool<'a> {
    pub fn new(
        bench: &'a Bench,
        recording: &Rc<Recording>,
        kind: Kind,
        bucket: Option<&'static Bucket>,
    ) -> Result<Rc<Self>> {
        let (scratch, peer) =
            (Scratch::inside(bench.work_dir()), PgBackRest::new(&recording.cluster)?);
        let place = match bucket {
            Some(bucket) => Place::Bucket(bucket, bucket.prefix()),
            None => Place::Directory(scratch.join("repository")),
        };
        let peer = match &place {
            Place::Bucket(bucket, prefix) => peer.in_bucket(bucket, prefix),
            Place::Directory(path) => peer.in_directory(path),
        };
        let recording = Rc::clone(recording);
        Ok(Rc::new(Self { bench, recording, kind, place, peer, _scratch: scratch }))
    }

    pub fn label(&self, verb: &str) -> String {
        match self.kind {
            Kind::Ours => format!("`pgbase repo wal-{verb}`"),
            Kind::Peer(None) => format!("`pgbackrest archive-{verb}`"),
            Kind::Peer(Some(processes)) => {
                format!("`pgbackrest archive-{verb} --archive-async --process-max={processes}`")
            }
        }
    }

    fn ours(&self, subcommand: &str) -> Command {
        let mut command = self.bench.pgbase("repo");
        command.args([subcommand, "--repo"]);
        match &self.place {
            Place::Directory(path) => command.arg(path),
            Place::Bucket(bucket, prefix) => {
                bucket.admit(&mut command);
                command.arg(prefix.url())
            }
        };
        command
    }

    /// The command that pushes or gets one file on the stage, without that file's name.
    pub fn command(&self, verb: &str) -> Command {
        let Kind::Peer(processes) = self.kind else { return self.ours(&format!("wal-{verb}")) };
        let stage = self.recording.stage();
        let mut peer = self.peer.clone().with("pg1-path", &stage).with("compress-type", "zst");
        if let Some(processes) = processes {
            peer = peer
                .with("archive-async", "y")
                .with("process-max", processes.to_string())
                .with("archive-get-queue-max", "256MiB")
                .with("spool-path", stage.join("spool"))
                .with("lock-path", stage.join("locks"));
        }
        peer.command(&format!("archive-{verb}"))
    }

    /// With two jobs.
    pub fn verify(&self) -> Command {
        if let Kind::Peer(_) = self.kind {
            return self.peer.clone().with("process-max", "2").command("verify");
        }
        let mut command = self.ours("verify");
        command.args(["-j", "2"]);
        command
    }

    fn each_segment(&self, script: &str, inner: Command) -> Command {
        let mut command = wrapped("/bin/sh", &inner);
        command.args(["-c", script, "sh"]).arg(inner.get_program()).args(inner.get_args());
        command.env("SEGMENTS", self.recording.segments.join(" "));
        command.current_dir(self.recording.stage());
        command
    }

    pub fn push_all(&self) -> Command {
        self.each_segment(PUSH, self.command("push"))
    }

    /// Leaves the last segment in `pg_wal/last`.
    pub fn get_all(&self, file: &str) -> Command {
        let mut command = self.each_segment(GET, self.command("get"));
        command.env("FILE", file);
        command
    }

    /// Leaves a repository without any of the recording's segments.
    pub fn reset(&self) -> Result<()> {
        match (&self.place, self.kind) {
            (Place::Bucket(_, prefix), Kind::Ours) => bucket::empty(prefix),
            // SeaweedFS goes on listing an emptied directory, in which no new stanza may be made.
            (Place::Bucket(_, prefix), Kind::Peer(_)) => {
                bucket::remove(prefix, |name| !name.contains(".info"));
            }
            (Place::Directory(path), Kind::Peer(_)) => disk::remove(path)?,
            // What `add_old_segments` made stays.
            (Place::Directory(path), Kind::Ours) => {
                let directories = self.recording.segments.iter().map(|name| &name[..16]);
                directories
                    .map(|it| path.join("wal").join(it))
                    .try_for_each(|it| disk::remove(&it))?;
            }
        }
        let mut init = match self.kind {
            Kind::Ours => self.ours("init"),
            Kind::Peer(_) => self.peer.command("stanza-create"),
        };
        Ok(init.try_run().map(drop)?)
    }

    pub fn fill(&self) -> Result<()> {
        self.reset()?;
        self.recording.stage_segments(matches!(self.place, Place::Bucket(..)))?;
        Ok(self.push_all().try_run().map(drop)?)
    }

    /// Makes our directory list `count` more segments, which are empty and never read.
    pub fn add_old_segments(&self, count: u32) -> Result<()> {
        let Place::Directory(path) = &self.place else { return Err("not a directory".into()) };
        self.fill()?;
        for number in (0..FIRST_LOG * 256).rev().take(count as usize) {
            let (log, low) = (number / 256, number % 256);
            let directory = path.join(format!("wal/00000001{log:08X}"));
            if !directory.exists() {
                fs::create_dir(&directory)?;
                fs::write(path.join(format!("wal/index/00000001/{log:08X}")), "")?;
            }
            fs::write(directory.join(format!("00000001{log:08X}{low:08X}.zst")), "")?;
        }
        Ok(())
    }

    /// Fails unless the archive gives the last segment back.
    pub fn require_last(&self) -> Result<()> {
        let (stage, last) = (self.recording.stage(), self.recording.segments.last());
        let mut get = self.command("get");
        if let Kind::Peer(_) = self.kind {
            get.arg("--no-archive-async");
        }
        get.args(last).arg("pg_wal/last").current_dir(&stage).try_run()?;
        self.recording.require_last(&stage.join("pg_wal/last"))
    }
}

impl Drop for Tool<'_> {
    fn drop(&mut self) {
        if let Place::Bucket(_, prefix) = &self.place {
            bucket::empty(prefix);
        }
    }
}

/// A command that runs `program` in the environment of `inner`.
pub fn wrapped(program: &str, inner: &Command) -> Command {
    let mut command = clean_command(program);
    command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}
