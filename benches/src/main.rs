//! Times `pgbase` against the stock tools, and prints Markdown tables.
//!
//! ```text
//! cargo run --release -p pgbase-benches -- [--pairs N] [--scale N] [--work-dir DIR] [CASE...]
//! ```

mod bench;
mod case;
mod cases;
mod disk;
mod measure;
mod report;
mod runner;
mod rusage;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// Times pgbase against the stock tools, in turns, and prints Markdown tables.
#[derive(Debug, Parser)]
struct Options {
    /// The cases to run [default: all]
    #[arg(value_name = "CASE", value_parser = case_names())]
    cases: Vec<String>,
    /// How many times each side runs
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,
    /// pgbench's scale; 200 is about 3 GB
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..))]
    scale: u32,
    /// Work here, and keep the loaded cluster for the next run [default: a temporary directory]
    #[arg(long, value_name = "DIR")]
    work_dir: Option<PathBuf>,
    /// Time this binary instead of building one
    #[arg(long, value_name = "FILE")]
    pgbase: Option<PathBuf>,
    /// Give pgbase one more argument, such as --io=threads; may be repeated
    #[arg(long = "pgbase-arg", value_name = "ARG", allow_hyphen_values = true)]
    pgbase_args: Vec<String>,
    /// Do not measure the limits of the disk and the server
    #[arg(long)]
    no_limits: bool,
    /// Build pgbase and load the cluster, but time nothing
    #[arg(long, requires = "work_dir")]
    prepare_only: bool,
}

fn case_names() -> PossibleValuesParser {
    cases::ALL.iter().map(|case| PossibleValue::new(case.name).help(case.about)).into()
}

fn main() -> ExitCode {
    measure::serve_as_launcher().unwrap_or_else(|| run(&Options::parse())).unwrap_or_else(|error| {
        eprintln!("pgbase-benches: {error}");
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    let bench = bench::Bench::new(options)?;
    let chosen = cases::ALL
        .iter()
        .filter(|case| options.cases.is_empty() || options.cases.iter().any(|n| n == case.name));
    let mut outcomes = Vec::new();
    for case in chosen {
        let plan = (case.plan)(&bench)?;
        if !options.prepare_only {
            outcomes.push(runner::run(case, &plan, &bench, options)?);
        }
    }
    if !outcomes.is_empty() {
        println!("{}; {} pairs.\n", bench.describe(), options.pairs);
        report::print(&outcomes);
    }
    Ok(ExitCode::SUCCESS)
}
