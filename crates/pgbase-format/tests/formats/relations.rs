//! Relation files: their names, their pages and what WAL summaries say of them.

use pgbase_format::{
    ChangedBlocks, Fork, Lsn, Page, Relation, RelationFile, WalRange, summaries_covering,
};

const TABLE: Relation = Relation { tablespace: 1663, database: 5, number: 16384 };

#[test]
#[cfg(target_endian = "little")]
fn page_checksums_match_a_server() {
    let mut bytes = vec![0; 8192];
    assert!(Page::new(&bytes).unwrap().is_sound(0, Lsn(1)), "a new page has no checksum");
    (bytes[14], bytes[100]) = (1, 7);
    let page = Page::new(&bytes).unwrap();
    assert_eq!([page.checksum(0), page.checksum(131_072)], [0xFC89, 0xFC87]);
    assert!(!page.is_sound(0, Lsn(1)) && page.is_sound(0, Lsn(0)));
    bytes[8..10].copy_from_slice(&0xFC89_u16.to_ne_bytes());
    let page = Page::new(&bytes).unwrap();
    assert!(page.is_sound(0, Lsn(1)) && !page.is_sound(1, Lsn(1)));
    assert!(Page::new(&bytes[..100]).is_none());
}

#[test]
fn only_well_formed_names_are_relation_files() {
    let parse = |path: &str| {
        let file = RelationFile::parse(path.as_bytes())?;
        let Relation { tablespace, database, number } = file.relation;
        Some((tablespace, database, number, file.fork, file.segment))
    };
    assert_eq!(parse("global/1262"), Some((1664, 0, 1262, Fork::Main, 0)));
    assert_eq!(parse("base/5/7_vm.12"), Some((1663, 5, 7, Fork::Visibility, 12)));
    assert_eq!(parse("pg_tblspc/9/PG_18_1/5/7_init"), Some((9, 5, 7, Fork::Init, 0)));
    let others = "7 base/7 base/5/099 base/5/7_x base/5/7.0 base/5/7. base/5/ base/5/4294967296 \
                  base/x/7 base/5/6/7 log/5/7 pg_tblspc/9/x/5/7 base/5/t3_7 base/5/INCREMENTAL.7";
    others.split(' ').for_each(|path| assert_eq!(parse(path), None, "{path}"));
    assert_eq!(RelationFile::parse_incremental(b"base/5/INCREMENTAL.7.2").unwrap().segment, 2);
    assert!(RelationFile::is_temporary(b"base/5/t0_7_fsm.1"));
    assert!(!RelationFile::is_temporary(b"base/5/t_7") && !RelationFile::is_temporary(b"t3_7"));
}

#[test]
fn a_truncation_cuts_off_earlier_blocks_only() {
    let summary = |blocks: &[u32], limit: Option<u32>| {
        let mut summary = ChangedBlocks::new();
        blocks.iter().for_each(|&block| summary.add_block(TABLE, Fork::Main, block).unwrap());
        limit.inspect(|&limit| summary.add_limit(TABLE, Fork::Main, limit).unwrap());
        summary
    };
    let mut all = summary(&[3, 63, 64, 69, 70, 200, u32::MAX], None);
    all.merge(summary(&[130], Some(70))).unwrap();
    all.merge(summary(&[500], Some(192))).unwrap();
    let changes = all.of(TABLE, Fork::Main).unwrap();
    assert_eq!((changes.limit(), changes.limit_is_doubtful()), (Some(70), false));
    assert_eq!(changes.blocks(0..1 << 40).collect::<Vec<_>>(), [3, 63, 64, 69, 130, 500]);
    assert_eq!(changes.blocks(63..130).collect::<Vec<_>>(), [63, 64, 69]);
    assert!(all.of(TABLE, Fork::Visibility).is_none() && !all.replaced_database_of(TABLE));

    let mut last = summary(&[], Some(64));
    last.add_limit(Relation { number: 0, ..TABLE }, Fork::Main, 0).unwrap();
    last.doubt_limits();
    all.merge(last).unwrap();
    let changes = all.of(TABLE, Fork::Main).unwrap();
    assert_eq!(changes.blocks(0..1000).collect::<Vec<_>>(), [3, 63]);
    assert!(changes.limit_is_doubtful() && all.replaced_database_of(TABLE));
}

#[test]
fn summaries_must_leave_no_gap() {
    let range = |timeline, start, end| WalRange::new(timeline, Lsn(start), Lsn(end));
    let available =
        [range(1, 30, 40), range(1, 20, 30), range(1, 10, 20), range(2, 40, 50), range(1, 45, 60)];
    let cover = |start, end| summaries_covering(&range(1, start, end), &available);
    assert_eq!(cover(20, 40), Ok(vec![range(1, 20, 30), range(1, 30, 40)]));
    assert_eq!(cover(25, 25), Ok(vec![]));
    assert_eq!(cover(5, 20), Err(range(1, 5, 10)));
    assert_eq!(cover(30, 50), Err(range(1, 40, 45)));
    assert_eq!(cover(50, 70), Err(range(1, 60, 70)));
}
