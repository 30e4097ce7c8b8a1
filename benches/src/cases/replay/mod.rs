//! A real backup, recorded and then sent from memory, so that the server is not the limit.

mod recording;

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use pgbase_testkit::RunCommand;

use super::backup::DISCARD;
use crate::Result;
use crate::bench::Bench;
use crate::case::{Case, Contender, Plan, Role};
use recording::Recording;

pub const CASE: Case = Case {
    name: "replay",
    about: "Replayed from memory in messages of 256 KiB, and discarded",
    plan,
};

/// There is no output to verify. pgbase compares each file's CRC with the manifest, and the bare
/// loop counts its bytes.
fn plan(bench: &Bench) -> Result<Plan<'_>> {
    let listener = Arc::new(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
    let port = listener.local_addr()?.port().to_string();
    let pgbase = || {
        let mut command = bench.pgbase("backup");
        command.args(["-d", &format!("host=127.0.0.1 port={port} user=postgres sslmode=disable")]);
        command.args(["-c", "fast"]).args(DISCARD.split(' '));
        command
    };

    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, bench.source()?.port()))?;
    let recorder = serve_once(&listener, move |client| Recording::make(client, &server));
    pgbase().try_run()?;
    let recording = Arc::new(recorder.join().map_err(|_| "the recorder panicked")??);

    let bare = |flags: &[&str]| -> Result<_> {
        let mut command = bench.contender("read-socket")?;
        command.args([&port, &recording.bytes().to_string()]).args(flags);
        Ok(command)
    };
    let served = |label: &str, command: Command, send: fn(&Recording, &TcpStream) -> _| {
        let (listener, recording) = (Arc::clone(&listener), Arc::clone(&recording));
        Contender::new(label, command).before(move || {
            let recording = Arc::clone(&recording);
            // If sending fails, so does the client.
            serve_once(&listener, move |client| send(&recording, client));
            Ok(())
        })
    };
    Ok(Plan {
        bytes: recording.bytes(),
        ours: served(&format!("`pgbase backup {DISCARD}`"), pgbase(), Recording::converse),
        peer: served("a bare loop of 256 KiB reads", bare(&[])?, Recording::send_all),
        others: vec![
            served(
                "the same with our low-water mark",
                bare(&["--low-water"])?,
                Recording::send_all,
            )
            .role(Role::SecondPeer),
        ],
    })
}

fn serve_once<T: Send + 'static>(
    listener: &Arc<TcpListener>,
    serve: impl FnOnce(&TcpStream) -> io::Result<T> + Send + 'static,
) -> JoinHandle<io::Result<T>> {
    let listener = Arc::clone(listener);
    thread::spawn(move || {
        let (client, _) = listener.accept()?;
        client.set_nodelay(true)?;
        serve(&client).inspect_err(|error| eprintln!("warning: the replay failed: {error}"))
    })
}
