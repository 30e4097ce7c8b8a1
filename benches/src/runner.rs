//! Runs one case: the two sides in turns, so that drift in the machine hits both.

use crate::bench::Bench;
use crate::case::{Case, Contender, Plan};
use crate::measure::{Sample, measure};
use crate::{Options, Result, disk};

/// All the runs of one contender.
pub struct Series {
    pub label: String,
    pub samples: Vec<Sample>,
    pub output_bytes: u64,
    pub verified: bool,
}

pub struct Outcome {
    pub case: &'static Case,
    pub bytes: u64,
    pub ours: Series,
    pub peer: Series,
    /// A limit that could not be measured has no samples.
    pub limits: Vec<Series>,
}

pub fn run(case: &'static Case, plan: &Plan, bench: &Bench, options: &Options) -> Result<Outcome> {
    let limits = if options.no_limits { &[] } else { &plan.limits[..] };
    let mut outcome = Outcome {
        case,
        bytes: plan.bytes,
        ours: Series::new(&plan.ours),
        peer: Series::new(&plan.peer),
        limits: limits.iter().map(Series::new).collect(),
    };
    for pair in 1..=options.pairs {
        eprintln!("{}, pair {pair} of {}", case.name, options.pairs);
        outcome.ours.add_run(&plan.ours, bench)?;
        outcome.peer.add_run(&plan.peer, bench)?;
        // Limits are context, and every other round is enough for that.
        for (limit, series) in limits.iter().zip(&mut outcome.limits).filter(|_| pair % 2 == 1) {
            if let Err(error) = series.add_run(limit, bench) {
                eprintln!("warning: could not measure {}: {error}", limit.label);
            }
        }
    }
    disk::remove(&bench.output())?;
    Ok(outcome)
}

impl Series {
    fn new(contender: &Contender) -> Self {
        let (label, verified) = (contender.label.clone(), contender.verify.is_some());
        Self { label, samples: Vec::new(), output_bytes: 0, verified }
    }

    fn add_run(&mut self, contender: &Contender, bench: &Bench) -> Result<()> {
        let output = contender.output.clone().unwrap_or_else(|| bench.output());
        disk::remove(&output)?;
        if let Some(before) = &contender.before {
            before()?;
        }
        disk::settle(bench.work_dir())?;

        let sample = measure(&contender.command)?;
        eprintln!(
            "  {:6.2} s, {:6.2} s of CPU, {:5.1} MiB  {}",
            sample.wall_seconds,
            sample.cpu_seconds,
            sample.peak_bytes / crate::report::MIB,
            self.label,
        );

        if let Some(verify) = &contender.verify {
            verify().map_err(|error| format!("the output of {} is bad: {error}", self.label))?;
        }
        self.output_bytes = disk::size(&output)?;
        self.samples.push(sample);
        Ok(())
    }
}
