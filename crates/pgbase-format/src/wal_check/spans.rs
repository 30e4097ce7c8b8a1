//! What is remembered of one timeline's files: the stretches of sound records, and what ended each.

use super::WalFault;

const MAX_SPANS: usize = 256;

/// A chain of sound records, all written on one timeline. It is empty where a fault came before any record.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    /// Where the record before the first one ends, which can be ahead of a page header.
    pub(super) start: u64,
    pub(super) end: u64,
    /// The timeline that wrote the records, which for the start of a file can be older than the one in its name.
    pub(super) timeline: u32,
    /// The timeline that was left, if the first record begins a new one.
    pub(super) forked_from: Option<u32>,
    /// `None` if the span is still growing, or goes on in the next one.
    pub(super) fault: Option<WalFault>,
}

impl Span {
    pub(super) fn empty(at: u64, timeline: u32) -> Self {
        Self { start: at, end: at, timeline, forked_from: None, fault: None }
    }
}

/// Finished spans, in ascending order.
#[derive(Debug, Default)]
pub(super) struct Spans {
    pub(super) list: Vec<Span>,
    pub(super) forgot_some: bool,
}

impl Spans {
    pub(super) fn push(&mut self, span: Span) {
        // Forgetting a span can only fail a range, never pass one, and the shortest is the least likely to be needed.
        if self.list.len() == MAX_SPANS
            && let Some(shortest) = (0..MAX_SPANS)
                .rev()
                .min_by_key(|&index| self.list[index].end - self.list[index].start)
        {
            self.list.remove(shortest);
            self.forgot_some = true;
        }
        self.list.push(span);
    }
}
