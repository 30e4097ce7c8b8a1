//! The reader of binary rows.

use pgwire_copy::Result;
use pgwire_copy::binary::{Decoder, Item};

type Rows = Vec<Vec<Option<Vec<u8>>>>;

/// An optional flag, an extension of two bytes, a row of three values and a row of none.
const COPY: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\x01\0\0\0\x02xx\
    \0\x03\0\0\0\x05hello\xff\xff\xff\xff\0\0\0\0\0\0\xff\xff";

fn rows(copy: &[u8], piece_size: usize) -> Result<Rows> {
    let (mut decoder, mut rows) = (Decoder::new(), Rows::new());
    for mut piece in copy.chunks(piece_size) {
        while let Some(item) = decoder.decode(&mut piece)? {
            match item {
                Item::Row { .. } => rows.push(Vec::new()),
                Item::Value { length } => rows.last_mut().unwrap().push(length.map(|_| vec![])),
                Item::Bytes(bytes) => {
                    rows.last_mut().unwrap().last_mut().unwrap().as_mut().unwrap().extend(bytes);
                }
                _ => {}
            }
        }
    }
    decoder.finish().map(|()| rows)
}

#[test]
fn rows_are_the_same_however_the_copy_is_split() {
    for size in 1..=COPY.len() {
        let expected = [vec![Some(b"hello".to_vec()), None, Some(vec![])], vec![]];
        assert_eq!(rows(COPY, size).unwrap(), expected, "in pieces of {size}");
    }
}

#[test]
fn a_cut_or_malformed_copy_is_refused() {
    for length in 0..COPY.len() {
        assert!(rows(&COPY[..length], 7).unwrap_err().to_string().contains("cut short"));
    }
    for (at, reason) in
        [(3, "signature"), (12, "flag"), (15, "length"), (21, "count"), (23, "length")]
    {
        let mut copy = COPY.to_vec();
        copy[at] ^= 0x80;
        let error = rows(&copy, 7).unwrap_err().to_string();
        assert!(error.contains(reason), "byte {at}: {error}");
    }
    assert!(rows(&[COPY, b"x"].concat(), 7).unwrap_err().to_string().contains("after the last"));
}
