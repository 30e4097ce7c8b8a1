use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use astreamer::{
    ByteSink, Collect, Extractor, Member, MemberSink, Result, StdWriter, TarParser, TarWriter,
    read_range, send_bytes,
};

pub type Entry = (Member, Vec<u8>);

/// A sink that keeps all that it is given.
#[derive(Clone, Default)]
pub struct Recorder(Arc<Mutex<Record>>);

#[derive(Default)]
pub struct Record {
    pub entries: Vec<Entry>,
    /// Where in memory each slice was.
    pub addresses: Vec<usize>,
    pub ranges: usize,
    pub finished: bool,
    open: bool,
}

impl Recorder {
    pub fn sink(&self) -> Box<dyn MemberSink> {
        Box::new(self.clone())
    }

    pub fn take(&self) -> Record {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl MemberSink for Recorder {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let mut record = self.0.lock().unwrap();
        assert!(!std::mem::replace(&mut record.open, true));
        record.entries.push((member.clone(), Vec::new()));
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        let mut record = self.0.lock().unwrap();
        assert!(record.open);
        record.addresses.push(bytes.as_ptr().addr());
        record.entries.last_mut().unwrap().1.extend_from_slice(bytes);
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.0.lock().unwrap().ranges += 1;
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        let mut record = self.0.lock().unwrap();
        assert!(std::mem::take(&mut record.open));
        let (member, contents) = record.entries.last().unwrap();
        assert_eq!(member.size(), contents.len() as u64);
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let mut record = self.0.lock().unwrap();
        assert!(!record.open);
        record.finished = true;
        Ok(())
    }
}

pub fn file(path: impl Into<Vec<u8>>, contents: impl Into<Vec<u8>>) -> Entry {
    let contents = contents.into();
    (Member::file(path, contents.len() as u64), contents)
}

pub fn bare(member: Member) -> Entry {
    (member, Vec::new())
}

/// Sends `entries`, then finishes.
pub fn feed(sink: impl MemberSink, entries: &[Entry]) -> Result<()> {
    let mut sink = Box::new(sink);
    entries.iter().try_for_each(|(member, contents)| send_bytes(&mut *sink, member, contents))?;
    sink.finish()
}

pub fn archive(entries: &[Entry]) -> Vec<u8> {
    let (sink, output) = Collect::new(usize::MAX);
    feed(TarWriter::new(Box::new(sink)), entries).unwrap();
    assert!(output.is_finished());
    output.take()
}

pub fn parse_in_pieces(archive: &[u8], piece: usize) -> Result<Vec<Entry>> {
    let recorder = Recorder::default();
    let mut parser = Box::new(TarParser::new(recorder.sink()));
    let written = archive.chunks(piece).try_for_each(|bytes| parser.write(bytes));
    let result = written.and_then(|()| parser.finish());
    let record = recorder.take();
    assert_eq!(record.finished, result.is_ok());
    result.map(|()| record.entries)
}

/// Also checks that the result, or the error, is the same byte by byte, and from a `TarReader`.
pub fn parse(archive: &[u8]) -> Result<Vec<Entry>> {
    let whole = parse_in_pieces(archive, usize::MAX);
    let split = parse_in_pieces(archive, 1);
    assert_eq!(
        whole.as_ref().map_err(|e| e.to_string()),
        split.as_ref().map_err(|e| e.to_string())
    );
    let (input, cancel) =
        (|| std::io::Cursor::new(archive.to_vec()), astreamer::CancelToken::new());
    for reads_contents in [true, false] {
        let seeking = astreamer::TarReader::seeking(input(), &cancel);
        for reader in [seeking, astreamer::TarReader::new(input(), None, &cancel)] {
            let pulled = pull(reader.unwrap(), reads_contents).map_err(|e| e.to_string());
            match (&whole, reads_contents) {
                (Ok(entries), true) => assert_eq!(&pulled.unwrap(), entries),
                (Ok(entries), false) => assert_eq!(pulled.unwrap().len(), entries.len()),
                (Err(error), _) => assert_eq!(pulled.unwrap_err(), error.to_string()),
            }
        }
    }
    whole
}

fn pull(mut reader: astreamer::TarReader, reads_contents: bool) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    while let Some(member) = reader.next_member()? {
        let mut contents = Vec::new();
        if reads_contents {
            reader.read_contents(|bytes| {
                contents.extend_from_slice(bytes);
                Ok(())
            })?;
        }
        entries.push((member, contents));
    }
    Ok(entries)
}

pub fn extractor(root: impl AsRef<Path>) -> Extractor {
    Extractor::new(root, Arc::new(StdWriter)).unwrap()
}

pub fn file_holding(contents: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(contents).unwrap();
    file
}

pub fn mode_of(path: impl AsRef<Path>) -> u32 {
    path.as_ref().symlink_metadata().unwrap().mode() & 0o7777
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} not all in: {message}");
}

/// Every kind of member, with names on both sides of each limit of ustar.
pub fn sample() -> Vec<Entry> {
    let deep = format!("top/{}", "d".repeat(120));
    let entries = [
        bare(Member::directory("top").with_mode(0o750)),
        file("top/empty", ""),
        file("top/block", [7; 512]),
        file("top/noise", pgbase_testkit::noise(1, 3001)),
        file("n".repeat(100), "fits"),
        file("o".repeat(101), "one over"),
        bare(Member::directory("p".repeat(100))),
        bare(Member::directory(&*deep)),
        file(format!("{deep}/{}", "f".repeat(200)), "long"),
        file(b"top/not utf-8 \xff", "binary"),
        bare(Member::symlink("top/short", "../top/block")),
        bare(Member::symlink("top/far", "t".repeat(150))),
        bare(Member::hard_link("top/twin", "o".repeat(101))),
    ];
    entries.map(|(member, contents)| (member.with_mtime(1_700_000_000), contents)).into()
}
