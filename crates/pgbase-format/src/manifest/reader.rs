use std::borrow::Cow;
use std::io::Read;

use serde::Deserialize;

use super::input::{Input, invalid_at};
use super::{Checksum, ChecksumAlgorithm, FileEntry, MAX_WAL_RANGES, WHAT, check_path, time};
use crate::error::quote;
use crate::{Error, Result, WalRange};

/// What a manifest holds besides its files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    system_identifier: Option<u64>,
    wal_ranges: Vec<WalRange>,
    file_count: u64,
}

impl Summary {
    /// The cluster that was backed up. A version 1 manifest does not say.
    pub fn system_identifier(&self) -> Option<u64> {
        self.system_identifier
    }

    /// The WAL that a restore must replay, in the manifest's order. A server lists the newest timeline first.
    pub fn wal_ranges(&self) -> &[WalRange] {
        &self.wal_ranges
    }

    /// How many files are listed.
    pub fn file_count(&self) -> u64 {
        self.file_count
    }
}

/// Reads a manifest to its end, calling `on_file` for each file. It blocks as `reader` does, and does its own buffering.
///
/// The manifest's checksum comes last, so **what `on_file` was shown can be trusted only once this returns `Ok`**.
///
/// Fails with the first error of `on_file` or `reader`; on a wrong checksum; on anything malformed, unknown, repeated
/// or missing; and over the limits: [`MAX_PATH`](super::MAX_PATH), [`MAX_WAL_RANGES`], and 128 KiB for one entry.
pub fn read<E: From<Error>>(
    mut reader: impl Read,
    mut on_file: impl FnMut(&FileEntry) -> Result<(), E>,
) -> Result<Summary, E> {
    let mut parser = Parser::begin(&mut reader)?;
    while let Some(file) = parser.next_file()? {
        on_file(file)?;
    }
    Ok(parser.finish()?)
}

struct Parser<'r> {
    input: Input<'r>,
    has_identifier: bool,
    system_identifier: Option<u64>,
    wal_ranges: Option<Vec<WalRange>>,
    /// `None` until the list of files is reached.
    file_count: Option<u64>,
    in_files: bool,
    /// Reused for each file.
    file: FileEntry,
    /// How far the checksum must reach to cover every field.
    fields_end: u64,
}

impl<'r> Parser<'r> {
    fn begin(reader: &'r mut dyn Read) -> Result<Self> {
        let mut input = Input::new(reader);
        input.expect(b'{')?;
        if key(&mut input)? != "PostgreSQL-Backup-Manifest-Version" {
            return Err(input.invalid("it does not start with its version"));
        }
        let has_identifier = match input.value()? {
            1 => false,
            2 => true,
            version => return Err(Error::UnsupportedVersion { what: WHAT, version }),
        };
        Ok(Self {
            input,
            has_identifier,
            system_identifier: None,
            wal_ranges: None,
            file_count: None,
            in_files: false,
            file: FileEntry::new([], 0, 0, Checksum::NONE),
            fields_end: 0,
        })
    }

    /// Parses up to the next file, or else up to the value of the checksum.
    fn next_file(&mut self) -> Result<Option<&FileEntry>> {
        loop {
            if self.in_files && next_element(&mut self.input, self.file_count == Some(0))? {
                let offset = self.input.offset();
                let fields: FileFields = self.input.object()?;
                fields.store(&mut self.file).map_err(|reason| invalid_at(offset, reason))?;
                self.file_count = self.file_count.map(|count| count + 1);
                return Ok(Some(&self.file));
            }
            self.in_files = false;
            self.fields_end = self.input.offset();
            self.input.expect(b',')?;
            match key(&mut self.input)?.as_str() {
                "System-Identifier" if self.has_identifier && self.system_identifier.is_none() => {
                    self.system_identifier = Some(self.input.value()?);
                }
                "Files" if self.file_count.is_none() => {
                    self.input.expect(b'[')?;
                    (self.in_files, self.file_count) = (true, Some(0));
                }
                "WAL-Ranges" if self.wal_ranges.is_none() => {
                    self.wal_ranges = Some(wal_ranges(&mut self.input)?)
                }
                "Manifest-Checksum" => return Ok(None),
                other => {
                    return Err(self
                        .input
                        .invalid(format_args!("unknown or repeated field {}", quote(other))));
                }
            }
        }
    }

