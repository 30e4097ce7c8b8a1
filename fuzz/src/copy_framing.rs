//! COPY framing, in both directions.

use std::io::Read;

use pgwire_copy::{Decoder, Error, Event, Format, Reader, encode};

use crate::input::{self, Split};

const FROM_CLIENT: u8 = 1;

pub fn run(input: &[u8]) -> bool {
    let (choices, split, data) = input::open(input);
    let decoder = if choices & FROM_CLIENT == 0 { Decoder::new() } else { Decoder::frontend() };
    let read = |split: Split, capacity| {
        rewrite(Reader::with_decoder(capacity, decoder.clone(), split.reader(data)))
    };
    let (written, error) = read(Split::WHOLE, data.len());
    let in_pieces = read(split, usize::from(choices));
    assert_eq!((&written, error.to_string()), (&in_pieces.0, in_pieces.1.to_string()));
    assert!(data.starts_with(&written), "the messages encode to other bytes");
    let is_whole = matches!(error, Error::Eof { mid_message: false, .. });
    assert_eq!(is_whole, written.len() == data.len());
    is_whole
}

/// Encodes each whole message again.
fn rewrite(mut reader: Reader<impl Read>) -> (Vec<u8>, Error) {
    let (mut written, mut payload) = (Vec::new(), Vec::new());
    loop {
        let out = &mut written;
        match reader.next_event() {
            Err(error) => return (written, error),
            Ok(Event::Data(chunk)) => {
                assert_eq!(chunk.is_first(), payload.is_empty());
                payload.extend_from_slice(chunk.bytes());
                if chunk.is_last() {
                    encode::data(out, &std::mem::take(&mut payload));
                }
            }
            Ok(event) => rewrite_whole(event, out).unwrap(),
        }
    }
}

fn rewrite_whole(event: Event<'_>, out: &mut Vec<u8>) -> pgwire_copy::Result<()> {
    let formats = |response: pgwire_copy::CopyResponse<'_>| {
        let code = |format| u8::from(format == Format::Binary);
        let mut body = vec![code(response.format())];
        body.extend((response.columns().len() as u16).to_be_bytes());
        body.extend(response.columns().flat_map(|format| [0, code(format)]));
        body
    };
    match event {
        Event::CopyOut(response) => encode::message(out, b'H', &formats(response)),
        Event::CopyIn(response) => encode::message(out, b'G', &formats(response)),
        Event::CopyBoth(response) => encode::message(out, b'W', &formats(response)),
        Event::Done => encode::message(out, b'c', &[]),
        Event::CopyFail(reason) => encode::message(out, b'f', &[reason, b"\0"].concat()),
        Event::Notice(fields) => encode::notice(out, &fields.iter().collect::<Vec<_>>()),
        Event::Error(fields) => {
            let is_control = |it: char| it.is_control() && it != '\n';
            assert!(!fields.to_string().contains(is_control), "a terminal would obey it");
            encode::error(out, &fields.iter().collect::<Vec<_>>())
        }
        Event::Parameter { name, value } => encode::parameter(out, name, value),
        Event::Other { tag, body } => encode::message(out, tag, body),
        other => panic!("this target does not know {other:?}"),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (mut server, mut client) = (Vec::new(), Vec::new());
    encode::copy_out(&mut server, Format::Binary, 2);
    encode::data(&mut server, b"some rows");
    encode::notice(&mut server, &[(b'S', b"NOTICE"), (b'M', b"going on")]).unwrap();
    encode::parameter(&mut server, b"name", b"value").unwrap();
    encode::done(&mut server);
    encode::error(&mut server, &[(b'C', b"XX000"), (b'M', b"over"), (b'H', b"retry")]).unwrap();
    encode::data(&mut client, b"");
    encode::fail(&mut client, "giving up");
    vec![input::seed(0, server), input::seed(FROM_CLIENT, client)]
}
