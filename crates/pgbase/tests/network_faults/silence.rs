//! A stalled connection ends the run, and a server that is silent for a reason does not.

use std::process::Command;
use std::sync::Mutex;
use std::thread::{scope, sleep};
use std::time::Duration;

use pgbase::*;
use pgbase_testkit::{Cluster, ClusterBuilder, Fault, Postgres, Proxy, RunCommand, Scratch};

use crate::fixtures::*;
use crate::judge::Output;
use crate::sweeps::SHORT_STALL_TIMEOUT;

/// Long enough for a probe to log in on a loaded machine.
const TIMEOUT: Duration = Duration::from_secs(2);
const OUTLAST: Duration = Duration::from_secs(4);

/// With the role `copier`, which may not connect for SQL, so that no probe learns anything.
fn with_copier(builder: ClusterBuilder) -> Cluster {
    let cluster = shrunken(builder.hba("host all copier 127.0.0.1/32 reject"));
    cluster.sql("CREATE ROLE copier LOGIN REPLICATION");
    cluster
}

fn as_role(role: &str, port: u16) -> Config {
    config(port).set("user", role).unwrap().stall_timeout(Some(TIMEOUT))
}

/// Keeps one of the cluster's processes stopped.
struct Frozen(String);

impl Frozen {
    fn new(cluster: &Cluster, backend_type: &str) -> Self {
        let frozen = Self(cluster.sql(&format!(
            "SELECT pid FROM pg_stat_activity WHERE backend_type = '{backend_type}'"
        )));
        frozen.signal("STOP");
        frozen
    }

    fn signal(&self, name: &str) {
        Command::new("sh").args(["-c", r#"kill -s "$0" "$1""#, name, &self.0]).run();
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.signal("CONT");
    }
}

#[test]
fn a_long_checkpoint_is_waited_for_unless_the_server_stops_answering() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = with_copier(small(&postgres));
    let (port, frozen) = (cluster.port(), Frozen::new(&cluster, "checkpointer"));
    let outputs = [(); 3].map(|()| Output::new(BackupFormat::Plain));
    let tasks = [
        outputs[0].backup(server(as_role("postgres", port)), None).spawn(),
        outputs[1].backup(server(as_role("copier", port)), None).spawn(),
        outputs[2].backup(local(as_role("postgres", port), &cluster), None).spawn(),
    ];

    // The first connection works, and no later one gets an answer.
    let deaf = (1..=4).fold(vec![], |mut chain: Vec<Proxy>, number| {
        chain.push(Proxy::start(
            chain.last().map_or(port, Proxy::port),
            Fault::stall().on_connection(number),
        ));
        chain
    });
    let (source, output) =
        (server(as_role("postgres", deaf[3].port())), Output::new(BackupFormat::Plain));
    output.assert_fails(output.backup(source.wal(WalMethod::Fetch), None).spawn(), "stalled");
    deaf.iter().for_each(Proxy::resume);

    drop(frozen);
    for (task, output) in tasks.into_iter().zip(&outputs) {
        assert!(outcome(task).unwrap().checkpoint_time() > TIMEOUT * 2);
        output.assert_restores(&cluster, false);
    }
    assert_eq!(
        cluster.log().matches("rejects connection").count(),
        1,
        "a refused probe is repeated"
    );
}

#[test]
fn a_probe_that_is_held_up_by_a_lock_is_no_stall() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = shrunken(small(&postgres));
    let frozen = Frozen::new(&cluster, "checkpointer");
    let task = Backup::new(server(as_role("postgres", cluster.port())), BlackholeTarget).spawn();
    // LOCK would also take the catalogs under the view, and so hold up every login.
    let lock = "ALTER VIEW pg_stat_activity SET (security_barrier = false)";
    cluster.sql(&format!("BEGIN; {lock}; SELECT pg_sleep(8); ROLLBACK"));
    drop(frozen);
    assert!(outcome(task).unwrap().checkpoint_time() > TIMEOUT * 3);
}

