//! Counts of what the histories did.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

#[derive(Default)]
pub struct Tally(Mutex<BTreeMap<&'static str, BTreeMap<String, usize>>>);

impl Tally {
    pub fn count(&self, heading: &'static str, kind: impl ToString) {
        *self.0.lock().unwrap().entry(heading).or_default().entry(kind.to_string()).or_default() +=
            1;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, kinds) in self.0.lock().unwrap().iter() {
            writeln!(f, "{:6} {heading}", kinds.values().sum::<usize>())?;
            for (kind, count) in kinds {
                writeln!(f, "{count:12} {kind}")?;
            }
        }
        Ok(())
    }
}
