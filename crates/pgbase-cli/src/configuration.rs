//! Notices a restored cluster that lacks its configuration.

use std::path::Path;

use crate::console::warn;

/// Debian and Ubuntu keep the configuration outside the data directory, where no backup sees it.
pub fn warn_if_absent(directory: &Path) {
    if matches!(directory.join("postgresql.conf").try_exists(), Ok(false)) {
        warn(&format!(
            "{directory:?} has no postgresql.conf, since the source keeps its configuration outside \
             its data directory; unless this server does so too, put a postgresql.conf (it may be \
             empty) and a pg_hba.conf there before you start it"
        ));
    }
}
