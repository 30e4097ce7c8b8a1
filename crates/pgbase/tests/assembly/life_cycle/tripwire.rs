//! Wrappers for each public trait that count their calls, and fail or panic at a chosen one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pgbase::*;

const OBSERVER: &str = "observer of";

#[derive(Debug)]
pub struct Tripped;

impl std::fmt::Display for Tripped {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("tripped on purpose")
    }
}

impl std::error::Error for Tripped {}

#[derive(Clone, Default)]
pub struct Tripwire {
    calls: Arc<Mutex<BTreeMap<String, u64>>>,
    /// The call, and how many like it go before.
    aim: Option<(String, u64)>,
    panics: bool,
}

impl Tripwire {
    pub fn armed(call: &str, turn: u64, panics: bool) -> Self {
        Self { calls: Arc::default(), aim: Some((call.into(), turn)), panics }
    }

    pub fn cannot_fail(call: &str) -> bool {
        call.starts_with(OBSERVER)
    }

    pub fn calls(&self) -> BTreeMap<String, u64> {
        self.calls.lock().unwrap().clone()
    }

    pub fn has_tripped(&self) -> bool {
        self.aim.as_ref().is_some_and(|(call, turn)| self.calls().get(call) > Some(turn))
    }

    pub fn call(&self, name: &str) -> Result<()> {
        let turn = {
            let mut calls = self.calls.lock().unwrap();
            let count = calls.entry(name.into()).or_default();
            std::mem::replace(count, *count + 1)
        };
        match &self.aim {
            Some(aim) if (&*aim.0, aim.1) != (name, turn) => Ok(()),
            Some(_) if self.panics => std::panic::resume_unwind(Box::new(Tripped)),
            Some(_) => Err(Error::other(Tripped)),
            None => Ok(()),
        }
    }

    pub fn notify(&self, what: &str) {
        self.call(&format!("{OBSERVER} {what}")).unwrap();
    }

    pub fn observer(&self) -> impl Fn(Event<'_>) + Send + Sync + 'static {
        let wire = self.clone();
        move |event| match event {
            Event::Phase(_) | Event::Archive(_) => wire.notify(&format!("{event:?}")),
            _ => wire.notify(format!("{event:?}").split('(').next().unwrap()),
        }
    }

    pub fn around<T>(&self, name: impl Into<String>, inner: T) -> Wired<T> {
        Wired { wire: self.clone(), name: name.into(), inner }
    }

    pub fn members(&self, name: String, next: Box<dyn MemberSink>) -> Box<dyn MemberSink> {
        Box::new(self.around(name, next))
    }
}

pub struct Wired<T> {
    wire: Tripwire,
    name: String,
    inner: T,
}

impl<T> Wired<T> {
    fn call(&self, method: &str) -> Result<()> {
        self.wire.call(&format!("{}: {method}", self.name))
    }
}

impl MemberSink for Wired<Box<dyn MemberSink>> {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.call("begin").and_then(|()| self.inner.begin(member))
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.call("data").and_then(|()| self.inner.data(bytes))
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.call("data_from").and_then(|()| self.inner.data_from(file, range))
    }

    fn end(&mut self) -> Result<()> {
        self.call("end").and_then(|()| self.inner.end())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.call("finish").and_then(|()| self.inner.finish())
    }
}

impl ByteSink for Wired<Box<dyn ByteSink>> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.call("write").and_then(|()| self.inner.write(bytes))
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        self.call("flush").and_then(|()| self.inner.flush(how))
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.call("finish").and_then(|()| self.inner.finish())
    }
}

impl<R: Read> Read for Wired<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.call("read").map_err(io::Error::other).and_then(|()| self.inner.read(buffer))
    }
}

impl<S: Source> Source for Wired<S> {
    fn directories(&self) -> Vec<PathBuf> {
        self.inner.directories()
    }

    fn start(&mut self, request: &SourceRequest, context: &Context) -> Result<BackupInfo> {
        self.call("start")?;
        let info = self.inner.start(request, context)?;
        self.call("started").map(|()| info)
    }

    fn send(self: Box<Self>, intake: &Intake<'_>) -> Result<BackupEnd> {
        self.call("send")?;
        let end = Box::new(self.inner).send(intake)?;
        self.wire.call("source: sent").map(|()| end)
    }
}

impl<T: Target> Target for Wired<T> {
    fn directories(&self) -> Vec<PathBuf> {
        self.inner.directories()
    }

    fn format(&self) -> BackupFormat {
        self.inner.format()
    }

    fn prepare(&mut self, context: &Context) -> Result<()> {
        self.inner.prepare(context).and_then(|()| self.call("prepare"))
    }

    fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        self.inner.begin(info).and_then(|()| self.call("begin"))
    }

    fn members(&self, archive: Archive) -> Result<Box<dyn MemberSink>> {
        self.call("members")?;
        Ok(self.wire.members(format!("{archive} sink"), self.inner.members(archive)?))
    }

    fn manifest(&self, size: u64) -> Result<Box<dyn ByteSink>> {
        self.call("manifest")?;
        Ok(Box::new(self.wire.around("manifest sink", self.inner.manifest(size)?)))
    }

    fn commit(&mut self) -> Result<Receipt> {
        self.call("commit").and_then(|()| self.inner.commit())
    }

    fn abort(&mut self) -> Result<()> {
        self.inner.abort()
    }
}

impl<S: Store> Store for Wired<S> {
    fn location(&self) -> String {
        self.inner.location()
    }

    fn directories(&self) -> Vec<PathBuf> {
        self.inner.directories()
    }

    fn prepare(&mut self, context: &Context) -> Result<()> {
        self.inner.prepare(context).and_then(|()| self.call("prepare"))
    }

    fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        self.inner.begin(info).and_then(|()| self.call("begin"))
    }

    fn create(&self, object: &NewObject<'_>) -> Result<Box<dyn ByteSink>> {
        self.call("create")?;
        Ok(Box::new(self.wire.around(object.name(), self.inner.create(object)?)))
    }

    fn commit(&mut self) -> Result<Receipt> {
        self.call("commit").and_then(|()| self.inner.commit())
    }

    fn abort(&mut self) -> Result<()> {
        self.inner.abort()
    }

    fn list(&self, cancel: &CancelToken) -> Result<Vec<String>> {
        self.call("list").and_then(|()| self.inner.list(cancel))
    }

    fn open(&self, name: &str, cancel: &CancelToken) -> Result<Box<dyn Read + Send>> {
        self.call("open")?;
        Ok(Box::new(self.wire.around(name, self.inner.open(name, cancel)?)))
    }
}
