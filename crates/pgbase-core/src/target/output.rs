//! Writes to a `Write` that may block for ever, without making cancellation wait for it.

use std::io::{BufRead, Write};

use astreamer::{ByteSink, CancelToken, Detached, Error, Flush, PipeReader, PipeSink, Result};

/// The writer lives on a thread of its own. An abort does not wait for that thread, which ends as
/// soon as its current write does.
pub(super) struct Output {
    pipe: PipeSink,
    outcome: Outcome,
}

struct Outcome {
    cancel: CancelToken,
    thread: Detached<Result<()>>,
}

impl Output {
    pub fn new(
        mut writer: Box<dyn Write + Send>,
        action: &'static str,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let (pipe, mut reader) = astreamer::pipe(cancel);
        let thread =
            Detached::spawn("pgbase-output", move || copy(&mut reader, &mut writer, action))?;
        Ok(Self { pipe, outcome: Outcome { cancel: cancel.clone(), thread } })
    }
}

fn copy(reader: &mut PipeReader, writer: &mut dyn Write, action: &'static str) -> Result<()> {
    let failed = |cause| Error::io(action, cause);
    loop {
        let bytes = reader.fill_buf().map_err(|_aborted| Error::Cancelled)?;
        if bytes.is_empty() {
            return writer.flush().map_err(failed);
        }
        writer.write_all(bytes).map_err(failed)?;
        let length = bytes.len();
        reader.consume(length);
    }
}

impl Outcome {
    /// The pipe breaks only once the thread is ending or the run is cancelled, so this returns soon.
    fn explain(&self, broken_pipe: Error) -> Error {
        self.wait().err().unwrap_or(broken_pipe)
    }

    fn wait(&self) -> Result<()> {
        self.thread.wait(&self.cancel, None)?.ok_or(Error::Aborted)?
    }
}

impl ByteSink for Output {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.pipe.write(bytes).map_err(|error| self.outcome.explain(error))
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        self.pipe.flush(how).map_err(|error| self.outcome.explain(error))
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Box::new(self.pipe).finish().map_err(|error| self.outcome.explain(error))?;
        self.outcome.wait()
    }
}
