//! The WAL stream of a backup: slots, status messages, lost connections, and the spool for a pipe.

mod new_slot;

use std::fs::{self, File};
use std::io::Read;
use std::process::Stdio;

use pgbase_testkit::{Cluster, FileSystem, Mount, Postgres, Proxy, Scratch};

use crate::fixtures::{self, Source, roomy};
use crate::output::{Output, assert_lacks_trailer, names_in};
use crate::program::{Launch, Running, assert_names, backup};

/// A source that keeps no WAL but what a slot asks for.
fn forgetful(postgres: &Postgres) -> Source {
    Source::new(roomy(postgres).setting("wal_keep_size", "0"))
}

/// Writes WAL, and has the server remove all that it may.
fn churn(cluster: &Cluster) {
    for _ in 0..3 {
        cluster.sql("SELECT pg_logical_emit_message(true, 'fill', repeat('x', 1500000))");
        cluster.sql("CHECKPOINT");
    }
}

/// Selects `what` about the WAL stream of the backup with this application name.
fn of_stream(what: &str, name: &str) -> String {
    format!(
        "SELECT {what} FROM pg_stat_replication LEFT JOIN pg_replication_slots ON active_pid = pid
         WHERE application_name = '{name}' AND state = 'streaming' AND reply_time IS NOT NULL"
    )
}

/// Starts a backup whose data is held up while its WAL streams.
fn held_up(source: &Source, output: &Output, name: &str, flags: &str) -> (Proxy, Running) {
    let proxy = source.stalling_proxy();
    let mut running = output.backup_from(proxy.port(), flags).env("PGAPPNAME", name).launch();
    let streams = || proxy.strikes() > 0 && source.sql(&of_stream("count(*)", name)) == "1";
    running.wait_until("the stream", streams);
    (proxy, running)
}

#[test]
fn each_kind_of_slot() {
    for postgres in [Postgres::version(13), Postgres::newest()].into_iter().flatten() {
        let source = Source::new(roomy(&postgres));
        source.sql("SELECT pg_create_physical_replication_slot('old')");
        for (flags, temporary) in [("", "t"), ("--no-slot", ""), ("-S old", "f"), ("-CS new", "t")]
        {
            let output = Output::new(&source);
            let (proxy, running) = held_up(&source, &output, "slots", flags);
            assert_eq!(source.sql(&of_stream("temporary", "slots")), temporary, "{flags}");
            proxy.resume();
            assert_eq!(running.succeeds(), "");
            postgres.verify_backup(&output.directory).unwrap();
        }
        let slots =
            "SELECT slot_name, active, restart_lsn > '0/0' FROM pg_replication_slots ORDER BY 1";
        assert_eq!(source.sql(slots), "new|f|t\nold|f|t");

        let output = Output::new(&source);
        output.backup("-CS new").fails_naming(&["\"new\" already exists"]);
        output.backup("-S missing").fails_naming(&["\"missing\" does not exist"]);
        output.assert_absent();
    }
}

#[test]
fn status_messages_follow_the_interval() {
    let Some(postgres) = Postgres::newest() else { return };
    let source = Source::new(roomy(&postgres).setting("wal_sender_timeout", "0"));
    let outputs = [Output::new(&source), Output::new(&source)];
    let _silent = held_up(&source, &outputs[0], "silent", "-s 0");
    let _chatty = held_up(&source, &outputs[1], "chatty", "-s 1");
    let last_reply = |name| source.sql(&of_stream("reply_time", name));
    let next_reply = || {
        let changed = format!("reply_time > '{}'", last_reply("chatty"));
        source.wait_for(&of_stream(&changed, "chatty"));
    };
    next_reply();
    let before = last_reply("silent");
    (0..2).for_each(|_| next_reply());
    assert_eq!(last_reply("silent"), before);
}

/// Ends the WAL connection, and lets the server forget WAL before the program can react.
fn lose_the_stream(source: &Source, running: &Running) {
    let pid = source.sql(&of_stream("pid", "losing"));
    running.signal("STOP");
    source.sql(&format!("SELECT pg_terminate_backend({pid})"));
    source.wait_for(&format!("SELECT count(*) = 0 FROM pg_stat_activity WHERE pid = {pid}"));
    churn(source);
    running.signal("CONT");
}

#[test]
fn a_lost_stream_goes_on_if_its_wal_is_there_and_fails_at_once_if_not() {
    let Some(postgres) = Postgres::newest() else { return };
    let source = forgetful(&postgres);
    for flags in ["", "--no-slot"] {
        let output = Output::new(&source);
        // The data stays held up, so the failure cannot have waited for its end.
        let (_proxy, running) = held_up(&source, &output, "losing", flags);
        lose_the_stream(&source, &running);
        running.fails_naming(&["reconnecting", "has already been removed"]);
        output.assert_absent();
    }
    let output = Output::new(&source);
    source.sql("SELECT pg_create_physical_replication_slot('kept', true)");
    let (proxy, running) = held_up(&source, &output, "losing", "-S kept");
    lose_the_stream(&source, &running);
    proxy.resume();
    assert_names(&running.succeeds(), &["reconnecting"]);
    output.assert_restores();
}

#[test]
fn a_piped_backup_keeps_its_wal_where_fetching_would_lose_it() {
    let Some(postgres) = Postgres::newest() else { return };
    let source = forgetful(&postgres);
    for method in ["fetch", "stream"] {
        let (output, spool) = (Output::new(&source), Scratch::new());
        let mut command = backup(source.port(), &format!("-Ft -D - -X {method}"));
        if method == "stream" {
            command.arg("--spool-dir").arg(spool.path()).env("TMPDIR", spool.join("absent"));
        }
        let mut running = command.launch_into(Stdio::piped());
        let (mut pipe, mut archive) = (running.child.stdout.take().unwrap(), vec![0; 512]);
        pipe.read_exact(&mut archive).unwrap();
        churn(&source);
        pipe.read_to_end(&mut archive).unwrap();
        if method == "fetch" {
            running.fails_naming(&["WAL"]);
            continue;
        }
        running.succeeds();
        assert_eq!(names_in(spool.path()), [""; 0]);
        fs::create_dir(&output.directory).unwrap();
        fs::write(output.directory.join("base.tar"), archive).unwrap();
        source
            .assert_restored_in(&pgbase_testkit::Unpacked::new(&output.directory).boot(&postgres));
    }
}

#[test]
fn a_spool_that_is_absent_or_full_fails_the_backup() {
    let Some(source) = fixtures::simple() else { return };
    let scratch = Scratch::new();
    let mount = Mount::new(FileSystem::Tmpfs, 1);
    let full = mount.as_ref().map(|mount| (mount.path().to_owned(), "no space left"));
    for (spool, cause) in [(scratch.join("absent"), "no such file")].into_iter().chain(full) {
        let archive = File::create(scratch.join("base.tar")).unwrap();
        let mut command = backup(source.port(), "-Ft -D - --spool-dir");
        command.arg(&spool).launch_into(archive).fails_naming(&[cause, spool.to_str().unwrap()]);
        assert_lacks_trailer(&scratch.join("base.tar"));
    }
    Output::new(source).backup("--spool-dir=/tmp").fails_naming(&["standard output"]);
}
