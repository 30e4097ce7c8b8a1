//! A store that keeps nothing.

use std::io::{ErrorKind, Read};
use std::path::PathBuf;

use astreamer::{Blackhole, ByteSink, CancelToken, Error, Result};

use super::{NewObject, Store};
use crate::{BackupInfo, Context, Receipt};

/// Discards every object. Under a [`TarTarget`](crate::TarTarget), it shows what a tar backup and
/// its compression cost without the disk.
#[derive(Debug, Clone, Copy, Default)]
pub struct BlackholeStore;

impl Store for BlackholeStore {
    fn location(&self) -> String {
        "blackhole".into()
    }

    fn prepare(&mut self, _: &Context) -> Result<()> {
        Ok(())
    }

    fn begin(&mut self, _: &BackupInfo) -> Result<()> {
        Ok(())
    }

    fn create(&self, _: &NewObject<'_>) -> Result<Box<dyn ByteSink>> {
        Ok(Box::new(Blackhole))
    }

    fn commit(&mut self) -> Result<Receipt> {
        Ok(Receipt::not_durable())
    }

    fn abort(&mut self) -> Result<()> {
        Ok(())
    }

    fn directories(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    fn list(&self, _: &CancelToken) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn open(&self, name: &str, _: &CancelToken) -> Result<Box<dyn Read + Send>> {
        Err(Error::file("open", name, ErrorKind::NotFound))
    }
}