    fn finish(mut self) -> Result<Summary> {
        let stated: String = self.input.value()?;
        self.input.expect(b'}')?;
        let (covered, digest) = self.input.finish()?;
        if covered < self.fields_end {
            return Err(invalid_at(covered, "its checksum is not on a line of its own"));
        }
        if !stated.eq_ignore_ascii_case(&hex::encode(digest)) {
            return Err(Error::ChecksumMismatch { what: WHAT });
        }
        let missing = |field| Error::invalid(WHAT, format!("it has no \"{field}\" field"));
        if self.has_identifier && self.system_identifier.is_none() {
            return Err(missing("System-Identifier"));
        }
        Ok(Summary {
            system_identifier: self.system_identifier,
            wal_ranges: self.wal_ranges.ok_or_else(|| missing("WAL-Ranges"))?,
            file_count: self.file_count.ok_or_else(|| missing("Files"))?,
        })
    }
}

fn key(input: &mut Input) -> Result<String> {
    let key = input.value()?;
    input.expect(b':')?;
    Ok(key)
}

/// Steps to an array's next element, or past its end.
fn next_element(input: &mut Input, first: bool) -> Result<bool> {
    if input.accept(b']')? {
        return Ok(false);
    }
    if !first {
        input.expect(b',')?;
    }
    Ok(true)
}

fn wal_ranges(input: &mut Input) -> Result<Vec<WalRange>> {
    let mut ranges = Vec::new();
    input.expect(b'[')?;
    while next_element(input, ranges.is_empty())? {
        if ranges.len() == MAX_WAL_RANGES {
            return Err(input.invalid(format_args!("it has more than {MAX_WAL_RANGES} WAL ranges")));
        }
        let offset = input.offset();
        let RangeFields { timeline, start, end } = input.object()?;
        let lsn = |text: String| text.parse().map_err(|error| invalid_at(offset, error));
        ranges.push(WalRange::new(timeline, lsn(start)?, lsn(end)?));
    }
    Ok(ranges)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RangeFields {
    #[serde(rename = "Timeline")]
    timeline: u32,
    #[serde(rename = "Start-LSN")]
    start: String,
    #[serde(rename = "End-LSN")]
    end: String,
}

/// Borrows unless the string has escapes. A bare `Cow` inside an `Option` would always copy.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "PascalCase")]
struct FileFields<'a> {
    #[serde(borrow)]
    path: Option<Text<'a>>,
    #[serde(borrow, rename = "Encoded-Path")]
    encoded_path: Option<Text<'a>>,
    size: u64,
    #[serde(borrow, rename = "Last-Modified")]
    last_modified: Option<Text<'a>>,
    #[serde(borrow, rename = "Checksum-Algorithm")]
    algorithm: Option<Text<'a>>,
    #[serde(borrow)]
    checksum: Option<Text<'a>>,
}

impl FileFields<'_> {
    fn store(self, file: &mut FileEntry) -> Result<(), String> {
        file.path.clear();
        match (self.path, self.encoded_path) {
            (Some(Text(path)), None) => file.path.extend_from_slice(path.as_bytes()),
            (None, Some(Text(encoded))) => {
                file.path.resize(encoded.len() / 2, 0);
                hex::decode_to_slice(&*encoded, &mut file.path).map_err(|_| {
                    format!("the encoded path {} is not hexadecimal", quote(&*encoded))
                })?;
            }
            _ => return Err("a file needs exactly one of \"Path\" and \"Encoded-Path\"".into()),
        }
        check_path(&file.path)?;

        let algorithm = match self.algorithm {
            Some(Text(name)) => {
                name.parse().map_err(|error| format!("file {}: {error}", quote(&file.path)))?
            }
            None => ChecksumAlgorithm::None,
        };
        let digits = self.checksum.as_ref().map_or("", |text| &text.0);
        file.checksum = Checksum::from_hex(algorithm, digits).ok_or_else(|| {
            format!(
                "file {}: {} is not a checksum for algorithm {algorithm}",
                quote(&file.path),
                quote(digits)
            )
        })?;
        file.size = self.size;
        file.mtime = self.last_modified.and_then(|text| time::parse(&text.0)).unwrap_or(0);
        Ok(())
    }
}
