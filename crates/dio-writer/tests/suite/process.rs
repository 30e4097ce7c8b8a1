//! Tests that change or inspect a whole process, and so each run in a child.

use std::io::ErrorKind;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use dio_writer::{Engine, EngineChoice, Ring};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::common::*;
use crate::seccomp::{ignore_size_signal, refuse, refuse_fcntl, refuse_statx_mask};

const CASE: &str = "DIO_WRITER_TEST_CASE";
const ENGINE: &str = "DIO_WRITER_ENGINE";

/// Runs `test` on each case, in a child that repeats the calling test with `engine(case)` set.
fn in_children<T>(cases: &[T], engine: impl Fn(&T) -> &str, test: impl Fn(&T)) {
    if let Ok(case) = env::var(CASE) {
        return test(&cases[case.parse::<usize>().unwrap()]);
    }
    for (index, case) in cases.iter().enumerate() {
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--test-threads=2"])
            .env(CASE, index.to_string())
            .env(ENGINE, engine(case))
            // A child that skips says so there.
            .stderr(Stdio::inherit())
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(text.contains("ok. 1 passed"), "case {index}, {}: {text}", output.status);
    }
}

fn in_child(test: impl Fn()) {
    in_children(&[()], |()| "auto", |()| test());
}

/// Writes files with the automatic choice, and returns it.
fn choice() -> EngineChoice {
    let ring = Ring::new().unwrap();
    round_trip(&ring, scratch().path());
    ring.engines().remove(0)
}

fn uring_is_chosen() -> bool {
    let choice = choice();
    if choice.engine() != Engine::Uring {
        pgbase_testkit::skip(format!("the engine here is {choice}"));
    }
    choice.engine() == Engine::Uring
}

fn limit(resource: Resource, value: u64) {
    setrlimit(resource, Rlimit { current: Some(value), ..getrlimit(resource) }).unwrap();
}

