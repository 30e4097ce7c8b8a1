//! Decides whether a failed connection is made again, and after what pause.

use std::time::{Duration, Instant};

use pgbase_core::Error;

use crate::ClientError;

/// A connection that works for this long has ended an outage, even if no WAL came over it.
const RECOVERED_AFTER: Duration = Duration::from_secs(5);
/// A backup's limit for an outage when there is no stall timeout. It outlasts the default
/// `wal_sender_timeout`, for which a server may keep a slot for a connection that is gone.
const DEFAULT_OUTAGE_LIMIT: Duration = Duration::from_secs(90);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Backoff {
    Never,
    /// Retries transient errors at a steady, short pace, since the server may be removing WAL
    /// meanwhile. Gives up when one outage has lasted this long.
    Within(Duration),
    /// Retries for ever, with pauses that grow.
    Forever,
}

impl Backoff {
    pub fn for_backup(stall_timeout: Option<Duration>) -> Self {
        Self::Within(stall_timeout.map_or(DEFAULT_OUTAGE_LIMIT, |it| it.saturating_add(it / 2)))
    }

    fn pause(self, earlier_retries: u32) -> Duration {
        if self != Self::Forever {
            return Duration::from_millis(250);
        }
        let factor = 2_u32.saturating_pow(earlier_retries);
        (Duration::from_millis(100) * factor).min(Duration::from_secs(5))
    }
}

/// The decision to connect again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Retry {
    pub pause: Duration,
    pub is_first_of_outage: bool,
}

/// The failures of one run so far.
pub(crate) struct Retries {
    backoff: Backoff,
    /// When the present outage's first retry was due, and how many retries there have been.
    outage: Option<(Instant, u32)>,
    /// Whether no WAL has arrived and nothing was retried yet.
    is_starting: bool,
}

impl Retries {
    pub fn new(backoff: Backoff) -> Self {
        Self { backoff, outage: None, is_starting: true }
    }

    /// Notes what a connection achieved before it failed.
    pub(super) fn note_connection(&mut self, brought_wal: bool, worked_for: Duration) {
        self.is_starting &= !brought_wal;
        if brought_wal || worked_for >= RECOVERED_AFTER {
            self.outage = None;
        }
    }

    /// Returns `None` if `error` ends the run.
    pub(super) fn after(&mut self, error: &Error, now: Instant) -> Option<Retry> {
        let error = error.downcast_ref::<ClientError>()?;
        let may_retry = match self.backoff {
            Backoff::Never => false,
            Backoff::Within(limit) => {
                error.is_transient() && self.outage.is_none_or(|(began, _)| now - began <= limit)
            }
            // A refusal at the start means wrong settings. A later one is usually part of a
            // failover, in which a standby lags or does not have the slot yet.
            Backoff::Forever => {
                error.is_transient()
                    || !(self.is_starting || matches!(error, ClientError::Config(_)))
            }
        };
        if !may_retry {
            return None;
        }
        let (_, retries) = self.outage.get_or_insert((now + self.backoff.pause(0), 0));
        let retry =
            Retry { pause: self.backoff.pause(*retries), is_first_of_outage: *retries == 0 };
        *retries = retries.saturating_add(1);
        self.is_starting = false;
        Some(retry)
    }
}
