//! The journal of an unfinished in-place combine. `docs/reference/formats.md` describes the
//! format, which every later release must go on reading.
//!
//! It stands where the control file does. So one rename turns the old backup into something that
//! nothing starts or verifies, and another turns that into the new backup.

use std::io::{self, BufReader, Cursor, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crc_fast::CrcAlgorithm::Crc32Iscsi;
use crc_fast::Digest;
use pgbase_core::checksum::Checksummer;
use pgbase_core::names::as_path;
use pgbase_core::{CancelToken, Error, ManifestSpool, ManifestSpoolWriter, Result, names};
use pgbase_format::Lsn;
use pgbase_format::manifest::ChecksumAlgorithm;

use crate::combine::CombineError;
use crate::combine::chain::ChainBackup;
use crate::combine::input::Input;
use crate::combine::metadata::Metadata;
use crate::stored::open_regular;

const MAGIC: &[u8; 32] = b"pgbase in-place combine journal\n";
const VERSION: u32 = 1;
/// Enough for the manifest of some ten million files.
const MAX_SIZE: u64 = 2 << 30;
const CRC_SIZE: u64 = 4;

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
    pub manifest: ManifestSpool,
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
        let damaged = || {
            CombineError::invalid(&path, "it is the journal of an in-place combine, and is damaged")
        };
        let mut input = Input::open(path.clone(), None, cancel)?;
        if input.size > MAX_SIZE {
            return Err(CombineError::too_large(path, MAX_SIZE));
        } else if input.size < MAGIC.len() as u64 + 4 {
            return Err(damaged());
        }
        let (mut version, mut stored_crc, body) = ([0; 4], [0; 4], input.size - CRC_SIZE);
        input.peek(MAGIC.len() as u64, &mut version)?;
        let version = u32::from_le_bytes(version);
        if version != VERSION {
            let problem = format!(
                "it is a journal of version {version}; finish the in-place combine with the \
                 release that began it"
            );
            return Err(CombineError::invalid(path, problem));
        }
        let mut crc = Digest::new(Crc32Iscsi);
        input.scan(0..body, &mut vec![0; 128 << 10], |_, bytes| crc.update(bytes))?;
        input.peek(body, &mut stored_crc)?;
        if crc.finalize() as u32 != u32::from_le_bytes(stored_crc) {
            return Err(damaged());
        }
        Self::decode(BufReader::new(input.local()?.take(body))).map_err(|cause| {
            match cause.kind() {
                ErrorKind::UnexpectedEof | ErrorKind::InvalidData => damaged(),
                _ => Error::file("read", &path, cause),
            }
        })
    }

    /// `body` is all but the CRC.
    fn decode(body: impl Read) -> io::Result<Self> {
        let mut fields = Fields(body);
        fields.array::<{ MAGIC.len() + 4 }>()?;
        let (mut incrementals, mut tablespaces) = (Vec::new(), Vec::new());
        for _ in 0..u32::from_le_bytes(fields.array()?) {
            incrementals.push(Identity {
                timeline: u32::from_le_bytes(fields.array()?),
                start: Lsn(u64::from_le_bytes(fields.array()?)),
                manifest_sha256: fields.array()?,
            });
        }
        for _ in 0..u32::from_le_bytes(fields.array()?) {
            let (link, location) = (fields.string(Vec::new())?, fields.string(Vec::new())?);
            tablespaces.push((as_path(&link).into(), as_path(&location).into()));
        }
        let manifest = fields.string(ManifestSpoolWriter::new())?.finish()?;
        if fields.0.read(&mut [0])? > 0 {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok(Self { incrementals, tablespaces, manifest })
    }

    /// The contents of the file. Fails if [`load`](Self::load) would refuse them.
    pub fn reader(&self, root: &Path) -> Result<impl Read + use<'_>> {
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
        bytes.extend(self.manifest.length().to_le_bytes());
        if bytes.len() as u64 + self.manifest.length() + CRC_SIZE > MAX_SIZE {
            let problem = format!("its journal would be over the limit of {MAX_SIZE} bytes");
            return Err(CombineError::invalid(root, problem));
        }
        let mut crc = Digest::new(Crc32Iscsi);
        io::copy(&mut bytes.as_slice().chain(self.manifest.reader()), &mut crc)
            .map_err(|cause| Error::io("hold the manifest", cause))?;
        let crc = (crc.finalize() as u32).to_le_bytes();
        Ok(Cursor::new(bytes).chain(self.manifest.reader()).chain(Cursor::new(crc)))
    }
}

/// What the fuzz targets need. Clippy sees it too, so that it cannot rot.
#[cfg(any(fuzzing, clippy))]
pub mod fuzzing {
    /// Reads a journal, whatever its magic and version say, and writes it again.
    pub fn rewrite_journal(bytes: &[u8]) -> Option<Vec<u8>> {
        let (body, crc) = bytes.split_last_chunk()?;
        if crc_fast::crc32_iscsi(body) != u32::from_le_bytes(*crc) {
            return None;
        }
        let (journal, mut rewritten) = (super::Journal::decode(body).ok()?, Vec::new());
        std::io::copy(&mut journal.reader("".as_ref()).ok()?, &mut rewritten).ok()?;
        Some(rewritten)
    }
}

struct Fields<R>(R);

impl<R: Read> Fields<R> {
    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut array = [0; N];
        self.0.read_exact(&mut array).map(|()| array)
    }

    /// Copies a field that follows its length to `output`.
    fn string<W: io::Write>(&mut self, mut output: W) -> io::Result<W> {
        let length = u64::from_le_bytes(self.array()?);
        if io::copy(&mut self.0.by_ref().take(length), &mut output)? < length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(output)
    }
}
