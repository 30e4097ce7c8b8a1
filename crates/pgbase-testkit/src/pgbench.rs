//! pgbench's tables as a load and as a test of consistency.

use std::process::{Child, Stdio};

use crate::{Cluster, RunCommand, wait_until};

/// pgbench running in the background. Dropping it stops it.
#[derive(Debug)]
#[must_use = "the load stops when this is dropped"]
pub struct Load(Child);

impl Load {
    /// Stops the load, and panics if it had ended by itself.
    #[track_caller]
    pub fn stop(mut self) {
        self.assert_running();
    }

    #[track_caller]
    fn assert_running(&mut self) {
        assert!(matches!(self.0.try_wait(), Ok(None)), "pgbench ended early");
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Cluster {
    /// Creates pgbench's tables in the database `postgres`: about 15 MB for each unit of scale.
    #[track_caller]
    pub fn pgbench_init(&self, scale: u32) {
        self.command("pgbench").args(["-iq", "-IdtGvp", "-s", &scale.to_string()]).run();
    }

    /// Runs this many pgbench transactions.
    #[track_caller]
    pub fn pgbench_run(&self, transactions: u32) {
        self.command("pgbench").args(["-n", "-t", &transactions.to_string()]).run();
    }

    /// Starts a steady load of pgbench transactions, and returns once some have committed.
    #[track_caller]
    pub fn pgbench_load(&self) -> Load {
        let before = self.pgbench_transactions();
        // Without -n pgbench empties its history, and the sums would no longer agree.
        let arguments = ["-n", "--client=2", "--rate=200", "--time=86400"];
        let child = self.command("pgbench").args(arguments).stdout(Stdio::null()).spawn();
        let mut load = Load(child.expect("could not run pgbench"));
        wait_until("pgbench commits", || {
            load.assert_running();
            self.pgbench_transactions() > before
        });
        load
    }

    /// How many pgbench transactions have committed.
    #[track_caller]
    pub fn pgbench_transactions(&self) -> u64 {
        self.sql("SELECT count(*) FROM pgbench_history").parse().expect("a count")
    }

    /// Panics unless every account is there, by table and by index, and accounts, tellers,
    /// branches and history add up to the same sum, as they do after any whole transaction.
    #[track_caller]
    pub fn assert_pgbench_consistent(&self) {
        let row = self.sql(
            "SET enable_seqscan = off;
             SELECT (SELECT sum(abalance) FROM pgbench_accounts),
                    (SELECT sum(tbalance) FROM pgbench_tellers),
                    (SELECT sum(bbalance) FROM pgbench_branches),
                    (SELECT coalesce(sum(delta), 0) FROM pgbench_history),
                    (SELECT count(*) * 100000 FROM pgbench_branches),
                    (SELECT count(abalance) FROM pgbench_accounts),
                    (SELECT count(*) FROM pgbench_accounts WHERE aid > 0)",
        );
        let values: Vec<i64> = row.split('|').map(|value| value.parse().expect(&row)).collect();
        let (sums, counts) = values.split_at(4);
        assert!(sums.iter().all(|sum| *sum == sums[0]), "pgbench's balances differ: {sums:?}");
        assert!(counts.iter().all(|n| *n == counts[0]), "pgbench's accounts differ: {counts:?}");
    }
}
