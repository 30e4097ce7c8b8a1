//! tokio's `AsyncWrite`. Every system call on the file is left to the ring's threads.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::AsyncWrite;

use crate::error::Action;
use crate::writer::Phase;
use crate::{Result, Writer, lock};

impl Writer {
    fn poll_idle(&self, cx: &Context<'_>) -> Poll<Result<()>> {
        self.file.scheduler.poll(cx, |_| lock(&self.file.progress).is_idle().then_some(()))
    }

    /// Waits out a flush, whose future may have been dropped.
    fn poll_flushed(&mut self, cx: &Context<'_>) -> Poll<Result<()>> {
        if self.phase == Phase::Flushing {
            ready!(self.poll_idle(cx))?;
            self.phase = Phase::Open;
        }
        Poll::Ready(Ok(()))
    }
}

/// No method blocks, and each is cancel-safe. `shutdown` is [`Writer::finish`].
///
/// Dropping the ring's last handle does block while work is in flight, so keep a [`Ring`] elsewhere
/// if a task may drop its writer unfinished.
///
/// [`Ring`]: crate::Ring
impl AsyncWrite for Writer {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_flushed(cx))?;
        self.check_open()?;
        if !self.has_buffer() {
            let file = &self.file;
            let buffer = ready!(file.scheduler.poll(cx, |state| state.pool.take()))?;
            let buffer = file.note(buffer.map_err(|cause| file.error(Action::Write, cause)))?;
            self.adopt(buffer);
        }
        Poll::Ready(Ok(self.copy_in(bytes)))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.phase {
            Phase::Closed => return self.poll_idle(cx).map_err(Into::into),
            Phase::Flushing => {}
            Phase::Open => {
                self.check_open()?;
                self.queue_flush(false);
            }
        }
        self.poll_flushed(cx).map_err(Into::into)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flushed(cx))?;
        if self.phase == Phase::Open {
            let scheduler = &self.file.scheduler;
            ready!(scheduler.poll(cx, |state| scheduler.has_room_to_close(state).then_some(())))?;
            self.file.leave_batch();
            self.queue_close();
        }
        self.poll_idle(cx).map_err(Into::into)
    }
}
