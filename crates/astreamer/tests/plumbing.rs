//! Tee, progress, throttle, offload, and the adapters to `Read` and `Write`.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use astreamer::{
    Blackhole, ByteCounter, ByteSink, CancelToken, Collect, Error, Flush, Member, MemberSink,
    Offload, RateLimit, Result, SinkWriter, Tee, Throttle, WriteSink, pipe, pump, read_range,
};

#[derive(Debug, thiserror::Error)]
#[error("the user's own error")]
struct Mine;

/// Describes each call to a closure, which decides how it ends.
struct Spy(Box<dyn FnMut(String) -> Result<()> + Send>);

fn bytes(spy: impl FnMut(String) -> Result<()> + Send + 'static) -> Box<dyn ByteSink> {
    Box::new(Spy(Box::new(spy)))
}

fn members(spy: impl FnMut(String) -> Result<()> + Send + 'static) -> Box<dyn MemberSink> {
    Box::new(Spy(Box::new(spy)))
}

impl ByteSink for Spy {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0(format!("write {}", bytes.len()))
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        self.0(format!("{how:?}"))
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.0("finish".into())
    }
}

impl MemberSink for Spy {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.0(format!("begin {}", member.as_path().display()))
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.0(format!("data {}", bytes.escape_ascii()))
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.0(format!("from {}", bytes.escape_ascii())))
    }

    fn end(&mut self) -> Result<()> {
        self.0("end".into())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.0("finish".into())
    }
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn spy(&self, prefix: &'static str) -> impl FnMut(String) -> Result<()> + use<> {
        let log = self.clone();
        move |call| {
            log.0.lock().unwrap().push(format!("{prefix}{call}"));
            Ok(())
        }
    }

    fn take(&self) -> String {
        std::mem::take(&mut *self.0.lock().unwrap()).join(", ")
    }
}

const ONE_MEMBER: &str = "begin f, data ab, from 234, end, ";

fn send_members(count: usize, mut sink: Box<dyn MemberSink>) {
    for _ in 0..count {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"0123456").unwrap();
        sink.begin(&Member::file("f", 5)).unwrap();
        sink.data(b"ab").unwrap();
        sink.data_from(&file, 2..5).unwrap();
        sink.end().unwrap();
    }
    sink.finish().unwrap();
}

fn pattern(length: usize) -> Vec<u8> {
    (0..=250).collect::<Vec<u8>>().repeat(length / 251)
}

fn limit(bytes_per_second: u64) -> RateLimit {
    RateLimit::new(bytes_per_second.try_into().unwrap())
}

#[test]
fn member_stages_forward_every_call() {
    let (log, (report, increments)) = (Log::default(), mpsc::channel());
    let cancel = CancelToken::new();
    let chain = Offload::members(&cancel, members(log.spy(""))).unwrap();
    let chain = Throttle::new(limit(u64::MAX), &cancel, Box::new(chain));
    let chain = ByteCounter::new(move |bytes| report.send(bytes).unwrap(), Box::new(chain));
    send_members(100, Box::new(Tee::new(Box::new(Blackhole), Box::new(chain))));
    assert_eq!(log.take(), ONE_MEMBER.repeat(100) + "finish");
    assert_eq!(increments.iter().collect::<Vec<_>>(), [2, 3].repeat(100));
}

#[test]
fn a_tee_finishes_its_second_branch_only_after_the_first() {
    let log = Log::default();
    let mut tee = Box::new(Tee::new(bytes(log.spy("1 ")), bytes(log.spy("2 "))));
    tee.write(b"abc").unwrap();
    tee.flush(Flush::Durable).unwrap();
    tee.finish().unwrap();
    assert_eq!(log.take(), "1 write 3, 2 write 3, 1 Durable, 2 Durable, 1 finish, 2 finish");

    let refuse = |_| Err(Error::other(Mine));
    assert!(Box::new(Tee::new(bytes(refuse), bytes(log.spy("")))).finish().is_err());
    assert!(Box::new(Tee::new(members(refuse), members(log.spy("")))).finish().is_err());
    assert_eq!(log.take(), "");
}

#[test]
fn a_throttle_paces_in_pieces_and_can_be_cancelled() {
    let (log, start) = (Log::default(), Instant::now());
    let mut throttle = Throttle::new(limit(8192), &CancelToken::new(), bytes(log.spy("")));
    throttle.write(&[0; 1500]).unwrap();
    assert!(start.elapsed() >= Duration::from_millis(170));
    assert_eq!(log.take(), "write 1024, write 476");

    let cancel = CancelToken::new();
    let mut throttle = Throttle::new(limit(1), &cancel, bytes(|_| Ok(())));
    let writer = thread::spawn(move || throttle.write(&[0; 100_000]));
    cancel.cancel();
    assert!(matches!(writer.join().unwrap(), Err(Error::Cancelled)));
}

#[test]
fn offload_keeps_the_stream_and_batches_small_writes() {
    let (data, (sink, output)) = (pattern(300_000), Collect::new(1 << 20));
    let offload = Offload::bytes(&CancelToken::new(), Box::new(sink)).unwrap();
    let mut offload = Box::new(offload.buffers(2, 4096));
    data.chunks(9001).for_each(|piece| offload.write(piece).unwrap());
    offload.finish().unwrap();
    assert!(output.is_finished() && output.take() == data);

    let log = Log::default();
    let mut offload = Offload::bytes(&CancelToken::new(), bytes(log.spy(""))).unwrap();
    (0..1000).for_each(|_| offload.write(b"abc").unwrap());
    offload.flush(Flush::Durable).unwrap();
    assert_eq!(log.take(), "write 3000, Durable");
    offload.write(b"never sent").unwrap();
    drop(offload);
    assert_eq!(log.take(), "");
    assert_eq!(Arc::strong_count(&log.0), 1, "the far side outlived the drop");
}

