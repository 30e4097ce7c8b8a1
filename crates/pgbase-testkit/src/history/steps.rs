//! The record of what a history has done.

use std::sync::{Arc, Mutex, PoisonError};

/// The steps so far. They are printed, in one piece, if a panic drops the last clone.
#[derive(Clone, Debug, Default)]
pub struct Steps(Arc<Lines>);

#[derive(Debug, Default)]
struct Lines(Mutex<Vec<String>>);

impl Steps {
    /// Adds a step.
    pub fn note(&self, step: impl Into<String>) {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner).push(step.into());
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let lines = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
            eprintln!("--- the steps ---\n{}\n--- end of the steps ---", lines.join("\n"));
        }
    }
}
