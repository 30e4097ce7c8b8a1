//! The Markdown.

use std::collections::BTreeMap;

use super::Unit::{Percent, Seconds, Times};
use super::{Measured, Row};
use crate::outcome::{CACHED_SHARE, CPU, MIB, OUTPUT, Outcome, Series, WALL};

/// Samples may come from several runs, so this says which cases differ.
pub fn conditions(measured: &[Measured]) {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (case, outcome) in measured {
        let rounds = outcome.ours().samples.len();
        groups.entry((&outcome.conditions, rounds)).or_default().push(case.name);
    }
    for ((conditions, rounds), names) in &groups {
        let cases = if groups.len() > 1 { names.join(", ") + ": " } else { String::new() };
        println!("{cases}{conditions}; rounds: {rounds}.\n");
    }
    println!("Figures are medians with their range. Ratios are taken within each round.");
}

pub fn goals(rows: &[Row], missing: &[&str]) {
    if rows.is_empty() {
        return;
    }
    println!("\n| Case | MiB | Against | Goal | Measured | |\n|---|--:|---|---|--:|---|");
    for row @ Row { goal, bytes, value } in rows {
        println!(
            "| {} | {:.0} | {} | {} {} {} | {} | {} |",
            goal.title,
            *bytes as f64 / MIB,
            goal.against,
            goal.measure.noun(),
            if goal.measure.is_speed() { "≥" } else { "≤" },
            row.unit().brief(goal.target),
            row.unit().spread(*value),
            if row.is_met() { "met" } else { "**short**" },
        );
    }
    if !missing.is_empty() {
        println!("\nNot measured: {}.", missing.join(", "));
    }
}

pub fn techniques(measured: &[Measured]) {
    for (case, outcome) in measured.iter().filter(|(case, _)| case.is_technique()) {
        println!(
            "\n| {}, {:.0} MiB | Wall, s | Times the default's | Client CPU, s | Times the default's |",
            case.about,
            outcome.bytes as f64 / MIB,
        );
        println!("|---|--:|--:|--:|--:|");
        for series in &outcome.series {
            println!("| {} | {} |", series.label, times(series, outcome));
        }
    }
}

pub fn details(measured: &[Measured]) {
    println!(
        "\n| Program | Wall, s | Times ours | Client CPU, s | Times ours | MiB/s | Peak memory, MiB \
         | Output, MiB | Left in cache |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    for (case, outcome) in measured {
        println!("| **`{}`: {}** | | | | | | | | |", case.name, case.about);
        for series in &outcome.series {
            let transferred = outcome.transferred_share(series);
            println!(
                "| {}{} | {} | {:.0} | {:.1} | {:.0}{} | {} |",
                series.label,
                transferred
                    .map(|it| format!(", {} transferred", Percent.show(it.median)))
                    .unwrap_or_default(),
                times(series, outcome),
                outcome.bytes as f64 / MIB / series.spread(WALL).median,
                series.spread(|sample| sample.usage.peak_bytes).most / MIB,
                series.spread(OUTPUT).median / MIB,
                if series.verified { ", verified" } else { "" },
                Percent.show(series.spread(CACHED_SHARE).median),
            );
        }
    }
}

/// Four cells: wall time and CPU time, each followed by its ratio to ours.
fn times(series: &Series, outcome: &Outcome) -> String {
    let cells = |figure| {
        let ratio = series.over(outcome.ours(), figure);
        format!("{} | {}", Seconds.spread(series.spread(figure)), Times.spread(ratio))
    };
    [WALL, CPU].map(cells).join(" | ")
}
