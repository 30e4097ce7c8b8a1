//! A cluster's files, read by the server's own functions over a pool of SQL connections.

mod answer;
mod line;
mod paths;
mod pool;

use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};

use pgbase_client::ClientError;
use pgbase_core::{Context, Error, Result, Tablespace, names};

use super::{ClusterFiles, FileKind, FileRange, FileStatus, RangeDigests, RangeRead};
use crate::listing::oid_named;
use crate::server::Server;
use answer::{Collected, IntoBuffers};
use paths::number_array;
use pool::Pool;

/// How often a tablespace may be dropped between the listing of its link and the reading of it.
const TABLESPACE_ATTEMPTS: u32 = 5;
const UNDEFINED_FILE: &str = "58P01";
const NOT_A_DIRECTORY: &str = "42809";
/// Too many levels of links has no SQLSTATE of its own; a link may also lead where the server may not look.
const CANNOT_FOLLOW: [&str; 2] = ["XX000", "42501"];

pub(crate) struct SqlFiles {
    pool: Pool,
    is_utf8: bool,
}

impl SqlFiles {
    /// What the role must be allowed to call.
    pub const FUNCTIONS: [&str; 3] = [
        "pg_ls_dir(text, boolean, boolean)",
        "pg_stat_file(text, boolean)",
        "pg_read_binary_file(text, bigint, bigint, boolean)",
    ];

    /// Opens `connections` sessions beside the one that holds the backup, and proves that they reach
    /// its server. With `checks`, damage in transit is noticed.
    pub fn open(
        server: &Arc<Mutex<Server>>,
        connections: usize,
        checks: bool,
        context: &Context,
    ) -> Result<Self> {
        let is_utf8 = crate::lock(server).identity.is_utf8;
        Ok(Self { pool: Pool::open(server, connections, checks, context)?, is_utf8 })
    }

    /// The values of a query with one column of `bytea`.
    fn values(&self, select: &str) -> Result<Vec<Option<Box<[u8]>>>> {
        let mut values = Collected::default();
        self.pool.run(select, &mut values)?;
        Ok(values.into_values())
    }

    /// A query for the bytes of each range.
    fn reading(&self, ranges: &[FileRange<'_>]) -> String {
        let paths: Vec<_> = ranges.iter().map(|range| range.path).collect();
        format!(
            "SELECT pg_read_binary_file(path, start, length, true) \
             FROM unnest({}, {}, {}) ranges(path, start, length)",
            paths::array(&paths, self.is_utf8),
            number_array(ranges.iter().map(|range| range.offset)),
            number_array(ranges.iter().map(|range| range.length as u64)),
        )
    }
}

impl ClusterFiles for SqlFiles {
    fn tablespaces(&self) -> Result<Vec<Tablespace>> {
        // The links are read, and not the catalog, which has no row for a tablespace that is being made.
        let select = "SELECT textsend(name || '/' || location) \
             FROM pg_ls_dir('pg_tblspc', false, false) name, pg_tablespace_location( \
                 CASE WHEN name !~ '^[1-9][0-9]{0,9}$' THEN NULL \
                      WHEN name::int8 < 4294967296 THEN name::oid END) location \
             WHERE CASE location WHEN '' THEN false \
                 WHEN 'pg_tblspc/' || name THEN (pg_stat_file(location, true)).isdir \
                 ELSE location IS NOT NULL END";
        let mut attempts = 1..TABLESPACE_ATTEMPTS;
        let values = loop {
            match self.values(select) {
                Err(error) if code(&error) == Some(UNDEFINED_FILE) && attempts.next().is_some() => {
                }
                values => break values?,
            }
        };
        let parse = |value: Option<Box<[u8]>>| {
            let value = value?;
            let (name, rest) = value.split_at(value.iter().position(|&byte| byte == b'/')?);
            Some(Tablespace::new(oid_named(name)?, std::ffi::OsStr::from_bytes(&rest[1..])))
        };
        let malformed = || malformed(names::TABLESPACE_DIRECTORY);
        values.into_iter().map(|value| parse(value).ok_or_else(malformed)).collect()
    }

