use std::process::Command;
use std::sync::mpsc::channel;

use astreamer::{Digest, DigestAlgorithm, Digester, Error, Hasher, Member, MemberKind, MemberSink};
use pgbase_testkit::{RunCommand, noise, require_program};

use crate::support::*;

fn digest(algorithm: DigestAlgorithm, bytes: &[u8], piece: usize) -> Digest {
    let mut hasher = Hasher::new(algorithm);
    bytes.chunks(piece).for_each(|bytes| hasher.update(bytes));
    hasher.finish()
}

#[test]
fn crc32c_matches_its_definition() {
    let check = digest(DigestAlgorithm::Crc32c, b"123456789", 4);
    assert_eq!((check.crc32c(), check.as_bytes()), (Some(0xe306_9283), &b"\xe3\x06\x92\x83"[..]));
    let bytes = noise(3, 100_003);
    let by_bits = !bytes.iter().fold(!0, |crc, &byte| {
        (0..8).fold(crc ^ u32::from(byte), |crc, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78))
    });
    for piece in [1, 255, 32 << 10, usize::MAX] {
        assert_eq!(digest(DigestAlgorithm::Crc32c, &bytes, piece).crc32c(), Some(by_bits));
    }
}

#[test]
fn sha_matches_coreutils() {
    let (bytes, path) = (noise(4, 10_001), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&path, &bytes).unwrap();
    for (algorithm, program) in [
        (DigestAlgorithm::Sha224, "sha224sum"),
        (DigestAlgorithm::Sha256, "sha256sum"),
        (DigestAlgorithm::Sha384, "sha384sum"),
        (DigestAlgorithm::Sha512, "sha512sum"),
    ] {
        let Some(program) = require_program(program, "coreutils") else { return };
        let ours = digest(algorithm, &bytes, 77);
        assert!(Command::new(program).arg(path.path()).run().starts_with(&format!("{ours} ")));
        assert_eq!((ours.algorithm(), ours.crc32c()), (algorithm, None));
    }
}

#[test]
fn each_regular_file_is_reported_and_passed_on() {
    let (recorder, (sender, reports)) = (Recorder::default(), channel());
    let report =
        move |member: &Member, digest| sender.send((member.clone(), digest)).map_err(Error::other);
    feed(Digester::new(DigestAlgorithm::Crc32c, report, recorder.sink()), &sample()).unwrap();
    assert_eq!(recorder.take().entries, sample());
    let files = sample().into_iter().filter(|(member, _)| member.kind() == MemberKind::File);
    let expected =
        files.map(|(member, bytes)| (member, digest(DigestAlgorithm::Crc32c, &bytes, 9)));
    assert_eq!(Vec::from_iter(reports), Vec::from_iter(expected));
}

#[test]
fn only_chosen_members_are_read() {
    let (recorder, (sender, reports)) = (Recorder::default(), channel());
    let mut stage = Digester::per_member(
        |member| (member.path() == b"a").then_some(DigestAlgorithm::Sha256),
        move |_, digest| sender.send(digest).map_err(Error::other),
        recorder.sink(),
    );
    for name in ["a", "b"] {
        stage.begin(&Member::file(name, 3)).unwrap();
        stage.data_from(&file_holding(b"012345"), 1..4).unwrap();
        stage.end().unwrap();
    }
    assert_eq!(Vec::from_iter(reports.try_iter()), [digest(DigestAlgorithm::Sha256, b"123", 3)]);
    let record = recorder.take();
    assert_eq!((record.entries, record.ranges), (vec![file("a", "123"), file("b", "123")], 1));
}

#[test]
fn the_report_can_fail_the_chain() {
    let report = |_: &Member, _| Err(Error::other("mismatch"));
    let stage = Digester::new(DigestAlgorithm::Crc32c, report, Recorder::default().sink());
    assert_fails(feed(stage, &[file("a", "1")]), &["mismatch"]);
}
