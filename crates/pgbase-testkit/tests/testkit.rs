//! The testkit is the judge of other tests, so its own verdicts are tested here.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use pgbase_testkit::*;

#[test]
fn a_stock_tar_backup_under_load_boots_beside_its_source() {
    let Some(postgres) = Postgres::newest() else { return };
    let source = Cluster::new(&postgres);
    let location = source.create_tablespace("space");
    source.create_noise_table("noise", "space", 600);
    source.pgbench_init_small();
    let load = source.pgbench_load();
    let scratch = Scratch::new();
    source.command("pg_basebackup").args(["-Ft", "-Z1", "-Ncfast", "-D"]).arg(scratch.path()).run();
    load.stop();

    let unpacked = Unpacked::new(&scratch);
    postgres.verify_backup(unpacked.data_dir()).unwrap();
    let refusal = postgres.try_boot(unpacked.data_dir()).unwrap_err();
    assert!(refusal.contains(location.to_str().unwrap()), "{refusal}");
    let copy = unpacked.boot(&postgres);
    assert_eq!(copy.table_digest("noise"), source.table_digest("noise"));
    copy.assert_pgbench_consistent();

    copy.sql("UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = 1");
    assert!(std::panic::catch_unwind(|| copy.assert_pgbench_consistent()).is_err());
}

#[test]
fn a_standby_follows_is_promoted_and_restarts() {
    let Some(postgres) = Postgres::version(13) else { return };
    let primary = postgres.cluster().setting("work_mem", "5MB").start();
    primary.create_tablespace("space");
    let mut standby = primary.standby();
    primary.create_noise_table("noise", "space", 8);
    standby.catch_up_with(&primary);
    assert!(standby.try_sql("DELETE FROM noise").unwrap_err().contains("read-only"));
    standby.promote();
    standby.sql("DELETE FROM noise WHERE id > 3");
    standby.restart();
    let query = "SELECT count(*), current_setting('work_mem') FROM noise";
    assert_eq!(standby.sql(query), "3|5MB");
    assert_eq!(primary.sql(query), "8|5MB");
}

#[test]
fn mounts_are_real_and_go_away() {
    for kind in [FileSystem::Xfs, FileSystem::Ext4, FileSystem::Tmpfs, FileSystem::Btrfs] {
        let Some(mount) = Mount::new(kind, 16) else { continue };
        let path = mount.path().to_owned();
        let mounted = Command::new("findmnt").args(["-no", "FSTYPE"]).arg(&path).run();
        assert_eq!(mounted, format!("{kind:?}").to_lowercase());
        drop(mount);
        assert!(!path.exists());
    }
}

/// This test binary, running only the named test, with `CHILD` set.
fn child(test: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test]).env("CHILD", "1");
    command
}

#[test]
fn nothing_outlives_a_killed_process() {
    let Some(postgres) = Postgres::newest() else { return };
    if std::env::var_os("CHILD").is_some() {
        let cluster = Cluster::new(&postgres);
        let _mount = Mount::try_new(FileSystem::Tmpfs, 1, &[]);
        eprintln!("up {} {}", cluster.port(), cluster.data_dir().display());
        let _ = std::io::stdin().read(&mut [0]);
        return;
    }
    let mut command = child("nothing_outlives_a_killed_process");
    command.arg("--nocapture").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.starts_with("up ")).unwrap();
    let (port, data_dir) = line["up ".len()..].split_once(' ').unwrap();
    let listening = || TcpStream::connect(format!("127.0.0.1:{port}")).is_ok();
    assert!(listening());
    child.kill().unwrap();
    child.wait().unwrap();
    let root = Path::new(data_dir).ancestors().nth(2).unwrap();
    wait_until("the server and its files are gone", || !listening() && !root.exists());
}

#[test]
fn a_skip_is_heard_and_fails_in_ci() {
    if std::env::var_os("CHILD").is_some() {
        assert_eq!(require_program("no-such-program", "its-package"), None);
        return;
    }
    let skipped = child("a_skip_is_heard_and_fails_in_ci").env_remove("CI").output().unwrap();
    assert!(skipped.status.success());
    assert!(String::from_utf8_lossy(&skipped.stderr).contains("install the package its-package"));
    let failed = child("a_skip_is_heard_and_fails_in_ci").env("CI", "1").try_run().unwrap_err();
    assert!(failed.contains("cannot be skipped"), "{failed}");
}

#[test]
#[should_panic(expected = "did not pass in its own process")]
fn a_test_whose_own_process_ends_early_fails() {
    in_own_process(|| std::process::exit(0));
}

#[test]
fn psql_understands_the_scripted_server() {
    let Some(postgres) = Postgres::newest() else { return };
    let server = ScriptedServer::start(|session| {
        session.accept("18.0");
        while let Some(query) = session.read_query() {
            session.rows(&["query", "nothing"], &[&[Some(&query), None]]);
            session.ready();
        }
    });
    let mut psql = postgres.command("psql");
    assert_eq!(psql.args(["-XAt", "-c", "echo", &server.conninfo()]).run(), "echo|");
}

#[test]
fn the_proxy_strikes_the_chosen_byte_of_the_chosen_connection() {
    let server = ScriptedServer::start(|session| session.send_raw(b"0123456789"));
    let connect = |proxy: &Proxy| TcpStream::connect(("127.0.0.1", proxy.port())).unwrap();
    let read = |stream| std::io::read_to_string(stream).unwrap();

    let proxy = Proxy::start(server.port(), Fault::cut().at(4).on_connection(1));
    assert_eq!([read(connect(&proxy)), read(connect(&proxy))], ["0123456789", "0123"]);
    let proxy = Proxy::start(server.port(), Fault::flip_bit().after("23").at(2));
    assert_eq!(read(connect(&proxy)), "0123457789");

    let proxy = Proxy::start(server.port(), Fault::stall().at(3));
    let mut stream = connect(&proxy);
    proxy.wait_for_strike();
    assert_eq!(stream.read(&mut [0; 10]).unwrap(), 3);
    proxy.resume();
    assert_eq!(read(stream), "3456789");
}

#[test]
fn the_http_proxy_passes_a_reply_on_while_the_server_keeps_the_connection() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = HttpProxy::start(server.local_addr().unwrap().port(), |_| HttpFault::None);
    for (method, head, body) in [
        ("GET", "200 OK\r\ncontent-length: 5", "hello"),
        ("GET", "200 OK\r\ntransfer-encoding: chunked", "a\r\n0\r\n\r\nhello\r\n0\r\n\r\n"),
        ("HEAD", "200 OK\r\ncontent-length: 5", ""),
        ("DELETE", "204 No Content", ""),
    ] {
        let mut client = TcpStream::connect(("127.0.0.1", proxy.port())).unwrap();
        client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        write!(client, "{method} / HTTP/1.1\r\n\r\n").unwrap();
        let (mut kept, _) = server.accept().unwrap();
        write!(kept, "HTTP/1.1 {head}\r\nConnection: keep-alive\r\n\r\n{body}").unwrap();

        let mut reply = String::new();
        client.read_to_string(&mut reply).unwrap();
        assert_eq!(reply, format!("HTTP/1.1 {head}\r\nconnection: close\r\n\r\n{body}"));
    }
}
