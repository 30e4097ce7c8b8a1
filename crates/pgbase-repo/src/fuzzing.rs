//! Entries for the fuzz targets.

use astreamer::{Codec, Member};
use pgbase_core::{Archive, CancelToken};
use pgbase_restore::Piece;

use crate::StoredObject;
use crate::stored::index::Index;
use crate::stored::rebuild;
use crate::stored::volumes::piece_of;

fn volume(size: u64) -> StoredObject {
    StoredObject { name: "0001.tar".into(), size, archive: Some(Archive::Base), blake3: None }
}

/// The members and pieces in the index of one volume of `size` bytes, if it is accepted.
///
/// # Panics
///
/// If an index that was accepted cannot answer a lookup.
pub fn read_index(index: &[u8], size: u64) -> Option<Vec<(Member, Vec<Piece>)>> {
    let (mut members, cancel) = (Vec::new(), CancelToken::new());
    let index = Index::read(index, &[volume(size)], &cancel).ok()?;
    let mut visit = |_, member, number| {
        let pieces = index.pieces(number)?;
        for (count, piece) in pieces.iter().enumerate() {
            index.digest(number, count)?;
            index.frame(piece.position)?;
        }
        members.push((member, pieces.into_iter().map(piece_of).collect()));
        Ok(())
    };
    index.members(&mut visit, &cancel).expect("the index was accepted");
    Some(members)
}

/// The index of a backup that has this one volume, if it is accepted.
pub fn rebuild_index(bytes: &[u8], codec: Option<Codec>) -> Option<Vec<u8>> {
    rebuild::scan(bytes, &volume(bytes.len() as u64), codec, &CancelToken::new()).ok()
}
