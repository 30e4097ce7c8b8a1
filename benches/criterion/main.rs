//! The inner loops, on data in memory.
//!
//! ```text
//! cargo bench -p pgbase-benches --features criterion [-- FILTER]
//! ```

mod checksums;
mod manifest;
mod streams;
mod wal;

use std::time::Duration;

use criterion::Criterion;

/// What one read from a socket brings.
const READ_SIZE: usize = 256 << 10;

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .sample_size(30)
        .configure_from_args();
    streams::framing(&mut criterion);
    streams::tar(&mut criterion);
    checksums::files(&mut criterion);
    checksums::pages(&mut criterion);
    checksums::derived_crc(&mut criterion);
    manifest::write_and_read(&mut criterion);
    wal::check(&mut criterion);
    criterion.final_summary();
}
