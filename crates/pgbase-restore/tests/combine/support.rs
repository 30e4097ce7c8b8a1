//! Small backups made from nothing, and plain ways to judge an output.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use pgbase_core::{DiskOptions, Error, Event, checksum};
use pgbase_format::manifest::{self, Checksum, ChecksumAlgorithm, FileEntry};
use pgbase_format::{IncrementalHeader, Lsn, WalRange};
use pgbase_restore::{Combine, CombineError, CopyMethod};
use pgbase_testkit::{FileSystem, Mount, Scratch, noise};

pub const BLOCK: usize = 8192;
const SEGMENT: u32 = 131_072;

pub type Contents = BTreeMap<String, Vec<u8>>;

/// A backup that is yet to be written.
#[derive(Clone)]
pub struct Draft {
    pub files: Contents,
    pub algorithm: ChecksumAlgorithm,
    pub system_identifier: u64,
    pub block_size: u32,
    pub page_checksums: u32,
    pub timeline: u32,
    pub start: Lsn,
    pub from: Option<(u32, Lsn)>,
}

impl Draft {
    pub fn full() -> Self {
        Self {
            files: [("PG_VERSION".into(), b"18\n".into())].into(),
            algorithm: ChecksumAlgorithm::Crc32c,
            system_identifier: 7001,
            block_size: BLOCK as u32,
            page_checksums: 1,
            timeline: 1,
            start: Lsn(0x100_0028),
            from: None,
        }
    }

    /// An incremental backup on top of this one.
    pub fn next(&self) -> Self {
        let (start, from) = (Lsn(self.start.0 + 0x100_0000), Some((self.timeline, self.start)));
        Self { files: Self::full().files, start, from, ..self.clone() }
    }

    pub fn file(mut self, path: &str, contents: impl Into<Vec<u8>>) -> Self {
        self.files.insert(path.into(), contents.into());
        self
    }

    /// Adds an incremental file for `path`, whose blocks are noise.
    pub fn changes(self, path: &str, blocks: &[u32], truncation: u32) -> Self {
        let header = IncrementalHeader::new(blocks.into(), truncation, self.block_size, SEGMENT);
        let seed = self.start.0 + u64::from(crc_fast::crc32_iscsi(path.as_bytes()));
        let data = noise(seed, blocks.len() * self.block_size as usize);
        let (directory, name) = path.rsplit_once('/').unwrap();
        self.file(
            &format!("{directory}/INCREMENTAL.{name}"),
            [header.unwrap().encode(), data].concat(),
        )
    }

    fn label(&self, from: Option<(u32, Lsn)>) -> Vec<u8> {
        let Self { timeline, start, .. } = self;
        let from = from.map(|(timeline, lsn)| {
            format!("INCREMENTAL FROM LSN: {lsn}\nINCREMENTAL FROM TLI: {timeline}\n")
        });
        format!(
            "START WAL LOCATION: {start} (file {timeline:08X}0000000000000001)\n\
             CHECKPOINT LOCATION: {start}\nLABEL: test\nSTART TIMELINE: {timeline}\n{}",
            from.unwrap_or_default()
        )
        .into()
    }

    fn control_file(&self) -> Vec<u8> {
        let mut bytes = vec![0; 8192];
        bytes[..8].copy_from_slice(&self.system_identifier.to_ne_bytes());
        bytes[40..48].copy_from_slice(&self.start.0.to_ne_bytes());
        let (block_size, checksums) = (self.block_size, self.page_checksums);
        for (offset, value) in [
            (8, 1800),
            (216, block_size),
            (220, SEGMENT),
            (224, 8192),
            (228, 1 << 24),
            (252, checksums),
        ] {
            bytes[offset..][..4].copy_from_slice(&value.to_ne_bytes());
        }
        let crc = crc_fast::crc32_iscsi(&bytes[..292]);
        bytes[292..296].copy_from_slice(&crc.to_ne_bytes());
        bytes
    }

    fn contents(&self, from: Option<(u32, Lsn)>) -> Contents {
        let draft = self.clone().file("backup_label", self.label(from));
        draft.file("global/pg_control", self.control_file()).files
    }

    pub fn write(&self, root: &Path) {
        let mut manifest = manifest::Writer::new(Vec::new(), Some(self.system_identifier));
        for (path, bytes) in self.contents(self.from) {
            fs::create_dir_all(root.join(&path).parent().unwrap()).unwrap();
            fs::write(root.join(&path), &bytes).unwrap();
            let entry = FileEntry::new(path, bytes.len() as u64, 0, sum(self.algorithm, &bytes));
            manifest.add(&entry).unwrap();
        }
        let range = WalRange::new(self.timeline, self.start, Lsn(self.start.0 + 256));
        fs::write(root.join("backup_manifest"), manifest.finish(&[range]).unwrap()).unwrap();
    }
}

/// Writes the backups into `directory` as `b0`, `b1` and so on.
pub fn write_chain(drafts: &[Draft], directory: &Path) -> Vec<PathBuf> {
    let paths: Vec<_> = (0..drafts.len()).map(|n| directory.join(format!("b{n}"))).collect();
    drafts.iter().zip(&paths).for_each(|(draft, path)| draft.write(path));
    paths
}

