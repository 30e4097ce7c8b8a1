//! The checksum of a data page. The `unsafe` here is for the vector instructions of newer CPUs.

#![allow(unsafe_code)]

use crate::Lsn;
use crate::control::is_page_size;
use crate::native::{u16_at, u32_at};

const LANES: usize = 32;
type Row = [u8; 4 * LANES];

const SEEDS: [u32; LANES] = [
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C,
    0xF8D4474F, 0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB,
    0xE58F764B, 0x187636BC, 0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4,
    0x783125BB, 0x6CA8EAA2, 0xE407EAC6, 0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
];
const PRIME: u32 = 16_777_619;
const CHECKSUM_AT: usize = 8;
const UPPER_AT: usize = 14;

/// One block of a relation's file.
#[derive(Clone, Copy, Debug)]
pub struct Page<'a>(&'a [u8]);

impl<'a> Page<'a> {
    /// `None` unless a server can be built with pages of this length.
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        u32::try_from(bytes.len()).is_ok_and(is_page_size).then_some(Self(bytes))
    }

    /// The end of the WAL record that last changed it.
    pub fn lsn(self) -> Lsn {
        Lsn(u64::from(u32_at(self.0, 0)) << 32 | u64::from(u32_at(self.0, 4)))
    }

    /// Whether it was never initialised, and so has no checksum.
    pub fn is_new(self) -> bool {
        u16_at(self.0, UPPER_AT) == 0
    }

    /// The checksum that it carries.
    pub fn stored_checksum(self) -> u16 {
        u16_at(self.0, CHECKSUM_AT)
    }

    /// The checksum that it should carry as `block`, counted from the start of the relation's fork.
    /// Uses the widest suitable vector instructions that this CPU has.
    pub fn checksum(self, block: u32) -> u16 {
        ((fold(self.0.as_chunks().0) ^ block) % 65_535 + 1) as u16
    }

    /// Whether a backup that starts at `start` may keep it: it is new, or has changed since and will
    /// be restored from WAL, or matches its checksum.
    pub fn is_sound(self, block: u32, start: Lsn) -> bool {
        self.is_new() || self.lsn() >= start || self.stored_checksum() == self.checksum(block)
    }
}

/// Each row waits for the multiplication before it, so registers wider than AVX2's gain nothing.
fn fold(rows: &[Row]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2.
        return unsafe { fold_avx2(rows) };
    } else if is_x86_feature_detected!("sse4.1") {
        // SAFETY: the CPU has SSE4.1.
        return unsafe { fold_sse41(rows) };
    }
    fold_portably(rows)
}

/// Spelled out, since the compiler vectorises [`fold_portably`] under some build settings only.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn fold_avx2(rows: &[Row]) -> u32 {
    use std::arch::x86_64::{
        __m256i, _mm256_mullo_epi32, _mm256_set1_epi32, _mm256_srli_epi32, _mm256_xor_si256,
    };
    use std::mem::transmute;

    let prime = _mm256_set1_epi32(PRIME.cast_signed());
    let step = |lanes, words| {
        let mixed = _mm256_xor_si256(lanes, words);
        _mm256_xor_si256(_mm256_mullo_epi32(mixed, prime), _mm256_srli_epi32::<17>(mixed))
    };
    let mix = |[a, b, c, d]: [__m256i; 4], row: &Row| {
        // SAFETY: both types are 128 bytes, and any bits are valid in either.
        let [e, f, g, h] = unsafe { transmute::<Row, [__m256i; 4]>(*row) };
        [step(a, e), step(b, f), step(c, g), step(d, h)]
    };
    // SAFETY: as above.
    let mut lanes = unsafe { transmute::<[u32; LANES], [__m256i; 4]>(SEEDS) };
    lanes = mix(lanes, &without_checksum(rows[0]));
    for row in &rows[1..] {
        lanes = mix(lanes, row);
    }
    lanes = mix(mix(lanes, &[0; _]), &[0; _]);
    // SAFETY: as above.
    let lanes = unsafe { transmute::<[__m256i; 4], [u32; LANES]>(lanes) };
    lanes.iter().fold(0, |all, lane| all ^ lane)
}

#[inline(always)]
fn without_checksum(mut first: Row) -> Row {
    first[CHECKSUM_AT..CHECKSUM_AT + 2].fill(0);
    first
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.1")]
fn fold_sse41(rows: &[Row]) -> u32 {
    fold_portably(rows)
}

/// Inlined, so that the compiler vectorises it anew for each caller's instruction set.
#[inline(always)]
fn fold_portably(rows: &[Row]) -> u32 {
    let mut lanes = SEEDS;
    mix(&mut lanes, &without_checksum(rows[0]));
    for row in &rows[1..] {
        mix(&mut lanes, row);
    }
    mix(&mut lanes, &[0; _]);
    mix(&mut lanes, &[0; _]);
    lanes.iter().fold(0, |all, lane| all ^ lane)
}

#[inline(always)]
fn mix(lanes: &mut [u32; LANES], row: &Row) {
    for (index, lane) in lanes.iter_mut().enumerate() {
        let mixed = *lane ^ u32_at(row, 4 * index);
        *lane = mixed.wrapping_mul(PRIME) ^ (mixed >> 17);
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_agrees() {
        let bytes = pgbase_testkit::noise(5, 8193);
        let rows = bytes[1..].as_chunks().0;
        assert_eq!(fold(rows), fold_portably(rows));
        if is_x86_feature_detected!("sse4.1") {
            // SAFETY: the CPU has SSE4.1.
            assert_eq!(unsafe { fold_sse41(rows) }, fold_portably(rows));
        } else {
            pgbase_testkit::skip_unsupported("this CPU has no SSE4.1");
        }
        if !is_x86_feature_detected!("avx2") {
            pgbase_testkit::skip_unsupported("this CPU has no AVX2");
        }
    }
}
