//! The copy into a ring buffer, which is most of this crate's CPU time.

use std::arch::x86_64::{
    __m128i, _MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
};

const CACHE_LINE: usize = 64;
/// Below this, the fence costs more than streaming saves.
const MIN_STREAMED: usize = 16 << 10;

/// Copies `from` into `to`, of the same length, which the device has just read and so is in none of
/// this core's caches. With `direct`, the device is its next reader too.
pub(crate) fn copy_to_cold(to: &mut [u8], from: &[u8], direct: bool) {
    // Only AMD has SSE4a.
    if direct && to.len() >= MIN_STREAMED && is_x86_feature_detected!("sse4a") {
        stream(to, from);
    } else {
        copy_fetching_ahead(to, from);
    }
}

/// Takes a third less time than `memcpy` on Skylake.
fn copy_fetching_ahead(to: &mut [u8], from: &[u8]) {
    const AHEAD: usize = 2048;

    let (lines, rest) = to.as_chunks_mut::<CACHE_LINE>();
    let (source_lines, source_rest) = from.as_chunks();
    for (line, source) in lines.iter_mut().zip(source_lines) {
        // SAFETY: every x86-64 CPU has SSE, and a prefetch neither reads nor faults, at any address.
        unsafe { _mm_prefetch(line.as_ptr().wrapping_add(AHEAD).cast(), _MM_HINT_T0) };
        *line = *source;
    }
    rest.copy_from_slice(source_rest);
}

/// Stores past the caches. An ordinary store first fetches the old contents, which on a virtual
/// EPYC makes the copy up to five times slower.
fn stream(to: &mut [u8], from: &[u8]) {
    let unaligned = to.as_ptr().align_offset(CACHE_LINE).min(to.len());
    let ((head, to), (source_head, from)) = (to.split_at_mut(unaligned), from.split_at(unaligned));
    let (lines, rest) = to.as_chunks_mut::<CACHE_LINE>();
    let (source_lines, source_rest) = from.as_chunks::<CACHE_LINE>();
    head.copy_from_slice(source_head);
    rest.copy_from_slice(source_rest);
    for (line, source) in lines.iter_mut().zip(source_lines) {
        let (line, source) =
            (line.as_mut_ptr().cast::<__m128i>(), source.as_ptr().cast::<__m128i>());
        for part in 0..CACHE_LINE / size_of::<__m128i>() {
            // SAFETY: every x86-64 CPU has SSE2. Each part lies within its line, `line` is aligned,
            // and nothing touches it again before the fence.
            unsafe { _mm_stream_si128(line.add(part), _mm_loadu_si128(source.add(part))) };
        }
    }
    // SAFETY: every x86-64 CPU has SSE. Without this, another thread could submit the old contents.
    unsafe { _mm_sfence() };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_copies_are_exact_at_every_alignment() {
        let source: Vec<u8> = (1..=251).cycle().take(5 * CACHE_LINE).collect();
        for copy in [copy_fetching_ahead, stream] {
            for start in 0..CACHE_LINE {
                for len in 0..=3 * CACHE_LINE {
                    let (from, range) = (&source[start / 2..][..len], start..start + len);
                    let [mut got, mut expected] = [[0; 5 * CACHE_LINE]; 2];
                    copy(&mut got[range.clone()], from);
                    expected[range].copy_from_slice(from);
                    assert_eq!(got, expected, "{len} bytes at {start}");
                }
            }
        }
    }
}
