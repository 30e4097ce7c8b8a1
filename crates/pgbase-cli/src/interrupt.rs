//! Turns Ctrl-C and its kin into a cancellation, so that a run cleans up after itself.

use std::sync::OnceLock;

use pgbase::{CancelToken, Error, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

static FIRST_SIGNAL: OnceLock<i32> = OnceLock::new();

/// A token that the first signal cancels. A second one ends the process at once, unless it is a
/// hang-up: a terminal that closes may send several.
pub fn cancel_on_signal() -> Result<CancelToken> {
    let failed = |cause| Error::io("watch for signals", cause);
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ]).map_err(failed)?;
    // That is how `nohup` keeps a program running.
    if !is_ignored(SIGHUP) {
        signals.add_signal(SIGHUP).map_err(failed)?;
    }
    let cancel = CancelToken::new();
    let token = cancel.clone();
    let watch = move || {
        // The signal for the file size limit is only caught, so that the write fails and says why.
        for signal in signals.forever().filter(|signal| *signal != SIGXFSZ) {
            if token.is_cancelled() && signal != SIGHUP {
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
            FIRST_SIGNAL.get_or_init(|| signal);
            token.cancel();
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(watch).map_err(failed)?;
    Ok(cancel)
}

#[allow(unsafe_code, reason = "no safe interface tells a signal's disposition")]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Ends the process by the signal that cancelled it, if one did. That is how the stock tools end,
/// and only then does a shell stop the script around it.
pub fn die_of_signal() {
    if let Some(signal) = FIRST_SIGNAL.get() {
        let _ = signal_hook::low_level::emulate_default_handler(*signal);
    }
}
