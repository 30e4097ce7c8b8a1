//! Tar backups made from plain ones, and a store that watches how they are read.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use astreamer::{ByteSink, Codec, Compression, FileWriter, Member, MemberSink, TarWriter};
use pgbase_core::{
    Archive, BackupInfo, CancelToken, Context, DirectoryStore, NewObject, Receipt, Result, Store,
};

use crate::support::*;

pub const CODECS: [Option<Codec>; 4] =
    [None, Some(Codec::Zstd), Some(Codec::Lz4), Some(Codec::Gzip)];

pub fn write_archive(path: &Path, codec: Option<Codec>, members: &[(Member, Vec<u8>)]) {
    let mut sink: Box<dyn ByteSink> = Box::new(FileWriter::new(File::create(path).unwrap(), path));
    if let Some(codec) = codec {
        let compression = Compression::new(codec).with_level(1);
        sink = astreamer::compress(&compression, &CancelToken::new(), sink).unwrap();
    }
    let mut tar = Box::new(TarWriter::new(sink));
    for (member, contents) in members {
        astreamer::send_bytes(&mut *tar, member, contents).unwrap();
    }
    tar.finish().unwrap();
}

/// The members of one archive of the plain `backup`, in a server's order.
pub fn members(backup: &Path, archive: Archive) -> Vec<(Member, Vec<u8>)> {
    let belongs = |path: &str| match archive {
        Archive::Base => !path.starts_with("pg_tblspc/") && !path.starts_with("pg_wal/"),
        _ => path.starts_with(&archive.path_prefix()),
    };
    let mut files: Vec<_> = read_tree(backup).into_iter().collect();
    files.retain(|(path, _)| belongs(path) && path != "backup_manifest");
    files.sort_by_key(|(path, _)| match &**path {
        "backup_label" => 0,
        "tablespace_map" => 1,
        "global/pg_control" => 3,
        _ => 2,
    });
    let member = |(path, bytes): (String, Vec<u8>)| {
        (Member::file(&path[archive.path_prefix().len()..], bytes.len() as u64), bytes)
    };
    files.into_iter().map(member).collect()
}

/// Makes a tar backup beside the plain `backup`, whose only tablespace may be 7.
pub fn pack(backup: &Path, codec: Option<Codec>) -> PathBuf {
    let packed = backup.with_extension("tar");
    let _ = fs::remove_dir_all(&packed);
    fs::create_dir(&packed).unwrap();
    for archive in [Archive::Base, Archive::Tablespace(7), Archive::Wal] {
        let members = members(backup, archive);
        if !members.is_empty() {
            write_archive(&packed.join(archive.file_name(codec)), codec, &members);
        }
    }
    let _ = fs::copy(backup.join("backup_manifest"), packed.join("backup_manifest"));
    packed
}

pub fn pack_all(backups: &[PathBuf], codec: Option<Codec>) -> Vec<PathBuf> {
    backups.iter().map(|backup| pack(backup, codec)).collect()
}

/// A directory as a store that notes what is opened, and gives odd numbers of bytes at a time.
pub struct Watched {
    pub directory: PathBuf,
    pub opened: Arc<Mutex<Vec<PathBuf>>>,
    pub piece: usize,
}

struct Trickle(Box<dyn Read + Send>, usize);

impl Read for Trickle {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = buffer.len().min(self.1);
        self.0.read(&mut buffer[..length])
    }
}

impl Store for Watched {
    fn location(&self) -> String {
        "watched".into()
    }

    fn directories(&self) -> Vec<std::path::PathBuf> {
        Vec::new()
    }

    fn list(&self, cancel: &CancelToken) -> Result<Vec<String>> {
        DirectoryStore::new(&self.directory).list(cancel)
    }

    fn open(&self, name: &str, cancel: &CancelToken) -> Result<Box<dyn Read + Send>> {
        self.opened.lock().unwrap().push(self.directory.join(name));
        Ok(Box::new(Trickle(DirectoryStore::new(&self.directory).open(name, cancel)?, self.piece)))
    }

    fn prepare(&mut self, _: &Context) -> Result<()> {
        panic!("an input is only read")
    }

    fn begin(&mut self, _: &BackupInfo) -> Result<()> {
        panic!("an input is only read")
    }

    fn create(&self, _: &NewObject<'_>) -> Result<Box<dyn ByteSink>> {
        panic!("an input is only read")
    }

    fn commit(&mut self) -> Result<Receipt> {
        panic!("an input is only read")
    }

    fn abort(&mut self) -> Result<()> {
        panic!("an input is only read")
    }
}
