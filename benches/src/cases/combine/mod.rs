//! Combining a full backup with an incremental one, from a cold cache, synced.

mod fixture;
pub mod in_place;
pub mod restore;
mod volume;

use std::process::Command;
use std::rc::Rc;

use crate::bench::Bench;
use crate::case::{Case, Contender, Plan, Role};
use crate::{Result, disk};
pub(super) use fixture::Fixture;
pub(super) use volume::Volume;

pub const XFS: Case = Case {
    name: "combine-xfs",
    about: "Combine on XFS, scattered changes, cold cache, CRC-32C, synced",
    plan: |bench| {
        let setup = Setup::new(bench, Volume::new(bench, "xfs")?, Fixture::on)?;
        let others = vec![
            setup.stock("--clone").role(Role::SecondPeer),
            setup.copy_of_full("--reflink=always"),
        ];
        setup.plan("--copy", others)
    },
};

pub const EXT4: Case = Case {
    name: "combine-ext4",
    about: "Combine on ext4, scattered changes, cold cache, CRC-32C, synced",
    plan: |bench| {
        let setup = Setup::new(bench, Volume::new(bench, "ext4")?, Fixture::on)?;
        setup.plan("--copy", vec![setup.copy_of_full("--reflink=never")])
    },
};

/// The peer clones the added relations too, so cloning is its fastest mode here.
pub const XFS_TENFOLD: Case = Case {
    name: "combine-xfs-10x",
    about: "As combine-xfs, with nine more, unchanged, reflinked copies of each large relation",
    plan: |bench| {
        let setup = Setup::new(bench, Volume::new(bench, "xfs")?, Fixture::tenfold_on)?;
        setup.plan("--clone", vec![setup.copy_of_full("--reflink=always")])
    },
};

/// A chain on a file system, which stays mounted while any contender lives.
#[derive(Clone)]
struct Setup<'a> {
    bench: &'a Bench,
    volume: Rc<Volume>,
    fixture: Fixture,
}

impl<'a> Setup<'a> {
    fn new(
        bench: &'a Bench,
        volume: Volume,
        fixture: fn(&Bench, &Volume) -> Result<Fixture>,
    ) -> Result<Self> {
        Ok(Self { bench, fixture: fixture(bench, &volume)?, volume: Rc::new(volume) })
    }

    fn plan(&self, peer_method: &str, others: Vec<Contender<'a>>) -> Result<Plan<'a>> {
        // The peer does not check its inputs either.
        let mut ours = self.bench.pgbase("combine");
        ours.arg("--no-check");
        Ok(Plan {
            bytes: disk::size(&self.fixture.full())?,
            ours: self.combiner("`pgbase combine --no-check`".into(), ours),
            peer: self.stock(peer_method),
            others,
        })
    }

    fn stock(&self, method: &str) -> Contender<'a> {
        let mut command = self.bench.postgres.command("pg_combinebackup");
        command.args([method, "--sync-method=syncfs"]);
        self.combiner(format!("`pg_combinebackup {method} --sync-method=syncfs`"), command)
    }

    fn combiner(&self, label: String, mut command: Command) -> Contender<'a> {
        let (bench, output) = (self.bench, self.volume.output());
        command.args([self.fixture.full(), self.fixture.incremental()]).arg("-o").arg(&output);
        self.cold(label, command).verify(move || Ok(bench.postgres.verify_backup(&output)?))
    }

    fn copy_of_full(&self, flag: &str) -> Contender<'a> {
        let mut command = Command::new("sh");
        command.args(["-c", &format!(r#"cp -a {flag} "$0" "$1" && sync -f "$1""#)]);
        command.args([self.fixture.full(), self.volume.output()]);
        self.cold(format!("the full backup alone, `cp -a {flag}` and `sync -f`"), command)
    }

    fn cold(&self, label: String, command: Command) -> Contender<'a> {
        let setup = self.clone();
        Contender::new(label, command).writing_to(self.volume.output()).before(move || {
            disk::settle(setup.volume.path())?;
            disk::evict(&setup.fixture.full())?;
            disk::evict(&setup.fixture.incremental())
        })
    }
}
