//! The inputs of one output file, and the two ways to its checksum.

use std::ops::Range;

use pgbase_core::{CancelToken, Result};
use pgbase_format::manifest::{Checksum, ChecksumAlgorithm};
use pgbase_format::{DerivedCrc, IncrementalHeader};

use super::CombineError;
use super::chain::Chain;
use super::geometry::Geometry;
use super::hints::{self, Scattered};
use super::input::{Input, Summer, pieces};
use super::plan::{Planner, Run};
use super::tree::{incremental_name, whole_name};

/// An input, and what it supplies, ascending.
pub(super) struct Layer {
    pub input: Input,
    pub runs: Vec<Run>,
}

impl Layer {
    pub fn bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.len).sum()
    }

    /// The parts of the input that the output does not take, in pieces small enough to hint.
    fn unused(&self) -> impl Iterator<Item = Range<u64>> {
        let starts = [0].into_iter().chain(self.runs.iter().map(|run| run.source().end));
        let ends = self.runs.iter().map(|run| run.from).chain([self.input.size]);
        starts.zip(ends).flat_map(|(start, end)| pieces(start..end, hints::STEP))
    }
}

/// How to make one file. What no layer supplies is zeros.
pub(super) struct Recipe {
    /// Relative to the output.
    pub path: Vec<u8>,
    pub size: u64,
    /// In the newest backup.
    pub mode: u32,
    /// The newest whole version, unless nothing is left of it.
    pub base: Option<Layer>,
    /// The incremental files that supply something. The others have been checked and closed.
    pub changes: Vec<Layer>,
}

impl Recipe {
    /// For the file that the newest backup has at `stored`.
    pub fn new(chain: &Chain, stored: &[u8], cancel: &CancelToken) -> Result<Self> {
        let newest = chain.newest();
        let mut input = newest.open(stored, cancel)?;
        let mode = input.mode;
        let Some(path) = whole_name(stored) else {
            let size = input.size;
            let runs = (size > 0).then(|| Run::in_place(0..size)).into_iter().collect();
            let base = Some(Layer { input, runs });
            return Ok(Self { path: stored.into(), size, mode, base, changes: Vec::new() });
        };

        let geometry = Geometry::of(&chain.papers.control);
        let mut header = read_header(&mut input, geometry)?;
        let size = u64::from(header.restored_blocks()) * u64::from(geometry.block_size);
        let mut planner = Planner::new(header.restored_blocks());
        let mut recipe = Self { path, size, mode, base: None, changes: Vec::new() };
        for pair in chain.backups.windows(2).rev() {
            let runs = planner.take_incremental(&header, geometry.block_size);
            if runs.is_empty() {
                input.check()?;
            } else {
                recipe.changes.push(Layer { input, runs });
            }
            let (earlier, later) = (&pair[0], &pair[1]);
            if planner.is_settled() {
                return Ok(recipe);
            } else if earlier.has(&recipe.path) {
                let input = earlier.open(&recipe.path, cancel)?;
                let runs = planner.take_whole(input.size, geometry.block_size);
                recipe.base = (!runs.is_empty()).then_some(Layer { input, runs });
                return Ok(recipe);
            } else if !earlier.has(&incremental_name(&recipe.path)) {
                return Err(CombineError::missing_base(earlier, later, &recipe.path));
            }
            input = earlier.open(stored, cancel)?;
            header = read_header(&mut input, geometry)?;
        }
        Err(CombineError::incremental_in_full(input.path))
    }

