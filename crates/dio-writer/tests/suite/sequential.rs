use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::thread;

use dio_writer::{Engine, Error, Ring};

use crate::common::*;

#[test]
fn lengths_around_every_boundary_whatever_size_was_promised() {
    let bytes = data(1, 2 * MIB + 4097);
    each_engine(|builder, dir| {
        let ring = builder.build().unwrap();
        let mut written = Vec::new();
        for len in [0, 1, 4096, MIB - 1, MIB, MIB + 1, bytes.len()] {
            for size in [None, Some(len as u64), Some(10), Some(3 << 19), Some(u64::MAX)] {
                let path = dir.join(format!("{len}-{size:?}"));
                let mut writer = ring.create(&path, size).unwrap();
                bytes[..len].chunks(33_333).for_each(|chunk| writer.append(chunk).unwrap());
                writer.close_in_background().unwrap();
                written.push((path, len));
            }
        }
        ring.drain().unwrap();
        written.iter().for_each(|(path, len)| assert_holds(path, &bytes[..*len]));
    });
}

#[test]
fn discarding_keeps_what_was_synced_and_spares_the_ring() {
    let bytes = data(2, 9 * MIB);
    each_engine(|builder, dir| {
        let ring = builder.build().unwrap();
        for kept in [0, MIB + 5] {
            let path = dir.join(kept.to_string());
            let mut writer = ring.create(&path, Some(20 << 20)).unwrap();
            writer.append(&bytes[..kept]).unwrap();
            writer.sync().unwrap();
            writer.append(&bytes[kept..]).unwrap();
            writer.discard();
            // Buffers in flight must not be handed out again too early.
            round_trip(&ring, dir);
            assert_holds(&path, &bytes[..kept]);
        }
    });
}

#[test]
fn more_open_writers_than_buffers() {
    each_engine(|builder, dir| {
        let ring = builder.buffers(2, 1 << 20).build().unwrap();
        let files: Vec<_> = (0..7).map(|n| (dir.join(n.to_string()), data(n, 1_200_000))).collect();
        let mut writers: Vec<_> =
            files.iter().map(|(path, _)| ring.create(path, None).unwrap()).collect();
        for start in (0..1_200_000).step_by(50_000) {
            for (writer, (_, bytes)) in writers.iter_mut().zip(&files) {
                writer.append(&bytes[start..start + 50_000]).unwrap();
            }
        }
        writers.into_iter().for_each(|writer| writer.finish().unwrap());
        files.iter().for_each(|(path, bytes)| assert_holds(path, bytes));
    });
}

#[test]
fn writes_outlive_their_threads_and_the_last_handle() {
    each_engine(|builder, dir| {
        let ring = builder.buffers(12, 1 << 20).build().unwrap();
        thread::scope(|scope| {
            for n in 0..3 {
                let mut writer = ring.create(dir.join(n.to_string()), None).unwrap();
                scope.spawn(move || {
                    writer.append(&data(n, 8 * MIB + 1)).unwrap();
                    writer.close_in_background().unwrap();
                });
            }
        });
        drop(ring);
        (0..3).for_each(|n| assert_holds(&dir.join(n.to_string()), &data(n, 8 * MIB + 1)));
    });
}

#[test]
fn a_failed_fill_appends_nothing() {
    each_engine(|builder, dir| {
        let mut writer = builder.build().unwrap().create(dir.join("f"), Some(4)).unwrap();
        writer.write_all(b"ab").unwrap();
        let failed = writer.fill(|_| Err(io::Error::other("the source")));
        assert_eq!(failed.unwrap_err().to_string(), "the source");
        let excess = writer.fill(|buffer| Ok::<_, Error>(buffer.len() + 1));
        assert_eq!(excess.unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(writer.fill(|buffer| (&b"cd"[..]).read(buffer)).unwrap(), 2);
        writer.finish().unwrap();
        assert_holds(&dir.join("f"), b"abcd");
    });
}

#[test]
fn unfit_files_are_refused_untouched() {
    each_engine(|builder, dir| {
        let ring = builder.build().unwrap();
        let (full, empty) = (dir.join("full"), dir.join("empty"));
        fs::write(&full, "precious").unwrap();
        fs::write(&empty, "").unwrap();
        for (file, why) in [
            (write_only(&full), "not empty"),
            (File::open(&empty).unwrap(), "not open for writing"),
            (File::options().append(true).open(&empty).unwrap(), "appending"),
            (File::open(dir).unwrap(), "not a regular file"),
        ] {
            let error = ring.writer(file, "label", None).unwrap_err();
            assert_eq!(error.path().unwrap(), "label");
            assert!(error.to_string().contains(why), "{error}");
        }
        let error = io::Error::from(ring.create(&full, None).unwrap_err());
        assert_eq!(error.kind(), ErrorKind::AlreadyExists);
        assert_eq!(error.downcast::<Error>().unwrap().path().unwrap(), full);
        round_trip(&ring, dir);
        assert_holds(&full, b"precious");
    });
}

#[test]
fn a_duplicate_descriptor_is_ordinary_again_afterwards() {
    each_engine(|builder, dir| {
        let mut file = File::create_new(dir.join("f")).unwrap();
        let ring = builder.build().unwrap();
        let mut writer = ring.writer(file.try_clone().unwrap(), "f", None).unwrap();
        writer.append(&data(3, 2 * MIB)).unwrap();
        writer.finish().unwrap();
        let mut start = [0; 3];
        file.read_exact(&mut start).unwrap();
        assert_eq!(start[..], data(3, 3));
    });
}

#[test]
fn settings_are_checked() {
    let builder = Ring::builder;
    for bad in [
        builder().buffers(0, 1 << 20),
        builder().buffers(usize::MAX, 1 << 20),
        builder().buffers(32, 0),
        builder().buffers(32, usize::MAX),
        builder().preallocation_step(0),
    ] {
        assert_eq!(bad.build().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    for engine in [Engine::Uring, Engine::Threads, Engine::Buffered] {
        assert_eq!(engine.to_string().parse::<Engine>().unwrap(), engine);
    }
    assert!("aio".parse::<Engine>().unwrap_err().to_string().contains("\"aio\""));
}
