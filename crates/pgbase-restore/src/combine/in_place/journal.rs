//! The journal of an unfinished in-place combine. `docs/restore.md` describes the format, which
//! every later release must go on reading.
//!
//! It stands where the control file does. So one rename turns the old backup into something that
//! nothing starts or verifies, and another turns that into the new backup.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pgbase_core::checksum::Checksummer;
use pgbase_core::names::as_path;
use pgbase_core::{CancelToken, Result, names};
use pgbase_format::manifest::ChecksumAlgorithm;
use pgbase_format::{DerivedCrc, Lsn};

use crate::combine::CombineError;
use crate::combine::chain::ChainBackup;
use crate::combine::input::Input;
use crate::combine::metadata::Metadata;
use crate::stored::open_regular;

const MAGIC: &[u8; 32] = b"pgbase in-place combine journal\n";
const VERSION: u32 = 1;
/// Enough for the manifest of some ten million files.
const MAX_SIZE: usize = 2 << 30;

/// What tells one incremental backup from all others.
#[derive(PartialEq, Eq)]
pub(super) struct Identity {
    timeline: u32,
    pub start: Lsn,
    /// Backups of an idle standby can start at the same place and still differ.
    manifest_sha256: [u8; 32],
}

impl Identity {
    pub fn of(backup: &ChainBackup, cancel: &CancelToken) -> Result<Self> {
        let label = Metadata::read(backup)?.label;
        let mut manifest = Input::open(backup.root.join(names::MANIFEST), None, cancel)?;
        let mut checksummer = Checksummer::new(ChecksumAlgorithm::Sha256);
        manifest.scan(0..manifest.size, &mut vec![0; 128 << 10], |_, bytes| {
            checksummer.update(bytes)
        })?;
        let mut manifest_sha256 = [0; 32];
        manifest_sha256.copy_from_slice(checksummer.finish().as_bytes());
        Ok(Self { timeline: label.start_timeline(), start: label.start_lsn(), manifest_sha256 })
    }
}

pub(super) struct Journal {
    /// Oldest first.
    pub incrementals: Vec<Identity>,
    /// The tablespaces that the full backup lacks: each one's link, and where that is to lead.
    pub tablespaces: Vec<(PathBuf, PathBuf)>,
    /// The finished backup's; empty if it is to have none.
    pub manifest: Vec<u8>,
}

/// Whether an in-place combine of the plain backup at `root` has begun and not ended.
pub(crate) fn is_under_way(root: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    open_regular(&root.join(names::CONTROL_FILE))
        .is_ok_and(|mut file| file.read_exact(&mut start).is_ok() && start == *MAGIC)
}

impl Journal {
    pub fn load(root: &Path, cancel: &CancelToken) -> Result<Self> {
        let path = root.join(names::CONTROL_FILE);
        let bytes = Input::open(path.clone(), None, cancel)?.into_bytes(MAX_SIZE)?;
        let version = Fields(&bytes).take(MAGIC.len() as u64 + 4).and_then(<[u8]>::last_chunk);
        let problem = match version.copied().map(u32::from_le_bytes) {
            Some(VERSION) | None => match Self::decode(bytes) {
                Some(journal) => return Ok(journal),
                None => "it is the journal of an in-place combine, and is damaged".into(),
            },
            Some(version) => format!(
                "it is a journal of version {version}; finish the in-place combine with the \
                 release that began it"
            ),
        };
        Err(CombineError::invalid(path, problem))
    }

    fn decode(mut bytes: Vec<u8>) -> Option<Self> {
        let (body, crc) = bytes.split_last_chunk()?;
        if crc_fast::crc32_iscsi(body) != u32::from_le_bytes(*crc) {
            return None;
        }
        let mut fields = Fields(body.get(MAGIC.len() + 4..)?);
        let (mut incrementals, mut tablespaces) = (Vec::new(), Vec::new());
        for _ in 0..u32::from_le_bytes(fields.array()?) {
            incrementals.push(Identity {
                timeline: u32::from_le_bytes(fields.array()?),
                start: Lsn(u64::from_le_bytes(fields.array()?)),
                manifest_sha256: fields.array()?,
            });
        }
        for _ in 0..u32::from_le_bytes(fields.array()?) {
            tablespaces.push((as_path(fields.string()?).into(), as_path(fields.string()?).into()));
        }
        let (length, end) = (fields.string()?.len(), body.len());
        if !fields.0.is_empty() {
            return None;
        }
        // The manifest is nearly all of it, and too large to copy.
        bytes.truncate(end);
        bytes.drain(..end - length);
        Some(Self { incrementals, tablespaces, manifest: bytes })
    }

    /// What the file has before the manifest, and after it. Fails if [`load`](Self::load) would
    /// refuse the whole.
    pub fn frame(&self, root: &Path) -> Result<(Vec<u8>, [u8; 4])> {
        let string = |bytes: &mut Vec<u8>, string: &[u8]| {
            bytes.extend((string.len() as u64).to_le_bytes());
            bytes.extend(string);
        };
        let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        bytes.extend((self.incrementals.len() as u32).to_le_bytes());
        for Identity { timeline, start, manifest_sha256 } in &self.incrementals {
            bytes.extend(timeline.to_le_bytes());
            bytes.extend(start.0.to_le_bytes());
            bytes.extend(manifest_sha256);
        }
        bytes.extend((self.tablespaces.len() as u32).to_le_bytes());
        for path in self.tablespaces.iter().flat_map(|(link, location)| [link, location]) {
            string(&mut bytes, path.as_os_str().as_bytes());
        }
        bytes.extend((self.manifest.len() as u64).to_le_bytes());
        let mut crc = DerivedCrc::default();
        crc.toggle(0, &bytes);
        crc.toggle(bytes.len() as u64, &self.manifest);
        let crc = crc.value().to_le_bytes();
        if bytes.len() + self.manifest.len() + crc.len() > MAX_SIZE {
            let problem = format!("its journal would be over the limit of {MAX_SIZE} bytes");
            return Err(CombineError::invalid(root, problem));
        }
        Ok((bytes, crc))
    }
}

/// What the fuzz targets need. Clippy sees it too, so that it cannot rot.
#[cfg(any(fuzzing, clippy))]
pub mod fuzzing {
    /// Reads a journal, whatever its magic and version say, and writes it again.
    pub fn rewrite_journal(bytes: &[u8]) -> Option<Vec<u8>> {
        let journal = super::Journal::decode(bytes.into())?;
        let (front, crc) = journal.frame("".as_ref()).ok()?;
        Some([front, journal.manifest, crc.into()].concat())
    }
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..length.try_into().ok()?)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N as u64)?.try_into().ok()
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let length = u64::from_le_bytes(self.array()?);
        self.take(length)
    }
}
