use std::fmt;
use std::io::{self, ErrorKind, Write};

use sha2::{Digest, Sha256};

use super::time::Gmt;
use super::{ChecksumAlgorithm, FileEntry, MAX_WAL_RANGES, check_path};
use crate::WalRange;

const BATCH_SIZE: usize = 64 << 10;

/// Writes a manifest, byte for byte as a server would. It blocks as its output does, and does its own buffering.
///
/// Without [`finish`](Self::finish), the output is not a valid manifest.
pub struct Writer<W> {
    output: W,
    /// Text that has been neither hashed nor written.
    batch: Vec<u8>,
    hasher: Sha256,
    force_encode: bool,
    has_files: bool,
    /// A failed write leaves an unknown part of a batch in the output.
    failed: bool,
}

impl<W: Write> Writer<W> {
    /// Begins a manifest: version 2 with a system identifier, and without one version 1, which is the only one that
    /// tools before PostgreSQL 17 read. Nothing is written yet.
    pub fn new(output: W, system_identifier: Option<u64>) -> Self {
        let version = match system_identifier {
            Some(identifier) => format!("2,\n\"System-Identifier\": {identifier}"),
            None => "1".into(),
        };
        let batch = format!("{{ \"PostgreSQL-Backup-Manifest-Version\": {version},\n\"Files\": [")
            .into_bytes();
        Self {
            output,
            batch,
            hasher: Sha256::new(),
            force_encode: false,
            has_files: false,
            failed: false,
        }
    }

    /// Sets whether every path is written in hexadecimal. By default only those that are not UTF-8 are.
    #[must_use]
    pub fn force_encode(self, force_encode: bool) -> Self {
        Self { force_encode, ..self }
    }

    /// Lists a file.
    ///
    /// A path that is empty, holds a NUL or is over [`MAX_PATH`](super::MAX_PATH) is refused, and the writer stays
    /// usable. Once the output has failed, [`finish`](Self::finish) fails too.
    pub fn add(&mut self, file: &FileEntry) -> io::Result<()> {
        check_path(&file.path).map_err(|reason| io::Error::new(ErrorKind::InvalidInput, reason))?;
        let batch = &mut self.batch;
        batch.extend_from_slice(if self.has_files { b",\n" } else { b"\n" });
        self.has_files = true;
        match str::from_utf8(&file.path) {
            Ok(path) if !self.force_encode => {
                batch.extend_from_slice(b"{ \"Path\": ");
                serde_json::to_writer(&mut *batch, path)?;
            }
            _ => write!(batch, "{{ \"Encoded-Path\": \"{}\"", hex::encode(&file.path))?,
        }
        write!(batch, ", \"Size\": {}, \"Last-Modified\": \"{}\"", file.size, Gmt(file.mtime))?;
        let algorithm = file.checksum.algorithm();
        if algorithm != ChecksumAlgorithm::None {
            write!(
                batch,
                ", \"Checksum-Algorithm\": \"{algorithm}\", \"Checksum\": \"{}\"",
                file.checksum
            )?;
        }
        batch.extend_from_slice(b" }");
        if batch.len() >= BATCH_SIZE { self.write_batch() } else { Ok(()) }
    }

    /// Writes the WAL ranges in the order given (a server puts the newest timeline first) and the checksum, flushes
    /// the output and gives it back. It does not sync.
    ///
    /// Fails if the output does, or over [`MAX_WAL_RANGES`].
    pub fn finish(mut self, wal_ranges: &[WalRange]) -> io::Result<W> {
        if wal_ranges.len() > MAX_WAL_RANGES {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                format!("more than {MAX_WAL_RANGES} WAL ranges"),
            ));
        }
        self.batch.extend_from_slice(b"\n],\n\"WAL-Ranges\": [\n");
        for (index, WalRange { timeline, start, end }) in wal_ranges.iter().enumerate() {
            self.batch.extend_from_slice(if index > 0 { b",\n" } else { b"" });
            write!(
                self.batch,
                "{{ \"Timeline\": {timeline}, \"Start-LSN\": \"{start}\", \"End-LSN\": \"{end}\" }}"
            )?;
        }
        self.batch.extend_from_slice(b"\n],\n");
        self.write_batch()?;
        let last_line =
            format!("\"Manifest-Checksum\": \"{}\"}}\n", hex::encode(self.hasher.finalize()));
        self.output.write_all(last_line.as_bytes())?;
        self.output.flush()?;
        Ok(self.output)
    }

    fn write_batch(&mut self) -> io::Result<()> {
        let result = if self.failed {
            Err(io::Error::other("an earlier write of the backup manifest failed"))
        } else {
            self.hasher.update(&self.batch);
            self.output.write_all(&self.batch)
        };
        self.batch.clear();
        self.failed = result.is_err();
        result
    }
}

impl<W> fmt::Debug for Writer<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("force_encode", &self.force_encode).finish_non_exhaustive()
    }
}
