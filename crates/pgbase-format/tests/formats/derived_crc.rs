//! Derived CRCs against plain recomputation.

use crc_fast::{CrcAlgorithm, checksum_combine, crc32_iscsi};
use pgbase_format::DerivedCrc;
use pgbase_testkit::{effort, noise};

#[test]
fn random_edits_give_the_crc_of_the_edited_file() {
    for seed in 0..300 * effort() as u64 {
        let rolls = noise(seed, 400);
        let mut rolls = rolls.as_chunks().0.iter().map(|roll| u32::from_le_bytes(*roll) as usize);
        let mut below = |limit: usize| rolls.next().unwrap() % limit;
        let most = 2 << (seed % 18);
        let mut file = noise(seed + 1000, below(most));
        let mut crc = DerivedCrc::new(crc32_iscsi(&file), file.len() as u64);
        for step in 0..20 {
            let offset = below(most);
            if below(3) == 0 {
                crc.toggle(offset as u64, file.get(offset..).unwrap_or_default());
                crc.resize(offset as u64);
                file.resize(offset, 0);
            } else {
                let new = noise(seed * 20 + step, below(most / 2 + 1));
                file.resize(file.len().max(offset + new.len()), 0);
                let old = &mut file[offset..][..new.len()];
                crc.toggle(offset as u64, &new);
                crc.toggle(offset as u64, old);
                old.copy_from_slice(&new);
            }
            assert_eq!(crc.value(), crc32_iscsi(&file), "seed {seed}, step {step}");
        }
    }
}

#[test]
fn lengths_far_beyond_memory_agree_with_concatenation() {
    let (head, head_crc) = (b"the front", crc32_iscsi(b"the front"));
    for tail in [1 << 30, (5 << 32) + 12_345, 1 << 60] {
        let zeros_then_tail = checksum_combine(
            CrcAlgorithm::Crc32Iscsi,
            crc32_iscsi(&[0; 9]).into(),
            0x1234_5678,
            tail,
        );
        let mut crc = DerivedCrc::new(zeros_then_tail as u32, tail + 9);
        crc.toggle(0, head);
        let whole = checksum_combine(CrcAlgorithm::Crc32Iscsi, head_crc.into(), 0x1234_5678, tail);
        assert_eq!(u64::from(crc.value()), whole);

        let mut crc = DerivedCrc::new(head_crc, 9);
        crc.resize(tail);
        crc.resize(9);
        assert_eq!(crc.value(), head_crc);
    }
}

#[test]
fn a_damaged_old_byte_is_carried_into_the_result() {
    let (old, new) = (noise(1, 64), noise(2, 64));
    for damaged in 0..old.len() {
        let mut read = old.clone();
        read[damaged] ^= 0x10;
        let mut crc = DerivedCrc::new(crc32_iscsi(&old), 64);
        crc.toggle(0, &read);
        crc.resize(32);
        crc.toggle(0, &new[..32]);
        assert_ne!(crc.value(), crc32_iscsi(&new[..32]));
    }
}
