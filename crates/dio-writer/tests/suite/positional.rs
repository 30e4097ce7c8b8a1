use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::thread;

use crate::common::*;

#[test]
fn threads_fill_a_new_file_out_of_order() {
    let bytes = data(1, 3 * MIB + 100);
    each_engine(|builder, dir| {
        let file = File::create_new(dir.join("f")).unwrap();
        let ring = builder.buffers(3, 1 << 20).build().unwrap();
        let writer = ring.positional(file, "f", Some(bytes.len() as u64)).unwrap();
        assert_eq!(fs::metadata(dir.join("f")).unwrap().len(), bytes.len() as u64);
        thread::scope(|scope| {
            for first in 0..4 {
                let (writer, blocks) = (&writer, bytes.chunks(8 * KIB).enumerate());
                scope.spawn(move || {
                    for (n, block) in blocks.rev().skip(first).step_by(4) {
                        writer.write_at((n * 8 * KIB) as u64, block).unwrap();
                    }
                });
            }
        });
        writer.close_in_background().unwrap();
        ring.drain().unwrap();
        assert_holds(&dir.join("f"), &bytes);
    });
}

#[test]
fn a_range_is_read_straight_into_the_ring() {
    each_engine(|builder, dir| {
        let (mut expected, new) = (data(1, 4 * MIB), data(2, 4 * MIB));
        fs::write(dir.join("old"), &expected).unwrap();
        fs::write(dir.join("new"), &new).unwrap();
        let source = File::open(dir.join("new")).unwrap();
        let ring = builder.build().unwrap();
        let writer = ring.positional(write_only(&dir.join("old")), "old", Some(10)).unwrap();

        writer.fill_at(77, 3 << 20, |buffer, at| source.read_exact_at(buffer, at)).unwrap();
        expected[77..][..3 * MIB].copy_from_slice(&new[77..][..3 * MIB]);
        let failed = writer.fill_at(0, 50, |_, _| Err(io::Error::other("the source")));
        assert_eq!(failed.unwrap_err().to_string(), "the source");
        assert_eq!(writer.write_at(u64::MAX, b"x").unwrap_err().kind(), ErrorKind::InvalidInput);

        writer.finish().unwrap();
        assert_holds(&dir.join("old"), &expected);
    });
}

#[test]
fn discarding_does_not_cut_the_file() {
    each_engine(|builder, dir| {
        let bytes = data(1, 2 * MIB + 3);
        fs::write(dir.join("f"), &bytes).unwrap();
        let ring = builder.build().unwrap();
        let writer = ring.positional(write_only(&dir.join("f")), "f", None).unwrap();
        writer.write_at(0, &bytes[..MIB]).unwrap();
        writer.discard();
        ring.drain().unwrap();
        assert_holds(&dir.join("f"), &bytes);
    });
}
