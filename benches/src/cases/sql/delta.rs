//! Catching up a copy in which one page in a hundred differs, over a slow link.

use std::cell::Cell;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::rc::Rc;

use pgbase_testkit::{Dice, RunCommand, Scratch, clean_command, wait_until};

use super::{STOCK_PLAIN, through};
use crate::bench::Bench;
use crate::case::{Case, Contender, Plan};
use crate::cases::backup::{Source, verify_plain};
use crate::link::{Link, Shape};
use crate::{Result, disk};

pub const CASE: Case = Case {
    name: "delta",
    about: "1% of pages changed at random, over 100 MB/s, both sides cached",
    plan,
};

const PAGE: usize = 8192;

fn plan(bench: &Bench) -> Result<Plan<'_>> {
    let source = Source::shared(bench)?;
    let shape = Shape { total_rate: Some(100_000_000), ..Shape::default() };
    let link = Rc::new(Link::start(source.cluster.port(), shape)?);
    let copy = Rc::new(StaleCopy { home: Scratch::inside(bench.work_dir()), round: Cell::new(0) });
    source.ours("-D").command.arg(copy.path()).try_run()?;

    let mut ours = source.ours("--delta -j 4 -D").labelled("`pgbase backup --delta -j 4`");
    ours.command.arg(copy.path());
    let (path, counter) = (copy.path(), Rc::clone(&link));
    let ours = copy
        .before(through(&link, ours))
        .transferred(move || Ok(counter.take_bytes()))
        .verify(move || Ok(bench.postgres.verify_backup(&path)?));
    let rsync = rsync(&source, &copy, shape);
    let rsync = rsync.inspect_err(|error| eprintln!("warning: no figure for rsync: {error}"));
    Ok(Plan {
        bytes: source.bytes()?,
        ours,
        peer: through(&link, source.stock(STOCK_PLAIN)).verify(|| verify_plain(bench)),
        others: rsync.into_iter().collect(),
    })
}

/// Changing the copy's pages costs the same transfer as changing the source's, and leaves the
/// source as the other cases expect it.
struct StaleCopy {
    home: Scratch,
    round: Cell<u64>,
}

impl StaleCopy {
    fn path(&self) -> std::path::PathBuf {
        self.home.join("copy")
    }

    fn before<'a>(self: &Rc<Self>, contender: Contender<'a>) -> Contender<'a> {
        let copy = Rc::clone(self);
        contender.also_before(move || {
            let mut dice = Dice::new(copy.round.replace(copy.round.get() + 1));
            change_pages(&copy.path().join("base"), &mut dice)?;
            disk::warm(&copy.path())
        })
    }
}

fn change_pages(path: &Path, dice: &mut Dice) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| change_pages(&entry?.path(), dice));
    }
    let file = File::options().write(true).open(path)?;
    for page in (0..file.metadata()?.len() / PAGE as u64).filter(|_| dice.chance(1)) {
        file.write_all_at(&[0xa5; PAGE], page * PAGE as u64)?;
    }
    Ok(())
}

/// `rsync -c` from a daemon beside the server. It copies no WAL, and so makes no backup.
fn rsync<'a>(source: &Source<'a>, copy: &Rc<StaleCopy>, shape: Shape) -> Result<Contender<'a>> {
    let daemon = Daemon::start(source.cluster.data_dir(), &copy.home.join("rsyncd.conf"))?;
    let link = Link::start(daemon.port, shape)?;
    let mut command = clean_command("sh");
    command.args(["-c", r#"rsync -rc --inplace --exclude=/pg_wal --exclude='/postmaster.*' "$0" "$1" && sync -f "$1""#]);
    command.arg(format!("rsync://127.0.0.1:{}/data/", link.port)).arg(copy.path());
    let contender = source.warmed("`rsync -rc --inplace`, then `sync -f`", command);
    Ok(copy.before(contender).transferred(move || {
        let _runs_as_long_as_the_contender = &daemon;
        Ok(link.take_bytes())
    }))
}

struct Daemon {
    process: Child,
    port: u16,
}

impl Daemon {
    fn start(data_dir: &Path, configuration: &Path) -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        // Started by root, it serves as nobody, who owns the cluster then.
        let module = format!("use chroot = no\n[data]\npath = {}\n", data_dir.display());
        fs::write(configuration, module)?;
        let mut command = clean_command("rsync");
        command.args(["--daemon", "--no-detach", "--address=127.0.0.1", "--log-file=/dev/null"]);
        command.arg(format!("--port={port}")).arg("--config").arg(configuration);
        let daemon = Self { process: command.stdin(Stdio::null()).spawn()?, port };
        wait_until("rsync listens", || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok());
        Ok(daemon)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _has_ended_anyway = self.process.kill().and_then(|()| self.process.wait());
    }
}