    /// The base comes first.
    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.base.iter().chain(&self.changes)
    }

    /// The input that the output is an exact copy of, if there is one.
    pub fn original(&self) -> Option<&Input> {
        let base = self.base.as_ref()?;
        (base.input.size == self.size && base.bytes() == self.size).then_some(&base.input)
    }

    /// Runs `place`, which puts the file together without reading it, and finds the checksum with
    /// the least reading that hides no damage.
    ///
    /// The base is read whole, and so checked, unless its checksum can be carried into the new
    /// one. Incremental files always are. `buffer` has at least [`hints::STEP`] bytes.
    pub fn checksum_after<T>(
        mut self,
        algorithm: ChecksumAlgorithm,
        buffer: &mut [u8],
        place: impl FnOnce(Option<&Layer>, &[Layer]) -> Result<T>,
    ) -> Result<(T, Checksum)> {
        self.changes.iter_mut().for_each(|layer| layer.input.prefetch());
        let start = match &self.base {
            _ if algorithm != ChecksumAlgorithm::Crc32c => None,
            Some(Layer { input, .. }) => {
                input.expected.crc32c().map(|crc| DerivedCrc::new(crc, input.size))
            }
            None => Some(DerivedCrc::default()),
        };
        let Some(mut crc) = start else {
            let placed = place(self.base.as_ref(), &self.changes)?;
            return Ok((placed, self.checksum_unless_known(algorithm, buffer)?));
        };

        let base = self.base.as_ref();
        let hints = base.map(|base| Scattered::start(&base.input.file, base.unused()));
        let placed = place(base, &self.changes)?;
        if let Some((base, mut hints)) = base.zip(hints) {
            for range in base.unused() {
                let old = &mut buffer[..(range.end - range.start) as usize];
                base.input.peek(range.start, old)?;
                hints.consumed(old.len() as u64);
                crc.toggle(range.start, old);
            }
        }
        crc.resize(self.size);
        for Layer { mut input, runs } in self.changes {
            for run in runs {
                let toggle = |from, new: &[u8]| crc.toggle(run.to + (from - run.from), new);
                input.scan(run.source(), buffer, toggle)?;
            }
            input.check()?;
        }
        Ok((placed, Checksum::from_crc32c(crc.value())))
    }

    fn checksum_unless_known(
        self,
        algorithm: ChecksumAlgorithm,
        buffer: &mut [u8],
    ) -> Result<Checksum> {
        if let Some(checksum) = self.inherited(algorithm) {
            return Ok(checksum);
        }
        if algorithm == ChecksumAlgorithm::None {
            self.base.into_iter().chain(self.changes).try_for_each(|layer| layer.input.check())?;
            return Ok(Checksum::NONE);
        }
        let mut reader = self.into_reader(algorithm);
        while reader.read(buffer)? > 0 {}
        reader.finish()
    }

    fn inherited(&self, algorithm: ChecksumAlgorithm) -> Option<Checksum> {
        self.original().map(|input| input.expected).filter(|it| it.algorithm() == algorithm)
    }

    pub fn into_reader(self, algorithm: ChecksumAlgorithm) -> Reader {
        let inherited = self.inherited(algorithm);
        let summer = Summer::new(inherited.map_or(algorithm, |_| ChecksumAlgorithm::None));
        let (mut inputs, mut runs) = (Vec::new(), Vec::new());
        for layer in self.base.into_iter().chain(self.changes) {
            runs.extend(layer.runs.into_iter().map(|run| (run, inputs.len())));
            inputs.push(layer.input);
        }
        runs.sort_by_key(|(run, _)| std::cmp::Reverse(run.to));
        Reader { inputs, runs, position: 0, size: self.size, summer, inherited }
    }
}

fn read_header(input: &mut Input, geometry: Geometry) -> Result<IncrementalHeader> {
    let mut bytes = vec![0; input.size.min(IncrementalHeader::PREFIX_SIZE as u64) as usize];
    input.read(0, &mut bytes)?;
    let prefix = bytes.len();
    bytes.resize(geometry.header_size(&bytes, input.size, &input.path)?, 0);
    input.read(prefix as u64, &mut bytes[prefix..])?;
    geometry.parse_header(&bytes, input.size, &input.path)
}

/// Gives a file's contents in order, reading each input once and checking it.
pub(super) struct Reader {
    inputs: Vec<Input>,
    /// What is left to read and from which input, the next one last.
    runs: Vec<(Run, usize)>,
    position: u64,
    size: u64,
    summer: Summer,
    /// Checking the only input proves this checksum, so none is taken of the output.
    inherited: Option<Checksum>,
}

impl Reader {
    pub fn is_done(&self) -> bool {
        self.position == self.size
    }

    /// Fills as much of `buffer` as the file has left, and says how much that is.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let count = (self.size - self.position).min(buffer.len() as u64) as usize;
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
            self.summer.update(piece);
            self.position += len;
            rest = after;
        }
        Ok(count)
    }

    /// Checks the inputs, and gives the checksum of what was read.
    pub fn finish(self) -> Result<Checksum> {
        self.inputs.into_iter().try_for_each(Input::check)?;
        self.inherited.map_or_else(|| self.summer.finish(), Ok)
    }
}
