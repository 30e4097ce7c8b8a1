//! A third party's parts: a store in memory, a source that replays it, and a stage with a hook.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Cursor, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pgbase::astreamer::{pump, read_range};
use pgbase::*;

pub type Objects = Arc<Mutex<BTreeMap<String, Vec<u8>>>>;

#[derive(Clone, Default)]
pub struct MemoryStore {
    pub committed: Objects,
    pub pending: Objects,
}

struct Upload {
    name: String,
    bytes: Vec<u8>,
    pending: Objects,
}

impl ByteSink for Upload {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self, _: Flush) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.pending.lock().unwrap().insert(self.name, self.bytes);
        Ok(())
    }
}

impl Store for MemoryStore {
    fn location(&self) -> String {
        "memory".into()
    }

    fn directories(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    fn prepare(&mut self, _: &Context) -> Result<()> {
        Ok(())
    }

    fn begin(&mut self, _: &BackupInfo) -> Result<()> {
        Ok(())
    }

    fn create(&self, object: &NewObject<'_>) -> Result<Box<dyn ByteSink>> {
        Ok(Box::new(Upload {
            name: object.name().into(),
            bytes: vec![],
            pending: self.pending.clone(),
        }))
    }

    fn commit(&mut self) -> Result<Receipt> {
        self.committed.lock().unwrap().append(&mut self.pending.lock().unwrap());
        Ok(Receipt::not_durable())
    }

    fn abort(&mut self) -> Result<()> {
        self.pending.lock().unwrap().clear();
        Ok(())
    }

    fn list(&self, _: &CancelToken) -> Result<Vec<String>> {
        Ok(self.committed.lock().unwrap().keys().cloned().collect())
    }

    fn open(&self, name: &str, _: &CancelToken) -> Result<Box<dyn Read + Send>> {
        let bytes = self.committed.lock().unwrap().get(name).cloned();
        Ok(Box::new(Cursor::new(bytes.ok_or_else(|| Error::other("no such object"))?)))
    }
}

/// Sends a stored backup again.
#[derive(Clone)]
pub struct Replay {
    pub store: MemoryStore,
    pub info: BackupInfo,
    pub end: BackupEnd,
}

impl Replay {
    /// Takes a tar backup into memory.
    pub fn record(source: ServerSource) -> Self {
        let store = MemoryStore::default();
        let report = Backup::new(source, TarTarget::new(store.clone())).run().unwrap();
        Self {
            store,
            info: report.info().clone(),
            end: BackupEnd::new(report.end_lsn(), report.end_timeline()),
        }
    }

    /// A copy in which `edit` has changed the objects.
    pub fn edited(&self, edit: impl FnOnce(&mut BTreeMap<String, Vec<u8>>)) -> Self {
        let mut objects = self.store.committed.lock().unwrap().clone();
        edit(&mut objects);
        let store = MemoryStore { committed: Arc::new(Mutex::new(objects)), ..Default::default() };
        Self { store, ..self.clone() }
    }
}

impl Source for Replay {
    fn directories(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    fn start(&mut self, _: &SourceRequest, _: &Context) -> Result<BackupInfo> {
        Ok(self.info.clone())
    }

    fn send(self: Box<Self>, intake: &Intake<'_>) -> Result<BackupEnd> {
        let cancel = intake.context().cancel_token();
        for name in self.store.list(cancel)? {
            let mut sink = match Archive::from_file_name(&name) {
                Some((archive, _)) => intake.tar(archive)?,
                None => intake.manifest(),
            };
            pump(self.store.open(&name, cancel)?, &mut sink, cancel)?;
            sink.finish()?;
        }
        Ok(self.end)
    }
}

/// Passes everything on, after showing each member to a hook.
pub struct Hook<F> {
    hook: F,
    next: Box<dyn MemberSink>,
}

pub fn hook(
    hook: impl FnMut(&Member) -> Result<()> + Send + 'static,
    next: Box<dyn MemberSink>,
) -> Result<Box<dyn MemberSink>> {
    Ok(Box::new(Hook { hook, next }))
}

impl<F: FnMut(&Member) -> Result<()> + Send> MemberSink for Hook<F> {
    fn begin(&mut self, member: &Member) -> Result<()> {
        (self.hook)(member)?;
        self.next.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.next.data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        self.next.end()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}
