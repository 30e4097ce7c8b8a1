//! The saved samples, as Markdown tables and a chart.

mod chart;
mod tables;

use std::path::Path;

use crate::case::Case;
use crate::goals::{self, Goal};
use crate::outcome::{Outcome, Spread};
use crate::{Result, cases};

type Measured = (&'static Case, Outcome);

/// A goal, and how near it came.
struct Row {
    goal: &'static Goal,
    bytes: u64,
    value: Spread,
}

impl Row {
    fn is_met(&self) -> bool {
        self.goal.is_met_by(self.value.median)
    }

    fn unit(&self) -> Unit {
        if self.goal.measure.is_speed() { Unit::Times } else { Unit::Percent }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Seconds,
    Times,
    Percent,
}

impl Unit {
    fn number(self, value: f64) -> String {
        match self {
            Self::Seconds | Self::Times => format!("{value:.2}"),
            Self::Percent => format!("{:.1}", value * 100.0),
        }
    }

    fn sign(self) -> &'static str {
        match self {
            Self::Seconds => "",
            Self::Times => "x",
            Self::Percent => "%",
        }
    }

    fn show(self, value: f64) -> String {
        self.number(value) + self.sign()
    }

    /// Without the decimals that are zero.
    fn brief(self, value: f64) -> String {
        self.number(value).trim_end_matches('0').trim_end_matches('.').to_owned() + self.sign()
    }

    fn spread(self, Spread { median, least, most }: Spread) -> String {
        let (least, most) = (self.number(least), self.number(most));
        let range = if least == most { String::new() } else { format!(" ({least} to {most})") };
        self.show(median) + &range
    }
}

pub fn print(work_dir: &Path, chart: Option<&Path>) -> Result<()> {
    let mut measured = Vec::new();
    for case in cases::ALL {
        measured.extend(Outcome::load(case, work_dir)?.map(|outcome| (case, outcome)));
    }
    if measured.is_empty() {
        return Err(format!("{} holds no samples", work_dir.display()).into());
    }
    let (mut rows, mut missing) = (Vec::new(), Vec::new());
    for goal in goals::ALL {
        match row(goal, &measured) {
            Some(row) => rows.push(row),
            None => missing.push(goal.case),
        }
    }
    missing.dedup();

    tables::conditions(&measured);
    tables::goals(&rows, &missing);
    tables::techniques(&measured);
    tables::details(&measured);
    if let Some(path) = chart {
        std::fs::write(path, chart::draw(&rows)?)
            .map_err(|error| format!("{}: {error}", path.display()))?;
    }
    Ok(())
}

fn row(goal: &'static Goal, measured: &[Measured]) -> Option<Row> {
    let (_, outcome) = measured.iter().find(|(case, _)| case.name == goal.case)?;
    Some(Row { goal, bytes: outcome.bytes, value: goal.measure.read(outcome)? })
}
