//! The results, as Markdown.

use std::fmt;

use crate::measure::Sample;
use crate::runner::{Outcome, Series};

pub const MIB: f64 = 1024.0 * 1024.0;

#[derive(Debug, PartialEq)]
struct Spread {
    median: f64,
    least: f64,
    most: f64,
}

impl Spread {
    /// There must be a value.
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Self { median, least: values[0], most: values[last] }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2} ({:.2} to {:.2})", self.median, self.least, self.most)
    }
}

impl Series {
    fn spread(&self, figure: fn(&Sample) -> f64) -> Spread {
        Spread::of(self.samples.iter().map(figure))
    }

    /// The ratio to another series, taken within each pair of runs.
    fn over(&self, other: &Self, figure: fn(&Sample) -> f64) -> Spread {
        Spread::of(self.samples.iter().zip(&other.samples).map(|(a, b)| figure(a) / figure(b)))
    }

    fn peak_mebibytes(&self) -> f64 {
        self.spread(|sample| sample.peak_bytes).most / MIB
    }
}

pub fn print(outcomes: &[Outcome]) {
    println!("Figures are medians with their range; memory is the most that any run held.\n");
    println!(
        "| Case | Data, MiB | Speed, times the peer's | Client CPU, share of the peer's | Memory, MiB |"
    );
    println!("|---|--:|--:|--:|--:|");
    for Outcome { case, bytes, ours, peer, .. } in outcomes {
        println!(
            "| {} | {:.0} | {} | {} | {:.1} |",
            case.about,
            *bytes as f64 / MIB,
            peer.over(ours, |sample| sample.wall_seconds),
            ours.over(peer, |sample| sample.cpu_seconds),
            ours.peak_mebibytes(),
        );
    }

    println!("\n| Case | Program | Wall, s | MiB/s | Client CPU, s | Memory, MiB | Output, MiB |");
    println!("|---|---|--:|--:|--:|--:|--:|");
    for outcome in outcomes {
        print_row(outcome, "", &outcome.ours);
        print_row(outcome, "", &outcome.peer);
        outcome.limits.iter().for_each(|limit| print_row(outcome, "Limit: ", limit));
    }
}

fn print_row(outcome: &Outcome, prefix: &str, series: &Series) {
    print!("| {} | {prefix}{} ", outcome.case.name, series.label);
    if series.samples.is_empty() {
        return println!("| not measured | | | | |");
    }
    let wall = series.spread(|sample| sample.wall_seconds);
    println!(
        "| {wall} | {:.0} | {} | {:.1} | {:.0}{} |",
        outcome.bytes as f64 / MIB / wall.median,
        series.spread(|sample| sample.cpu_seconds),
        series.peak_mebibytes(),
        series.output_bytes as f64 / MIB,
        if series.verified { ", verified" } else { "" },
    );
}

#[cfg(test)]
mod tests {
    use super::Spread;

    #[test]
    fn medians_of_odd_and_even_counts() {
        let of = |values: &[f64]| Spread::of(values.iter().copied());
        assert_eq!(of(&[9.0, 1.0, 2.0]), Spread { median: 2.0, least: 1.0, most: 9.0 });
        assert_eq!(of(&[9.0, 1.0, 2.0, 4.0]).median, 3.0);
        assert_eq!(of(&[7.0]).median, 7.0);
    }
}
