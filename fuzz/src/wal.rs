//! WAL pages and records.
//!
//! Each section of an input is a timeline, a segment's number and the start of that file. The CRCs
//! of its records are mended.

use pgbase_format::{Lsn, WalCheck, WalRange, WalSegment, WalSegmentSize};

use crate::input::{self, SEPARATOR, Split};

const SEGMENT: u64 = 1 << 20;
const PAGE: usize = 1024;
const LONG_HEADER: usize = 40;
const SHORT_HEADER: usize = 24;
const RECORD_HEADER: usize = 24;
const CONTINUES: u8 = 1;
const SWITCH: u8 = 0x40;
const END_OF_RECOVERY: u8 = 0x90;

struct File {
    segment: WalSegment,
    bytes: Vec<u8>,
    /// Where each byte of each whole record lies.
    records: Vec<Vec<usize>>,
}

pub fn run(input: &[u8]) -> bool {
    let (choice, split, data) = input::open(input);
    let mut files: Vec<_> = input::sections(data).into_iter().filter_map(File::new).collect();
    let mut ranges = Vec::new();
    for (first, last) in
        files.iter().take(3).flat_map(|it| files.iter().take(3).map(move |to| (it, to)))
    {
        let (Some(start), Some(end)) = (first.bounds().next(), last.bounds().last()) else {
            continue;
        };
        let ends = last.bounds().take(4).chain([end]);
        ranges.extend(ends.map(|end| WalRange::new(first.segment.timeline(), start.0, end.1)));
    }
    let verdicts = |files: &[File], split: Split| {
        let mut check = WalCheck::new(segment_size(), None).with_backup(0, Lsn(0), None);
        for file in files {
            check.begin_segment(file.segment);
            split.pieces(&file.bytes).for_each(|piece| check.feed(piece));
        }
        let verdicts: Vec<_> = ranges.iter().map(|range| check.verdict(range)).collect();
        (verdicts, check.hazard(Lsn(u64::MAX)))
    };
    let whole = verdicts(&files, Split::WHOLE);
    assert_eq!(whole, verdicts(&files, split));
    let is_sound = whole.0.last().is_some_and(Result::is_ok);

    // Of several files, another may hold a second copy of a record.
    if let ([file], true) = (&mut files[..], is_sound) {
        let places: Vec<_> = file.records.iter().flat_map(|record| &record[4..]).collect();
        let place = *places[usize::from(choice) * places.len() / 256];
        file.bytes[place] ^= 1 << (choice % 8);
        assert!(verdicts(&files, split).0.last().unwrap().is_err(), "a flip at {place} passes");
        files[0].bytes.truncate(place);
        assert!(verdicts(&files, split).0.last().unwrap().is_err(), "a cut at {place} passes");
    }
    is_sound
}

fn segment_size() -> WalSegmentSize {
    WalSegmentSize::new(SEGMENT).unwrap()
}

impl File {
    fn new(section: &[u8]) -> Option<Self> {
        let [timeline, number, bytes @ ..] = section else { return None };
        // Negative numbers stand for the last possible segments.
        let start = Lsn((number.cast_signed() as u64).wrapping_mul(SEGMENT));
        let segment = WalSegment::containing((*timeline).into(), start, segment_size());
        let mut file = Self { segment, bytes: bytes.into(), records: Vec::new() };
        file.mend();
        Some(file)
    }

    /// Follows the records for as long as they are whole.
    fn mend(&mut self) -> Option<()> {
        let word =
            |bytes: &[u8], at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        word(&self.bytes, 36).filter(|&size| size as usize == PAGE)?;
        let mut next = LONG_HEADER;
        self.take(&mut next, word(&self.bytes, 16)? as usize)?;
        loop {
            next = next.next_multiple_of(8);
            if next.is_multiple_of(PAGE) {
                next += SHORT_HEADER;
            }
            let length = word(&self.bytes, next).filter(|&it| it as usize >= RECORD_HEADER)?;
            let places = self.take(&mut next, length as usize)?;
            let record: Vec<_> = places.iter().map(|&place| self.bytes[place]).collect();
            let crc = crc_fast::crc32_iscsi(&[&record[RECORD_HEADER..], &record[..20]].concat());
            places[20..].iter().zip(crc.to_ne_bytes()).for_each(|(&at, it)| self.bytes[at] = it);
            self.records.push(places);
            if [record[16] & 0xf0, record[17]] == [SWITCH, 0] {
                return None;
            }
        }
    }

    /// The places of `length` bytes from `next` on, around the headers of pages.
    fn take(&self, next: &mut usize, length: usize) -> Option<Vec<usize>> {
        self.bytes.get(..length)?;
        let place = |_| {
            if next.is_multiple_of(PAGE) {
                self.bytes.get(*next + 2).filter(|flags| *flags & CONTINUES != 0)?;
                *next += SHORT_HEADER;
            }
            *next += 1;
            (*next <= self.bytes.len()).then_some(*next - 1)
        };
        (0..length).map(place).collect()
    }

    /// Where each record starts and ends.
    fn bounds(&self) -> impl Iterator<Item = (Lsn, Lsn)> {
        let lsn = |place: usize| Lsn(self.segment.start().0 + place as u64);
        self.records.iter().map(move |record| (lsn(record[0]), lsn(record[record.len() - 1] + 1)))
    }
}

/// A section with records of these kinds and bodies, of which the first follows one at `previous`.
fn section(timeline: u8, number: u8, mut previous: u64, records: &[(u8, &[u8])]) -> Vec<u8> {
    let start = u64::from(number) * SEGMENT;
    let page_header = |flags: u8, offset: usize, rest: usize| {
        let front = [0xd118_u16.to_ne_bytes(), u16::from(flags).to_ne_bytes()].concat();
        let (address, rest) = ((start + offset as u64).to_ne_bytes(), (rest as u32).to_ne_bytes());
        [&front[..], &1_u32.to_ne_bytes(), &address, &rest, &[0; 4]].concat()
    };
    let mut bytes = page_header(2, 0, 0);
    bytes.extend([7, 7, SEGMENT as u32, PAGE as u32].map(u32::to_ne_bytes).concat());
    for &(kind, body) in records {
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        let length = ((RECORD_HEADER + body.len()) as u32).to_ne_bytes();
        let record =
            [&length[..], &[0; 4], &previous.to_ne_bytes(), &[kind], &[0; 7], body].concat();
        previous = start + bytes.len() as u64;
        for (done, &byte) in record.iter().enumerate() {
            if bytes.len().is_multiple_of(PAGE) {
                bytes.extend(page_header(CONTINUES, bytes.len(), record.len() - done));
            }
            bytes.push(byte);
        }
    }
    [&[timeline, number], &bytes[..]].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let plain = (0x20, &b"a record"[..]);
    let fork = [&[0xff; 10][..], &2_u32.to_ne_bytes(), &1_u32.to_ne_bytes()].concat();
    let long = section(1, 1, 0, &[plain, (0x20, &[5; PAGE]), plain]);
    let switched = section(1, 1, 0, &[(SWITCH, &[])]);
    let next = |timeline, last| section(timeline, 2, SEGMENT + LONG_HEADER as u64, &[plain, last]);
    let continued = [&switched[..], &next(1, plain)].join(SEPARATOR);
    let promoted = [switched, next(2, (END_OF_RECOVERY, &fork))].join(SEPARATOR);
    [long, continued, promoted].map(|data| input::seed(100, data)).into()
}
