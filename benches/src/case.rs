//! What a case is made of. The cases themselves are in [`crate::cases`].

use std::path::PathBuf;
use std::process::Command;

use crate::Result;
use crate::bench::Bench;

pub struct Case {
    pub name: &'static str,
    pub about: &'static str,
    /// Makes the inputs, untimed, and says what to run.
    pub plan: for<'a> fn(&'a Bench) -> Result<Plan<'a>>,
}

pub struct Plan<'a> {
    /// The size of the work, from which rates are computed.
    pub bytes: u64,
    pub ours: Contender<'a>,
    /// The stock way to do the same work, with its best flags.
    pub peer: Contender<'a>,
    /// Programs that do one part of the work and nothing else, and so bound both sides.
    pub limits: Vec<Contender<'a>>,
}

type Step<'a> = Box<dyn Fn() -> Result<()> + 'a>;

/// A command to time. What it writes goes to [`Bench::output`], which is absent at its start.
/// Its standard output is discarded.
pub struct Contender<'a> {
    pub label: String,
    pub command: Command,
    /// Where it writes instead, if that is on another file system.
    pub output: Option<PathBuf>,
    /// Untimed, just before each run: warms or empties caches.
    pub before: Option<Step<'a>>,
    /// Untimed, after each run: judges the output.
    pub verify: Option<Step<'a>>,
}

impl<'a> Contender<'a> {
    pub fn new(label: impl Into<String>, command: Command) -> Self {
        Self { label: label.into(), command, output: None, before: None, verify: None }
    }

    pub fn writing_to(mut self, output: PathBuf) -> Self {
        self.output = Some(output);
        self
    }

    pub fn before(mut self, step: impl Fn() -> Result<()> + 'a) -> Self {
        self.before = Some(Box::new(step));
        self
    }

    pub fn verify(mut self, step: impl Fn() -> Result<()> + 'a) -> Self {
        self.verify = Some(Box::new(step));
        self
    }
}
