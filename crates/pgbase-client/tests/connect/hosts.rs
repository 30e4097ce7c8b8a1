//! Host lists, sockets and timeouts.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase_client::{ClientError, Mode};
use pgbase_testkit::{Postgres, RunCommand, ScriptedServer, skip};

use crate::judge::{User, assert_has, server};

fn hosts(ports: &[u16]) -> String {
    let list: Vec<_> = ports.iter().map(u16::to_string).collect();
    format!("host={} port={}", vec!["127.0.0.1"; ports.len()].join(","), list.join(","))
}

#[test]
fn the_first_server_that_suits_is_chosen_and_kept() {
    let Some(postgres) = Postgres::at_least(18) else {
        return;
    };
    let mut first = postgres.cluster().start();
    let second = first.standby();
    let (user, primary, standby) = (User::of(&first), first.port(), second.port());
    for (ports, wanted, chosen) in [
        ([standby, primary], "any", standby),
        ([standby, primary], "primary", primary),
        ([standby, primary], "read-write", primary),
        ([primary, standby], "standby", standby),
        ([primary, standby], "read-only", standby),
        ([primary, standby], "prefer-standby", standby),
        ([primary, primary], "prefer-standby", primary),
    ] {
        let conninfo = format!("{} target_session_attrs={wanted}", hosts(&ports));
        user.connects(&conninfo, &format!("port={chosen}"));
        let mut sibling = user.open(&conninfo, Mode::Replication).unwrap().open_sibling(Mode::Sql);
        let port = sibling.as_mut().unwrap().query_one("SHOW port").unwrap().get::<u16>(0);
        assert_eq!(port.unwrap(), chosen);
    }
    user.is_refused(&format!("port={standby} target_session_attrs=primary"), "is a standby");
    let read_only = "options=-cdefault_transaction_read_only=on target_session_attrs";
    user.is_refused(&format!("{read_only}=read-write"), "read-only");
    user.connects(&format!("{read_only}=primary"), &format!("port={primary}"));

    // One of the two is missed once in 2^63 runs.
    let (both, mut seen) = (hosts(&[primary, standby]), BTreeSet::new());
    for _ in 0..64 {
        let mut connection =
            user.open(&format!("{both} load_balance_hosts=random"), Mode::Sql).unwrap();
        let port: u16 = connection.query_one("SHOW port").unwrap().get(0).unwrap();
        let mut sibling = connection.open_sibling(Mode::Sql).unwrap();
        assert_eq!(sibling.query_one("SHOW port").unwrap().get::<u16>(0).unwrap(), port);
        if seen.insert(port) && seen.len() == 2 {
            break;
        }
    }
    assert_eq!(seen.len(), 2);

    let connection = user.open(&both, Mode::Replication).unwrap();
    first.crash();
    user.connects(&both, &format!("port={standby}"));
    assert_has(&connection.open_sibling(Mode::Sql).unwrap_err().to_string(), &primary.to_string());
    let error = user.open(&format!("{both} target_session_attrs=primary"), Mode::Sql).unwrap_err();
    assert_has(&error.to_string(), "refused");
    assert_has(&error.to_string(), "is a standby");
    assert!(error.downcast_ref::<ClientError>().unwrap().is_transient());
}

#[test]
fn a_starting_or_silent_server_is_passed_over_but_a_refusal_ends_the_search() {
    let Some(server) = server() else { return };
    let (user, port) = (User::of(server), server.port());
    let saying = |code: &'static str| {
        ScriptedServer::start(move |session| {
            session.read_startup();
            session.error(code, "not now");
        })
    };
    let (starting, refusing) = (saying("57P03"), saying("28P01"));
    user.connects(&hosts(&[starting.port(), port]), &format!("port={port}"));
    user.is_refused(&hosts(&[refusing.port(), port]), "not now");

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent_port = silent.local_addr().unwrap().port();
    let conninfo = format!("{} connect_timeout=1", hosts(&[silent_port, refusing.port()]));
    let error = user.ours(&conninfo).unwrap_err();
    // The second is asked, though on a loaded machine it may not answer in time either.
    assert!(error.contains("not now") || error.contains(&refusing.port().to_string()), "{error}");
    let alone = format!("port={silent_port} connect_timeout=1 sslmode=disable");
    assert_has(&user.ours(&alone).unwrap_err(), &format!("{silent_port}: timed out"));
}

#[test]
fn sockets_ignore_sslmode_and_obey_requirepeer() {
    let Some(server) = server() else { return };
    let user = User::of(server).with("PGHOST", server.socket_dir());
    let owner = server
        .postgres()
        .server_command("psql")
        .args(["-Xwc", r"\! id -un", "-d"])
        .arg(server.conninfo())
        .run();
    user.connects(&format!("requirepeer={owner}"), "tcp=false");
    user.is_refused("requirepeer=someone-else", &owner);
    if cfg!(feature = "tls") {
        user.connects("sslmode=verify-full", "tcp=false");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_host_with_an_at_sign_is_an_abstract_socket() {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener};

    let Some(server) = server() else { return };
    let (name, port) = (format!("pgbase-test-{}", std::process::id()), server.port());
    let address = SocketAddr::from_abstract_name(format!("{name}/.s.PGSQL.{port}")).unwrap();
    let listener = UnixListener::bind_addr(&address).unwrap();
    let user = User::of(server).with("PGHOST", format!("@{name}"));
    assert_has(&user.ours("connect_timeout=1").unwrap_err(), "timed out");
    listener.set_nonblocking(true).unwrap();
    listener.accept().unwrap();
}

struct Link(PathBuf);

impl Drop for Link {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

#[test]
fn with_no_host_the_socket_is_found_where_a_source_build_puts_it() {
    let Some(server) = server() else { return };
    let name = format!(".s.PGSQL.{}", server.port());
    let places =
        ["/var/run/postgresql", "/run/postgresql", "/tmp"].map(|it| Path::new(it).join(&name));
    if places.iter().any(|place| place.symlink_metadata().is_ok()) {
        return skip("another server has a socket for this port");
    }
    Command::new("ln").arg("-s").arg(server.socket_dir().join(&name)).arg(&places[2]).run();
    let _link = Link(places[2].clone());
    let user = User::of(server).without("PGHOST");
    user.write(".pgpass", format!("localhost:*:*:*:{}", crate::judge::ESCAPED));
    assert_has(&user.ours("user=by_scram").unwrap(), "tcp=false");
    assert_has(&user.ours("user=by_scram host=/tmp").unwrap(), "tcp=false");
}
