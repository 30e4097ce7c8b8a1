//! The journal of an in-place combine.

use pgbase_restore::fuzzing::rewrite_journal;

const FRONT: &[u8] = b"pgbase in-place combine journal\n\x01\0\0\0";

/// The input is what lies between the version and the CRC.
pub fn run(input: &[u8]) -> bool {
    let mut journal = [FRONT, input].concat();
    let crc = crc_fast::crc32_iscsi(&journal);
    journal.extend(crc.to_le_bytes());
    let Some(written) = rewrite_journal(&journal) else { return false };
    assert_eq!(written, journal);

    let place = crc as usize % journal.len();
    assert_eq!(rewrite_journal(&journal[..place]), None, "a cut goes unnoticed");
    journal[place] ^= 1 << (crc >> 29);
    assert_eq!(rewrite_journal(&journal), None, "a flipped bit goes unnoticed");
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let one = 1_u32.to_le_bytes().to_vec();
    let incremental = vec![7; 44];
    let parts = [one.clone(), incremental, one, string("pg_tblspc/7"), string("/a"), string("{}")];
    vec![vec![0; 16], parts.concat()]
}
