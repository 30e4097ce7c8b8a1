//! Signals, a server that goes away, and a second run at the same target.

use std::fs;
use std::io::Read;
use std::process::Stdio;

use pgbase_testkit::{Fault, Postgres, Proxy, Scratch};

use crate::fixtures::{self, END_OF_MANIFEST, Source, roomy};
use crate::output::{Output, names_in};
use crate::program::{Launch, Running, backup};

const INTERRUPTED: [&str; 1] = ["cancel|interrupt"];

/// Starts a backup that gets all its data and then waits for the last bytes of its manifest.
fn almost_finished(source: &Source, output: &Output, flags: &str) -> (Proxy, Running) {
    let proxy = Proxy::start(source.port(), Fault::stall().after(END_OF_MANIFEST));
    let mut running = output.backup_from(proxy.port(), flags).launch();
    let begun = || proxy.strikes() > 0 && !names_in(&output.directory).is_empty();
    running.wait_until("the stall", begun);
    (proxy, running)
}

#[test]
fn ctrl_c_and_sigterm_leave_nothing() {
    let Some(source) = fixtures::with_tablespace() else { return };
    for (signal, flags) in [("INT", "-Fp"), ("INT", "-Ft"), ("TERM", "-Fp")] {
        let output = Output::new(source);
        let (_proxy, running) = almost_finished(source, &output, flags);
        running.signal(signal);
        running.fails_naming(&INTERRUPTED);
        output.assert_absent();
    }
}

#[test]
fn ctrl_c_while_the_server_does_not_answer() {
    let Some(source) = fixtures::simple() else { return };
    for connection in [0, 1] {
        let proxy = Proxy::start(source.port(), Fault::stall().on_connection(connection));
        let output = Output::new(source);
        let mut running = output.backup_from(proxy.port(), "").launch();
        running.wait_until("the stall", || proxy.strikes() > 0);
        running.signal("INT");
        running.fails_naming(&INTERRUPTED);
        output.assert_absent();
    }
}

#[test]
fn ctrl_c_while_nobody_reads_standard_output() {
    let Some(source) = fixtures::simple() else { return };
    let mut running = backup(source.port(), "-Ft -D - -X fetch").launch_into(Stdio::piped());
    let mut pipe = running.child.stdout.take().unwrap();
    pipe.read_exact(&mut [0; 512]).unwrap();
    // Time to fill the pipe. If it has not, the test is merely easier to pass.
    std::thread::sleep(std::time::Duration::from_millis(500));
    running.signal("INT");
    running.fails_naming(&INTERRUPTED);
}

#[test]
fn what_a_kill_leaves_is_no_backup_and_the_next_run_names_it() {
    let Some(source) = fixtures::with_tablespace() else { return };
    for flags in ["-Fp", "-Ft"] {
        let output = Output::new(source);
        let (_proxy, mut running) = almost_finished(source, &output, flags);
        // Time to write all that it has, which is the hardest case.
        std::thread::sleep(std::time::Duration::from_millis(500));
        running.signal("KILL");
        running.finish();
        output.backup(flags).fails_naming(&[output.name(), "remove"]);
        output.assert_unusable();

        fs::remove_dir_all(&output.directory).unwrap();
        if output.tablespace.exists() {
            fs::remove_dir_all(&output.tablespace).unwrap();
        }
        output.backup(flags).succeeds();
        output.assert_restores();
    }
}

#[test]
fn a_second_run_at_the_same_target_does_not_harm_the_first() {
    let Some(source) = fixtures::with_tablespace() else { return };
    for flags in ["-Fp", "-Ft"] {
        let output = Output::new(source);
        let (proxy, first) = almost_finished(source, &output, flags);
        output.backup(flags).fails_naming(&[output.name()]);
        proxy.resume();
        first.succeeds();
        output.assert_restores();
    }
}

#[test]
fn a_server_that_crashes() {
    let Some(postgres) = Postgres::newest() else { return };
    let mut source = Source::new(roomy(&postgres));
    let (proxy, scratch) = (source.stalling_proxy(), Scratch::new());
    let mut running = backup(proxy.port(), "-D").arg(scratch.join("backup")).launch();
    running.wait_until("the stall", || proxy.strikes() > 0);
    source.cluster.crash();
    proxy.resume();
    running.fails_naming(&["connection"]);
    assert_eq!(names_in(scratch.path()), [""; 0]);
}
