//! One call's work: moving bytes between two open files, falling back as it goes.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{OFlags, fcntl_getfl};

use crate::error::{Error, ErrorKind, Refusal, Result};
use crate::kernel::{Kernel, Span};
use crate::pairs::{Devices, Pair};
use crate::sparse::{self, Extents};
use crate::{Copier, Method, Tally};

const BUFFER_SIZE: u64 = 1 << 20;

pub(crate) struct Transfer<'a, K> {
    kernel: &'a K,
    copier: &'a Copier,
    from: &'a File,
    to: &'a File,
    source_length: u64,
    /// The destination's length at the start. Past it there is no old data to erase.
    old_length: u64,
    same_file: bool,
    may_have_holes: bool,
    devices: Devices,
    pair: Pair,
    tally: Tally,
}

impl<'a, K: Kernel> Transfer<'a, K> {
    pub fn new(kernel: &'a K, copier: &'a Copier, from: &'a File, to: &'a File) -> Result<Self> {
        let (source, destination) = (examine_source(from)?, examine_destination(to)?);
        let devices = (source.dev(), destination.dev());
        Ok(Self {
            kernel,
            copier,
            from,
            to,
            source_length: source.len(),
            old_length: destination.len(),
            same_file: source.dev() == destination.dev() && source.ino() == destination.ino(),
            may_have_holes: source.blocks().saturating_mul(512) < source.len(),
            devices,
            pair: copier.pairs.get(devices, || kernel.clone_unit(to)),
            tally: Tally::default(),
        })
    }

    pub fn copy_file(mut self) -> Result<Tally> {
        if self.same_file {
            return Err(Error::invalid("the source and the destination are the same file"));
        }
        self.refuse_links_alone()?;
        if self.old_length > 0 {
            self.refuse_appending()?;
            self.set_length(0)?;
            self.old_length = 0;
        }
        let mut rest = Span { from: 0, to: 0, length: self.source_length };
        if !rest.is_empty() && self.should_try(Method::Clone) {
            let cloned = match self.kernel.clone_file(self.from, self.to) {
                Ok(()) => self.confirm_clone(rest)?,
                Err(errno) => self.refused(errno, Method::Clone).map(|()| 0)?,
            };
            self.tally += Tally::of(Method::Clone, cloned);
            rest = rest.skip(cloned);
        }
        if self.copy(rest)? > 0 {
            self.set_length(self.source_length)?;
        }
        Ok(self.tally)
    }

    pub fn copy_range(mut self, range: Range<u64>, to_offset: u64) -> Result<Tally> {
        let span = self.span(range, to_offset)?;
        self.refuse_links_alone()?;
        if self.copier.is_last_resort(Method::Clone) && self.aligned(span).length != span.length {
            let unit = self.pair.clone_unit;
            return Err(Refusal::Misaligned { unit }.into_error(Method::Clone));
        }
        let cloned = self.clone_aligned(span)?;
        let mut rest = span;
        if !cloned.is_empty() {
            self.tally += Tally::of(Method::Clone, cloned.length);
            self.copy(span.take(cloned.from - span.from))?;
            rest = span.skip(cloned.source_end() - span.from);
        }
        let final_hole = self.copy(rest)?;
        let end = span.destination_end();
        if final_hole > 0 && end > self.old_length {
            sparse::extend(self.kernel, self.to, end - final_hole..end)?;
        }
        Ok(self.tally)
    }

    pub fn try_clone_range(self, range: Range<u64>, to_offset: u64) -> Result<Range<u64>> {
        let span = self.span(range, to_offset)?;
        let cloned = self.clone_aligned(span)?;
        Ok(if cloned.is_empty() { span.from..span.from } else { cloned.from..cloned.source_end() })
    }

    fn span(&self, range: Range<u64>, to: u64) -> Result<Span> {
        let length = (range.end.checked_sub(range.start))
            .ok_or_else(|| Error::invalid("the range ends before it starts"))?;
        if to.checked_add(length).is_none_or(|end| i64::try_from(end).is_err()) {
            return Err(Error::invalid("the range would end past the largest file offset"));
        }
        if length > 0 && range.end > self.source_length {
            return Err(short_source(self.source_length, range.end));
        }
        if self.same_file && range.start.abs_diff(to) < length {
            return Err(Error::invalid("the two ranges overlap in one file"));
        }
        Ok(Span { from: range.start, to, length })
    }

    /// The part of `span` that lies on the same boundaries in both files.
    fn aligned(&self, span: Span) -> Span {
        let unit = self.pair.clone_unit;
        if span.from % unit != span.to % unit {
            return span.take(0);
        }
        let rest = span.skip((unit - span.from % unit) % unit);
        // A partial last block can be shared if it is the last of both files.
        let ends_both =
            span.source_end() == self.source_length && span.destination_end() >= self.old_length;
        if ends_both { rest } else { rest.take(rest.length - rest.length % unit) }
    }

    /// Clones what it can of `span`, and returns that part.
    fn clone_aligned(&self, span: Span) -> Result<Span> {
        let span = self.aligned(span);
        if span.is_empty() || !self.should_try(Method::Clone) {
            return Ok(span.take(0));
        }
        let cloned = match self.kernel.clone_range(self.from, self.to, span) {
            // Inside the old length, a short clone would not show; the kernel checks for it.
            Ok(()) if span.destination_end() <= self.old_length => span.length,
            Ok(()) => self.confirm_clone(span)?,
            Err(errno) => self.refused(errno, Method::Clone).map(|()| 0)?,
        };
        Ok(span.take(cloned))
    }

