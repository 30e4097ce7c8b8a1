//! The names of the files that hold tables and indexes.

use crate::IncrementalHeader;
use crate::native::digits;

const DEFAULT_TABLESPACE: u32 = 1663;
const GLOBAL_TABLESPACE: u32 = 1664;

/// One of the parts of a relation, each of which has files of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Fork {
    /// The rows or index entries.
    Main,
    /// The free space map, whose changes WAL does not record.
    FreeSpace,
    /// The visibility map.
    Visibility,
    /// What an unlogged relation is reset to.
    Init,
}

impl Fork {
    /// The fork that WAL calls `number`.
    pub fn from_number(number: u32) -> Option<Self> {
        [Self::Main, Self::FreeSpace, Self::Visibility, Self::Init].get(number as usize).copied()
    }
}

/// A table or index, as WAL names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Relation {
    /// The tablespace's OID.
    pub tablespace: u32,
    /// The database's OID, or 0 for a shared relation.
    pub database: u32,
    /// The number in its files' names. In a WAL summary, 0 stands for the whole database.
    pub number: u32,
}

/// What the path of a relation's file says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RelationFile {
    /// Whose file it is.
    pub relation: Relation,
    /// Which part it holds.
    pub fork: Fork,
    /// Its place among the fork's files, from 0.
    pub segment: u32,
}

impl RelationFile {
    /// Reads a path as a manifest has it, such as `base/5/1259_vm.1`. `None` for any other file.
    pub fn parse(path: &[u8]) -> Option<Self> {
        let (directory, name) = split(path)?;
        Self::named(directory, name)
    }

    /// The file that the `INCREMENTAL.*` file at `path` stands for.
    pub fn parse_incremental(path: &[u8]) -> Option<Self> {
        let (directory, name) = split(path)?;
        Self::named(directory, name.strip_prefix(IncrementalHeader::NAME_PREFIX.as_bytes())?)
    }

    /// Whether `path` is a file of a temporary table, such as `base/5/t3_16384`.
    pub fn is_temporary(path: &[u8]) -> bool {
        let check = || {
            let (directory, name) = split(path)?;
            let (backend, name) = cut(name.strip_prefix(b"t")?, b'_');
            digits(backend, 10)?;
            Self::named(directory, name?).filter(|file| file.relation.database != 0)
        };
        check().is_some()
    }

    fn named(directory: &[u8], name: &[u8]) -> Option<Self> {
        let mut parts = directory.split(|&byte| byte == b'/');
        let (tablespace, database) = match [(); 5].map(|()| parts.next()) {
            [Some(b"global"), None, ..] => (GLOBAL_TABLESPACE, 0),
            [Some(b"base"), Some(database), None, ..] => (DEFAULT_TABLESPACE, number(database)?),
            [Some(b"pg_tblspc"), Some(oid), Some(version), Some(database), None]
                if version.starts_with(b"PG_") =>
            {
                (number(oid)?, number(database)?)
            }
            _ => return None,
        };
        let (name, segment) = cut(name, b'.');
        let (name, fork) = cut(name, b'_');
        let fork = match fork {
            None => Fork::Main,
            Some(b"fsm") => Fork::FreeSpace,
            Some(b"vm") => Fork::Visibility,
            Some(b"init") => Fork::Init,
            Some(_) => return None,
        };
        let relation = Relation { tablespace, database, number: number(name)? };
        Some(Self { relation, fork, segment: segment.map_or(Some(0), number)? })
    }
}

fn split(path: &[u8]) -> Option<(&[u8], &[u8])> {
    let slash = path.iter().rposition(|&byte| byte == b'/')?;
    Some((&path[..slash], &path[slash + 1..]))
}

fn cut(text: &[u8], at: u8) -> (&[u8], Option<&[u8]>) {
    let mut parts = text.splitn(2, |&byte| byte == at);
    (parts.next().unwrap_or_default(), parts.next())
}

/// A server writes no zero, and no leading zero.
fn number(text: &[u8]) -> Option<u32> {
    digits(text, 10).filter(|_| text[0] != b'0')
}