#[test]
fn offload_brings_back_errors_and_panics() {
    for failing in ["write", "PassOn", "finish"] {
        let run = |fail: fn() -> Result<()>| {
            let far = bytes(move |call| if call.starts_with(failing) { fail() } else { Ok(()) });
            let mut offload = Box::new(Offload::bytes(&CancelToken::new(), far)?);
            offload.write(&vec![0; 4 << 20])?;
            offload.flush(Flush::PassOn)?;
            offload.finish()
        };
        assert!(run(|| Err(Error::other(Mine))).unwrap_err().downcast_ref::<Mine>().is_some());
        let panic = catch_unwind(AssertUnwindSafe(|| run(|| panic!("far side")))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"far side"));
    }
}

#[test]
fn offload_takes_no_more_than_its_pool_and_a_wait_can_be_cancelled() {
    let cancel = CancelToken::new();
    let (release, stall) = mpsc::channel::<()>();
    let far = bytes(move |_| stall.recv().map_err(Error::other));
    let mut offload = Offload::bytes(&cancel, far).unwrap().buffers(3, 4096);
    offload.write(&[0; 3 * 4096 - 1]).unwrap();
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(50));
        cancel.cancel();
    });
    let result = offload.write(&[0]);
    drop(release);
    assert!(matches!(result, Err(Error::Cancelled)));
}

#[test]
fn a_pipe_ends_only_if_its_sink_was_finished() {
    for finish in [true, false] {
        let (mut sink, mut reader) = pipe(&CancelToken::new());
        sink.write(b"first line\n").unwrap();
        assert_eq!(reader.by_ref().lines().next().unwrap().unwrap(), "first line");
        let writer = thread::spawn(move || {
            pattern(2 << 20).chunks(100_003).for_each(|piece| sink.write(piece).unwrap());
            if finish {
                Box::new(sink).finish().unwrap();
            }
        });
        let mut read = Vec::new();
        let result = reader.read_to_end(&mut read).map_err(|error| Error::io("read", error));
        assert!(read == pattern(2 << 20));
        assert!(if finish { result.is_ok() } else { matches!(result, Err(Error::Aborted)) });
        assert_eq!(reader.read(&mut [0]).ok(), finish.then_some(0));
        writer.join().unwrap();
    }
}

#[test]
fn a_blocked_pipe_is_freed_by_a_dropped_reader_or_by_cancelling() {
    let (mut sink, mut reader) = pipe(&CancelToken::new());
    let writer = thread::spawn(move || sink.write(&vec![0; 1 << 20]));
    reader.read_exact(&mut [0]).unwrap();
    drop(reader);
    assert!(matches!(writer.join().unwrap(), Err(Error::ReaderGone)));

    let cancel = CancelToken::new();
    let ((mut sink, _idle_reader), (_idle_sink, reader)) = (pipe(&cancel), pipe(&cancel));
    let writer = thread::spawn(move || sink.write(&vec![0; 1 << 20]));
    let reader = thread::spawn(move || pump(reader, &mut Blackhole, &CancelToken::new()));
    cancel.cancel();
    assert!(matches!(writer.join().unwrap(), Err(Error::Cancelled)));
    assert!(matches!(reader.join().unwrap(), Err(Error::Cancelled)));
}

#[test]
fn an_error_survives_the_trip_through_io() {
    let mut writer = SinkWriter::new(bytes(|_| Err(Error::other(Mine))));
    let error = WriteSink::new(&mut writer).write(b"x").unwrap_err();
    assert!(matches!(error, Error::Other(_)) && error.downcast_ref::<Mine>().is_some());
    assert!(matches!(writer.finish(), Err(Error::AlreadyFailed)));

    assert!(Error::io("read", io::Error::other(Mine)).downcast_ref::<Mine>().is_some());
    let kind = |kind: io::ErrorKind| io::Error::from(Error::io("write", kind)).kind();
    assert_eq!(kind(io::ErrorKind::StorageFull), io::ErrorKind::StorageFull);
    assert_eq!(kind(io::ErrorKind::Interrupted), io::ErrorKind::Other);
}

#[test]
fn pump_fills_a_writer_and_collect_keeps_to_its_limit() {
    let (data, cancel) = (pattern(600_000), CancelToken::new());
    let (sink, output) = Collect::new(data.len());
    let mut writer = SinkWriter::new(Box::new(sink));
    let pumped = pump(&data[..], &mut WriteSink::new(&mut writer), &cancel).unwrap();
    assert_eq!(pumped, data.len() as u64);
    assert!(writer.write(b"x").unwrap_err().to_string().contains("limit"));
    assert!(!output.is_finished() && output.take() == data);

    cancel.cancel();
    assert!(matches!(pump(io::repeat(0), &mut Blackhole, &cancel), Err(Error::Cancelled)));
}

#[test]
fn a_write_sink_claims_durability_only_through_its_sync() {
    assert!(WriteSink::new(io::sink()).flush(Flush::Durable).is_err());
    let mut written = Vec::new();
    let mut sink = WriteSink::new(&mut written).sync_with(|writer| writer.write_all(b"synced"));
    sink.flush(Flush::PassOn).unwrap();
    sink.flush(Flush::Durable).unwrap();
    drop(sink);
    assert_eq!(written, b"synced");
}
