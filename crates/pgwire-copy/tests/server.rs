//! Each kind of copy, with a real server at the other end.

use std::io::Write;
use std::net::TcpStream;

use pgbase_testkit::{Cluster, Postgres};
use pgwire_copy::{Event, Format, Reader, backup, encode, wal};

struct Connection(Reader<TcpStream>);

impl Connection {
    fn open(cluster: &Cluster, replication: bool) -> Self {
        let mut socket = TcpStream::connect(("127.0.0.1", cluster.port())).unwrap();
        let body = format!("\0\x03\0\0user\0postgres\0replication\0{replication}\0\0");
        socket
            .write_all(&[&(body.len() as u32 + 4).to_be_bytes(), body.as_bytes()].concat())
            .unwrap();
        // An odd size, so that messages are split everywhere.
        let mut connection = Self(Reader::with_capacity(4099, socket));
        connection.until_ready(|_| {}).unwrap();
        connection
    }

    fn send(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let mut wire = Vec::new();
        write(&mut wire);
        self.0.get_mut().write_all(&wire).unwrap();
    }

    fn query(&mut self, text: &str) -> &mut Self {
        self.send(|wire| encode::message(wire, b'Q', format!("{text}\0").as_bytes()).unwrap());
        self
    }

    /// Shows each event up to ReadyForQuery, and returns any error's code and text.
    fn until_ready(&mut self, mut visit: impl FnMut(Event)) -> Result<(), String> {
        let mut outcome = Ok(());
        loop {
            match self.0.next_event().unwrap() {
                Event::Other { tag: b'Z', .. } => return outcome,
                Event::Error(report) => {
                    outcome = Err(format!("{} {report}", report.code().escape_ascii()))
                }
                event => visit(event),
            }
        }
    }
}

#[test]
fn rows_go_in_and_come_out_with_notices_and_errors_among_them() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = postgres.cluster().start();
    cluster.sql(
        "create table t (n int, s text);
         create function loud(n int) returns int language plpgsql as $$ begin raise notice 'row %', n; return n; end $$",
    );
    let mut connection = Connection::open(&cluster, false);
    let rows: String = (1..=300).map(|n| format!("{n}\t{}\n", "s".repeat(n * 40))).collect();

    let Event::CopyIn(response) = connection.query("copy t from stdin").0.next_event().unwrap()
    else {
        panic!()
    };
    assert!(response.columns().eq([Format::Text; 2]));
    connection.send(|wire| rows.as_bytes().chunks(7777).for_each(|part| encode::data(wire, part)));
    connection.send(encode::done);
    connection.until_ready(|_| {}).unwrap();

    connection.query("copy t from stdin").send(|wire| encode::fail(wire, "changed my mind"));
    assert_eq!(
        connection.until_ready(|_| {}).unwrap_err(),
        "57014 ERROR: COPY from stdin failed: changed my mind"
    );

    let (mut copied, mut ends, mut notices, mut zone) = (Vec::new(), 0, 0, Vec::new());
    connection
        .query("set timezone = 'Asia/Tokyo'; copy (select loud(n), s from t order by n) to stdout");
    let outcome = connection.until_ready(|event| match event {
        Event::Data(chunk) => {
            copied.extend_from_slice(chunk.bytes());
            ends += usize::from(chunk.is_last());
        }
        Event::Notice(notice) => notices += usize::from(notice.message().starts_with(b"row ")),
        Event::Parameter { name: b"TimeZone", value } => zone = value.to_vec(),
        _ => {}
    });
    assert_eq!((outcome, ends, notices, &zone[..]), (Ok(()), 300, 300, &b"Asia/Tokyo"[..]));
    assert!(copied == rows.as_bytes());

    connection
        .query("copy (select 1 / (9 - g) from generate_series(1, 9) g) to stdout (format binary)");
    assert!(
        matches!(connection.0.next_event().unwrap(), Event::CopyOut(response) if response.format() == Format::Binary)
    );
    let outcome = connection.until_ready(|event| assert!(matches!(event, Event::Data(_))));
    assert_eq!(outcome.unwrap_err(), "22012 ERROR: division by zero");
}

