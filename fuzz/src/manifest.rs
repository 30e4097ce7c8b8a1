//! The manifest's reader and writer, and the outline that stands beside an encrypted manifest.

// Built from its source, which spares the build the whole of the age crate.
#[path = "../../crates/pgbase-age/src/outline.rs"]
mod outline;

use astreamer::{CancelToken, Collect};
use pgbase_format::manifest::{self, Checksum, ChecksumAlgorithm, FileEntry, Summary, Writer};
use pgbase_format::{Lsn, WalRange};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::input::{self, Split};

/// The data is used as it is, and not given a last line with the right checksum.
const RAW: u8 = 0xff;
/// Tried only on request, since it starts a thread.
const OUTLINE: u8 = 1;

pub fn run(input: &[u8]) -> bool {
    let (choices, split, data) = input::open(input);
    let mut text = data.to_vec();
    if choices != RAW {
        let sum = hex::encode(Sha256::digest(data));
        text.extend(format!("\"Manifest-Checksum\": \"{sum}\"}}\n").bytes());
    }
    let whole = read(Split::WHOLE, &text);
    assert_eq!(whole, read(split, &text));
    if choices == OUTLINE {
        check_outline(split, &text, whole.as_ref().ok());
    }
    let Ok((files, summary)) = whole else { return false };

    let json: Value = serde_json::from_slice(&text).unwrap();
    let facts = |file: &Value| {
        let encoded = || hex::decode(file["Encoded-Path"].as_str().unwrap()).unwrap();
        (file["Path"].as_str().map_or_else(encoded, Vec::from), file["Size"].as_u64().unwrap())
    };
    let listed = json["Files"].as_array().unwrap().iter().map(facts);
    assert!(listed.eq(files.iter().map(|file| (file.path().to_vec(), file.size()))));
    assert_eq!(json["System-Identifier"].as_u64(), summary.system_identifier());
    assert_eq!(json["WAL-Ranges"].as_array().unwrap().len(), summary.wal_ranges().len());

    // A time whose year would be negative, or over 32 bits, is written but reads as zero.
    if files.iter().all(|file| (-62_000_000_000..1 << 56).contains(&file.mtime())) {
        let written = write(&files, summary.system_identifier(), summary.wal_ranges());
        assert_eq!(read(Split::WHOLE, &written), Ok((files, summary)));
    }
    true
}

type Contents = (Vec<FileEntry>, Summary);

fn read(split: Split, text: &[u8]) -> Result<Contents, String> {
    let mut files = Vec::new();
    let summary = manifest::read(split.reader(text), |file| {
        files.push(file.clone());
        Ok::<(), pgbase_format::Error>(())
    });
    Ok((files, summary.map_err(|error| error.to_string())?))
}

pub(crate) fn write(files: &[FileEntry], identifier: Option<u64>, ranges: &[WalRange]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), identifier);
    files.iter().for_each(|file| writer.add(file).unwrap());
    writer.finish(ranges).unwrap()
}

/// An outline lists the relation files, labels and signal files. It has no checksum, and no time
/// of a relation file.
fn check_outline(split: Split, text: &[u8], manifest: Option<&Contents>) {
    let (sink, output) = Collect::new(usize::MAX);
    let stage = outline::Outline::new(Box::new(sink), &CancelToken::new()).unwrap();
    assert_eq!(split.send(text, Box::new(stage)).is_ok(), manifest.is_some());
    let Some((files, summary)) = manifest else { return };
    let outlined = |file: &FileEntry| {
        let tops = ["base/", "global/", "pg_tblspc/"];
        let dated = ["backup_label", "backup_label.old", "standby.signal", "recovery.signal"];
        let mtime = if tops.iter().any(|top| file.path().starts_with(top.as_bytes())) {
            0
        } else if dated.iter().any(|name| file.path() == name.as_bytes()) {
            file.mtime()
        } else {
            return None;
        };
        Some(FileEntry::new(file.path(), file.size(), mtime, Checksum::NONE))
    };
    let kept: Vec<_> = files.iter().filter_map(outlined).collect();
    assert!(output.take() == write(&kept, summary.system_identifier(), summary.wal_ranges()));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let sha = Checksum::new(ChecksumAlgorithm::Sha224, &[7; 28]).unwrap();
    let files = [
        FileEntry::new("base/1/\"2\"\n\u{1}é", 8192, 1_767_323_045, Checksum::from_crc32c(5)),
        FileEntry::new(*b"global/\xff", 0, 0, sha),
        FileEntry::new("backup_label", 1, 951_782_400, Checksum::NONE),
    ];
    let ranges = [WalRange::new(2, Lsn(0x28), Lsn(1 << 32))];
    let (old, new) = (write(&files[..1], None, &[]), write(&files, Some(7), &ranges));
    let open = |text: &[u8]| {
        let last_line = text.split_inclusive(|&byte| byte == b'\n').next_back().unwrap();
        text[..text.len() - last_line.len()].to_vec()
    };
    vec![input::seed(0, open(&old)), input::seed(OUTLINE, open(&new)), input::seed(RAW, new)]
}
