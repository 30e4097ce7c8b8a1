//! `COPY TO` through pgwire-copy and through tokio-postgres. The server bounds both, so the
//! figure that counts is the client's CPU.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use pgbase_testkit::Cluster;

use crate::Result;
use crate::bench::Bench;
use crate::case::{Case, Contender, Plan, Role};

pub const SMALL: Case = Case {
    name: "copy-small",
    about: "COPY TO, rows of about 100 bytes",
    plan: |bench| {
        let rows = 20_000 * u64::from(bench.scale());
        plan(bench, &format!("SELECT * FROM pgbench_accounts WHERE aid <= {rows}"))
    },
};

pub const LARGE: Case = Case {
    name: "copy-large",
    about: "COPY TO, rows of 64 KiB",
    plan: |bench| {
        let rows = 80 * u64::from(bench.scale());
        plan(bench, &format!("SELECT repeat('x', 65535) FROM generate_series(1, {rows})"))
    },
};

/// Each client writes how many rows and bytes it got, which must be what `psql` gets.
fn plan<'a>(bench: &'a Bench, query: &str) -> Result<Plan<'a>> {
    let (cluster, copy) = (bench.source()?, format!("COPY ({query}) TO STDOUT"));
    let (rows, bytes) = count_with_psql(cluster, &copy)?;
    let client = |label, job| -> Result<_> {
        let mut command = bench.contender(job)?;
        command.args([&cluster.port().to_string(), &copy]).arg(bench.output());
        Ok(Contender::new(label, command).verify(move || {
            let (got, wanted) =
                (std::fs::read_to_string(bench.output())?, format!("{rows} {bytes}"));
            if got != wanted {
                return Err(format!("rows and bytes are {got}, not {wanted}").into());
            }
            Ok(())
        }))
    };
    Ok(Plan {
        bytes,
        ours: client("`pgwire_copy::Reader`, pausing 1 ms", "copy-pgwire-pausing")?,
        peer: client("tokio-postgres `copy_out`, on one thread", "copy-tokio-postgres")?,
        others: vec![client("the same without a pause", "copy-pgwire")?.role(Role::Variant)],
    })
}

fn count_with_psql(cluster: &Cluster, copy: &str) -> Result<(u64, u64)> {
    let mut psql = cluster.command("psql");
    let mut psql = psql.args(["-Xqc", copy, "postgres"]).stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(psql.stdout.take().ok_or("psql has no output")?);
    let (mut rows, mut bytes) = (0, 0);
    while let length @ 1.. = output.skip_until(b'\n')? {
        rows += 1;
        bytes += length as u64;
    }
    if psql.wait()?.success() { Ok((rows, bytes)) } else { Err("psql failed".into()) }
}
