//! Reads a planned file from front to back.

use pgbase_core::Result;
use pgbase_core::checksum::Checksummer;
use pgbase_format::manifest::{Checksum, ChecksumAlgorithm};

use super::file_plan::FilePlan;
use super::input::Input;
use super::visibility::{MendedPages, overlay};
use crate::plan::BlockRun;
use crate::seekable::Prefetch;

impl FilePlan {
    pub fn into_reader(self, algorithm: ChecksumAlgorithm) -> Reader {
        let inherited = self.inherited(algorithm);
        let checksummer =
            Checksummer::new(inherited.map_or(algorithm, |_| ChecksumAlgorithm::None));
        let (mut inputs, mut runs) = (Vec::new(), Vec::new());
        for layer in self.base.into_iter().chain(self.changes) {
            runs.extend(layer.runs.into_iter().map(|run| (run, inputs.len())));
            inputs.push(layer.input);
        }
        runs.sort_by_key(|(run, _)| std::cmp::Reverse(run.to));
        Reader {
            inputs,
            runs,
            mended: self.mended,
            prefetch: self.prefetch,
            position: 0,
            size: self.size,
            checksummer,
            inherited,
        }
    }
}

/// Gives a file's contents in order, reading each input once and checking it.
pub(super) struct Reader {
    inputs: Vec<Input>,
    /// What is left to read and from which input, the next one last.
    runs: Vec<(BlockRun, usize)>,
    mended: MendedPages,
    pub prefetch: Prefetch,
    position: u64,
    size: u64,
    checksummer: Checksummer,
    /// Checking the only input proves this checksum, so none is taken of the output.
    inherited: Option<Checksum>,
}

impl Reader {
    pub fn is_done(&self) -> bool {
        self.position == self.size
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Steps over bytes that no input supplies.
    pub fn skip(&mut self, length: u64) {
        self.position += length;
    }

    /// Fills as much of `buffer` as the file has left, and says how much that is.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let count = (self.size - self.position).min(buffer.len() as u64) as usize;
        self.prefetch.reach(self.position + count as u64)?;
        let mut rest = &mut buffer[..count];
        while !rest.is_empty() {
            let next = self.runs.last().copied();
            let current = next.filter(|(run, _)| run.to <= self.position);
            let end = current.map(|(run, _)| run.end()).or(next.map(|(run, _)| run.to));
            let len = (end.unwrap_or(self.size) - self.position).min(rest.len() as u64);
            let (piece, after) = rest.split_at_mut(len as usize);
            match current {
                Some((run, input)) => {
                    self.inputs[input].read(run.from + (self.position - run.to), piece)?;
                    if self.position + len == run.end() {
                        self.runs.pop();
                    }
                }
                None => piece.fill(0),
            }
            overlay(&self.mended, self.position, piece);
            self.checksummer.update(piece);
            self.position += len;
            rest = after;
        }
        Ok(count)
    }

    /// Checks the inputs, and gives the checksum of what was read.
    pub fn finish(self) -> Result<Checksum> {
        self.inputs.into_iter().try_for_each(Input::check)?;
        Ok(self.inherited.unwrap_or_else(|| self.checksummer.finish()))
    }
}
