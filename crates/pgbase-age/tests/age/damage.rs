//! Wrong keys, and files that are cut or altered.

use std::io::{self, Cursor, Read};

use astreamer::WriteSink;
use pgbase_age::{AgeError, AgeKeys, Identity};
use pgbase_core::{CancelToken, Cipher, Error};
use pgbase_testkit::{Scratch, noise};

use crate::support::{CHUNK, age_error, decrypt, encrypt, keys_of, read_all};

const SEALED_CHUNK: usize = CHUNK + 16;

/// Keys, a file of three full chunks, and where these start.
fn sample() -> (AgeKeys, Vec<u8>, usize) {
    let keys = keys_of(&Identity::generate());
    let file = encrypt(&keys, &noise(1, 3 * CHUNK));
    let start = file.len() - 3 * SEALED_CHUNK;
    (keys, file, start)
}

#[test]
fn a_wrong_key_and_no_key_are_told_apart() {
    let (_, file, _) = sample();
    let wrong = decrypt(&keys_of(&Identity::generate()), &file).unwrap_err();
    assert!(matches!(age_error(&wrong), AgeError::WrongKey { name , .. } if name == "the file"));
    let none = decrypt(&AgeKeys::new(), &file).unwrap_err();
    assert!(matches!(age_error(&none), AgeError::NoIdentity { .. }));
}

#[test]
fn a_cut_is_found_wherever_it_is() {
    let (keys, file, start) = sample();
    for length in [0, 5, 22, 100, start - 17, start - 16, start - 1] {
        let error = decrypt(&keys, &file[..length]).unwrap_err();
        assert!(matches!(age_error(&error), AgeError::DamagedHeader { .. }), "{length}: {error}");
    }
    for (cut, sound) in
        [(0, 0), (7, 0), (SEALED_CHUNK, 1), (2 * SEALED_CHUNK, 2), (3 * SEALED_CHUNK - 1, 2)]
    {
        let error = decrypt(&keys, &file[..start + cut]).unwrap_err();
        let AgeError::Damaged { offset, .. } = age_error(&error) else { panic!("{error}") };
        assert_eq!(*offset, sound * CHUNK as u64);
    }
}

#[test]
fn a_flipped_bit_swapped_chunks_and_added_bytes_are_found() {
    let (keys, file, start) = sample();
    let header = (0..start).step_by(97).chain(start - 70..start);
    for place in header.chain((start..file.len()).step_by(30_011)).chain([file.len() - 1]) {
        let mut altered = file.clone();
        altered[place] ^= 1;
        age_error(&decrypt(&keys, &altered).expect_err(&format!("byte {place}")));
    }
    let mut swapped = file.clone();
    swapped[start..start + 2 * SEALED_CHUNK].rotate_left(SEALED_CHUNK);
    for altered in [swapped, [&file[..], b"x"].concat(), [&file[..], &file].concat()] {
        let error = decrypt(&keys, &altered).unwrap_err();
        assert!(matches!(age_error(&error), AgeError::Damaged { .. }), "{error}");
    }
}

#[test]
fn a_reader_that_failed_never_reaches_the_end() {
    let (keys, file, start) = sample();
    let cut = Cursor::new(file[..start + 100].to_vec());
    let mut reader = keys.decrypt(Box::new(cut), "the file", &CancelToken::new()).unwrap();
    assert!((0..3).all(|_| reader.read(&mut [0; 10]).is_err()));
}

#[test]
fn a_stream_that_was_not_finished_does_not_decrypt() {
    let (scratch, keys) = (Scratch::new(), keys_of(&Identity::generate()));
    let file = std::fs::File::create(scratch.join("file")).unwrap();
    let mut sink = keys.encrypt(Box::new(WriteSink::new(file)), &CancelToken::new()).unwrap();
    sink.write(&noise(1, 2 * CHUNK + 5)).unwrap();
    sink.flush(astreamer::Flush::PassOn).unwrap();
    drop(sink);
    let error = decrypt(&keys, &std::fs::read(scratch.join("file")).unwrap()).unwrap_err();
    assert!(matches!(age_error(&error), AgeError::Damaged { offset: 131_072, .. }), "{error}");
}

#[test]
fn an_endless_header_is_refused() {
    for filler in [b'x', b'\n'] {
        let endless = Cursor::new(b"age-encryption.org/v1\n-> ").chain(io::repeat(filler));
        let error = AgeKeys::new()
            .decrypt(Box::new(endless), "the file", &CancelToken::new())
            .err()
            .unwrap();
        assert!(matches!(age_error(&error), AgeError::DamagedHeader { .. }));
    }
}

#[test]
fn a_failure_of_the_input_is_not_called_damage() {
    struct Failing(fn() -> io::Error);
    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(self.0())
        }
    }
    let (keys, file, start) = sample();
    for length in [30, start - 8, start + 100] {
        let error = |failure| {
            let input = Cursor::new(file[..length].to_vec()).chain(Failing(failure));
            keys.decrypt(Box::new(input), "the file", &CancelToken::new())
                .and_then(read_all)
                .unwrap_err()
        };
        assert!(matches!(error(|| Error::Cancelled.into()), Error::Cancelled));
        assert!(matches!(error(|| io::ErrorKind::UnexpectedEof.into()), Error::Io { .. }));
    }
}

#[test]
fn only_what_is_encrypted_is_decrypted() {
    let (keys, file, _) = sample();
    let through = |bytes: &[u8]| {
        let input = Box::new(Cursor::new(bytes.to_vec()));
        read_all(keys.decrypt_if_encrypted(input, "the file", &CancelToken::new()).unwrap())
            .unwrap()
    };
    assert!(through(&file) == noise(1, 3 * CHUNK));
    for plain in [&b""[..], b"age", &noise(2, 1000)] {
        assert_eq!(through(plain), plain);
    }
    let error = decrypt(&keys, &noise(2, 1000)).unwrap_err();
    assert!(error.to_string().contains("not an age file"), "{error}");
}
