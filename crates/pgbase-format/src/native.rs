//! Numbers as a server stores them. The caller has checked that the bytes are long enough.

#[inline]
fn array<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    let mut array = [0; N];
    array.copy_from_slice(&bytes[offset..offset + N]);
    array
}

#[inline]
pub(crate) fn u16_at(bytes: &[u8], offset: usize) -> u16 {
    u16::from_ne_bytes(array(bytes, offset))
}

#[inline]
pub(crate) fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(array(bytes, offset))
}

#[inline]
pub(crate) fn u64_at(bytes: &[u8], offset: usize) -> u64 {
    u64::from_ne_bytes(array(bytes, offset))
}

/// Reads digits and nothing else: no sign, no space.
pub(crate) fn digits(text: &[u8], radix: u32) -> Option<u32> {
    text.first()?;
    text.iter().try_fold(0u32, |sum, &byte| {
        sum.checked_mul(radix)?.checked_add(char::from(byte).to_digit(radix)?)
    })
}