#[test]
fn the_archiver_is_waited_for() {
    let Some(postgres) = Postgres::newest() else { return };
    let scratch = Scratch::new();
    let gate = scratch.join("open");
    let command = format!("until test -e {}; do sleep 0.1; done", gate.display());
    let cluster = with_copier(
        small(&postgres).setting("archive_mode", "on").setting("archive_command", &command),
    );
    let tasks = ["postgres", "copier"].map(|role| {
        Backup::new(server(as_role(role, cluster.port())).wal(WalMethod::None), BlackholeTarget)
            .spawn()
    });
    cluster.wait_for(
        "SELECT count(*) = 2 FROM pg_stat_progress_basebackup WHERE phase LIKE '%archiving%'",
    );
    sleep(OUTLAST);
    std::fs::write(gate, "").unwrap();
    tasks.into_iter().for_each(|task| drop(outcome(task).unwrap()));
}

#[test]
fn a_slow_sink_a_rate_limit_and_an_idle_server_are_no_stall() {
    let Some(postgres) = Postgres::newest() else { return };
    // So that the server sends no keepalive unless it is asked.
    let cluster = with_copier(small(&postgres).setting("wal_sender_timeout", "0"));
    let copier = || as_role("copier", cluster.port());
    let idle = with_copier(small(&postgres).setting("wal_sender_timeout", "0"));
    let directory = Scratch::new();
    let receiver = ReceiveWal::new(as_role("copier", idle.port()), directory.path());
    let receiving = receiver.status_interval(None).reconnect(false).spawn();
    let throttled =
        Backup::new(server(copier()).max_bytes_per_second(32 << 10), BlackholeTarget).spawn();

    let warnings = std::sync::Arc::new(Mutex::new(vec![]));
    let heard = warnings.clone();
    let slow = Backup::new(server(copier()), BlackholeTarget).observer(move |event| match event {
        Event::Archive(Archive::Base) => sleep(OUTLAST),
        Event::Warning { message: text, .. } => heard.lock().unwrap().push(text.to_owned()),
        _ => {}
    });
    outcome(slow.spawn()).unwrap();
    assert_eq!(*warnings.lock().unwrap(), [""; 0]);
    throttled.cancel_token().cancel();
    assert!(matches!(throttled.join(), Err(Error::Cancelled)));
    receiving.cancel_token().cancel();
    assert!(receiving.join().unwrap().end_lsn().is_some());
}

#[test]
fn a_stall_ends_the_backup_whether_or_not_the_server_can_be_asked() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = with_copier(small(&postgres));
    let in_data = Fault::stall().after("backup_label").on_connection(0);
    let cases = [
        ("postgres", Fault::stall(), "timed out"),
        ("postgres", Fault::stall().after("recptr").on_connection(0), "stalled"),
        ("postgres", in_data.clone(), "stalled"),
        ("copier", in_data, "stalled"),
        // Every WAL connection, however often it is opened again.
        ("copier", Fault::stall().after("W\0\0\0\x07\0\0\0"), "stalled"),
    ];
    scope(|scope| {
        for (role, fault, words) in cases {
            let (proxy, output) =
                (Proxy::start(cluster.port(), fault), Output::new(BackupFormat::Plain));
            scope.spawn(move || {
                output.assert_fails(
                    output.backup(server(as_role(role, proxy.port())), None).spawn(),
                    words,
                );
            });
        }
    });
    assert_no_sessions(&cluster);
}

#[test]
fn a_timeout_of_zero_waits() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = shrunken(small(&postgres));
    let proxy = Proxy::start(cluster.port(), Fault::stall());
    let task =
        Backup::new(server(config(proxy.port()).stall_timeout(None)), BlackholeTarget).spawn();
    proxy.wait_for_strike();
    sleep(SHORT_STALL_TIMEOUT * 3);
    proxy.resume();
    outcome(task).unwrap();
}
