use std::fmt;

use super::{Checksum, ChecksumAlgorithm, FileEntry};

/// Many files' paths, sizes and checksums, in 32 bytes a file beside the path and the checksum.
///
/// [`push`](Self::push) the files, [`sort`](Self::sort) them, then [`find`](Self::find) them.
#[derive(Clone, Default)]
pub struct FileList {
    arena: Vec<u8>,
    lines: Vec<Line>,
}

#[derive(Clone)]
struct Line {
    /// Where in the arena the path starts. The checksum follows it.
    offset: usize,
    path_length: u32,
    algorithm: ChecksumAlgorithm,
    size: u64,
    mtime: i64,
}

impl Line {
    fn path<'a>(&self, arena: &'a [u8]) -> &'a [u8] {
        &arena[self.offset..][..self.path_length as usize]
    }
}

impl FileList {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a file at the end. Panics if `path` takes 4 GiB or more.
    pub fn push(&mut self, path: &[u8], size: u64, mtime: i64, checksum: &Checksum) {
        let path_length = path.len().try_into().expect("a path is shorter than 4 GiB");
        let (offset, algorithm) = (self.arena.len(), checksum.algorithm());
        self.arena.extend_from_slice(path);
        self.arena.extend_from_slice(checksum.as_bytes());
        self.lines.push(Line { offset, path_length, algorithm, size, mtime });
    }

    /// Orders the files by path. Fails with a path that is there twice.
    pub fn sort(&mut self) -> Result<(), &[u8]> {
        let arena = &self.arena;
        self.lines.sort_unstable_by(|a, b| a.path(arena).cmp(b.path(arena)));
        match self.lines.windows(2).find(|pair| pair[0].path(arena) == pair[1].path(arena)) {
            Some(pair) => Err(pair[0].path(arena)),
            None => Ok(()),
        }
    }

    /// The file at `path`. The list must have been sorted since the last push.
    pub fn find(&self, path: &[u8]) -> Option<ListedFile<'_>> {
        self.get(self.lines.binary_search_by(|line| line.path(&self.arena).cmp(path)).ok()?)
    }

    /// The files whose paths start with `prefix`. The list must have been sorted since the last push.
    pub fn starting_with<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = ListedFile<'a>> {
        let first = self.lines.partition_point(|line| line.path(&self.arena) < prefix);
        (first..).map_while(|at| self.get(at)).take_while(|file| file.path().starts_with(prefix))
    }

    /// The file at `position` in the list.
    pub fn get(&self, position: usize) -> Option<ListedFile<'_>> {
        Some(ListedFile { arena: &self.arena, line: self.lines.get(position)?, position })
    }

    /// All files, in the list's order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = ListedFile<'_>> + Clone {
        let arena = &self.arena;
        self.lines.iter().enumerate().map(|(position, line)| ListedFile { arena, line, position })
    }

    /// How many files there are.
    pub fn len(&self) -> usize {
        self.lines.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// The bytes of memory that the files take.
    pub fn memory(&self) -> usize {
        self.arena.len() + size_of_val(self.lines.as_slice())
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
    arena: &'a [u8],
    line: &'a Line,
    position: usize,
}

impl<'a> ListedFile<'a> {
    /// Its place in the list, by which a caller can keep facts of its own about it.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The path, as in [`FileEntry::path`].
    pub fn path(&self) -> &'a [u8] {
        self.line.path(self.arena)
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.line.size
    }

    /// The time of the last change, in seconds since 1970.
    pub fn mtime(&self) -> i64 {
        self.line.mtime
    }

    /// The checksum of the contents.
    pub fn checksum(&self) -> Checksum {
        let Line { offset, path_length, algorithm, .. } = *self.line;
        let bytes = &self.arena[offset + path_length as usize..][..algorithm.size()];
        Checksum::new(algorithm, bytes).expect("the length is the algorithm's")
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
