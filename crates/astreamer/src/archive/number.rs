//! The numeric fields of a header: octal text, or base-256 when the first bit is set.
//!
//! `tar::Header`'s accessors drop the high bytes and the sign of a base-256 number, and read a
//! mode as octal only.

/// Returns `None` if the field is malformed or does not fit `T`. A blank field is zero.
pub(super) fn read<T: TryFrom<i128>>(field: &[u8]) -> Option<T> {
    let (&first, rest) = field.split_first()?;
    let value = if first & 0x80 != 0 {
        // Two's complement, with the sign in the bit after the marker.
        let high = i128::from((first << 1).cast_signed() >> 1);
        rest.iter().fold(high, |value, &byte| value << 8 | i128::from(byte))
    } else {
        field.split(|&byte| byte == 0).next()?.trim_ascii().iter().try_fold(0, |value, digit| {
            matches!(digit, b'0'..=b'7').then(|| value << 3 | i128::from(digit - b'0'))
        })?
    };
    value.try_into().ok()
}

/// Writes octal where that fits and base-256 otherwise. Writes zero and returns false if neither does.
pub(super) fn write(field: &mut [u8], value: impl Into<i128>) -> bool {
    let value = value.into();
    let digits = field.len() - 1;
    if (0..1 << (3 * digits)).contains(&value) {
        for (place, digit) in field[..digits].iter_mut().rev().enumerate() {
            *digit = b'0' + (value >> (3 * place) & 7) as u8;
        }
        field[digits] = 0;
    } else if (-1 << (8 * digits)..1 << (8 * digits)).contains(&value) {
        // The first byte holds no digits, since PostgreSQL knows the form only by a plain 0x80.
        field.copy_from_slice(&value.to_be_bytes()[size_of::<i128>() - field.len()..]);
        field[0] |= 0x80;
    } else {
        write(field, 0);
        return false;
    }
    true
}
