//! Certificates, their names, and revocation lists.
//!
//! The sections of an input are a server's certificate, an intermediate, a root, and the lists. So
//! that they can be changed, a signature is nothing but the signer's public key.

use std::time::Duration;

use pgbase_client::fuzzing::is_trusted;
use rustls_pki_types::{
    AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, UnixTime, alg_id,
};

use crate::input::{self, SEPARATOR, contains};

const HOST: &str = "db.example.org";
const ADDRESS: &str = "192.0.2.1";
/// In 2030.
const NOW: u64 = 1_900_000_000;
/// After the year 9999.
const NEVER: u64 = 1 << 40;

/// Takes the key for a signature if `true`, and nothing otherwise.
#[derive(Debug)]
struct Pretended(bool);

impl SignatureVerificationAlgorithm for Pretended {
    fn verify_signature(
        &self,
        key: &[u8],
        _: &[u8],
        signed: &[u8],
    ) -> Result<(), InvalidSignature> {
        if self.0 && key == signed { Ok(()) } else { Err(InvalidSignature) }
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ED25519
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ED25519
    }
}

pub fn run(input: &[u8]) -> bool {
    let sections = input::sections(input);
    let Some((&chain @ [server, _, root], lists)) = sections.split_first_chunk() else {
        return false;
    };
    let at = |seconds| UnixTime::since_unix_epoch(Duration::from_secs(seconds));
    let judge = |lists, host, now| is_trusted(chain, lists, host, at(now), &[&Pretended(true)]);

    if judge(None, ADDRESS, NOW) {
        assert!(contains(server, &[192, 0, 2, 1]) || contains(server, b".0.2.1"));
    }
    let unrevoked = judge(Some(lists), HOST, NOW);
    if !judge(None, HOST, NOW) {
        assert!(!unrevoked, "revocation lists make a server trusted");
        return false;
    }
    assert!(contains(&server.to_ascii_lowercase(), b".example.org"), "the host is not named");
    assert!(!judge(None, HOST, NEVER), "it never expires");
    assert!(!judge(Some(&[]), HOST, NOW), "no list is needed");
    let unsigned = is_trusted(chain, None, HOST, at(NOW), &[&Pretended(false)]);
    assert_eq!(unsigned, server == root, "no signature is needed");
    unrevoked
}

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let value = parts.concat();
    let length = match (value.len() as u16).to_be_bytes() {
        [0, short @ ..0x80] => vec![short],
        [0, low] => vec![0x81, low],
        [high, low] => vec![0x82, high, low],
    };
    [vec![tag], length, value].concat()
}

fn sequence(parts: &[&[u8]]) -> Vec<u8> {
    der(0x30, parts)
}

fn name(text: &str) -> Vec<u8> {
    let attribute = sequence(&[b"\x06\x03\x55\x04\x03", &der(0x0c, &[text.as_bytes()])]);
    sequence(&[&der(0x31, &[&attribute])])
}

/// A name is also its bearer's key.
fn key(owner: &str) -> Vec<u8> {
    der(0x03, &[&[0], owner.as_bytes()])
}

fn extension(number: u8, value: &[u8]) -> Vec<u8> {
    sequence(&[&[6, 3, 0x55, 29, number], &der(0x04, &[value])])
}

const ALGORITHM: &[u8] = b"\x30\x05\x06\x03\x2b\x65\x70";
const VALIDITY: &[u8] = b"\x17\x0d200101000000Z\x18\x0f20600101000000Z";

/// Of version 1 if it has no extensions.
fn certificate(subject: &str, issuer: &str, extensions: &[&[u8]]) -> Vec<u8> {
    let (version, extensions): (&[u8], _) = match extensions {
        [] => (&[], Vec::new()),
        _ => (b"\xa0\x03\x02\x01\x02", der(0xa3, &[&sequence(extensions)])),
    };
    let public_key = sequence(&[ALGORITHM, &key(subject)]);
    let names = [name(issuer), sequence(&[VALIDITY]), name(subject)].concat();
    let content =
        sequence(&[version, b"\x02\x01\x07", ALGORITHM, &names, &public_key, &extensions]);
    sequence(&[&content, ALGORITHM, &key(issuer)])
}

fn list(issuer: &str, extensions: &[u8]) -> Vec<u8> {
    let revoked = sequence(&[&sequence(&[b"\x02\x01\x06", &VALIDITY[..15]])]);
    let content = sequence(&[ALGORITHM, &name(issuer), VALIDITY, &revoked, extensions]);
    sequence(&[&content, ALGORITHM, &key(issuer)])
}

pub fn seeds() -> Vec<Vec<u8>> {
    let authority = extension(19, b"\x30\x06\x01\x01\xff\x02\x01\x01");
    let usage = extension(15, b"\x03\x02\x01\x86");
    let purpose = extension(37, b"\x30\x0a\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x01");
    let names = extension(17, &sequence(&[b"\x82\x0d*.example.org", b"\x87\x04\xc0\0\x02\x01"]));
    let point = der(0xa0, &[&der(0xa0, &[b"\x86\x03crl"])]);
    let points = extension(31, &sequence(&[&sequence(&[&point])]));
    let scope = der(0xa0, &[&sequence(&[&extension(28, &sequence(&[&point, b"\x81\x01\xff"]))])]);

    let middle = certificate("middle", "root", &[&authority, &usage]);
    let root = certificate("root", "root", &[&authority]);
    let modern = certificate("db", "middle", &[&names, &purpose, &points]);
    let old = [certificate(HOST, "root", &[]), vec![], certificate("root", "root", &[])];
    vec![
        [modern, middle, root, list("root", &[]), list("middle", &scope)].join(SEPARATOR),
        [&old[..], &[list("root", &[])]].concat().join(SEPARATOR),
    ]
}
