//! What decoding allocates, seen by a counting allocator.
#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{self, Read};

use pgwire_copy::{Event, Reader, backup, encode, wal};

thread_local! {
    /// How many allocations this thread has made, and the largest.
    static SEEN: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (count, largest) = SEEN.get();
        SEEN.set((count + 1, largest.max(layout.size())));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations(work: impl FnOnce()) -> (usize, usize) {
    SEEN.set((0, 0));
    work();
    SEEN.get()
}

#[test]
fn a_backup_stream_allocates_nothing_per_message() {
    let mut wire = Vec::new();
    for size in 0..3000 {
        backup::Message::Data(&[7; 3000][..size]).encode(&mut wire).unwrap();
        backup::Message::Progress(9).encode(&mut wire).unwrap();
        encode::notice(&mut wire, &[(b'M', b"going on")]).unwrap();
    }
    let (mut reader, mut decoder, mut total) =
        (Reader::with_capacity(997, &wire[..]), backup::Decoder::new(), 0);
    let (count, _) = allocations(|| {
        while let Ok(event) = reader.next_event() {
            if let Event::Data(chunk) = event
                && let Some(backup::Message::Data(bytes)) = decoder.decode(chunk).unwrap()
            {
                total += bytes.len();
            }
        }
    });
    // The one is the room for a split progress message, which is then reused.
    assert_eq!((total, count), ((0..3000).sum(), 1));
}

#[test]
fn a_wal_stream_allocates_nothing_either_way() {
    let mut wire = Vec::with_capacity(1 << 20);
    let encoding = allocations(|| {
        for start in 0..1000 {
            wal::Message::Data { start, server_end: 0, time: wal::Timestamp(0), bytes: &[7; 500] }
                .encode(&mut wire);
            wal::Status::new(1, 2, 3, wal::Timestamp(0)).encode(&mut wire);
        }
    });
    let (mut reader, mut decoder, mut total) =
        (Reader::with_capacity(997, &wire[..]), wal::Decoder::new(), 0);
    let decoding = allocations(|| {
        while let Ok(Event::Data(chunk)) = reader.next_event() {
            if let Some(wal::Message::Data { bytes, .. }) = decoder.decode(chunk).unwrap() {
                total += bytes.len();
            }
        }
    });
    assert_eq!((total, encoding, decoding), (500_000, (0, 0), (0, 0)));
}

#[test]
fn an_announced_length_reserves_nothing() {
    let drain = |header: &[u8]| {
        let mut reader = Reader::with_capacity(1024, header.chain(io::repeat(1).take(10_000)));
        allocations(|| {
            assert!(
                std::iter::repeat_with(|| reader.next_event().err())
                    .flatten()
                    .next()
                    .unwrap()
                    .is_eof()
            )
        })
    };
    assert_eq!(drain(b"d\x7f\xff\xff\xff"), (0, 0));
    assert_eq!(drain(b"E\x00\xff\xff\xff").1, 16 << 10);
}
