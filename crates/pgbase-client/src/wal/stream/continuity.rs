//! Proves that a new stream carries on from the WAL that is already in hand.
//!
//! A position and a timeline prove nothing: a server that was started from an older backup writes
//! other WAL under the same ones.

use std::collections::VecDeque;

use pgbase_core::{Error, Result};
use pgbase_format::{Lsn, WalCheck, WalRange, WalSegment, WalSegmentSize};

/// How much WAL, not counting padding, a server is asked to repeat.
pub(crate) const OVERLAP_BYTES: usize = 128 << 10;
/// Padding is recognised in pieces of this size.
const PIECE_BYTES: usize = 8 << 10;
/// The first byte after the header of a segment's first page.
const FIRST_PAYLOAD_BYTE: u64 = 40;

/// A stream does not carry on from the WAL before it.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Discontinuity {
    #[error("the server's WAL at {0} differs from what was received before")]
    Overlap(Lsn),
    #[error("the server's WAL at {0} does not follow from the record before it")]
    Boundary(Lsn),
    /// Only the stored files can show whether it does.
    #[error("too little WAL is in memory to show that the new connection continues it")]
    Unproven,
}

impl From<Discontinuity> for Error {
    fn from(error: Discontinuity) -> Self {
        Self::other(error)
    }
}

/// The latest WAL of a timeline, without the zeros that follow a segment switch.
#[derive(Default)]
pub(super) struct RecentWal {
    pieces: VecDeque<(Lsn, Vec<u8>)>,
    bytes: usize,
}

impl RecentWal {
    pub fn push(&mut self, start: Lsn, bytes: &[u8]) {
        let (first_new, mut added) = (self.pieces.len(), 0);
        for (index, piece) in bytes.chunks(PIECE_BYTES).enumerate().rev() {
            if added < OVERLAP_BYTES && piece.iter().any(|byte| *byte != 0) {
                let lsn = Lsn(start.0 + (index * PIECE_BYTES) as u64);
                self.pieces.insert(first_new, (lsn, piece.to_vec()));
                added += piece.len();
            }
        }
        self.bytes += added;
        while let Some((_, oldest)) = self.pieces.front()
            && self.bytes - oldest.len() >= OVERLAP_BYTES
        {
            self.bytes -= oldest.len();
            self.pieces.pop_front();
        }
    }

    /// Returns the WAL that a server must repeat before `next`, from the previous segment at most.
    pub fn overlap(&self, next: Lsn, size: WalSegmentSize) -> Option<Overlap> {
        let oldest = (next.0 - next.0 % size.bytes()).saturating_sub(size.bytes());
        let mut pieces = self.pieces.iter().skip_while(|(lsn, _)| lsn.0 < oldest).peekable();
        let start = pieces.peek()?.0;
        let mut expected = vec![0; (next.0 - start.0) as usize];
        for (lsn, piece) in pieces {
            expected[(lsn.0 - start.0) as usize..][..piece.len()].copy_from_slice(piece);
        }
        Some(Overlap { start, expected, repeated: 0 })
    }
}

/// WAL that was received before, and that a new connection is sending again.
pub(super) struct Overlap {
    start: Lsn,
    expected: Vec<u8>,
    repeated: usize,
}

impl Overlap {
    pub fn next(&self) -> Lsn {
        Lsn(self.start.0 + self.repeated as u64)
    }

    pub fn is_repeated(&self) -> bool {
        self.repeated == self.expected.len()
    }

    /// Removes the repeated WAL from the front of `bytes`, and fails if it differs from the original.
    pub fn take(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        let expected = &self.expected[self.repeated..];
        if let Some(offset) = expected.iter().zip(&*bytes).position(|(old, new)| old != new) {
            return Err(Discontinuity::Overlap(Lsn(self.next().0 + offset as u64)).into());
        }
        let share = expected.len().min(bytes.len());
        self.repeated += share;
        bytes.drain(..share);
        Ok(())
    }
}

/// Checks the boundary after a stored segment. The first record that ends beyond it must link back to
/// that segment's last one, and pass its CRC if it began there.
pub(crate) struct BoundaryCheck {
    check: WalCheck,
    segment: WalSegment,
    next: Lsn,
}

impl BoundaryCheck {
    /// The next segment may be of a later timeline, and the last one takes pages of all others.
    const ANY_TIMELINE: u32 = u32::MAX;

    /// Prepares the check of what follows `previous`, whose whole contents are `bytes`.
    pub fn after(previous: WalSegment, bytes: &[u8]) -> Self {
        let segment_at = |lsn| WalSegment::containing(Self::ANY_TIMELINE, lsn, previous.size());
        let mut check = WalCheck::new(previous.size(), None);
        check.begin_segment(segment_at(previous.start()));
        check.feed(bytes);
        let segment = segment_at(previous.end());
        check.begin_segment(segment);
        Self { check, segment, next: segment.start() }
    }

    /// Takes the stream's next bytes, and says whether the check is complete.
    pub fn take(&mut self, start: Lsn, bytes: &[u8]) -> Result<bool> {
        // A timeline that ended before the first record did makes the stream start over.
        if start != self.next {
            return Ok(true);
        }
        self.check.feed(bytes);
        self.next.0 += bytes.len() as u64;
        let boundary = self.segment.start();
        let (before, after) = (Lsn(boundary.0 - 1), Lsn(boundary.0 + FIRST_PAYLOAD_BYTE + 1));
        if self.check.verdict(&WalRange::new(Self::ANY_TIMELINE, before, after)).is_ok() {
            return Ok(true);
        }
        match self.check.unfinished_record() {
            Ok(_) => Ok(self.next >= self.segment.end()),
            Err(_) => Err(Discontinuity::Boundary(boundary).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_overlap_reaches_across_padding_to_the_wal_before_it() {
        let (size, start) = (WalSegmentSize::new(1 << 20).unwrap(), Lsn(1 << 20));
        let mut wal = vec![7; 300_000];
        wal.resize(1 << 20, 0);
        wal.extend([9; 100]);
        let (mut recent, mut next) = (RecentWal::default(), start);
        for batch in wal.chunks(70_001) {
            recent.push(next, batch);
            next.0 += batch.len() as u64;
        }
        assert!(recent.bytes < OVERLAP_BYTES + PIECE_BYTES);

        let mut overlap = recent.overlap(next, size).unwrap();
        let repeated = &wal[(overlap.next().0 - start.0) as usize..];
        assert!(repeated.starts_with(&[7; 100_000]));
        let mut stream = [repeated, b"new"].concat();
        overlap.take(&mut stream).unwrap();
        assert!(overlap.is_repeated());
        assert_eq!(stream, b"new");

        for changed in [0, repeated.len() / 2, repeated.len() - 1] {
            let mut stream = repeated.to_vec();
            stream[changed] ^= 1;
            recent.overlap(next, size).unwrap().take(&mut stream).unwrap_err();
        }
    }
}
