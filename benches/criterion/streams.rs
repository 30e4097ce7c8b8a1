//! COPY framing and tar parsing. Neither touches the contents, so they are counted by the piece.

use std::hint::black_box;

use astreamer::{
    Blackhole, ByteSink, Collect, Member, MemberSink, TarParser, TarWriter, send_bytes,
};
use criterion::{Criterion, Throughput};
use pgwire_copy::{Decoder, Event, encode};

use crate::READ_SIZE;

const STREAM_SIZE: usize = 4 << 20;

pub fn framing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("framing");
    for size in [100, 32 << 10] {
        let (count, payload, mut wire) = (STREAM_SIZE / size, vec![7; size], Vec::new());
        let encode_all = |wire: &mut Vec<u8>| {
            wire.clear();
            (0..count).for_each(|_| encode::data(wire, black_box(&payload)));
        };
        encode_all(&mut wire);
        assert_eq!(decode(&wire), count * size);
        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(format!("decode/{size}"), |b| b.iter(|| decode(black_box(&wire))));
        group.bench_function(format!("encode/{size}"), |b| b.iter(|| encode_all(&mut wire)));
    }
}

/// Returns the size of the payload.
fn decode(wire: &[u8]) -> usize {
    let (mut decoder, mut position, mut payload) = (Decoder::new(), 0, 0);
    for received in (READ_SIZE..wire.len()).step_by(READ_SIZE).chain([wire.len()]) {
        loop {
            let (used, event) = decoder.decode(&wire[position..received]).unwrap();
            position += used;
            let Some(Event::Data(chunk)) = event else { break };
            payload += chunk.bytes().len();
        }
    }
    payload
}

pub fn tar(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("tar");
    for size in [0, 8 << 10] {
        let count = STREAM_SIZE / (512 + size);
        let (memory, archive) = Collect::new(2 * STREAM_SIZE);
        let mut writer = Box::new(TarWriter::new(Box::new(memory)));
        for number in 0..count {
            let member = Member::file(format!("base/5/{number}"), size as u64);
            send_bytes(&mut *writer, &member, &vec![7; size]).unwrap();
        }
        writer.finish().unwrap();
        let archive = archive.take();

        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(format!("parse/{size}"), |b| {
            b.iter(|| {
                let mut parser = Box::new(TarParser::new(Box::new(Blackhole)));
                archive.chunks(READ_SIZE).for_each(|part| parser.write(black_box(part)).unwrap());
                parser.finish().unwrap();
            });
        });
    }
}