fn count(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

fn status_kib(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn the_environment_forces_an_engine_unless_the_caller_does() {
    in_children(
        &["buffered", "Uring!"],
        |name| name,
        |name| {
            if *name == "buffered" {
                assert_eq!(choice().to_string(), "buffered (forced by DIO_WRITER_ENGINE)");
            } else {
                let error = Ring::new().unwrap_err().to_string();
                assert!(error.starts_with("DIO_WRITER_ENGINE is \"Uring!\""), "{error}");
            }
            each_engine(|builder, dir| {
                let ring = builder.build().unwrap();
                ring.create(dir.join("f"), None).unwrap();
                assert_eq!(ring.engines()[0].reason(), "forced by the caller");
            });
        },
    );
}

#[test]
fn without_io_uring_threads_write_directly() {
    let cases = [
        (libc::SYS_io_uring_setup, libc::EPERM),
        (libc::SYS_io_uring_setup, libc::ENOSYS),
        (libc::SYS_io_uring_enter, libc::EPERM),
    ];
    in_children(
        &cases,
        |_| "auto",
        |&(call, errno)| {
            if !uring_is_chosen() {
                return;
            }
            refuse(call, errno);
            let cause = format!("(os error {errno})");
            let choice = choice();
            assert!(
                choice.engine() == Engine::Threads && choice.reason().contains(&cause),
                "{choice}"
            );
            let error = Ring::builder().engine(Engine::Uring).build().unwrap_err().to_string();
            assert!(error.contains("io_uring") && error.contains(&cause), "{error}");
        },
    );
}

#[test]
fn refusals_that_mean_buffered() {
    in_children(
        &["O_DIRECT", "alignment", "preallocation"],
        |_| "auto",
        |&word| {
            if !uring_is_chosen() {
                return;
            }
            match word {
                "O_DIRECT" => refuse_fcntl(libc::F_SETFL, libc::EINVAL),
                "preallocation" => refuse(libc::SYS_fallocate, libc::EOPNOTSUPP),
                _ => refuse_statx_mask(libc::STATX_DIOALIGN, libc::EINVAL),
            }
            let choice = choice();
            assert!(
                choice.engine() == Engine::Buffered && choice.reason().contains(word),
                "{choice}"
            );

            let (dir, forced) = (scratch(), Ring::builder().engine(Engine::Uring).build().unwrap());
            if word == "O_DIRECT" {
                let error = forced.create(dir.path().join("f"), None).unwrap_err();
                assert!(error.to_string().contains("direct I/O"), "{error}");
            } else {
                round_trip(&forced, dir.path());
                assert_eq!(forced.engines()[0].engine(), Engine::Uring);
            }
        },
    );
}

#[test]
fn hints_may_fail() {
    in_child(|| {
        refuse(libc::SYS_fallocate, libc::ENOSPC);
        refuse(libc::SYS_sync_file_range, libc::ENOSYS);
        each_engine(|builder, dir| round_trip(&builder.build().unwrap(), dir));
    });
}

#[test]
fn late_failures_name_their_file() {
    let cases = [
        (libc::SYS_fsync, true, "sync"),
        (libc::SYS_ftruncate, true, "set the length of"),
        (libc::SYS_sync_file_range, false, "write"),
    ];
    in_children(
        &cases,
        |_| "auto",
        |&(call, sync, action)| {
            refuse(call, libc::EIO);
            each_engine(|builder, dir| {
                let ring = builder.sync_on_close(sync).build().unwrap();
                let mut writer = ring.create(dir.join("f"), None).unwrap();
                let _ =
                    writer.append(&data(1, MIB + 1)).and_then(|()| writer.close_in_background());
                let error = ring.drain().unwrap_err().to_string();
                assert!(
                    error.starts_with(&format!("could not {action} {:?}", dir.join("f"))),
                    "{error}"
                );
                assert!(error.ends_with("(os error 5)"), "{error}");
            });
        },
    );
}

#[test]
fn a_failed_sync_is_final() {
    in_child(|| {
        // The fsync that would follow at close is left working.
        refuse(libc::SYS_fdatasync, libc::EIO);
        each_engine(|builder, dir| {
            let ring = builder.sync_on_close(true).build().unwrap();
            let mut writer = ring.create(dir.join("f"), None).unwrap();
            writer.append(b"data").unwrap();
            for result in [writer.sync(), writer.sync(), writer.finish(), ring.drain()] {
                assert!(result.unwrap_err().to_string().starts_with("could not sync"));
            }
        });
    });
}

#[test]
fn a_write_cut_short_by_the_size_limit_is_an_error() {
    in_child(|| {
        ignore_size_signal();
        limit(Resource::Fsize, 3 << 19);
        each_engine(|builder, dir| {
            let mut writer = builder.build().unwrap().create(dir.join("f"), None).unwrap();
            let result = writer.append(&data(1, 2 * MIB)).and_then(|()| writer.finish());
            assert_eq!(result.unwrap_err().kind(), ErrorKind::FileTooLarge);
        });
    });
}

#[test]
fn many_files_fit_a_low_descriptor_limit() {
    in_child(|| {
        limit(Resource::Nofile, 32);
        each_engine(|builder, dir| {
            let ring = builder.sync_on_close(true).build().unwrap();
            for n in 0..200 {
                let mut writer = ring.create(dir.join(n.to_string()), Some(100)).unwrap();
                writer.append(&data(n, 100)).unwrap();
                writer.close_in_background().unwrap();
            }
            ring.drain().unwrap();
            (0..200).for_each(|n| assert_holds(&dir.join(n.to_string()), &data(n, 100)));
        });
    });
}

#[test]
fn the_last_handle_leaves_no_thread_or_descriptor() {
    in_child(|| {
        let (threads, descriptors) = (count("/proc/self/task"), count("/proc/self/fd"));
        each_engine(|builder, dir| {
            let ring = builder.sync_on_close(true).build().unwrap();
            round_trip(&ring, dir);
            let mut writer = ring.create(dir.join("dropped"), None).unwrap();
            drop(ring);
            writer.append(&data(1, 10 * MIB)).unwrap();
            assert!(count("/proc/self/task") > threads);
            drop(writer);
            assert_eq!(count("/proc/self/fd"), descriptors);
            // A joined thread stays listed for a moment.
            let gone = |_| {
                thread::sleep(Duration::from_millis(5));
                count("/proc/self/task") == threads
            };
            assert!((0..6000).any(gone));
        });
    });
}

#[test]
fn buffers_cost_memory_only_once_used() {
    in_child(|| {
        let bytes = data(1, MIB);
        each_engine(|builder, dir| {
            let before = status_kib("RssAnon");
            let ring = builder.buffers(256, 1 << 20).build().unwrap();
            let mut writer = ring.create(dir.join("f"), None).unwrap();
            for _ in 0..24 {
                writer.append(&bytes).unwrap();
                std::io::Write::flush(&mut writer).unwrap();
            }
            assert!(status_kib("RssAnon") < before + 12 * KIB);
        });
    });
}
