//! Seeded choices.

/// Makes the same choices for the same seed.
#[derive(Debug)]
pub struct Dice(u64);

impl Dice {
    /// Dice for this seed.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Other dice, whose later choices do not depend on how often these are rolled.
    pub fn fork(&mut self) -> Self {
        Self(!self.roll())
    }

    /// A number from 0 up to, but not including, `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        (self.roll() % limit as u64) as usize
    }

    /// True in about `percent` rolls of a hundred.
    pub fn chance(&mut self, percent: usize) -> bool {
        self.below(100) < percent
    }

    /// One of `choices`, which must not be empty.
    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }

    fn roll(&mut self) -> u64 {
        self.0 = u64::from_le_bytes(crate::noise(self.0, 8).try_into().expect("eight bytes"));
        self.0
    }
}