#[test]
fn a_base_backup_decodes() {
    let Some(postgres) = Postgres::at_least(15) else { return };
    let cluster = postgres.cluster().start();
    let location = cluster.create_tablespace("space");
    let (mut decoder, mut parts, mut progress) = (backup::Decoder::new(), Vec::new(), 0);
    let mut connection = Connection::open(&cluster, true);
    let outcome =
        connection.query("BASE_BACKUP (CHECKPOINT 'fast', MANIFEST 'yes')").until_ready(|event| {
            let Event::Data(chunk) = event else { return };
            match decoder.decode(chunk).unwrap() {
                Some(backup::Message::Archive { name, path }) => {
                    parts.push((name.to_vec(), path.to_vec(), Vec::new()))
                }
                Some(backup::Message::Manifest) => parts.push(Default::default()),
                Some(backup::Message::Data(bytes)) => {
                    parts.last_mut().unwrap().2.extend_from_slice(bytes)
                }
                Some(backup::Message::Progress(bytes)) => progress = bytes,
                _ => {}
            }
        });
    outcome.unwrap();
    let [space, base, manifest] = &parts[..] else { panic!("{} parts", parts.len()) };
    assert_eq!(space.1, location.as_os_str().as_encoded_bytes());
    assert_eq!(
        (&base.0[..], &base.1[..], &base.2[..12]),
        (&b"base.tar"[..], &b""[..], &b"backup_label"[..])
    );
    assert_eq!(progress, (space.2.len() + base.2.len()) as u64);
    assert!(
        manifest.2.starts_with(b"{ \"PostgreSQL-Backup-Manifest") && manifest.2.ends_with(b"\"}\n")
    );
}

#[test]
fn streamed_wal_matches_its_file_and_the_server_reads_our_status() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = postgres.cluster().start();
    cluster.sql("create table t as select generate_series(1, 20000)");
    let row = cluster.sql(
        "select l - '0/0', w.* from pg_current_wal_flush_lsn() l, pg_walfile_name_offset(l) w",
    );
    let [end, file, length] = row.trim().split('|').collect::<Vec<_>>()[..] else {
        panic!("{row}")
    };
    let length: usize = length.parse().unwrap();
    let from = end.parse::<u64>().unwrap() - length as u64;

    let mut connection = Connection::open(&cluster, true);
    connection.query(&format!("START_REPLICATION 0/{from:X}"));
    assert!(matches!(connection.0.next_event().unwrap(), Event::CopyBoth(_)));
    let sent = wal::Timestamp(86_400_000_000);
    connection.send(|wire| {
        wal::Status::new(0x30, 0x20, 0x10, sent).with_reply_requested(true).encode(wire)
    });
    let (mut decoder, mut streamed, mut answered) = (wal::Decoder::new(), Vec::new(), false);
    while streamed.len() < length || !answered {
        let Event::Data(chunk) = connection.0.next_event().unwrap() else { panic!() };
        match decoder.decode(chunk).unwrap() {
            Some(wal::Message::Data { start, bytes, .. }) => {
                assert_eq!(start, from + streamed.len() as u64);
                streamed.extend_from_slice(bytes);
            }
            Some(wal::Message::Keepalive { time, .. }) => {
                assert!(time.0.abs_diff(wal::Timestamp::now().0) < 3_600_000_000);
                answered = true;
            }
            _ => {}
        }
    }
    assert!(
        streamed[..length]
            == std::fs::read(cluster.data_dir().join("pg_wal").join(file)).unwrap()[..length]
    );
    cluster.wait_for(
        "select (write_lsn, flush_lsn, replay_lsn, reply_time) = ('0/30', '0/20', '0/10', '2000-01-02 00:00Z')
         from pg_stat_replication",
    );
    connection.send(encode::done);
    connection.until_ready(|_| {}).unwrap();
}
