//! The frame around every query, which proves where it ran and that nothing was damaged on the way.
//!
//! Each row has a `bytea` and, if checks are on, its checksum. The first row describes the session.

use astreamer::{Digest, DigestAlgorithm, ErrorKind, Hasher};
use pgbase_client::ClientError;
use pgbase_core::{Error, Result};
use pgwire_copy::binary::{Decoder, Item};

use crate::files::RangeRead;

/// Far more than a name, a status or the digests of a range take.
const VALUE_LIMIT: usize = 64 << 10;

/// Takes the values of a query's one column.
pub(super) trait Values {
    /// Forgets an answer that broke off.
    fn clear(&mut self);

    /// Begins the next value. Returns false if there is no room for it.
    fn begin(&mut self, length: Option<usize>) -> bool;

    /// Takes more of the value, and never more than was announced.
    fn extend(&mut self, bytes: &[u8]);

    /// How many bytes the values that have not begun are likely to have.
    fn expected_bytes(&self) -> usize {
        0
    }
}

#[derive(Default)]
pub(super) struct Collected(Vec<Option<Vec<u8>>>);

impl Collected {
    pub fn into_values(self) -> Vec<Option<Box<[u8]>>> {
        self.0.into_iter().map(|value| value.map(Vec::into_boxed_slice)).collect()
    }
}

impl Values for Collected {
    fn clear(&mut self) {
        self.0.clear();
    }

    fn begin(&mut self, length: Option<usize>) -> bool {
        let fits = length <= Some(VALUE_LIMIT);
        self.0.push(length.filter(|_| fits).map(Vec::with_capacity));
        fits
    }

    fn extend(&mut self, bytes: &[u8]) {
        if let Some(Some(value)) = self.0.last_mut() {
            value.extend_from_slice(bytes);
        }
    }
}

pub(super) struct IntoBuffers<'a, 'b> {
    ranges: &'a mut [RangeRead<'b>],
    /// How much of each range has come.
    lengths: Vec<Option<usize>>,
    expected_bytes: usize,
}

impl<'a, 'b> IntoBuffers<'a, 'b> {
    pub fn new(ranges: &'a mut [RangeRead<'b>]) -> Self {
        Self { lengths: Vec::with_capacity(ranges.len()), expected_bytes: 0, ranges }
    }

    pub fn into_lengths(self) -> Vec<Option<usize>> {
        self.lengths
    }
}

impl Values for IntoBuffers<'_, '_> {
    fn clear(&mut self) {
        self.lengths.clear();
        self.expected_bytes = self.ranges.iter().map(|range| range.buffer.len()).sum();
    }

    fn begin(&mut self, length: Option<usize>) -> bool {
        let range = self.ranges.get(self.lengths.len());
        self.lengths.push(length.map(|_| 0));
        self.expected_bytes -= range.map_or(0, |range| range.buffer.len());
        range.is_some_and(|range| length <= Some(range.buffer.len()))
    }

    fn extend(&mut self, bytes: &[u8]) {
        let count = self.lengths.len();
        if let Some(Some(length)) = self.lengths.last_mut() {
            self.ranges[count - 1].buffer[*length..][..bytes.len()].copy_from_slice(bytes);
            *length += bytes.len();
        }
    }

    fn expected_bytes(&self) -> usize {
        self.expected_bytes
    }
}

/// What a statement found out about the session that ran it.
#[derive(Debug, PartialEq)]
pub(super) struct Session {
    pub backend_pid: u32,
    /// Whether another session of that server holds the backup's advisory lock.
    pub sees_backup: bool,
    pub is_standby: bool,
}

/// How queries are framed.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub lock_key: i64,
    pub checksum: Option<DigestAlgorithm>,
}

impl Frame {
    pub fn statement(&self, select: &str) -> String {
        let checksum = match self.checksum {
            None => "",
            Some(DigestAlgorithm::Crc32c) => ", substr(int8send(crc32c(value)), 5)",
            Some(_) => ", sha256(value)",
        };
        format!(
            "COPY (SELECT value{checksum} FROM ( \
                 SELECT int4send(pg_backend_pid()) \
                     || boolsend(NOT pg_try_advisory_xact_lock_shared({})) \
                     || boolsend(pg_is_in_recovery()) || sha256(textsend(current_query())) \
                 UNION ALL ({select}) OFFSET 0) answer(value)) TO STDOUT (FORMAT binary)",
            self.lock_key
        )
    }
}

