//! Asking for a password, once for all the connections of a run.

use std::sync::{Mutex, OnceLock};

use pgbase_core::{CancelToken, Result};

use crate::lock;

/// When [`Config::password_prompt`](super::Config::password_prompt) asks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum PromptWhen {
    /// When a server wants a password and none is found elsewhere.
    IfNeeded,
    /// Before the first connection, as `-W` does. The answer outranks every other password.
    Always,
}

type Ask = Box<dyn Fn(&CancelToken) -> Result<Vec<u8>> + Send + Sync>;

pub(crate) struct Prompter {
    pub when: PromptWhen,
    /// Locked while asking, so that two threads do not both ask.
    ask: Mutex<Ask>,
    answer: OnceLock<Vec<u8>>,
}

impl Prompter {
    pub(super) fn new(when: PromptWhen, ask: Ask) -> Self {
        Self { when, ask: Mutex::new(ask), answer: OnceLock::new() }
    }

    /// Asks, unless that has been done.
    pub fn ask(&self, cancel: &CancelToken) -> Result<()> {
        let ask = lock(&self.ask);
        if self.answer.get().is_none() {
            let answer = ask(cancel)?;
            self.answer.get_or_init(|| answer);
        }
        Ok(())
    }

    pub fn answer(&self) -> Option<&[u8]> {
        self.answer.get().map(Vec::as_slice).filter(|answer| !answer.is_empty())
    }
}
