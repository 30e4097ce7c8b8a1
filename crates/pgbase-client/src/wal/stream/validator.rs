//! Holds streamed WAL back until its record has passed its CRC.

use pgbase_core::{Error, ErrorKind, Result};
use pgbase_format::{Lsn, WalCheck, WalFault, WalSegmentSize};

use super::{Item, Position};

/// A longer record goes on unchecked in parts of this size, and is checked at its end.
const HOLD_LIMIT: usize = 16 << 20;

pub(super) struct RecordValidator {
    segment_size: WalSegmentSize,
    system_identifier: u64,
    check: WalCheck,
    /// Bytes of the record that has not ended yet, and where they start.
    held: Option<(Position, Vec<u8>)>,
}

impl RecordValidator {
    pub fn new(segment_size: WalSegmentSize, system_identifier: u64) -> Self {
        let check = WalCheck::new(segment_size, Some(system_identifier));
        Self { segment_size, system_identifier, check, held: None }
    }

    /// Forgets the timeline so far, and returns the bytes that were held back.
    pub fn restart(&mut self) -> Option<Item> {
        std::mem::replace(self, Self::new(self.segment_size, self.system_identifier)).release()
    }

    pub fn held_from(&self) -> Option<Position> {
        self.held.as_ref().map(|(start, _)| *start)
    }

    /// Returns the bytes that are held back, although they are unchecked.
    pub fn release(&mut self) -> Option<Item> {
        self.held.take().map(|(start, bytes)| Item::Wal { start, bytes })
    }

    /// Takes the next bytes, and gives what may now be stored. Fails if they show damage.
    pub fn pass(&mut self, start: Position, mut bytes: Vec<u8>) -> Result<[Option<Item>; 2]> {
        for (segment, part, end) in start.split(&bytes, self.segment_size) {
            if end.lsn.0 - part.len() as u64 == segment.start().0 {
                self.check.begin_segment(segment);
            }
            self.check.feed(part);
        }
        let stored_to = self.held_from().unwrap_or(start).lsn;
        let unfinished =
            self.check.unfinished_record().map_err(|fault| damaged(fault, stored_to))?;
        let sound =
            unfinished.map_or(bytes.len(), |record| record.0.saturating_sub(start.lsn.0) as usize);
        let is_all_one_record = unfinished.is_some_and(|record| record < start.lsn);
        if let Some((_, held)) = self.held.as_mut().filter(|_| is_all_one_record) {
            held.append(&mut bytes);
            let is_full = held.len() >= HOLD_LIMIT;
            return Ok([is_full.then(|| self.release()).flatten(), None]);
        }
        let (earlier, rest) = (self.release(), bytes.split_off(sound));
        let rest_start = Position { lsn: Lsn(start.lsn.0 + sound as u64), ..start };
        self.held = (!rest.is_empty()).then_some((rest_start, rest));
        Ok([earlier, (!bytes.is_empty()).then_some(Item::Wal { start, bytes })])
    }
}

/// A new run mends the open segment, but cannot check a record that runs on past a finished one.
fn damaged(fault: WalFault, stored_to: Lsn) -> Error {
    let (mut problem, segment) = (format!("damaged WAL arrived: {fault}; "), fault.segment());
    if segment.end() <= stored_to {
        problem += &format!(
            "part of that record is stored already, so first move the files from {segment} on out \
             of the archive; "
        );
    }
    problem +=
        "a new run asks for it again, and if that fails too, the server's own copy is damaged";
    Error::new(ErrorKind::Corrupt, problem)
}

#[cfg(test)]
mod tests {
    use pgbase_format::WalSegment;

    use super::*;

    #[test]
    fn the_error_names_a_finished_segment_that_holds_the_damage() {
        let size = WalSegmentSize::new(1 << 20).unwrap();
        let segment = WalSegment::containing(1, Lsn(1 << 20), size);
        let mut check = WalCheck::new(size, Some(42));
        check.begin_segment(segment);
        check.feed(&[0xFF; 8192]);
        let fault = check.unfinished_record().unwrap_err();
        let advice = format!("move the files from {segment} on");
        assert!(damaged(fault, segment.end()).to_string().contains(&advice));
        assert!(!damaged(fault, Lsn(segment.end().0 - 1)).to_string().contains(&advice));
    }
}
