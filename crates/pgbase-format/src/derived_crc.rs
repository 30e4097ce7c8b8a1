//! CRC-32C arithmetic.
//!
//! Without its initial and final inversions, a CRC is the remainder of the contents as a polynomial over GF(2). So
//! the remainder of a XOR is the XOR of the remainders, and appending a zero byte multiplies by x^8. Polynomials are
//! held as the CRC holds them, with the constant term in the top bit.

const POLYNOMIAL: u32 = 0x82F6_3B78;
const ONE: u32 = 1 << 31;
const X: u32 = ONE >> 1;
/// What [`times_x`] turns into [`ONE`].
const X_INVERSE: u32 = (ONE ^ POLYNOMIAL) << 1 | 1;

/// Entry `n` appends 2^n zero bytes.
static APPEND: [u32; 64] = byte_powers(X);
/// Entry `n` takes 2^n zero bytes off the end.
static REMOVE: [u32; 64] = byte_powers(X_INVERSE);

/// The CRC-32C of a file that is being edited, worked out from the edits alone.
///
/// If the bytes given as old are not those that the first CRC covered, the result matches the edited file only by
/// the chance of any CRC collision. So damage is carried forward, never hidden.
///
/// ```
/// use pgbase_format::DerivedCrc;
///
/// let mut crc = DerivedCrc::new(0xE306_9283, 9); // of "123456789"
/// crc.toggle(1, b"23456789");
/// crc.toggle(1, b"8\n");
/// crc.resize(3);
/// assert_eq!(crc.value(), 0xE27B_4E99); // of "18\n"
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DerivedCrc {
    remainder: u32,
    length: u64,
}

impl DerivedCrc {
    /// Starts from a file of `length` bytes whose CRC-32C is `crc`. The default is an empty file.
    pub fn new(crc: u32, length: u64) -> Self {
        Self { remainder: crc ^ crc_of_zeros(length), length }
    }

    /// XORs `bytes` into the file at `offset`, first growing it with zeros if they end past it.
    ///
    /// Toggling what the file holds turns it into zeros, and toggling over zeros writes. To replace bytes, toggle the
    /// old and the new ones, in either order.
    pub fn toggle(&mut self, offset: u64, bytes: &[u8]) {
        let end = offset.saturating_add(bytes.len() as u64);
        self.resize(self.length.max(end));
        let piece = Self::new(crc_fast::crc32_iscsi(bytes), bytes.len() as u64);
        self.remainder ^= shift(piece.remainder, self.length - end, &APPEND);
    }

    /// Grows the file with zeros, or cuts it. What is cut off must have been [toggled](Self::toggle) to zeros.
    pub fn resize(&mut self, length: u64) {
        let table = if length >= self.length { &APPEND } else { &REMOVE };
        self.remainder = shift(self.remainder, length.abs_diff(self.length), table);
        self.length = length;
    }

    /// The CRC-32C of the file as it now is.
    pub fn value(&self) -> u32 {
        self.remainder ^ crc_of_zeros(self.length)
    }
}

fn crc_of_zeros(length: u64) -> u32 {
    !shift(!0, length, &APPEND)
}

fn shift(mut value: u32, mut bytes: u64, powers: &[u32; 64]) -> u32 {
    while bytes != 0 {
        value = multiply(value, powers[bytes.trailing_zeros() as usize]);
        bytes &= bytes - 1;
    }
    value
}

const fn times_x(value: u32) -> u32 {
    (value >> 1) ^ (POLYNOMIAL * (value & 1))
}

const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= right * (left >> 31);
        left <<= 1;
        right = times_x(right);
    }
    product
}

/// `base` to the powers 8, 16, 32 and so on.
const fn byte_powers(base: u32) -> [u32; 64] {
    let square = multiply(base, base);
    let fourth = multiply(square, square);
    let mut powers = [multiply(fourth, fourth); 64];
    let mut index = 1;
    while index < powers.len() {
        powers[index] = multiply(powers[index - 1], powers[index - 1]);
        index += 1;
    }
    powers
}
