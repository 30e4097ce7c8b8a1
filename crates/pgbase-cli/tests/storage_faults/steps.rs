//! Runs a job step by step, and picks the steps at which to strike.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use pgbase_testkit::{effort, skip};

use crate::calls::{self, Call, Held, Step};
use crate::job::{Job, Outcome};
use crate::program::{Launch, Running};
use crate::seccomp::Listener;
use crate::sweep::Sweep;

const TIMEOUT: Duration = Duration::from_secs(120);

/// The result of a call: a value or an error number, or `None` to let it happen.
pub type Answer = Option<Result<usize, i32>>;

/// A step as it can be found again in another run, whose threads and WAL differ.
#[derive(Clone, Debug, PartialEq)]
pub struct Moment {
    pub call: Call,
    /// See [`Job::sort_of`].
    pub sort: String,
    /// How many such steps come first.
    after: usize,
}

/// Runs `command`, and asks `decide` before each of `calls` that is wanted.
pub fn run_by_steps(
    mut command: Command,
    calls: &[Call],
    is_wanted: impl Fn(&Step) -> bool,
    mut decide: impl FnMut(Step, Held<'_>) -> Answer,
) -> Outcome {
    let began = Instant::now();
    let (sender, receiver) = mpsc::channel();
    let numbers = calls::numbers(calls);
    // The filter cannot be taken back, so a thread is spent on passing it to the child.
    let mut launcher = Some(std::thread::spawn(move || {
        sender.send(Listener::install(&numbers).unwrap()).unwrap();
        command.launch()
    }));
    let (listener, mut running) = (receiver.recv().unwrap(), None::<Running>);
    loop {
        assert!(began.elapsed() < TIMEOUT, "the run hangs");
        if let Some(launcher) = launcher.take_if(|it| it.is_finished()) {
            running = Some(launcher.join().unwrap());
        }
        if let Some(held) = listener.next() {
            let is_launcher = Path::new(&format!("/proc/self/task/{}", held.pid)).exists();
            let step = Held(&held)
                .step()
                .filter(|step| !is_launcher && calls.contains(&step.call) && is_wanted(step));
            listener.answer(&held, step.and_then(|step| decide(step, Held(&held))));
        } else if running.as_mut().is_some_and(Running::has_exited) {
            return running.unwrap().finish();
        }
    }
}

/// Whether this process may run another by steps, or else [`skip`]s.
pub fn can_hold_calls() -> bool {
    let installed = std::thread::spawn(|| Listener::install(&[]).map(drop)).join().unwrap();
    installed.map_err(|why| skip(format_args!("cannot hold system calls: {why}"))).is_ok()
}

impl Job {
    /// Runs the job, and asks `decide` before each of `calls` that is about the job's own files or its
    /// inputs. Other threads wait at their next such call meanwhile.
    pub fn run_by_steps(
        &self,
        calls: &[Call],
        decide: impl FnMut(Step, Held<'_>) -> Answer,
    ) -> Outcome {
        run_by_steps(self.command(""), calls, |step| self.sort_of(step).is_some(), decide)
    }

    /// Runs the job with `strike` deciding one step. Gives that too, unless this run had none such.
    pub fn strike_at(
        &self,
        moment: &Moment,
        mut strike: impl FnMut(Held<'_>) -> Answer,
    ) -> (Outcome, Option<Step>) {
        let (mut seen, mut struck) = (0, None);
        let outcome = self.run_by_steps(&[moment.call], |step, held| {
            self.sort_of(&step).filter(|sort| *sort == moment.sort)?;
            seen += 1;
            (seen == moment.after + 1).then(|| struck = Some(step))?;
            strike(held)
        });
        (outcome, struck)
    }

    /// The step's path without what differs between runs, or between files of one purpose.
    fn sort_of(&self, step: &Step) -> Option<String> {
        if step.path.as_os_str().is_empty() {
            return Some(String::new());
        }
        let (inputs, source) = (self.fixture.backup(""), self.fixture.source.data_dir().parent()?);
        let places = [("", self.home.path()), ("inputs", &inputs), ("source", source)];
        let (place, path) =
            places.iter().find_map(|(name, it)| Some((name, step.path.strip_prefix(it).ok()?)))?;
        let is_number = |c: char| matches!(c, '0'..='9' | 'A'..='F');
        Some(format!("{place}/{}", path.to_str()?.replace(is_number, "")))
    }
}

impl Sweep {
    /// As [`anywhere`](Self::anywhere), for a test that runs by steps.
    pub fn by_steps(self) -> Option<Self> {
        can_hold_calls().then_some(self)
    }

    /// Watches a sound run, and gives its last `last` steps and then `random` others for each unit of
    /// effort. Those go round the calls, and round the sorts of files within each, so that the one
    /// control file is as likely to be hit as all the tables together.
    pub fn moments(&mut self, calls: &[Call], last: usize, random: usize) -> Vec<Moment> {
        let (job, mut all) = (self.job("watching"), Vec::new());
        let mut sorts: BTreeMap<Call, BTreeMap<String, Vec<Moment>>> = BTreeMap::new();
        let (status, said) = job.run_by_steps(calls, |step, _| {
            let (call, sort) = (step.call, job.sort_of(&step)?);
            let alike = sorts.entry(call).or_default().entry(sort.clone()).or_default();
            alike.push(Moment { call, sort, after: alike.len() });
            all.extend(alike.last().cloned());
            None
        });
        assert!(status.success(), "{said}");

        let mut chosen = all.split_off(all.len().saturating_sub(last));
        let sorts = sorts.into_values().map(|sorts| sorts.into_values().collect()).collect();
        let by_call = Vec::into_iter(sorts).map(|sorts| self.deal(sorts, true)).collect();
        let others = self.deal(by_call, false).into_iter().filter(|it| !chosen.contains(it));
        chosen.extend(others.take(random * effort()).collect::<Vec<_>>());
        chosen
    }

    /// Takes one from each pile in turn, until none is left.
    fn deal(&mut self, mut piles: Vec<Vec<Moment>>, shuffles_each: bool) -> Vec<Moment> {
        self.random.shuffle(&mut piles);
        piles.iter_mut().filter(|_| shuffles_each).for_each(|pile| self.random.shuffle(pile));
        let turns = 0..piles.iter().map(Vec::len).max().unwrap_or(0);
        turns
            .flat_map(|turn| piles.iter().filter_map(move |pile| pile.get(turn).cloned()))
            .collect()
    }
}
