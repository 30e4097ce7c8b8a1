//! Jobs that write files. Each ends with its output durable.

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::path::PathBuf;
use std::sync::Arc;

use astreamer::{ByteSink, CancelToken, Extractor, TarParser, pump, sync_directories};
use dio_writer::Ring;

use crate::Result;

#[derive(clap::Args)]
pub struct Repeat {
    /// A file that holds the block to repeat
    block: PathBuf,
    count: u64,
    output: PathBuf,
}

impl Repeat {
    pub fn with_dio_writer(self) -> Result {
        let (block, ring) = (fs::read(self.block)?, Ring::builder().sync_on_close(true).build()?);
        let mut writer = ring.create(self.output, Some(self.count * block.len() as u64))?;
        (0..self.count).try_for_each(|_| writer.append(&block))?;
        Ok(writer.finish()?)
    }

    pub fn with_std(self) -> Result {
        let (block, mut file) = (fs::read(self.block)?, File::create_new(self.output)?);
        (0..self.count).try_for_each(|_| file.write_all(&block))?;
        Ok(file.sync_all()?)
    }
}

#[derive(clap::Args)]
pub struct Extract {
    archive: PathBuf,
    /// An empty directory
    output: PathBuf,
}

impl Extract {
    pub fn with_astreamer(self) -> Result {
        let ring = Arc::new(Ring::builder().sync_on_close(true).build()?);
        let extractor = Extractor::new(&self.output, ring.clone())?;
        let mut chain = Box::new(TarParser::new(Box::new(extractor)));
        let cancel = CancelToken::new();
        pump(File::open(self.archive)?, &mut *chain, &cancel)?;
        chain.finish()?;
        ring.drain()?;
        Ok(sync_directories(self.output, &cancel)?)
    }

    pub fn with_tar_crate(self) -> Result {
        // A larger one would be misaligned in the way that `astreamer::ReadBuffer` avoids.
        let input = BufReader::with_capacity(64 << 10, File::open(self.archive)?);
        let mut archive = tar::Archive::new(input);
        archive.set_preserve_mtime(false);
        archive.unpack(&self.output)?;
        Ok(rustix::fs::syncfs(File::open(self.output)?)?)
    }
}
