//! The methods, and how much went by each.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign};

/// A way to get a file's bytes into another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// A reflink: both files share blocks until either changes.
    Clone,
    /// `copy_file_range(2)`. The file system may share blocks here too, but does not tell.
    CopyFileRange,
    /// Reads and writes through a buffer.
    ReadWrite,
    /// A second name for the same file, so that a change to either shows in both.
    HardLink,
}

impl Method {
    pub(crate) const COUNT: usize = 4;
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Clone => "cloning",
            Self::CopyFileRange => "copy_file_range",
            Self::ReadWrite => "reading and writing",
            Self::HardLink => "hard linking",
        })
    }
}

/// How many bytes went by each method. Tallies add up with `+` and `sum`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    bytes: [u64; Method::COUNT],
    holes: u64,
}

impl Tally {
    pub(crate) fn of(method: Method, bytes: u64) -> Self {
        let mut tally = Self::default();
        tally.bytes[method as usize] = bytes;
        tally
    }

    pub(crate) fn of_holes(holes: u64) -> Self {
        Self { holes, ..Self::default() }
    }

    /// The bytes that went by `method`.
    pub fn bytes(&self, method: Method) -> u64 {
        self.bytes[method as usize]
    }

    /// The bytes that were not copied since they are holes. Those inside a clone or a link count
    /// as part of it instead.
    pub fn holes(&self) -> u64 {
        self.holes
    }

    /// All bytes, holes included.
    pub fn total(&self) -> u64 {
        self.bytes.iter().fold(self.holes, |sum, &bytes| sum.saturating_add(bytes))
    }
}

impl fmt::Debug for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tally")
            .field("clone", &self.bytes(Method::Clone))
            .field("copy_file_range", &self.bytes(Method::CopyFileRange))
            .field("read_write", &self.bytes(Method::ReadWrite))
            .field("hard_link", &self.bytes(Method::HardLink))
            .field("holes", &self.holes)
            .finish()
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        for (sum, bytes) in self.bytes.iter_mut().zip(other.bytes) {
            *sum = sum.saturating_add(bytes);
        }
        self.holes = self.holes.saturating_add(other.holes);
    }
}

impl Add for Tally {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        self += other;
        self
    }
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), Add::add)
    }
}
