//! Reaching the server and logging in.

use std::process::Command;
use std::sync::OnceLock;

use pgbase_testkit::{Cluster, Postgres, Scratch, ScriptedServer};

use crate::program::{Launch, pgbase};

const PASSWORD: &str = "s3cret p\u{e4}ss";

/// A server with a role for each method, named `by_METHOD`, and `by_socket`, barred from TCP.
fn server() -> Option<&'static Cluster> {
    static SERVER: OnceLock<Cluster> = OnceLock::new();
    let postgres = Postgres::newest()?;
    Some(SERVER.get_or_init(|| {
        let cluster = crate::fixtures::roomy(&postgres)
            .hba("host replication by_password 127.0.0.1/32 password")
            .hba("host replication by_md5 127.0.0.1/32 md5")
            .hba("host replication by_scram 127.0.0.1/32 scram-sha-256")
            .hba("host replication by_socket 127.0.0.1/32 reject")
            .start();
        cluster.sql(&format!(
            "SET password_encryption = 'scram-sha-256';
             CREATE USER by_password REPLICATION PASSWORD '{PASSWORD}';
             CREATE USER by_scram REPLICATION PASSWORD '{PASSWORD}';
             SET password_encryption = 'md5';
             CREATE USER by_md5 REPLICATION PASSWORD '{PASSWORD}';
             CREATE USER by_trust REPLICATION;
             CREATE USER by_socket REPLICATION;
             CREATE USER unprivileged"
        ));
        cluster
    }))
}

/// A backup that streams WAL, and so logs in twice.
fn backup(flags: &str) -> Command {
    pgbase(&format!("backup -c fast -N {flags}"))
}

fn as_user(server: &Cluster, user: &str) -> Command {
    backup(&format!("-h 127.0.0.1 -p {} -U {user}", server.port()))
}

#[track_caller]
fn assert_backs_up(server: &Cluster, command: &mut Command) {
    let scratch = Scratch::new();
    command.arg("-D").arg(scratch.path()).succeeds();
    server.postgres().verify_backup(&scratch).unwrap();
}

#[track_caller]
fn assert_refused(command: &mut Command, words: &[&str]) -> String {
    let scratch = Scratch::new();
    let message = command.arg("-D").arg(scratch.join("backup")).fails_naming(words);
    assert!(!scratch.join("backup").exists());
    message
}

#[test]
fn each_authentication_method_lets_a_replication_role_in() {
    let Some(server) = server() else { return };
    assert_backs_up(server, &mut as_user(server, "by_trust"));
    for user in ["by_password", "by_md5", "by_scram"] {
        assert_backs_up(server, as_user(server, user).env("PGPASSWORD", PASSWORD));
    }
}

#[test]
fn a_wrong_password_is_refused_and_not_repeated() {
    let Some(server) = server() else { return };
    for user in ["by_password", "by_md5", "by_scram"] {
        let mut command = as_user(server, user);
        command.arg("-v").env("PGPASSWORD", "hunter2");
        let message = assert_refused(&mut command, &["password authentication failed", user]);
        assert!(!message.contains("hunter2"), "{message}");
    }
}

#[test]
fn other_refused_logins_give_their_cause() {
    let Some(server) = server() else { return };
    assert_refused(as_user(server, "by_scram").arg("-w"), &["password"]);
    assert_refused(&mut as_user(server, "stranger"), &["stranger", "does not exist"]);
    assert_refused(&mut as_user(server, "unprivileged"), &["walsender|WAL sender"]);
    assert_refused(&mut as_user(server, "by_socket"), &["pg_hba.conf"]);
}

#[test]
fn a_host_that_is_a_directory_means_its_unix_socket() {
    let Some(server) = server() else { return };
    let mut command = backup(&format!("-p {} -U by_socket", server.port()));
    assert_backs_up(server, command.arg("-h").arg(server.socket_dir()));
}

#[test]
fn the_environment_names_the_server() {
    let Some(server) = server() else { return };
    let mut command = backup("");
    command.env("PGHOST", server.socket_dir()).env("PGPORT", server.port().to_string());
    assert_backs_up(server, command.env("PGUSER", "by_socket"));
}

#[test]
fn flags_and_connection_strings_outrank_the_environment() {
    let Some(server) = server() else { return };
    let (port, empty) = (server.port(), Scratch::new());
    let other = ScriptedServer::start(|_| panic!("the environment was followed"));
    let keywords = format!("host=127.0.0.1 port={port} user=by_scram password='{PASSWORD}'");
    let uri = format!("postgresql://by_scram:s3cret%20p%C3%A4ss@127.0.0.1:{port}/");
    let mut commands = [as_user(server, "by_trust"), backup("-d"), backup("--dbname")];
    commands[1].arg(keywords);
    commands[2].arg(uri);
    for command in &mut commands {
        command.env("PGHOST", empty.path()).env("PGPORT", other.port().to_string());
        assert_backs_up(server, command.env("PGUSER", "stranger").env("PGPASSWORD", "wrong"));
    }
}

#[test]
fn an_absent_server_is_named() {
    let Some(postgres) = Postgres::newest() else { return };
    let mut server = Cluster::new(&postgres);
    server.stop();
    let port = server.port().to_string();
    assert_refused(&mut as_user(&server, "postgres"), &["127.0.0.1", &port, "refused"]);
    let directory = server.socket_dir().to_str().unwrap();
    let mut command = backup(&format!("-p {port} -U postgres"));
    assert_refused(command.args(["-h", directory]), &[directory, "no such file"]);
}

#[test]
fn a_server_of_another_protocol_is_an_error() {
    let server = ScriptedServer::start(|session| {
        session.read_startup();
        session.send_raw(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    });
    let mut command = backup("-d");
    assert_refused(command.arg(server.conninfo()), &["protocol|message|PostgreSQL"]);
}

#[test]
fn a_server_older_than_13_is_refused() {
    let server = ScriptedServer::start(|session| {
        session.accept("12.22");
        while session.read_query().is_some() {
            session.error("42601", "syntax error");
            session.ready();
        }
    });
    assert_refused(backup("-d").arg(server.conninfo()), &["12.22|version 12|PostgreSQL 12"]);
}
