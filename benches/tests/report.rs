//! The report, from samples whose ratios are known.

use std::fs;
use std::process::Command;

use pgbase_testkit::{RunCommand, Scratch};
use serde_json::{Value, json};

fn series(role: &str, walls: [f64; 3], cpu: f64, cached: u64) -> Value {
    let sample = |wall| {
        json!({
            "wall_seconds": wall, "cpu_seconds": cpu, "peak_bytes": 1 << 20,
            "output_bytes": 1000, "cached_bytes": cached,
        })
    };
    json!({ "label": role, "role": role, "verified": true, "samples": walls.map(sample) })
}

fn save(work_dir: &Scratch, case: &str, series: &[Value]) {
    let outcome = json!({ "conditions": "a machine", "bytes": 100 << 20, "series": series });
    fs::create_dir_all(work_dir.join("samples")).unwrap();
    fs::write(work_dir.join(format!("samples/{case}.json")), outcome.to_string()).unwrap();
}

fn report(work_dir: &Scratch) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgbase-benches"));
    command.args(["--report-only", "--work-dir"]).arg(work_dir.path());
    command.arg("--chart").arg(work_dir.join("chart.svg")).try_run()
}

#[test]
fn goals_are_judged_by_the_median_of_each_rounds_ratio() {
    let work_dir = Scratch::new();
    let ours = series("Ours", [1.0, 2.0, 4.0], 1.0, 10);
    let plain = [
        ours.clone(),
        series("Variant", [2.0, 4.0, 8.0], 1.0, 0),
        series("Disk", [0.5, 1.0, 2.0], 1.0, 0),
        series("Discarded", [0.95, 1.9, 3.8], 1.0, 0),
        series("Peer", [3.0, 5.0, 8.0], 4.0, 1000),
    ];
    save(&work_dir, "plain", &plain);
    let slow = |role, factor: f64| series(role, [factor, 2.0 * factor, 4.0 * factor], 3.0, 0);
    save(&work_dir, "combine-xfs", &[ours.clone(), slow("SecondPeer", 8.0), slow("Peer", 20.0)]);
    save(&work_dir, "techniques-socket", &[ours, slow("Peer", 1.5)]);

    let markdown = report(&work_dir).unwrap();
    for expected in [
        "a machine; rounds: 3.",
        "| Plain backup | 100 | `pg_basebackup` | speed ≥ 2.2x | 2.50x (2.00 to 3.00) | met |",
        "| client CPU ≤ 14.3% | 25.0% | **short** |",
        "and discarding | speed ≥ 0.9x | 0.95x | met |",
        "with io_uring | speed ≥ 0.9x | 0.50x | **short** |",
        "| page cache ≤ 2% | 1.0% | met |",
        "| speed ≥ 10x | 8.00x | **short** |",
        "Not measured: tar, client-blackhole, ",
        "| Peer | 3.00 (1.50 to 6.00) | 1.50x | 3.00 | 3.00x |\n",
        "| Peer | 5.00 (3.00 to 8.00) | 2.50x (2.00 to 3.00) | 4.00 | 4.00x | 20 | 1.0 | 0, verified | 100.0% |",
    ] {
        assert!(markdown.contains(expected), "{expected} is not in\n{markdown}");
    }
    let chart = fs::read_to_string(work_dir.join("chart.svg")).unwrap();
    for expected in [">2.50x<", ">25.0%, short<", ">8.00x, short (goal 10x)<"] {
        assert!(chart.contains(expected), "{expected} is not in\n{chart}");
    }
}

#[test]
fn missing_and_damaged_samples_are_errors() {
    let work_dir = Scratch::new();
    assert!(report(&work_dir).unwrap_err().contains("holds no samples"));
    save(&work_dir, "tar", &[]);
    assert!(report(&work_dir).unwrap_err().contains("tar.json: samples are missing"));
}
