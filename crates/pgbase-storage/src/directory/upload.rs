//! One object on its way into a directory.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::mem;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use astreamer::{CancelToken, Error, Result, attributes, sync_file, sync_path};
use dio_writer::{DirectBuffer, Ring, Writer};
use rustix::fs::{Mode, OFlags};

use super::DirectoryStorage;
use super::unpublished::Unpublished;
use crate::Upload;

/// Up to this size, an object is written sooner than a ring is set up.
const SMALL_OBJECT: usize = 4 << 20;
/// How often publishing starts over because a `delete` removed a directory that it had just made.
const PUBLISH_ATTEMPTS: usize = 100;

pub(super) struct FileUpload {
    storage: DirectoryStorage,
    name: String,
    path: PathBuf,
    cancel: CancelToken,
    contents: Contents,
    /// Gone once the upload is published or aborted.
    unpublished: Option<Unpublished>,
}

enum Contents {
    /// The first `len` bytes of `buffer`. On the heap, one for each volume would fragment it.
    Held {
        buffer: DirectBuffer,
        len: usize,
    },
    /// Each upload has a ring of its own, since one failure fails a ring for good.
    Streaming(Writer),
    Durable,
    Discarded,
}

impl FileUpload {
    /// The file is made in the innermost directory that exists, which is on the right file system.
    pub fn new(storage: &DirectoryStorage, name: &str, cancel: &CancelToken) -> Result<Self> {
        let path = storage.path_of(name)?;
        let mut attempts = storage.ancestors(name).map(|it| Unpublished::create_in(&it));
        let buffer = DirectBuffer::new(SMALL_OBJECT)
            .map_err(|cause| Error::io("allocate an object's buffer", cause))?;
        let created = attempts.find(|attempt| !is_not_found(attempt));
        let created = created.unwrap_or(Err(ErrorKind::NotFound.into()));
        Ok(Self {
            unpublished: Some(created.map_err(|cause| Error::file("create", &path, cause))?),
            storage: storage.clone(),
            name: name.into(),
            path,
            cancel: cancel.clone(),
            contents: Contents::Held { buffer, len: 0 },
        })
    }

    fn start_writer(&self) -> Result<Writer> {
        let file = self.unpublished.as_ref().ok_or(Error::AlreadyFailed)?.file.try_clone();
        let file = file.map_err(|cause| Error::file("write", &self.path, cause))?;
        let cancel = self.cancel.clone();
        let ring = Ring::builder().buffers(16, 1 << 20).sync_on_close(true);
        let ring = ring.cancel_when(move || cancel.is_cancelled()).build()?;
        // The size hint is not passed on: it is far too large for what is compressed.
        Ok(ring.writer(file, &self.path, None)?)
    }

    fn give_name(&self, unpublished: &mut Unpublished) -> io::Result<()> {
        for directory in self.storage.subdirectories(&self.name) {
            match DirBuilder::new().mode(0o700).create(&directory) {
                Ok(()) => hand_over(&open_new_directory(&directory)?, &directory)?,
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(cause),
            }
        }
        hand_over(&unpublished.file, &self.path)?;
        unpublished.publish(&self.path, &self.cancel)
    }
}

/// The parent's owner may have put a link in its place, and must not be given what that leads to.
fn open_new_directory(path: &Path) -> io::Result<File> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// Gives what root has made for `path` to the owner of its directory, who could not use it otherwise.
fn hand_over(file: &File, path: &Path) -> io::Result<()> {
    if file.metadata()?.uid() != 0 {
        return Ok(());
    }
    let directory = path.with_file_name(".").metadata()?;
    if directory.uid() == 0 {
        return Ok(());
    }
    attributes::set_owner(file, directory.uid(), directory.gid())?;
    sync_file(file)
}

fn is_not_found<T>(outcome: &io::Result<T>) -> bool {
    outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::NotFound)
}

impl Upload for FileUpload {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        match &mut self.contents {
            Contents::Streaming(writer) => writer.append(bytes)?,
            Contents::Held { buffer, len } if *len + bytes.len() <= SMALL_OBJECT => {
                buffer[*len..][..bytes.len()].copy_from_slice(bytes);
                *len += bytes.len();
            }
            Contents::Held { .. } => {
                let held = mem::replace(&mut self.contents, Contents::Discarded);
                self.contents = Contents::Streaming(self.start_writer()?);
                if let Contents::Held { buffer, len } = held {
                    self.write(&buffer[..len])?;
                }
                self.write(bytes)?;
            }
            Contents::Durable | Contents::Discarded => return Err(Error::AlreadyFailed),
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        let mut file = &self.unpublished.as_ref().ok_or(Error::AlreadyFailed)?.file;
        match mem::replace(&mut self.contents, Contents::Discarded) {
            Contents::Held { buffer, len } => {
                file.write_all(&buffer[..len])
                    .map_err(|cause| Error::file("write", &self.path, cause))?;
                sync_file(file).map_err(|cause| Error::file("sync", &self.path, cause))?;
            }
            Contents::Streaming(writer) => writer.finish()?,
            Contents::Durable => {}
            Contents::Discarded => return Err(Error::AlreadyFailed),
        }
        self.contents = Contents::Durable;
        Ok(())
    }

    fn publish(&mut self) -> Result<()> {
        self.finish()?;
        let mut unpublished = self.unpublished.take().ok_or(Error::AlreadyFailed)?;
        let mut attempts = (0..PUBLISH_ATTEMPTS).map(|_| self.give_name(&mut unpublished));
        let named = attempts.find(|attempt| !is_not_found(attempt));
        let named = named.unwrap_or(Err(ErrorKind::NotFound.into()));
        if named.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::Interrupted) {
            self.cancel.check()?;
        }
        named.map_err(|cause| Error::file("create", &self.path, cause))?;
        // Whoever made a directory on the way may not have synced its parent yet.
        self.storage.ancestors(&self.name).try_for_each(sync_path)
    }

    fn abort(&mut self, _: &CancelToken) -> Result<()> {
        if let Contents::Streaming(writer) = mem::replace(&mut self.contents, Contents::Discarded) {
            writer.discard();
        }
        let removed = self.unpublished.take().map_or(Ok(()), Unpublished::remove);
        removed.map_err(|cause| Error::file("remove the upload of", &self.path, cause))
    }
}

impl Drop for FileUpload {
    fn drop(&mut self) {
        let _ = self.abort(&CancelToken::new());
        self.storage.prune(&self.name);
    }
}
