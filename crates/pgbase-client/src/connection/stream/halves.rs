//! A reader and a writer that block without limit, each behind a thread.

use std::io::{self, Cursor, ErrorKind, Read, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;

use crate::connection::transport::{TICK, Transport};

const CHUNK: usize = 128 << 10;
/// With [`CHUNK`], this bounds what is read ahead.
const CHUNKS: usize = 4;

pub(super) struct Halves {
    /// Each buffer comes with the number of bytes in it.
    filled: Receiver<io::Result<(Vec<u8>, usize)>>,
    emptied: Sender<Vec<u8>>,
    current: Option<io::Take<Cursor<Vec<u8>>>>,
    to_write: Sender<Vec<u8>>,
    written: Receiver<io::Result<()>>,
    writing: bool,
}

impl Halves {
    pub fn start(
        mut reader: impl Read + Send + 'static,
        mut writer: impl Write + Send + 'static,
    ) -> io::Result<Self> {
        let ((emptied, empty), (fill, filled)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new().name("pgbase-read".into()).spawn(move || {
            for mut buffer in (0..CHUNKS).map(|_| vec![0; CHUNK]).chain(empty) {
                let outcome = loop {
                    match reader.read(&mut buffer) {
                        Err(error) if error.kind() == ErrorKind::Interrupted => {}
                        Ok(0) => return,
                        outcome => break outcome,
                    }
                };
                let failed = outcome.is_err();
                if fill.send(outcome.map(|count| (buffer, count))).is_err() || failed {
                    return;
                }
            }
        })?;
        let ((to_write, queue), (report, written)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
        thread::Builder::new().name("pgbase-write".into()).spawn(move || {
            for bytes in queue {
                let outcome = writer.write_all(&bytes).and_then(|()| writer.flush());
                let failed = outcome.is_err();
                if report.send(outcome).is_err() || failed {
                    return;
                }
            }
        })?;
        Ok(Self { filled, emptied, current: None, to_write, written, writing: false })
    }
}

impl Read for Halves {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut chunk = match self.current.take() {
            Some(chunk) => chunk,
            None => match self.filled.recv_timeout(TICK) {
                Ok(read) => read.map(|(bytes, count)| Cursor::new(bytes).take(count as u64))?,
                Err(RecvTimeoutError::Timeout) => return Err(ErrorKind::WouldBlock.into()),
                Err(RecvTimeoutError::Disconnected) => return Ok(0),
            },
        };
        let count = chunk.read(buffer)?;
        if chunk.limit() > 0 {
            self.current = Some(chunk);
        } else {
            // If the thread has ended, the next read says so.
            let _ = self.emptied.send(chunk.into_inner().into_inner());
        }
        Ok(count)
    }
}

impl Write for Halves {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        let bytes = &bytes[..bytes.len().min(CHUNK)];
        self.to_write.send(bytes.into()).map_err(|_| ErrorKind::BrokenPipe)?;
        self.writing = true;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.writing {
            match self.written.recv_timeout(TICK) {
                Ok(outcome) => outcome?,
                Err(RecvTimeoutError::Timeout) => return Err(ErrorKind::WouldBlock.into()),
                Err(RecvTimeoutError::Disconnected) => return Err(ErrorKind::BrokenPipe.into()),
            }
            self.writing = false;
        }
        Ok(())
    }
}

impl Transport for Halves {}
