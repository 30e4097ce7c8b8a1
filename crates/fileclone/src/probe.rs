//! Finding out what works between two places, by trying it.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::copier::{link, open_source};
use crate::error::{Error, ErrorKind, Refusal, Result};
use crate::kernel::{Host, Kernel, Span};
use crate::transfer::examine_source;
use crate::{Copier, Method};

/// Which methods work from one place to another.
#[derive(Clone, Debug)]
pub struct Support {
    reasons: [Option<String>; Method::COUNT],
    clone_unit: u64,
}

impl Support {
    /// Whether `method` works.
    pub fn supports(&self, method: Method) -> bool {
        self.reason(method).is_none()
    }

    /// Why `method` does not work, in words.
    pub fn reason(&self, method: Method) -> Option<&str> {
        self.reasons[method as usize].as_deref()
    }

    /// What the offsets and lengths of cloned ranges must be multiples of, if cloning works.
    pub fn clone_unit(&self) -> Option<u64> {
        self.supports(Method::Clone).then_some(self.clone_unit)
    }
}

/// Tries every method from one directory to another, on small files that it creates in both and
/// removes again. Blocks, and fails if either cannot be written to.
pub fn probe(from_dir: impl AsRef<Path>, to_dir: impl AsRef<Path>) -> Result<Support> {
    let (from_dir, to_dir) = (from_dir.as_ref(), to_dir.as_ref());
    let attempt = || {
        let (name, source) = Temporary::create(from_dir)?;
        // Not zeros, which a compressing file system stores as a hole.
        source.write_all_at(&[0xA5; 8192], 0).map_err(Error::io("write a trial file"))?;
        try_methods(&source, to_dir, |_| link(&name.0, &Temporary::name(to_dir).0))
    };
    attempt().map_err(|error| error.between(from_dir, to_dir))
}

/// As [`probe`], but from an existing file, which must not be empty. That file and its directory
/// are only read.
///
/// A trial link would change the file's link count, so hard links count as supported if it is on
/// the device of `to_dir` and they work there.
pub fn probe_file(from: impl AsRef<Path>, to_dir: impl AsRef<Path>) -> Result<Support> {
    let (from, to_dir) = (from.as_ref(), to_dir.as_ref());
    let attempt = || {
        let source = open_source(from)?;
        let device = examine_source(&source)?.dev();
        try_methods(&source, to_dir, |trial| {
            if fs::metadata(trial).map_err(Error::io("examine a trial file"))?.dev() != device {
                return Ok(Some(Refusal::Kernel(Errno::XDEV)));
            }
            link(trial, &Temporary::name(to_dir).0)
        })
    };
    attempt().map_err(|error| error.between(from, to_dir))
}

/// `try_link` is given a file in `to_dir`.
fn try_methods(
    source: &File,
    to_dir: &Path,
    try_link: impl FnOnce(&Path) -> Result<Option<Refusal>>,
) -> Result<Support> {
    let length = examine_source(source)?.len();
    if length == 0 {
        return Err(Error::invalid("an empty file cannot show which methods work"));
    }
    let (name, trial) = Temporary::create(to_dir)?;
    let clone_unit = Host.clone_unit(&trial);
    let mut reasons: [Option<String>; Method::COUNT] = Default::default();

    let cloned =
        Copier::only(Method::Clone).copy_range(source, 0..length.min(clone_unit), &trial, 0);
    reasons[Method::Clone as usize] = match cloned {
        Ok(_) => None,
        Err(error) => match error.kind() {
            ErrorKind::Unsupported { reason, .. } => Some(reason.clone()),
            _ => return Err(error),
        },
    };
    // Asked directly, since a copier would skip the call if the file began with a hole.
    let first_byte = Span { from: 0, to: 0, length: 1 };
    let refusal = match Host.copy_range(source, &trial, first_byte) {
        Ok(0) => Some(Refusal::StoppedEarly),
        Ok(_) => None,
        Err(errno) => Some(Refusal::from_errno(errno, "copy with copy_file_range")?),
    };
    reasons[Method::CopyFileRange as usize] = refusal.map(|refusal| refusal.to_string());
    reasons[Method::HardLink as usize] = try_link(&name.0)?.map(|refusal| refusal.to_string());
    Ok(Support { reasons, clone_unit })
}

/// A random name, which is removed on drop.
struct Temporary(PathBuf);

impl Temporary {
    fn name(directory: &Path) -> Self {
        let random = RandomState::new().hash_one(std::process::id());
        Self(directory.join(format!(".fileclone-probe-{random:016x}")))
    }

    fn create(directory: &Path) -> Result<(Self, File)> {
        let name = Self::name(directory);
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&name.0);
        Ok((name, file.map_err(Error::io("create a trial file"))?))
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
