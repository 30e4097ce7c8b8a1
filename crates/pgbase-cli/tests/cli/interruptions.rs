//! Signals, a server that goes away, and a second run at the same target.

use std::fs;
use std::io::Read;
use std::process::{Command, Stdio};

use pgbase_testkit::{Fault, Postgres, Proxy, Scratch, clean_command};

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
fn ctrl_c_sigterm_and_sighup_leave_nothing() {
    let Some(source) = fixtures::with_tablespace() else { return };
    for (signal, flags) in [("INT", "-Fp"), ("INT", "-Ft"), ("TERM", "-Fp"), ("HUP", "-Ft")] {
        let output = Output::new(source);
        let (_proxy, running) = almost_finished(source, &output, flags);
        running.signal(signal);
        running.fails_naming(&INTERRUPTED);
        output.assert_absent();
    }
}

/// `pgbase` with the arguments of `command`, started by `wrapper`.
fn wrapped(mut wrapper: Command, command: &Command) -> Command {
    wrapper.arg(command.get_program()).args(command.get_args());
    wrapper
}

#[test]
fn under_nohup_a_hang_up_changes_nothing() {
    let Some(source) = fixtures::simple() else { return };
    let (proxy, output) = (source.stalling_proxy(), Output::new(source));
    let mut running =
        wrapped(clean_command("nohup"), &output.backup_from(proxy.port(), "")).launch();
    running.wait_until("the stall", || proxy.strikes() > 0);
    running.signal("HUP");
    proxy.resume();
    running.succeeds();
    output.assert_restores();
}

#[cfg(target_os = "linux")]
#[test]
fn a_terminal_that_closes_leaves_nothing() {
    let Some(source) = fixtures::simple() else { return };
    let Some(script) = pgbase_testkit::require_program("script", "util-linux") else { return };
    let (proxy, scratch) = (source.stalling_proxy(), Scratch::new());
    // The shell outlives the terminal to record the status, and adds two hang-ups of its own.
    let line = format!(
        "trap 'kill -HUP $!; kill -HUP $!' HUP; {} backup -h 127.0.0.1 -p {} -U postgres -c fast -Pv -D out & \
         wait $!; wait $!; echo $? >status",
        env!("CARGO_BIN_EXE_pgbase"),
        proxy.port()
    );
    let mut command = clean_command(script);
    command.args(["-qc", &line, "/dev/null"]).env("SHELL", "/bin/sh").env("TERM", "xterm");
    let mut terminal = command.current_dir(scratch.path()).stdin(Stdio::piped()).launch();
    terminal.wait_until("the stall", || proxy.strikes() > 0 && scratch.join("out").exists());
    drop(terminal);
    let status = || fs::read_to_string(scratch.join("status")).unwrap_or_default();
    pgbase_testkit::wait_until("the backup ends", || !status().is_empty());
    assert_eq!(status(), "129\n");
    assert!(!scratch.join("out").exists());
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
