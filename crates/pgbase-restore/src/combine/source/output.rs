//! Sorts a cluster's files into the archives that are open, and gives them the cluster's modes.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberKind, MemberSink, read_range};
use pgbase_core::{Archive, Error, Result};

use crate::combine::layout::Modes;
use crate::{lock, now};

/// Takes members whose paths are those in the cluster. Finishing it does nothing, so that it can
/// end the chain of several inputs; [`close`](Self::close) finishes the archives.
#[derive(Clone)]
pub(super) struct Output(Arc<Mutex<State>>);

struct State {
    /// Each archive's prefix and sink. The first takes what no other does, and all directories.
    sinks: Vec<(String, Box<dyn MemberSink>)>,
    /// The sink of the open member, unless that is left out.
    current: Option<usize>,
    directories: HashSet<PathBuf>,
    modes: Modes,
    owner: (u64, u64),
}

impl Output {
    pub fn new(
        sinks: Vec<(Archive, Box<dyn MemberSink>)>,
        modes: Modes,
        owner: (u64, u64),
    ) -> Self {
        let sinks: Vec<_> =
            sinks.into_iter().map(|(archive, sink)| (archive.path_prefix(), sink)).collect();
        // An archive has no member for its own top, nor for what lies above that.
        let top = sinks.first().map_or("", |(prefix, _)| prefix);
        let directories = Path::new(top).ancestors().map(PathBuf::from).collect();
        Self(Arc::new(Mutex::new(State { sinks, current: None, directories, modes, owner })))
    }

    /// Adds the directory at `path` and those above it, unless they have been sent.
    pub fn add_directory(&self, path: &Path, mode: u32) -> Result<()> {
        lock(&self.0).add_directory(path, mode)
    }

    /// The directories so far.
    pub fn directories(&self) -> Vec<PathBuf> {
        lock(&self.0).directories.iter().cloned().collect()
    }

    pub fn close(self) -> Result<()> {
        let sinks = std::mem::take(&mut lock(&self.0).sinks);
        sinks.into_iter().try_for_each(|(_, sink)| sink.finish())
    }
}

impl State {
    fn add_directory(&mut self, path: &Path, mode: u32) -> Result<()> {
        if self.directories.contains(path) {
            return Ok(());
        }
        self.add_parent(path)?;
        self.directories.insert(path.into());
        let mode = self.modes.within(mode).directory();
        self.begin(
            0,
            Member::directory(path.as_os_str().as_bytes()).with_mode(mode).with_mtime(now()),
        )?;
        self.forward(|sink| sink.end())
    }

    /// `pg_wal.tar` has no members for directories, and nor may an archive that was packed again.
    fn add_parent(&mut self, path: &Path) -> Result<()> {
        let Some(parent) = path.parent() else { return Ok(()) };
        self.add_directory(parent, self.modes.directory())
    }

    fn begin(&mut self, index: usize, member: Member) -> Result<()> {
        let (prefix, sink) = &mut self.sinks[index];
        let path = member.path().strip_prefix(prefix.as_bytes()).unwrap_or(member.path()).to_vec();
        self.current = Some(index);
        sink.begin(&member.with_path(path).with_owner(self.owner.0, self.owner.1))
    }

    fn forward(&mut self, call: impl FnOnce(&mut dyn MemberSink) -> Result<()>) -> Result<()> {
        self.current.map_or(Ok(()), |index| call(&mut *self.sinks[index].1))
    }
}

impl MemberSink for Output {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let mut state = lock(&self.0);
        if member.kind() == MemberKind::Directory {
            state.add_directory(member.as_path(), member.mode())?;
            state.current = None;
            return Ok(());
        }
        state.add_parent(member.as_path())?;
        let holds_it = |(prefix, _): &(String, _)| member.path().starts_with(prefix.as_bytes());
        let index = state.sinks.iter().rposition(holds_it).unwrap_or(0);
        let mode = state.modes.within(member.mode()).file();
        state.begin(index, member.clone().with_mode(mode))
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        lock(&self.0).forward(|sink| sink.data(bytes))
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        lock(&self.0).forward(|sink| sink.end())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// Writes out the contents of the files that it is given.
pub(super) struct FileContents<W>(pub W);

impl<W: Write + Send> MemberSink for FileContents<W> {
    fn begin(&mut self, _: &Member) -> Result<()> {
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).map_err(|cause| Error::io("write out", cause))
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.0.flush().map_err(|cause| Error::io("write out", cause))
    }
}
