use std::fmt;

use super::{Checksum, ChecksumAlgorithm, FileEntry};

/// Many files' paths, sizes and checksums, in about 18 bytes a file beside the path and the checksum.
///
/// [`push`](Self::push) the files, [`sort`](Self::sort) them, then [`find`](Self::find) them.
#[derive(Clone, Default)]
pub struct FileList {
    /// For each file: the path's length, the path, the algorithm, the checksum, the size and the
    /// time. A combine holds several lists of perhaps millions, so numbers take only the bytes they need.
    arena: Vec<u8>,
    /// Where each file's record starts.
    records: Vec<usize>,
}

const ALGORITHMS: [ChecksumAlgorithm; 6] = {
    use ChecksumAlgorithm::*;
    [None, Crc32c, Sha224, Sha256, Sha384, Sha512]
};

/// Seven bits to a byte, the lowest first. The top bit says that more follow.
fn push_number(arena: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        arena.push(number as u8 | 0x80);
        number >>= 7;
    }
    arena.push(number as u8);
}

fn split_number(bytes: &[u8]) -> (u64, &[u8]) {
    let (mut number, mut at) = (0, 0);
    loop {
        number |= u64::from(bytes[at] & 0x7f) << (7 * at);
        at += 1;
        if bytes[at - 1] < 0x80 {
            return (number, &bytes[at..]);
        }
    }
}

/// A record's path, and what follows that.
fn split_path(record: &[u8]) -> (&[u8], &[u8]) {
    let (length, rest) = split_number(record);
    rest.split_at(length as usize)
}

impl FileList {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a file at the end.
    pub fn push(&mut self, path: &[u8], size: u64, mtime: i64, checksum: &Checksum) {
        let algorithm = ALGORITHMS.iter().position(|it| *it == checksum.algorithm());
        self.records.push(self.arena.len());
        push_number(&mut self.arena, path.len() as u64);
        self.arena.extend_from_slice(path);
        self.arena.push(algorithm.expect("the table has every algorithm") as u8);
        self.arena.extend_from_slice(checksum.as_bytes());
        push_number(&mut self.arena, size);
        push_number(&mut self.arena, mtime.cast_unsigned());
    }

    /// Orders the files by path. Fails with a path that is there twice.
    pub fn sort(&mut self) -> Result<(), &[u8]> {
        let arena = &self.arena;
        let path = |record: &usize| split_path(&arena[*record..]).0;
        self.records.sort_unstable_by_key(path);
        match self.records.windows(2).find(|pair| path(&pair[0]) == path(&pair[1])) {
            Some(pair) => Err(path(&pair[0])),
            None => Ok(()),
        }
    }

    fn path_at(&self, record: usize) -> &[u8] {
        split_path(&self.arena[record..]).0
    }

    fn file_at(&self, record: usize, position: usize) -> ListedFile<'_> {
        let (path, rest) = split_path(&self.arena[record..]);
        ListedFile { path, rest, position }
    }

    /// The file at `path`. The list must have been sorted since the last push.
    pub fn find(&self, path: &[u8]) -> Option<ListedFile<'_>> {
        self.get(self.records.binary_search_by(|&record| self.path_at(record).cmp(path)).ok()?)
    }

    /// The files whose paths start with `prefix`. The list must have been sorted since the last push.
    pub fn starting_with<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = ListedFile<'a>> {
        let first = self.records.partition_point(|&record| self.path_at(record) < prefix);
        (first..).map_while(|at| self.get(at)).take_while(|file| file.path().starts_with(prefix))
    }

    /// The file at `position` in the list.
    pub fn get(&self, position: usize) -> Option<ListedFile<'_>> {
        Some(self.file_at(*self.records.get(position)?, position))
    }

    /// All files, in the list's order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = ListedFile<'_>> + Clone {
        self.records.iter().enumerate().map(|(position, &record)| self.file_at(record, position))
    }

    /// How many files there are.
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// The bytes of memory that the files take.
    pub fn memory(&self) -> usize {
        self.arena.len() + size_of_val(self.records.as_slice())
    }
}

impl fmt::Debug for FileList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileList").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// One file of a [`FileList`].
#[derive(Clone, Copy)]
pub struct ListedFile<'a> {
    path: &'a [u8],
    /// The arena from the end of the path on.
    rest: &'a [u8],
    position: usize,
}

impl<'a> ListedFile<'a> {
    /// Its place in the list, by which a caller can keep facts of its own about it.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The path, as in [`FileEntry::path`].
    pub fn path(&self) -> &'a [u8] {
        self.path
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        split_number(self.numbers()).0
    }

    /// The time of the last change, in seconds since 1970.
    pub fn mtime(&self) -> i64 {
        split_number(split_number(self.numbers()).1).0.cast_signed()
    }

    /// The checksum of the contents.
    pub fn checksum(&self) -> Checksum {
        let algorithm = self.algorithm();
        Checksum::new(algorithm, &self.rest[1..][..algorithm.size()])
            .expect("the length is the algorithm's")
    }

    fn algorithm(&self) -> ChecksumAlgorithm {
        ALGORITHMS[usize::from(self.rest[0])]
    }

    fn numbers(&self) -> &[u8] {
        &self.rest[1 + self.algorithm().size()..]
    }

    /// A copy that owns its path.
    pub fn to_entry(&self) -> FileEntry {
        FileEntry::new(self.path(), self.size(), self.mtime(), self.checksum())
    }
}

impl fmt::Debug for ListedFile<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_entry().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_every_width_come_back_under_every_algorithm() {
        let numbers = (0..64).flat_map(|bits| [(1_u64 << bits) - 1, 1 << bits]).chain([u64::MAX]);
        let entry = |(index, (number, algorithm)): (usize, (u64, &ChecksumAlgorithm))| {
            let checksum = Checksum::new(*algorithm, &[0xff; 64][..algorithm.size()]).unwrap();
            FileEntry::new(vec![0x80; 200 - index], number, !number.cast_signed(), checksum)
        };
        let entries: Vec<_> =
            numbers.zip(ALGORITHMS.iter().cycle()).enumerate().map(entry).collect();
        let mut list = FileList::new();
        entries.iter().for_each(|it| list.push(it.path(), it.size(), it.mtime(), &it.checksum()));
        list.sort().unwrap();
        for entry in entries {
            assert_eq!(list.find(entry.path()).unwrap().to_entry(), entry);
        }
    }
}
