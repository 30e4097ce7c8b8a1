//! How the fuzzer's bytes become choices, pieces and sections.

use std::io::{self, Read};

use astreamer::ByteSink;

/// Stands between the sections of an input. Unlike a length, it survives insertions.
pub const SEPARATOR: &[u8] = b"\xfe--\xfe";

/// Takes an input apart: one byte of choices, three that say where to split, and the data.
pub fn open(input: &[u8]) -> (u8, Split, &[u8]) {
    match *input {
        [choices, a, b, c, ref data @ ..] => (choices, Split([a, b, c].map(piece_size)), data),
        _ => (0, Split::WHOLE, &[]),
    }
}

fn piece_size(byte: u8) -> usize {
    1 + usize::from(byte).pow(2) / 64
}

/// The input that [`open`] turns into `choices` and `data`.
pub fn seed(choices: u8, data: impl AsRef<[u8]>) -> Vec<u8> {
    [&[choices, 0, 20, 200], data.as_ref()].concat()
}

pub fn sections(mut data: &[u8]) -> Vec<&[u8]> {
    let mut sections = Vec::new();
    while let Some(end) = data.windows(SEPARATOR.len()).position(|it| it == SEPARATOR) {
        sections.push(&data[..end]);
        data = &data[end + SEPARATOR.len()..];
    }
    sections.push(data);
    sections
}

pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|it| it == part)
}

/// The sizes of pieces, taken in turn.
#[derive(Clone, Copy)]
pub struct Split([usize; 3]);

impl Split {
    pub const WHOLE: Self = Self([usize::MAX; 3]);

    fn next_size(&mut self) -> usize {
        self.0 = [self.0[1], self.0[2], self.0[0]];
        self.0[2]
    }

    pub fn pieces(mut self, mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || {
            bytes.split_off(..self.next_size().min(bytes.len())).filter(|piece| !piece.is_empty())
        })
    }

    pub fn reader<R>(self, inner: R) -> SplitReader<R> {
        SplitReader(self, inner)
    }

    /// Writes `bytes` in pieces, and finishes the sink.
    pub fn send(self, bytes: &[u8], mut sink: Box<dyn ByteSink>) -> astreamer::Result<()> {
        self.pieces(bytes).try_for_each(|piece| sink.write(piece))?;
        sink.finish()
    }
}

pub struct SplitReader<R>(Split, R);

impl<R: Read> Read for SplitReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.0.next_size().min(buffer.len());
        self.1.read(&mut buffer[..size])
    }
}
