//! How long the random and sweeping tests go on.

/// The factor by which a test multiplies its rounds: `PGBASE_EFFORT`, or 1.
///
/// # Panics
/// When the variable is not a positive number.
pub fn effort() -> usize {
    std::env::var("PGBASE_EFFORT").map_or(1, |text| {
        let factor = text.parse().ok().filter(|factor| *factor > 0);
        factor.unwrap_or_else(|| panic!("PGBASE_EFFORT must be a positive number, not {text:?}"))
    })
}
