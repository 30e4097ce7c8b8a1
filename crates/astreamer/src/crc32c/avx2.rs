//! CRC-32C on the CRC unit and the 256-bit carry-less multiplier at once.
//!
//! Input is cut into lanes of 64 bytes. A lane's first half goes through the CRC instruction, and
//! adding the result to the start of its second half has the same effect on the checksum as that
//! half had. So only second halves are left to fold by multiplication, and no step waits for another.

#![allow(unsafe_code, reason = "instructions that are detected at run time")]

use std::arch::x86_64::{
    __m256i, _mm_crc32_u8, _mm_crc32_u64, _mm256_clmulepi64_epi128, _mm256_loadu_si256,
    _mm256_set_epi64x, _mm256_setzero_si256, _mm256_storeu_si256, _mm256_xor_si256,
};

const POLYNOMIAL: u32 = 0x82f6_3b78;
const HALF: usize = 32;
/// Enough to hide the multiplier's latency.
const LANES: usize = 3;

type Half = [u8; HALF];
type Round = [[Half; 2]; LANES];

/// x to the power `n`, modulo the polynomial, with the highest term in the lowest bit.
const fn power_of_x(n: usize) -> i64 {
    let (mut power, mut exponent) = (1_u32 << 31, 0);
    while exponent < n {
        power = (power >> 1) ^ ((power & 1) * POLYNOMIAL);
        exponent += 1;
    }
    power as i64
}

/// These move a word on by one round. The product of 64 bits and 32, read as 128, has already
/// gained 33 in degree, and the first word of a pair is 64 further from its end.
const FOR_SECOND_WORD: i64 = power_of_x(8 * size_of::<Round>() - 33);
const FOR_FIRST_WORD: i64 = power_of_x(8 * size_of::<Round>() - 33 + 64);

/// Exists only where the CPU has the instructions.
#[derive(Debug, Clone)]
pub(crate) struct Crc(u32);

impl Crc {
    pub fn new() -> Option<Self> {
        let supported = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("vpclmulqdq")
            && is_x86_feature_detected!("sse4.2");
        supported.then_some(Self(!0))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        // SAFETY: `new` has seen every feature that the function enables.
        self.0 = unsafe { advance(self.0, bytes) };
    }

    pub fn finish(self) -> u32 {
        !self.0
    }
}

#[target_feature(enable = "avx2,vpclmulqdq,sse4.2")]
fn advance(mut state: u32, bytes: &[u8]) -> u32 {
    let rounds: &[Round] = bytes.as_chunks().0.as_chunks().0.as_chunks().0;
    if !rounds.is_empty() {
        state = fold(state, rounds);
    }
    serially(state, &bytes[size_of_val(rounds)..])
}

#[target_feature(enable = "avx2,vpclmulqdq,sse4.2")]
fn fold(mut state: u32, rounds: &[Round]) -> u32 {
    let factors =
        _mm256_set_epi64x(FOR_SECOND_WORD, FOR_FIRST_WORD, FOR_SECOND_WORD, FOR_FIRST_WORD);
    let mut sums = [_mm256_setzero_si256(); LANES];
    for round in rounds {
        for (sum, [first, second]) in sums.iter_mut().zip(round) {
            let carried = serially(std::mem::take(&mut state), first);
            let lane = _mm256_xor_si256(load(second), _mm256_set_epi64x(0, 0, 0, carried.into()));
            let first_words = _mm256_clmulepi64_epi128::<0x00>(*sum, factors);
            let second_words = _mm256_clmulepi64_epi128::<0x11>(*sum, factors);
            *sum = _mm256_xor_si256(_mm256_xor_si256(lane, first_words), second_words);
        }
    }
    // One round is left, with the same checksum as all of them.
    let last: Round = sums.map(|sum| [[0; HALF], store(sum)]);
    serially(0, last.as_flattened().as_flattened())
}

#[inline]
#[target_feature(enable = "sse4.2")]
fn serially(state: u32, bytes: &[u8]) -> u32 {
    let (words, rest) = bytes.as_chunks();
    let word = |state, word: &[u8; 8]| _mm_crc32_u64(state, u64::from_le_bytes(*word));
    let state = words.iter().fold(state.into(), word) as u32;
    rest.iter().fold(state, |state, &byte| _mm_crc32_u8(state, byte))
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(half: &Half) -> __m256i {
    // SAFETY: it reads the array's 32 bytes, at any alignment.
    unsafe { _mm256_loadu_si256(half.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn store(vector: __m256i) -> Half {
    let mut half = [0; HALF];
    // SAFETY: it writes the array's 32 bytes, at any alignment.
    unsafe { _mm256_storeu_si256(half.as_mut_ptr().cast(), vector) };
    half
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_split_agrees_with_the_general_code() {
        let Some(fresh) = Crc::new() else {
            pgbase_testkit::skip_unsupported("this CPU has no 256-bit carry-less multiplication");
            return;
        };
        let bytes = pgbase_testkit::noise(1, 1 << 20);
        for length in (0..=5 * size_of::<Round>()).chain([8192, bytes.len()]) {
            let bytes = &bytes[bytes.len() - length..];
            for split in [0, length / 3, length.saturating_sub(1)] {
                let mut crc = fresh.clone();
                crc.update(&bytes[..split]);
                crc.update(&bytes[split..]);
                assert_eq!(crc.finish(), crc_fast::crc32_iscsi(bytes), "{split} of {length}");
            }
        }
    }
}
