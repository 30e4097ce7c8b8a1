//! A file whose contents may come from other files, by `fileclone`.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use fileclone::{Copier, ErrorKind, Tally};

use crate::close::close;
use crate::{ByteSink, Error, OpenWriter, Result};

/// How an extractor copies, and whom it tells.
pub(super) struct Copying {
    pub copier: Copier,
    pub report: Box<dyn FnMut(Tally) + Send>,
    pub live_sources: bool,
}

/// A writer takes only an empty file, and owns it until it is drained. So it gets the file when
/// the first bytes come by `data`, and gives it up at the first range.
pub(super) struct CopiedFile {
    file: File,
    name: PathBuf,
    size: u64,
    length: u64,
    sink: Option<Box<dyn ByteSink>>,
}

impl CopiedFile {
    pub fn new(file: File, name: PathBuf, size: u64) -> Self {
        Self { file, name, size, length: 0, sink: None }
    }

    pub fn write(&mut self, bytes: &[u8], writer: &dyn OpenWriter) -> Result<()> {
        let failed = |cause| Error::file("write", &self.name, cause);
        if self.length == 0 && !bytes.is_empty() {
            // Unless this is all, the rest may never reach the writer.
            let size = Some(self.size).filter(|&size| size == bytes.len() as u64);
            let file = self.file.try_clone().map_err(failed)?;
            self.sink = Some(writer.open(file, &self.name, size)?);
        }
        match &mut self.sink {
            Some(sink) => sink.write(bytes)?,
            None => self.file.write_all_at(bytes, self.length).map_err(failed)?,
        }
        self.length += bytes.len() as u64;
        Ok(())
    }

    pub fn copy(
        &mut self,
        source: &File,
        range: Range<u64>,
        copying: &mut Copying,
        writer: &dyn OpenWriter,
    ) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        if let Some(sink) = self.sink.take() {
            sink.finish()?;
            writer.drain()?;
        }
        let copied = if copying.live_sources && self.length == 0 && range == (0..self.size) {
            let copied = self.snapshot(source, &copying.copier);
            if copied.is_ok() {
                self.fit()?;
            }
            copied
        } else {
            copying.copier.copy_range(source, range.clone(), &self.file, self.length)
        };
        let tally = copied.map_err(|error| match *error.kind() {
            ErrorKind::ShortSource { end, .. } => Error::ShortSource { end, expected: range.end },
            _ => Error::file("copy into", &self.name, error),
        })?;
        self.length += range.end - range.start;
        (copying.report)(tally);
        Ok(())
    }

    /// Copies all that `source` holds, and starts again if that shrinks meanwhile.
    fn snapshot(&self, source: &File, copier: &Copier) -> fileclone::Result<Tally> {
        const ATTEMPTS: usize = 16;
        let shrank =
            |error: &fileclone::Error| matches!(error.kind(), ErrorKind::ShortSource { .. });
        let mut attempts = (1..ATTEMPTS).map(|_| copier.copy_file(source, &self.file));
        let settled = attempts.find(|outcome| !outcome.as_ref().is_err_and(shrank));
        settled.unwrap_or_else(|| copier.copy_file(source, &self.file))
    }

    /// Cuts or pads the file to its member's size.
    fn fit(&self) -> Result<()> {
        let fitted = self.file.metadata().and_then(|status| {
            if status.len() == self.size { Ok(()) } else { self.file.set_len(self.size) }
        });
        fitted.map_err(|cause| Error::file("set the length of", &self.name, cause))
    }

    pub fn finish(self, writer: &dyn OpenWriter) -> Result<()> {
        match self.sink {
            Some(sink) => sink.finish().and_then(|()| close(self.file, &self.name)),
            None => writer.close(self.file, &self.name),
        }
    }
}
