use std::os::unix::process::ExitStatusExt;

use pgbase_testkit::{HttpFault, HttpProxy, S3Server};

use super::*;
use crate::encryption::Key;

fn via(port: u16, arguments: &str) -> Command {
    let mut command = pgbase(arguments);
    command.envs(S3Server::variables(port));
    command
}

#[test]
fn a_backlog_and_a_recovery_make_few_requests_and_list_little() {
    let (Some(recording), Some(server), Some(key)) = (recording(), S3Server::shared(), Key::new())
    else {
        return;
    };
    let (prefix, proxy) = (server.prefix(), HttpProxy::start(server.port(), |_| HttpFault::None));
    let (scratch, names) = (Scratch::new(), &recording.segments);
    let wal = recording.backlog(&scratch, 1..12);
    // The exit status, and the number of requests.
    let run = |arguments: String| {
        let before = proxy.log().len();
        let mut command = via(proxy.port(), &format!("repo {arguments} --repo {}", prefix.url()));
        let (status, _) = command.current_dir(&scratch).launch().finish();
        (status.code().unwrap(), proxy.log().len() - before)
    };
    assert_eq!(run(format!("init {}", key.encrypt_to())).0, 0);
    let push = |path: &Path| run(format!("wal-push {}", path.display()));
    assert_eq!(push(&recording.path(0)).0, 0);
    assert_eq!(push(&recording.path(0)), (0, 5));
    let (status, requests) = push(&wal.join(&names[1]));
    assert!(status == 0 && requests <= 2 * 11 + 9, "{requests}");
    for name in &names[2..] {
        assert_eq!(push(&wal.join(name)), (0, 0));
    }

    let get = |name: &str| run(format!("wal-get {} {name} pg_wal/RECOVERYXLOG", key.identity()));
    let requests = [0, 1, 2, 3, 4].map(|index| {
        let (status, requests) = get(&names[index]);
        assert!(
            status == 0 && fs::read(wal.join("RECOVERYXLOG")).unwrap() == recording.bytes(index)
        );
        requests
    });
    assert_eq!(requests, [3, 6, 0, 0, 0]);
    let before = proxy.log().len();
    assert_eq!(get("000000010000000100000100"), (ABSENT, 5));
    for (request, _) in proxy.log()[before..].iter().filter(|it| it.0.target.contains("prefix=")) {
        assert!(request.target.contains("%2F00000001"), "{} lists too much", request.target);
    }
}

#[test]
fn an_outage_at_any_request_never_passes_for_an_absent_file() {
    let (Some(recording), Some(server)) = (recording(), S3Server::shared()) else { return };
    let (prefix, scratch, names) = (server.prefix(), Scratch::new(), &recording.segments);
    let command = |port, arguments: &str| {
        let mut command = via(port, &format!("repo {arguments} --repo {}", prefix.url()));
        command.current_dir(&scratch);
        command
    };
    command(server.port(), "init").succeeds();
    command(server.port(), "wal-push").arg(recording.path(0)).succeeds();
    let denied = HttpFault::Reply(403, "<Error><Code>AccessDenied</Code></Error>");
    for (name, fault) in [(&names[0], &denied), (&names[1], &denied), (&names[1], &HttpFault::BUSY)]
    {
        for served in 0.. {
            let (count, chosen) = (std::sync::atomic::AtomicUsize::new(0), fault.clone());
            let proxy = HttpProxy::start(server.port(), move |_| {
                let number = count.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                if number < served { HttpFault::None } else { chosen.clone() }
            });
            let mut get = command(proxy.port(), &format!("wal-get {name} file"));
            if *fault == HttpFault::BUSY {
                get.arg("--bucket-patience=0");
            }
            let (status, message) = get.launch().finish();
            if proxy.count(fault) == 0 {
                assert!(served >= 3);
                assert_eq!(status.code(), Some(if *name == names[0] { 0 } else { ABSENT }));
                break;
            }
            assert_eq!(status.code(), Some(FAILED), "after {served} requests: {message}");
        }
    }

    // A server that shuts down expects its command to die of the signal.
    let proxy = HttpProxy::start(server.port(), |_| HttpFault::Stall);
    let mut running = command(proxy.port(), &format!("wal-get {} file", names[1])).launch();
    running.wait_until("a request is made", || !proxy.log().is_empty());
    running.signal("TERM");
    assert_eq!(running.finish().0.signal(), Some(15));
}
