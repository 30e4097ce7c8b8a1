//! Writes to a `Write` that may block for ever, without making cancellation wait for it.

use std::io::{BufRead, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use astreamer::{ByteSink, CancelToken, Error, Flush, PipeReader, PipeSink, Result};

const CANCEL_POLL: Duration = Duration::from_millis(25);

/// The writer lives on a thread of its own. An abort does not wait for that thread, which ends as
/// soon as its current write does.
pub(super) struct Output {
    pipe: PipeSink,
    outcome: Outcome,
}

struct Outcome {
    cancel: CancelToken,
    receiver: Receiver<Result<()>>,
}

impl Output {
    pub fn new(
        mut writer: Box<dyn Write + Send>,
        action: &'static str,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let (pipe, mut reader) = astreamer::pipe(cancel);
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new()
            .name("pgbase-output".into())
            .spawn(move || {
                let outcome = copy(&mut reader, &mut writer, action);
                drop(writer);
                // Sent before the reader is dropped, so it is there when the pipe reports a break.
                let _nobody_listens_after_an_abort = sender.send(outcome);
            })
            .map_err(|cause| Error::io("start a thread", cause))?;
        Ok(Self { pipe, outcome: Outcome { cancel: cancel.clone(), receiver } })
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
    fn explain(&self, broken_pipe: Error) -> Error {
        self.receiver.try_recv().ok().and_then(Result::err).unwrap_or(broken_pipe)
    }

    fn wait(&self) -> Result<()> {
        loop {
            match self.receiver.recv_timeout(CANCEL_POLL) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) => self.cancel.check()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::other("the output stream panicked"));
                }
            }
        }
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
