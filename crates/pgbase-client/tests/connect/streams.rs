//! Streams that the caller supplies.

use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::sync::{Mutex, mpsc};

use pgbase_client::{Config, Connection, ConnectorStream, Mode};
use pgbase_core::{CancelToken, Context, Error};
use pgbase_testkit::{Certificate, Postgres};

use crate::judge::assert_has;

type Wrap = fn(TcpStream) -> io::Result<ConnectorStream>;

const KINDS: &[Wrap] = &[
    |socket| Ok(socket.into()),
    |socket| Ok(ConnectorStream::from_halves(socket.try_clone()?, socket)),
    |socket| socket.set_nonblocking(true).map(|()| ConnectorStream::with_timeouts(socket)),
    #[cfg(feature = "tokio")]
    asynchronous,
];

#[cfg(feature = "tokio")]
fn asynchronous(socket: TcpStream) -> io::Result<ConnectorStream> {
    use tokio::runtime::{Builder, Handle};

    static RUNTIME: std::sync::LazyLock<Handle> = std::sync::LazyLock::new(|| {
        let runtime = Builder::new_current_thread().enable_io().build().unwrap();
        let handle = runtime.handle().clone();
        std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
        handle
    });
    socket.set_nonblocking(true)?;
    let _entered = RUNTIME.enter();
    Ok(ConnectorStream::from_tokio(tokio::net::TcpStream::from_std(socket)?))
}

fn through(port: u16, wrap: Wrap, settings: &str) -> Config {
    let config: Config = format!("host=localhost port={port} {settings}").parse().unwrap();
    config.without_environment().connector(move |endpoint| {
        assert_eq!((endpoint.host(), endpoint.port()), ("localhost", port));
        wrap(TcpStream::connect(("127.0.0.1", port))?)
    })
}

#[test]
fn every_kind_carries_bulk_data_both_ways_with_and_without_tls() {
    let (Some(postgres), Some(root)) = (Postgres::newest(), Certificate::authority("root")) else {
        return;
    };
    let server = postgres.cluster().tls(&root).start();
    let text: String = (0..300_000).map(|number| format!("{number},")).collect();
    let modes = ["disable", "verify-full"];
    for mode in &modes[..if cfg!(feature = "tls") { 2 } else { 1 }] {
        for &wrap in KINDS {
            let settings =
                format!("user=postgres sslmode={mode} sslrootcert={}", root.path().display());
            let config = through(server.port(), wrap, &settings);
            let first = Connection::open(&config, Mode::Replication, &Context::new()).unwrap();
            let mut connection = first.open_sibling(Mode::Sql).unwrap();
            assert_eq!(connection.is_encrypted(), *mode != "disable");
            let rows =
                connection.query(format!("SELECT unnest(string_to_array('{text}', '000,'))"));
            let parts: Vec<String> = rows.unwrap().iter().map(|row| row.get(0).unwrap()).collect();
            assert!(parts.join("000,") == text);
        }
    }
}

#[test]
fn every_kind_can_be_cancelled_while_the_server_says_nothing() {
    for &wrap in KINDS {
        let (listener, cancel) = (TcpListener::bind("127.0.0.1:0").unwrap(), CancelToken::new());
        let config = through(listener.local_addr().unwrap().port(), wrap, "user=postgres");
        let context = Context::new().with_cancel_token(&cancel);
        let client = std::thread::spawn(move || Connection::open(&config, Mode::Sql, &context));
        let (mut socket, _) = listener.accept().unwrap();
        socket.read_exact(&mut [0; 8]).unwrap();
        cancel.cancel();
        assert!(matches!(client.join().unwrap(), Err(Error::Cancelled)));
    }
}

#[test]
fn a_connector_may_fail_or_hang() {
    let config = Config::new().without_environment().set("user", "postgres").unwrap();
    let failing = config.clone().connector(|_| Err(io::Error::other("no tunnel")));
    let error = Connection::open(&failing, Mode::Sql, &Context::new()).unwrap_err();
    assert_has(&error.to_string(), "no tunnel");

    let (cancel, (_release, released)) = (CancelToken::new(), mpsc::channel::<()>());
    let (context, released) = (Context::new().with_cancel_token(&cancel), Mutex::new(released));
    let hanging = config.connector(move |_| {
        cancel.cancel();
        Err(io::Error::other(released.lock().unwrap().recv().unwrap_err()))
    });
    assert!(matches!(Connection::open(&hanging, Mode::Sql, &context), Err(Error::Cancelled)));
}
