//! Names, positions and the small files, on good and bad input.

use pgbase_format::tablespace_map::{self, Entry};
use pgbase_format::{
    BackupLabel, IncrementalHeader, Lsn, TimelineHistory, WalRange, WalSegment, WalSegmentSize,
};

#[test]
fn lsns_parse_strictly() {
    assert_eq!("1/00a00028".parse::<Lsn>().unwrap().to_string(), "1/A00028");
    assert_eq!("FFFFFFFF/FFFFFFFF".parse::<Lsn>().unwrap(), Lsn(u64::MAX));
    for text in ["", "1", "1/", "/1", "1/2/3", "+1/2", " 1/2", "1/000000000", "g/0"] {
        assert!(text.parse::<Lsn>().is_err(), "{text}");
    }
}

#[test]
fn segment_names_depend_on_the_size() {
    for (bytes, name) in
        [(1 << 20, "0000000A0000000300000FFF"), (1 << 30, "0000000A0000000300000003")]
    {
        let size = WalSegmentSize::new(bytes).unwrap();
        let segment = WalSegment::containing(10, Lsn((4 << 32) - 1), size);
        assert_eq!((segment.to_string().as_str(), segment.end()), (name, Lsn(4 << 32)));
        assert_eq!(WalSegment::parse(name.as_bytes(), size), Some(segment));
        assert!(WalRange::new(10, segment.start(), segment.end()).segments(size).eq([segment]));
    }
    for name in [
        "000000010000000000000100",
        "00000001000000000000000a",
        "000000000000000000000001",
        "00000002.history",
    ] {
        assert_eq!(WalSegment::parse(name.as_bytes(), WalSegmentSize::default()), None, "{name}");
    }
    assert!(
        [0, 1 << 19, 3 << 20, 1 << 31].into_iter().all(|bytes| WalSegmentSize::new(bytes).is_err())
    );
}

#[test]
fn histories_split_ranges_and_refuse_disorder() {
    let history = TimelineHistory::parse(5, b"# note\n1\t0/100\twhy\n\n  3 0/200\n").unwrap();
    let range = |timeline, start, end| WalRange::new(timeline, Lsn(start), Lsn(end));
    assert_eq!(
        history.ranges(3, Lsn(0x180), Lsn(0x300)).unwrap(),
        [range(5, 0x200, 0x300), range(3, 0x180, 0x200)]
    );
    assert!(
        history.ranges(2, Lsn(0x180), Lsn(0x300)).is_err()
            && history.ranges(1, Lsn(0x180), Lsn(0x300)).is_err()
    );
    for text in ["1\n", "x 0/1\n", "2 0/1\n1 0/2\n", "5 0/1\n", "0 0/1\n"] {
        assert!(TimelineHistory::parse(5, text.as_bytes()).is_err(), "{text}");
    }
}

#[test]
fn damaged_labels_are_refused() {
    let text = "START WAL LOCATION: 0/2000028 (file 000000030000000000000002)\nCHECKPOINT LOCATION: 0/2000080\n\
                LABEL: mine\nSTART TIMELINE: 3\n";
    assert_eq!(BackupLabel::parse(text.as_bytes()).unwrap().start_timeline(), 3);
    assert!((0..text.len()).all(|end| BackupLabel::parse(&text.as_bytes()[..end]).is_err()));
    for (from, to, complaint) in [
        ("mine", "mine\nSTART TIMELINE: 3", "more than one START TIMELINE"),
        ("mine", "mine\nINCREMENTAL FROM TLI: 1", "only one of the two"),
        ("TIMELINE: 3", "TIMELINE: 4", "file of timeline 3"),
        ("0/2000080", "soon", "CHECKPOINT LOCATION cannot be \"soon\""),
        ("mine", &"m".repeat(BackupLabel::MAX_SIZE), "over the limit"),
    ] {
        let error = BackupLabel::parse(text.replace(from, to).as_bytes()).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn tablespace_maps_round_trip_or_are_refused() {
    let entries =
        [Entry::new(1, "/a\\\nb\\\\c").unwrap(), Entry::new(u32::MAX, *b"/\xff \r").unwrap()];
    for major in [13, 14] {
        assert_eq!(
            tablespace_map::parse(&tablespace_map::encode(&entries, major).unwrap(), major)
                .unwrap(),
            entries
        );
        for text in ["1 /a", "1 /a\\\n", "1\n", "1 \n", "x /a\n", "1 /a\n1 /b\n", "4294967296 /a\n"]
        {
            assert!(tablespace_map::parse(text.as_bytes(), major).is_err(), "{text}");
        }
    }
    assert!(tablespace_map::encode(&[Entry::new(1, "/a\\").unwrap()], 13).is_err());
}

#[test]
fn incremental_headers_are_padded_and_validated() {
    for (count, size) in [(0, 12), (1, 8192), (2045, 8192), (2046, 16384)] {
        let header = IncrementalHeader::new((0..count).collect(), 5, 8192, 4096).unwrap();
        assert_eq!((header.encode().len(), header.restored_blocks()), (size, count.max(5)));
        assert_eq!(IncrementalHeader::parse(&header.encode(), 8192, 4096).unwrap(), header);
    }
    const MAGIC: u32 = 0xD3AE_1F0D;
    for (words, complaint) in [
        (&[MAGIC, 0][..], "only 8 bytes"),
        (&[0, 0, 0], "magic number"),
        (&[MAGIC, u32::MAX, 0], "block count"),
        (&[MAGIC, 0, 101], "truncation length"),
        (&[MAGIC, 2, 9, 1], "ends inside"),
        (&[MAGIC, 2, 9, 4, 4], "block 4 is listed after block 4"),
        (&[MAGIC, 1, 9, 100], "block 100 is outside"),
    ] {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let error = IncrementalHeader::parse(&bytes, 8192, 100).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
    assert!(IncrementalHeader::new(vec![1], 0, 0, 100).is_err());
}

#[test]
fn block_counts_are_limited_whatever_the_segment_size() {
    const MOST: u32 = 1 << 24;
    let prefix = |count: u32| [0xD3AE_1F0D, count, 0].map(u32::to_ne_bytes).concat();
    let sizes = |count| {
        let new = |blocks, length| IncrementalHeader::new(blocks, length, 8192, u32::MAX);
        [
            IncrementalHeader::size_from_prefix(&prefix(count), 8192, u32::MAX),
            new(vec![], count).map(|header| header.size()),
            new(vec![count - 1], 0).map(|header| header.size()),
        ]
    };
    assert!(sizes(MOST).iter().all(Result::is_ok));
    for outcome in sizes(MOST + 1) {
        assert!(outcome.unwrap_err().to_string().contains("over the limit of 16777216 blocks"));
    }
}

#[test]
fn the_number_of_tablespaces_is_limited() {
    let parse = |count: u32| {
        let text: String = (1..=count).map(|oid| format!("{oid} /\n")).collect();
        tablespace_map::parse(text.as_bytes(), 18)
    };
    assert_eq!(parse(65_536).unwrap().len(), 65_536);
    assert!(parse(65_537).unwrap_err().to_string().contains("over the limit"));
}
