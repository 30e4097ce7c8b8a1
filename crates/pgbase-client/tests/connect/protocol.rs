//! What a server or a socket may do at any time.

use std::io::{self, Read, Write};

use pgbase_client::{Config, Connection, ConnectorStream, Mode, ReceiveWal};
use pgbase_core::Context;
use pgbase_format::Lsn;
use pgbase_testkit::{Scratch, ScriptedServer};

use crate::judge::{User, assert_has, server};

#[test]
fn a_session_outlives_notifications_and_copies() {
    let Some(server) = server() else { return };
    let mut connection = User::of(server).open("", Mode::Sql).unwrap();
    connection.query("CREATE TEMP TABLE t (n int); LISTEN news; NOTIFY news").unwrap();
    let refused = connection.query("COPY t FROM STDIN").unwrap_err();
    assert_has(&refused.to_string(), "sends no COPY data");
    connection.query("COPY t TO STDOUT").unwrap_err();
    assert_eq!(connection.query_one("SELECT 7").unwrap().get::<u8>(0).unwrap(), 7);
}

/// A real server sends one if half of `wal_sender_timeout` passes before it has the answer.
#[test]
fn a_keepalive_may_follow_the_end_of_a_timeline() {
    let wal = |start: u64| [&b"w"[..], &start.to_be_bytes(), &[0; 16], &[1; 16]].concat();
    let server = ScriptedServer::start(move |session| {
        session.accept("18.1");
        while let Some(query) = session.read_query() {
            let row: &[_] = match query.as_str() {
                "IDENTIFY_SYSTEM" => &[Some("7"), Some("1"), Some("0/100000")],
                "SHOW wal_segment_size" => &[Some("1MB")],
                "SHOW data_directory_mode" => &[Some("0700")],
                "TIMELINE_HISTORY 2" => &[Some("00000002.history"), Some("1\t0/100010\tx\n")],
                _ if query.starts_with("SHOW") => &[Some("0")],
                _ => {
                    session.copy_both();
                    session.send(b'd', &wal(0x10_0000));
                    if query.ends_with("TIMELINE 1") {
                        session.send(b'c', b"");
                        session.send(b'd', &[&b"k"[..], &[0; 16], &[1]].concat());
                    } else {
                        session.send(b'd', &wal(0x10_0010));
                    }
                    while session.read_message().is_some_and(|(tag, _)| tag != b'c') {}
                    &[Some("2"), Some("0/100010")]
                }
            };
            session.rows(&vec!["column"; row.len()], &[row]);
            session.ready();
        }
    });
    let (config, scratch) = (server.conninfo().parse::<Config>().unwrap(), Scratch::new());
    let receiver = ReceiveWal::new(config.without_environment(), scratch.path()).reconnect(false);
    let report = receiver.stop_after(Lsn(0x10_0018)).run().unwrap();
    assert_eq!(report.end_timeline().zip(report.end_lsn()), Some((2, Lsn(0x10_0020))));
}

/// A socket whose keepalives went unanswered says so once, and then seems closed.
struct GivenUp {
    on_write: bool,
    error: Option<io::Error>,
}

impl Read for GivenUp {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.error.take().map_or(Ok(0), Err)
    }
}

impl Write for GivenUp {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.error.take_if(|_| self.on_write).map_or(Ok(bytes.len()), Err)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_connection_that_tcp_gave_up_is_reported_as_timed_out() {
    let timed_out = || io::Error::from_raw_os_error(libc::ETIMEDOUT);
    for on_write in [false, true] {
        let config = "user=postgres sslmode=disable".parse::<Config>().unwrap();
        let config = config.without_environment().connector(move |_| {
            Ok(ConnectorStream::with_timeouts(GivenUp { on_write, error: Some(timed_out()) }))
        });
        let error = Connection::open(&config, Mode::Sql, &Context::new()).unwrap_err();
        assert_has(&error.to_string(), &timed_out().to_string());
    }
}