/// Takes the answer to one framed query apart.
pub(super) struct Answer<'a> {
    algorithm: Option<DigestAlgorithm>,
    values: &'a mut dyn Values,
    session: Collected,
    decoder: Decoder,
    /// How many rows have begun, and how many values of the last one.
    rows: u64,
    columns: u16,
    /// `None` for a NULL, and without checks.
    hasher: Option<Hasher>,
    checksum: Vec<u8>,
}

impl<'a> Answer<'a> {
    pub fn new(frame: Frame, values: &'a mut dyn Values) -> Self {
        values.clear();
        let (session, decoder, rows, columns, hasher, checksum) = Default::default();
        Self {
            algorithm: frame.checksum,
            values,
            session,
            decoder,
            rows,
            columns,
            hasher,
            checksum,
        }
    }

    /// Returns how many more bytes are likely to come, at least.
    pub fn consume(&mut self, mut data: &[u8]) -> Result<usize> {
        while let Some(item) = self.decoder.decode(&mut data).map_err(damaged)? {
            match item {
                Item::Row { values } => self.begin_row(values)?,
                Item::Value { length } => self.begin_value(length)?,
                Item::Bytes(bytes) if self.columns == 1 => {
                    self.destination().extend(bytes);
                    self.hasher.iter_mut().for_each(|hasher| hasher.update(bytes));
                }
                Item::Bytes(bytes) => self.checksum.extend_from_slice(bytes),
                _ => self.check_row()?,
            }
        }
        Ok(self.values.expected_bytes())
    }

    /// Fails unless all of the answer has come, and the server read `statement` as it was sent.
    pub fn finish(self, statement: &str) -> Result<Session> {
        self.decoder.finish().map_err(damaged)?;
        let session = self.session.into_values().pop().flatten().unwrap_or_default();
        match *session {
            [a, b, c, d, sees_backup, is_standby, ref digest @ ..]
                if digest == sha256(statement.as_bytes()).as_bytes() =>
            {
                Ok(Session {
                    backend_pid: u32::from_be_bytes([a, b, c, d]),
                    sees_backup: sees_backup != 0,
                    is_standby: is_standby != 0,
                })
            }
            _ => Err(damaged("the server got another statement than was sent")),
        }
    }

    fn destination(&mut self) -> &mut dyn Values {
        if self.rows == 1 { &mut self.session } else { self.values }
    }

    fn begin_row(&mut self, values: u16) -> Result<()> {
        self.check_row()?;
        (self.rows, self.columns) = (self.rows + 1, 0);
        if values != 1 + u16::from(self.algorithm.is_some()) {
            return Err(damaged("a row has the wrong number of values"));
        }
        Ok(())
    }

    fn begin_value(&mut self, length: Option<usize>) -> Result<()> {
        self.columns += 1;
        let fits = if self.columns == 1 {
            self.hasher = length.and(self.algorithm).map(Hasher::new);
            self.destination().begin(length)
        } else {
            length <= Some(VALUE_LIMIT)
        };
        if fits { Ok(()) } else { Err(damaged("there is more than was asked for")) }
    }

    fn check_row(&mut self) -> Result<()> {
        let digest = self.hasher.take().map(Hasher::finish);
        if digest.as_ref().map_or(&[][..], Digest::as_bytes) != self.checksum {
            return Err(damaged("a value does not match its checksum"));
        }
        self.checksum.clear();
        Ok(())
    }
}

fn sha256(bytes: &[u8]) -> Digest {
    let mut hasher = Hasher::new(DigestAlgorithm::Sha256);
    hasher.update(bytes);
    hasher.finish()
}

fn damaged(problem: impl std::fmt::Display) -> Error {
    let problem = format!("an answer was damaged on its way: {problem}");
    Error::new(ErrorKind::Corrupt, ClientError::Protocol(problem))
}
