//! A repository's index, and the volumes from which a lost one is made again.

use std::path::Component;

use astreamer::MemberSink;
use astreamer::{Codec, Collect, Compression, FrameCompressor, Member, TarWriter, send_bytes};
use pgbase_repo::fuzzing::{read_index, rebuild_index};

const CODECS: [Option<Codec>; 4] = [None, Some(Codec::Gzip), Some(Codec::Lz4), Some(Codec::Zstd)];
const INDEX: u8 = CODECS.len() as u8;

/// The first byte says what follows: a volume in one of the codecs, or a volume's size and an index.
pub fn run(input: &[u8]) -> bool {
    let Some((&kind, rest)) = input.split_first() else { return false };
    if let Some(&codec) = CODECS.get(usize::from(kind)) {
        return rebuild_index(rest, codec).is_some_and(|index| check(&index, rest.len() as u64));
    }
    rest.split_first_chunk().is_some_and(|(size, index)| check(index, u64::from_le_bytes(*size)))
}

fn check(index: &[u8], volume_size: u64) -> bool {
    let Some(members) = read_index(index, volume_size) else { return false };
    let mut free = (0, 0);
    for (member, pieces) in members {
        let mut parts = member.as_path().components();
        let is_inside = parts.all(|part| matches!(part, Component::Normal(_)));
        assert!(is_inside || member.path() == b".", "{member:?} leads outside");
        assert_eq!(pieces.iter().map(|piece| u64::from(piece.len)).sum::<u64>(), member.size());
        for piece in pieces {
            assert!(piece.len > 0 && piece.offset + piece.len <= piece.frame.size);
            assert!(
                piece.frame.size <= 4 << 20 && u64::from(piece.frame.stored_size) <= volume_size
            );
            assert!((piece.frame.number, piece.offset) >= free, "two files share bytes");
            free = (piece.frame.number, piece.offset + piece.len);
        }
    }
    assert!(read_index(&index[..index.len() - 1], volume_size).is_none(), "a cut goes unnoticed");
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (sink, archive) = Collect::new(1 << 20);
    let mut tar = Box::new(TarWriter::new(Box::new(sink)));
    send_bytes(&mut *tar, &Member::directory("base"), &[]).unwrap();
    send_bytes(&mut *tar, &Member::file("base/1", 1500), &[1; 1500]).unwrap();
    send_bytes(&mut *tar, &Member::symlink("link", "base"), &[]).unwrap();
    send_bytes(&mut *tar, &Member::file("PG_VERSION", 3), b"18\n").unwrap();
    tar.finish().unwrap();
    let (archive, mut seeds) = (archive.take(), Vec::new());
    for (codec, kind) in CODECS.into_iter().zip(0..) {
        let compress = |plain: &[u8]| {
            let Some(codec) = codec else { return plain.to_vec() };
            let (mut frame, compression) = (Vec::new(), Compression::new(codec));
            FrameCompressor::new(&compression).unwrap().compress(plain, &mut frame).unwrap();
            frame
        };
        let volume: Vec<u8> = archive.chunks(1536).flat_map(compress).collect();
        let index = rebuild_index(&volume, codec).unwrap();
        seeds.push([&[INDEX][..], &(volume.len() as u64).to_le_bytes(), &index].concat());
        seeds.push([vec![kind], volume].concat());
    }
    seeds
}