    /// How much of a clone that made the destination longer can be trusted: all or nothing.
    fn confirm_clone(&self, span: Span) -> Result<u64> {
        if examine_destination(self.to)?.len() >= span.destination_end() {
            return Ok(span.length);
        }
        self.check_source_reaches(span.source_end())?;
        self.give_up(Method::Clone, Refusal::StoppedEarly).map(|()| 0)
    }

    /// Copies without cloning. Returns the length of the hole that `span` ends in, which the
    /// destination may not reach over yet.
    fn copy(&mut self, mut span: Span) -> Result<u64> {
        if span.is_empty() {
            return Ok(0);
        }
        self.refuse_appending()?;
        // Preallocated blocks can hide holes from the block count, so whole files are always asked.
        if !self.may_have_holes && span.length < self.source_length {
            return self.copy_data(span).map(|()| 0);
        }
        let extents = Extents::new(self.kernel, self.from)?;
        while !span.is_empty() {
            let Some(data) = extents.first_data(span.from..span.source_end())? else {
                // A source that was cut short looks like one that ends in a hole.
                self.check_source_reaches(span.source_end())?;
                return self.copy_hole(span).map(|()| span.length);
            };
            self.copy_hole(span.take(data.start - span.from))?;
            span = span.skip(data.start - span.from);
            self.copy_data(span.take(data.end - data.start))?;
            span = span.skip(data.end - data.start);
        }
        Ok(0)
    }

    fn copy_hole(&mut self, span: Span) -> Result<()> {
        self.tally += Tally::of_holes(span.length);
        sparse::erase(self.kernel, self.to, span.to..span.destination_end().min(self.old_length))
    }

    fn copy_data(&mut self, mut span: Span) -> Result<()> {
        const METHOD: Method = Method::CopyFileRange;
        while !span.is_empty() && self.should_try(METHOD) {
            match self.kernel.copy_range(self.from, self.to, span) {
                Ok(0) => {
                    self.check_source_reaches(span.source_end())?;
                    self.give_up(METHOD, Refusal::StoppedEarly)?;
                    break;
                }
                Ok(copied) => {
                    self.tally += Tally::of(METHOD, copied);
                    span = span.skip(copied);
                }
                Err(errno) => {
                    self.refused(errno, METHOD)?;
                    self.pair = self.copier.pairs.get(self.devices, || self.pair.clone_unit);
                    break;
                }
            }
        }
        if span.is_empty() { Ok(()) } else { self.read_and_write(span) }
    }

    fn read_and_write(&mut self, mut span: Span) -> Result<()> {
        let (from, to, copier) = (self.from, self.to, self.copier);
        self.tally += Tally::of(Method::ReadWrite, span.length);
        copier.with_buffer(span.length.min(BUFFER_SIZE) as usize, |buffer| {
            while !span.is_empty() {
                let wanted = span.length.min(BUFFER_SIZE) as usize;
                let count = match from.read_at(&mut buffer[..wanted], span.from) {
                    Ok(0) => return Err(short_source(span.from, span.source_end())),
                    Ok(count) => count,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    Err(error) => return Err(Error::io("read the source")(error)),
                };
                to.write_all_at(&buffer[..count], span.to)
                    .map_err(Error::io("write the destination"))?;
                span = span.skip(count as u64);
            }
            Ok(())
        })
    }

    /// The last resort is tried whatever is remembered, so that a failure is this file's own.
    fn should_try(&self, method: Method) -> bool {
        self.copier.allows(method)
            && (!self.pair.rules_out(method) || self.copier.is_last_resort(method))
    }

    fn refused(&self, errno: rustix::io::Errno, method: Method) -> Result<()> {
        let action = if method == Method::Clone { "clone" } else { "copy with copy_file_range" };
        self.give_up(method, Refusal::from_errno(errno, action)?)
    }

    /// Succeeds if another method is left to try.
    fn give_up(&self, method: Method, refusal: Refusal) -> Result<()> {
        if refusal.is_lasting() {
            self.copier.pairs.rule_out(self.devices, method);
        }
        if self.copier.is_last_resort(method) { Err(refusal.into_error(method)) } else { Ok(()) }
    }

    fn refuse_links_alone(&self) -> Result<()> {
        if self.copier.is_last_resort(Method::HardLink) {
            return Err(Refusal::NeedsPaths.into_error(Method::HardLink));
        }
        Ok(())
    }

    /// Linux sends every write to such a file to its end, whatever the offset.
    fn refuse_appending(&self) -> Result<()> {
        let flags = fcntl_getfl(self.to).map_err(Error::io("examine the destination"))?;
        if flags.contains(OFlags::APPEND) {
            return Err(Error::invalid("the destination is open for appending"));
        }
        Ok(())
    }

    fn check_source_reaches(&self, end: u64) -> Result<()> {
        let length = examine_source(self.from)?.len();
        if length < end { Err(short_source(length, end)) } else { Ok(()) }
    }

    fn set_length(&self, length: u64) -> Result<()> {
        self.to.set_len(length).map_err(Error::io("set the destination's length"))
    }
}

fn short_source(end: u64, expected: u64) -> Error {
    Error::new(ErrorKind::ShortSource { end, expected })
}

pub(crate) fn examine_source(file: &File) -> Result<Metadata> {
    Some(file.metadata().map_err(Error::io("examine the source"))?)
        .filter(Metadata::is_file)
        .ok_or_else(|| Error::invalid("the source is not a regular file"))
}

fn examine_destination(file: &File) -> Result<Metadata> {
    Some(file.metadata().map_err(Error::io("examine the destination"))?)
        .filter(Metadata::is_file)
        .ok_or_else(|| Error::invalid("the destination is not a regular file"))
}