/// The model: each backup is applied in memory to the result of those before it.
pub fn expected(drafts: &[Draft]) -> Contents {
    drafts.iter().fold(Contents::new(), |previous, draft| {
        let size = draft.block_size as usize;
        let apply = |(path, bytes): (String, Vec<u8>)| {
            if !path.starts_with(['b', 'g', 'p']) || !path.contains("/INCREMENTAL.") {
                return (path, bytes);
            }
            let path = path.replace("/INCREMENTAL.", "/");
            let word =
                |n: usize| u32::from_ne_bytes(bytes[4 * n..][..4].try_into().unwrap()) as usize;
            let mut file = previous[&path].clone();
            file.truncate(file.len() / size * size);
            file.resize(word(2) * size, 0);
            for (n, data) in bytes[bytes.len() - word(1) * size..].chunks(size).enumerate() {
                let offset = word(3 + n) * size;
                file.resize(file.len().max(offset + size), 0);
                file[offset..][..size].copy_from_slice(data);
            }
            (path, file)
        };
        draft.contents(None).into_iter().map(apply).collect()
    })
}

/// A chain of three with a file of each kind: patched, cut, regrown, unchanged, replaced and new.
pub fn sample() -> Vec<Draft> {
    let full = Draft::full()
        .file("base/1/10", noise(1, 6 * BLOCK))
        .file("base/1/11", noise(2, 4 * BLOCK))
        .file("base/1/12", noise(3, 2 * BLOCK))
        .file("base/1/13", noise(4, BLOCK))
        .file("base/1/dropped", noise(5, BLOCK));
    let second = (full.next().changes("base/1/10", &[1, 2, 7], 6))
        .changes("base/1/11", &[0], 2)
        .changes("base/1/12", &[], 2)
        .file("base/1/13", noise(6, 2 * BLOCK));
    let third = (second.next().changes("base/1/10", &[2, 4], 8))
        .changes("base/1/11", &[3], 4)
        .changes("base/1/12", &[], 2)
        .changes("base/1/13", &[1], 2)
        .file("base/1/empty", "")
        .file("notes", noise(7, 5001));
    vec![full, second, third]
}

pub fn sum(algorithm: ChecksumAlgorithm, bytes: &[u8]) -> Checksum {
    checksum::Checksummer::of(algorithm, bytes)
}

/// All files below `root`, through links.
pub fn read_tree(root: &Path) -> Contents {
    let (mut files, mut pending) = (Contents::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else {
            let name = path.strip_prefix(root).unwrap().to_str().unwrap();
            files.insert(name.into(), fs::read(&path).unwrap());
        }
    }
    files
}

/// Each file's contents, mode and time of last change.
pub fn fingerprint(roots: &[PathBuf]) -> Vec<(PathBuf, Vec<u8>, u32, std::time::SystemTime)> {
    let files = roots.iter().flat_map(|root| read_tree(root).into_iter().map(move |it| (root, it)));
    let describe = |(root, (name, bytes)): (&PathBuf, (String, _))| {
        let metadata = root.join(&name).metadata().unwrap();
        (root.join(name), bytes, metadata.mode(), metadata.modified().unwrap())
    };
    files.map(describe).collect()
}

/// The output's files without its manifest, and whether they match that by plain recomputation.
pub fn judge(output: &Path, algorithm: ChecksumAlgorithm) -> (Contents, bool) {
    let mut files = read_tree(output);
    let text = files.remove("backup_manifest").expect("a manifest");
    let mut listed = BTreeMap::new();
    let note = |file: &FileEntry| {
        let path = String::from_utf8(file.path().into()).unwrap();
        assert!(listed.insert(path, (file.size(), file.checksum())).is_none());
        Ok::<_, pgbase_format::Error>(())
    };
    manifest::read(&text[..], note).unwrap();
    let found = files.iter().filter(|(path, _)| !path.starts_with("pg_wal/"));
    let found =
        found.map(|(path, bytes)| (path.clone(), (bytes.len() as u64, sum(algorithm, bytes))));
    let verifies = listed == found.collect();
    (files, verifies)
}

#[track_caller]
pub fn assert_output(output: &Path, expected: &Contents, algorithm: ChecksumAlgorithm, case: &str) {
    let (files, verifies) = judge(output, algorithm);
    assert_eq!(files.keys().collect::<Vec<_>>(), expected.keys().collect::<Vec<_>>(), "{case}");
    files.iter().for_each(|(path, bytes)| assert!(*bytes == expected[path], "{case}: {path}"));
    assert!(verifies, "{case}: the manifest is wrong");
}

/// A combine that does not wait for the disk, and whose buffers are quick to set up.
pub fn combine(backups: &[PathBuf], output: &Path) -> Combine {
    Combine::new(backups, output).disk(DiskOptions::new().skip_sync(true).buffers(4, 256 << 10))
}

/// Runs `combine`, and gives its warnings.
#[track_caller]
pub fn warnings_of(combine: Combine) -> String {
    let warnings = Arc::new(Mutex::new(String::new()));
    let sink = Arc::clone(&warnings);
    let observer = move |event: Event<'_>| {
        if let Event::Warning { message: text, .. } = event {
            sink.lock().unwrap().extend([text, "\n"]);
        }
    };
    combine.observer(observer).run().unwrap();
    warnings.lock().unwrap().clone()
}

#[track_caller]
pub fn cause(error: &Error) -> &CombineError {
    error.downcast_ref().unwrap_or_else(|| panic!("not a CombineError: {error}"))
}

/// Calls `test` with a directory and the methods that work in it: an ordinary one, and one on XFS.
pub fn in_each_place(test: impl Fn(&Path, &[CopyMethod])) {
    use CopyMethod::*;
    let in_kernel = cfg!(all(target_os = "linux", not(pgbase_portable))).then_some(CopyFileRange);
    let methods: Vec<_> = [Automatic, ReadWrite, HardLink].into_iter().chain(in_kernel).collect();
    test(Scratch::new().path(), &methods);
    if let Some(xfs) = Mount::new(FileSystem::Xfs, 300) {
        test(xfs.path(), &[Automatic, Clone, HardLink]);
    }
}

/// A seeded stream of numbers.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }
}
