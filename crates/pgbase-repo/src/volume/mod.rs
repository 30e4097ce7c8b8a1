//! Volumes: tar archives of whole files, made of frames that are compressed one by one.

mod section;

use std::path::Component;

use astreamer::{Codec, Error, ErrorKind, Member, MemberKind, Result};

pub(crate) use section::{FrameEntry, MemberList, Place, Section, SectionHeader};

/// The name of a backup's index.
pub(crate) const INDEX: &str = "index";
/// A volume takes no further file once it holds this many bytes, before compression.
pub(crate) const VOLUME_SIZE: u64 = 1 << 30;
/// The most that a frame holds, before compression.
pub(crate) const FRAME_SIZE: usize = 4 << 20;
/// No codec makes a frame longer than this.
pub(crate) const MAX_STORED_FRAME_SIZE: usize = FRAME_SIZE + FRAME_SIZE / 4;
/// The largest file. Every service takes a volume that holds one.
pub(crate) const MAX_FILE_SIZE: u64 = 512 << 30;
/// Enough for some seventy million files.
pub(crate) const MAX_INDEX_SIZE: u64 = 8 << 30;

/// The first 128 bits of a BLAKE3 hash.
pub(crate) type Digest = [u8; 16];

pub(crate) fn digest(bytes: &[u8]) -> Digest {
    let hash = blake3::hash(bytes);
    std::array::from_fn(|index| hash.as_bytes()[index])
}

/// The name of a backup's volume, such as `0001.tar.zst`.
pub(crate) fn name(number: u32, codec: Option<Codec>) -> String {
    match codec {
        Some(codec) => format!("{number:04}.tar.{}", codec.extension()),
        None => format!("{number:04}.tar"),
    }
}

/// The number in a volume's name.
pub(crate) fn number_of(name: &str) -> Option<u32> {
    name.split_once(".tar")?.0.parse().ok()
}

/// Fails unless a volume may hold `member`, whose path is the one in its archive.
pub(crate) fn check_member(member: &Member) -> Result<()> {
    let is_root = member.path() == b"." && member.kind() == MemberKind::Directory;
    let is_inside = !member.path().is_empty()
        && member.as_path().components().all(|part| matches!(part, Component::Normal(_)));
    let (kind, reason) = match member.kind() {
        _ if !is_root && !is_inside => (ErrorKind::Corrupt, "leads outside the backup".into()),
        MemberKind::File if member.size() > MAX_FILE_SIZE => {
            (ErrorKind::Unsupported, format!("is over the limit of {MAX_FILE_SIZE} bytes"))
        }
        MemberKind::File | MemberKind::Directory | MemberKind::Symlink => return Ok(()),
        _ => (ErrorKind::Unsupported, "is not a file, a directory or a symbolic link".into()),
    };
    Err(Error::new(kind, format!("the member {:?} {reason}", member.as_path())))
}
