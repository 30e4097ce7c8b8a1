//! What a real server cannot be made to send on demand.

use std::fs::File;
use std::ops::Range;
use std::sync::Mutex;

use astreamer::{Member, MemberSink};
use pgbase_format::{Fork, Relation};

use super::*;

const BLOCK: usize = 1024;
const TABLE: Relation = Relation { tablespace: 1663, database: 5, number: 7 };

struct Keep(Arc<Mutex<(u64, Vec<u8>)>>);

impl MemberSink for Keep {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.0.lock().unwrap().0 = member.size();
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.lock().unwrap().1.extend(bytes);
        Ok(())
    }

    fn data_from(&mut self, _: &File, _: Range<u64>) -> Result<()> {
        unreachable!()
    }

    fn end(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// A file of ten blocks, each given by its number and the byte that fills it.
fn incremental(blocks: &[(u32, u8)]) -> Vec<u8> {
    let numbers = blocks.iter().map(|block| block.0).collect();
    let mut bytes = IncrementalHeader::new(numbers, 10, BLOCK as u32, 100).unwrap().encode();
    bytes.extend(blocks.iter().flat_map(|block| [block.1; BLOCK]));
    bytes
}

fn table(limit: Option<u32>, written: &[u32]) -> ChangedBlocks {
    let mut changes = ChangedBlocks::new();
    limit.inspect(|&limit| changes.add_limit(TABLE, Fork::Main, limit).unwrap());
    written.iter().for_each(|&block| changes.add_block(TABLE, Fork::Main, block).unwrap());
    changes
}

fn mend(changes: &ChangedBlocks, name: &str, input: &[u8], piece: usize) -> Result<Vec<u8>> {
    let (changes, block_size) = (changes.clone(), BLOCK as u32);
    let rules = Rules { changes, block_size, blocks_per_segment: 100 };
    let kept = Arc::default();
    let mut mender = Mender::new(Arc::new(rules), Archive::Base, Box::new(Keep(Arc::clone(&kept))));
    mender.begin(&Member::file(format!("base/5/INCREMENTAL.{name}"), input.len() as u64))?;
    input.chunks(piece).try_for_each(|piece| mender.data(piece))?;
    mender.end()?;
    let (size, bytes) = kept.lock().unwrap().clone();
    assert_eq!(size, bytes.len() as u64);
    Ok(bytes)
}

#[test]
fn zeros_go_between_the_blocks_however_the_input_is_split() {
    let changes = table(Some(105), &[102, 107]);
    let input = incremental(&[(2, 1), (7, 2)]);
    let expected = incremental(&[(2, 1), (5, 0), (6, 0), (7, 2), (8, 0), (9, 0)]);
    for piece in [1, 13, BLOCK, input.len()] {
        assert!(mend(&changes, "7.1", &input, piece).unwrap() == expected, "pieces of {piece}");
    }
    assert!(mend(&changes, "7", &input, 99).unwrap() == input, "the first segment was not cut");
    let stub = mend(&table(Some(8), &[]), "7", &incremental(&[]), 5).unwrap();
    assert!(stub == incremental(&[(8, 0), (9, 0)]));
}

#[test]
fn what_zeros_would_not_mend_is_refused() {
    let input = incremental(&[(7, 2)]);
    let why = |changes, input| mend(changes, "7", input, 99).unwrap_err().to_string();
    let omitted = table(Some(5), &[6, 7]);
    assert!(why(&omitted, &input).contains("left out blocks"));
    let mut doubtful = table(Some(5), &[7]);
    doubtful.doubt_limits();
    assert!(why(&doubtful, &input).contains("promotion"));
    assert!(why(&doubtful, &input[..20]).contains("inside its header"));
    assert!(why(&doubtful, &input[..1500]).contains("does not fit"));
    assert!(why(&doubtful, &[1; 12]).contains("base/5/INCREMENTAL.7"));
}