    fn list(&self, directories: &[&[u8]]) -> Result<Vec<Vec<Box<[u8]>>>> {
        let values = self.values(&format!(
            "SELECT int4send(number::int4 - 1) || textsend(pg_ls_dir(path, true, false)) \
             FROM unnest({}) WITH ORDINALITY directories(path, number)",
            paths::array(directories, self.is_utf8)
        ))?;
        let mut lists = vec![Vec::new(); directories.len()];
        for value in values {
            let entry = value.as_deref().and_then(<[u8]>::split_first_chunk);
            let (number, name) = entry.ok_or_else(|| malformed("a directory"))?;
            let list = lists.get_mut(u32::from_be_bytes(*number) as usize);
            list.ok_or_else(|| malformed("a directory"))?.push(name.into());
        }
        Ok(lists)
    }

    fn status(&self, paths: &[&[u8]]) -> Result<Vec<Option<FileStatus>>> {
        let values = self.values(&format!(
            "SELECT int8send(size) || int8send(floor(date_part('epoch', modification))::int8) \
                 || boolsend(isdir) \
             FROM unnest({}) path, pg_stat_file(path, true)",
            paths::array(paths, self.is_utf8)
        ));
        let error = match values {
            Ok(values) => return parse_each(values, "a file's status", parse_status),
            Err(error) => error,
        };
        let Some(ClientError::Server(refusal)) = error.downcast_ref() else { return Err(error) };
        let leads_nowhere = refusal.code() == NOT_A_DIRECTORY;
        if !leads_nowhere && !CANNOT_FOLLOW.contains(&refusal.code()) {
            return Err(error);
        }
        // One path fails the whole statement, so the batch is halved until that path stands alone.
        if paths.len() > 1 {
            let (first, second) = paths.split_at(paths.len() / 2);
            return Ok([self.status(first)?, self.status(second)?].concat());
        }
        let broken = FileStatus::new(FileKind::BrokenLink(refusal.message().into()), 0, 0);
        Ok(vec![(!leads_nowhere).then_some(broken)])
    }

    fn read(&self, ranges: &mut [RangeRead<'_>]) -> Result<Vec<Option<usize>>> {
        let wanted = ranges.iter().map(|range| FileRange {
            path: range.path,
            offset: range.offset,
            length: range.buffer.len(),
        });
        let select = self.reading(&wanted.collect::<Vec<_>>());
        let mut values = IntoBuffers::new(ranges);
        self.pool.run(&select, &mut values)?;
        Ok(values.into_lengths())
    }

    fn digest(
        &self,
        ranges: &[FileRange<'_>],
        piece_size: usize,
    ) -> Result<Vec<Option<RangeDigests>>> {
        // The offset keeps the planner from reading a range once for each use of it.
        let values = self.values(&format!(
            "SELECT int4send(length(bytes)) || coalesce(( \
                 SELECT string_agg(substr(sha256(substr(bytes, start, {piece_size})), 1, 16), '') \
                 FROM generate_series(1, length(bytes), {piece_size}) start), '') \
             FROM ({} OFFSET 0) contents(bytes)",
            self.reading(ranges)
        ))?;
        parse_each(values, "digests", |value| {
            let (length, digests) = value.split_first_chunk()?;
            let (pieces, []) = digests.as_chunks() else { return None };
            Some(RangeDigests {
                length: u32::from_be_bytes(*length) as usize,
                pieces: pieces.into(),
            })
        })
    }
}

/// NULL stands for a file that is gone.
fn parse_each<T>(
    values: Vec<Option<Box<[u8]>>>,
    subject: &str,
    parse: impl Fn(&[u8]) -> Option<T>,
) -> Result<Vec<Option<T>>> {
    let parse = |value: Box<[u8]>| parse(&value).ok_or_else(|| malformed(subject));
    values.into_iter().map(|value| value.map(parse).transpose()).collect()
}

fn parse_status(value: &[u8]) -> Option<FileStatus> {
    let (&[size, mtime], &[is_directory]) = value.as_chunks() else { return None };
    let kind = if is_directory == 0 { FileKind::File } else { FileKind::Directory };
    let size = i64::from_be_bytes(size).try_into().ok()?;
    Some(FileStatus::new(kind, size, i64::from_be_bytes(mtime)))
}

fn code(error: &Error) -> Option<&str> {
    match error.downcast_ref() {
        Some(ClientError::Server(refusal)) => Some(refusal.code()),
        _ => None,
    }
}

fn malformed(subject: &str) -> Error {
    ClientError::Protocol(format!("a malformed answer about {subject}")).into()
}
