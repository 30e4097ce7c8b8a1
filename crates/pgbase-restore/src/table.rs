//! Lists of files that have left memory, so that a chain takes no more of it for being long.

use std::borrow::Borrow;
use std::path::Path;
use std::sync::Arc;

use pgbase_core::Result;
use pgbase_format::manifest::{Facts, PathList};

use crate::spool::{Overflow, Slot};

/// A lookup reads one block of about this size.
const BLOCK_SIZE: usize = 2 << 10;
/// Blocks go to the spool about so many bytes at a time, so that no list is in memory twice.
const SLOT_SIZE: usize = if cfg!(test) { 8 << 10 } else { 1000 << 10 };
/// A list of a few thousand files is not worth a temporary file, unless there are very many such.
const SMALL_LIST: usize = 256 << 10;
const ALL_SMALL_LISTS: usize = 16 << 20;

/// Where the lists of one chain go.
pub(crate) struct TableSpool {
    overflow: Overflow,
    small_list: usize,
}

impl TableSpool {
    /// For a chain of so many `backups`. Nothing is created in `directory` until it is needed.
    pub fn new(directory: &Path, backups: usize) -> Self {
        let small_list = SMALL_LIST.min(ALL_SMALL_LISTS / backups.max(1));
        Self { overflow: Overflow::new(Some(directory.into())), small_list }
    }

    /// Whether a list that takes so much `memory` should leave it.
    pub fn wants(&self, memory: usize) -> bool {
        memory > self.small_list
    }

    /// Copies a sorted list, which may come in consecutive `parts`. If there is no room for that, the
    /// list has to stay in memory.
    pub fn keep(&self, parts: impl IntoIterator<Item: Borrow<PathList>>) -> Option<SpooledTable> {
        let mut table = SpooledTable { blocks: PathList::new(), slots: Vec::new() };
        let mut bytes = Vec::new();
        for part in parts {
            let mut entries = part.borrow().iter().peekable();
            while let Some(first) = entries.peek().map(|entry| entry.path()) {
                if bytes.len() >= SLOT_SIZE {
                    table.slots.push(self.overflow.keep(&bytes)?);
                    bytes.clear();
                }
                let (start, mut previous) = (bytes.len(), Vec::new());
                while let Some(entry) = entries.next_if(|_| bytes.len() - start < BLOCK_SIZE) {
                    let path = entry.path();
                    push_entry(&mut bytes, &previous, &path, entry.facts())?;
                    previous = path;
                }
                let place = [table.slots.len(), start, bytes.len() - start];
                table.blocks.push(&first, &place.map(|number| number as u64), &[]);
            }
        }
        table.slots.push(self.overflow.keep(&bytes)?);
        Some(table)
    }
}

/// A sorted [`PathList`] in a spool. It takes under a byte of memory for each entry.
pub(crate) struct SpooledTable {
    /// The first path of each block, with the block's slot, start and length.
    blocks: PathList,
    slots: Vec<Arc<Slot>>,
}

impl SpooledTable {
    /// What `read` makes of the facts about `path`, if that is listed.
    pub fn find<T>(&self, path: &[u8], read: impl Fn(Facts<'_>) -> T) -> Result<Option<T>> {
        let block = match self.blocks.search(path) {
            Ok(block) => block,
            Err(0) => return Ok(None),
            Err(next) => next - 1,
        };
        let mut found = None;
        self.scan(block, |listed, facts| {
            if listed == path {
                found = Some(read(facts));
            }
        })?;
        Ok(found)
    }

    /// Shows all entries, in order.
    pub fn for_each(&self, mut visit: impl FnMut(&[u8], Facts<'_>)) -> Result<()> {
        (0..self.blocks.len()).try_for_each(|block| self.scan(block, &mut visit))
    }

    fn scan(&self, block: usize, mut visit: impl FnMut(&[u8], Facts<'_>)) -> Result<()> {
        let Some(block) = self.blocks.get(block) else { return Ok(()) };
        let ([slot, start, length], _) = block.facts().split();
        let slot = &self.slots[slot as usize];
        let mut bytes = vec![0; length as usize];
        slot.read(start, &mut bytes)?;
        let (mut rest, mut path) = (&bytes[..], Vec::with_capacity(128));
        while !rest.is_empty() {
            let facts = next_entry(&mut rest, &mut path).ok_or_else(|| slot.changed())?;
            visit(&path, facts);
        }
        Ok(())
    }
}

/// An entry is how much of its path is that of the `previous` one in its block, the lengths of the
/// rest and of its facts, and those two.
fn push_entry(bytes: &mut Vec<u8>, previous: &[u8], path: &[u8], facts: Facts<'_>) -> Option<()> {
    let shared = path.iter().zip(previous).take_while(|(new, old)| new == old).count();
    for length in [shared, path.len() - shared, facts.0.len()] {
        bytes.extend(u32::try_from(length).ok()?.to_le_bytes());
    }
    bytes.extend_from_slice(&path[shared..]);
    bytes.extend_from_slice(facts.0);
    Some(())
}

/// Takes an entry off `rest`, and turns `path` from that of the one before into its own.
fn next_entry<'a>(rest: &mut &'a [u8], path: &mut Vec<u8>) -> Option<Facts<'a>> {
    let mut length = || Some(u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?) as usize);
    let (shared, own, facts) = (length()?, length()?, length()?);
    path.truncate(shared);
    path.extend_from_slice(rest.split_off(..own)?);
    rest.split_off(..facts).map(Facts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entry_is_found_and_no_other() {
        let path = |number: u64| format!("base/{}/{number:05}", number / 700).into_bytes();
        let mut list = PathList::new();
        (1..5000).step_by(2).for_each(|number| list.push(&path(number), &[number], b"facts"));
        list.sort().unwrap();
        let table = TableSpool::new(&std::env::temp_dir(), 1).keep([&list]).unwrap();
        assert!(table.blocks.len() > 20 && table.blocks.memory() < list.len());
        assert!(table.slots.len() > 3);
        for number in 0..5002 {
            let found = table.find(&path(number), |facts| facts.split::<1>().0[0]).unwrap();
            assert_eq!(found, (number % 2 == 1 && number < 5000).then_some(number));
        }
        let mut expected = list.iter();
        let compare = |path: &[u8], facts: Facts<'_>| {
            let entry = expected.next().unwrap();
            assert_eq!((path, facts.0), (&entry.path()[..], entry.facts().0));
        };
        table.for_each(compare).unwrap();
        assert_eq!(expected.len(), 0);
        assert!(TableSpool::new("/dev/null".as_ref(), 1).keep([&list]).is_none());
    }
}
