//! The rows of a binary copy.

use pgwire_copy::binary::{Decoder, Item};

use crate::input::{self, Split};

/// Where the length of the header's extension is.
const EXTENSION_LENGTH: usize = 15;

pub fn run(input: &[u8]) -> bool {
    let (_, split, data) = input::open(input);
    let [whole, in_pieces] = [Split::WHOLE, split].map(|split| rewrite(split, data));
    assert_eq!(whole, in_pieces);
    let Some(written) = whole else { return false };
    let (length, rest) = data[EXTENSION_LENGTH..].split_first_chunk().unwrap();
    assert_eq!(written, rest[u32::from_be_bytes(*length) as usize..]);
    true
}

/// What the decoded rows encode to, without a header.
fn rewrite(split: Split, data: &[u8]) -> Option<Vec<u8>> {
    let (mut decoder, mut written) = (Decoder::new(), Vec::new());
    let (mut values_left, mut bytes_left) = (0, 0);
    for mut piece in split.pieces(data) {
        while let Some(item) = decoder.decode(&mut piece).ok()? {
            match item {
                Item::Row { values } => {
                    assert_eq!((values_left, bytes_left), (0, 0));
                    values_left = values;
                    written.extend(values.to_be_bytes());
                }
                Item::Value { length } => {
                    assert_eq!(bytes_left, 0);
                    (values_left, bytes_left) = (values_left - 1, length.unwrap_or(0));
                    written.extend(length.map_or(-1, |length| length as i32).to_be_bytes());
                }
                Item::Bytes(bytes) => {
                    assert!(!bytes.is_empty());
                    bytes_left -= bytes.len();
                    written.extend(bytes);
                }
                _ => {
                    assert_eq!((item, values_left, bytes_left), (Item::End, 0, 0));
                    written.extend([0xff; 2]);
                }
            }
        }
        assert!(piece.is_empty());
    }
    decoder.finish().ok().map(|()| written)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let rows = b"\0\x03\0\0\0\x05hello\xff\xff\xff\xff\0\0\0\0\0\0\xff\xff";
    let headers =
        [&b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0"[..], b"PGCOPY\n\xff\r\n\0\0\0\0\x01\0\0\0\x02xx"];
    headers.map(|header| input::seed(0, [header, rows].concat())).into()
}
