//! Writes files through a ring of aligned buffers, with io_uring and direct I/O.
//!
//! Interim: the final signatures over plain synchronous writes.
#![allow(missing_docs, dead_code)]
mod engine;
mod error;
pub use engine::{Choice, Engine};
use error::Action;
pub use error::{Error, Result};
use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

#[derive(Debug, Clone, Default)]
pub struct Ring {
    sync: bool,
}
#[derive(Debug, Clone, Default)]
pub struct Builder {
    sync: bool,
}
impl Builder {
    pub fn buffers(self, _: usize) -> Self {
        self
    }
    pub fn buffer_size(self, _: usize) -> Self {
        self
    }
    pub fn preallocation_step(self, _: u64) -> Self {
        self
    }
    pub fn engine(self, _: Engine) -> Self {
        self
    }
    pub fn cancel_when(self, _: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self
    }
    pub fn sync_on_close(self, sync: bool) -> Self {
        Self { sync }
    }
    pub fn build(self) -> Result<Ring> {
        Ok(Ring { sync: self.sync })
    }
}
impl Ring {
    pub fn new() -> Result<Ring> {
        Self::builder().build()
    }
    pub fn builder() -> Builder {
        Builder::default()
    }
    pub fn choices(&self) -> Vec<Choice> {
        vec![Choice { engine: Engine::Buffered, reason: "interim".into(), path: PathBuf::new() }]
    }
    pub fn drain(&self) -> Result<()> {
        Ok(())
    }
    pub fn writer(
        &self,
        file: File,
        name: impl Into<PathBuf>,
        _size: Option<u64>,
    ) -> Result<Writer> {
        Ok(Writer { file, name: name.into(), sync: self.sync })
    }
    /// Fails if the file exists.
    pub fn create(&self, path: impl AsRef<Path>, size: Option<u64>) -> Result<Writer> {
        let path = path.as_ref();
        self.writer(
            File::create_new(path).map_err(|e| Error::file(Action::Create, path, e))?,
            path,
            size,
        )
    }
    /// `size`: grow the file to at least this length first.
    pub fn positional(
        &self,
        file: File,
        name: impl Into<PathBuf>,
        size: Option<u64>,
    ) -> Result<PositionalWriter> {
        let w = self.writer(file, name, size)?;
        if let Some(size) = size {
            w.file
                .metadata()
                .and_then(|m| w.file.set_len(m.len().max(size)))
                .map_err(|e| Error::file(Action::Resize, &w.name, e))?;
        }
        Ok(PositionalWriter(w))
    }
}
#[derive(Debug)]
pub struct Writer {
    file: File,
    name: PathBuf,
    sync: bool,
}
impl Writer {
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|e| Error::file(Action::Write, &self.name, e))
    }
    /// `read` gets a non-empty buffer and says how much of it it filled.
    pub fn fill<E: From<Error>>(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let mut buffer = vec![0; 1 << 16];
        let n = read(&mut buffer)?;
        self.append(&buffer[..n])?;
        Ok(n)
    }
    pub fn sync(&mut self) -> Result<()> {
        self.file.sync_all().map_err(|e| Error::file(Action::Sync, &self.name, e))
    }
    pub fn close(mut self) -> Result<()> {
        if self.sync { self.sync() } else { Ok(()) }
    }
    pub fn finish(self) -> Result<()> {
        self.close()
    }
}
impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes)?;
        Ok(bytes.len())
    }
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
#[derive(Debug)]
pub struct PositionalWriter(Writer);
impl PositionalWriter {
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.0
            .file
            .write_all_at(bytes, offset)
            .map_err(|e| Error::file(Action::Write, &self.0.name, e))
    }
    pub fn close(self) -> Result<()> {
        self.0.close()
    }
    pub fn finish(self) -> Result<()> {
        self.0.finish()
    }
}
