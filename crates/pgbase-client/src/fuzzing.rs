//! What the fuzz targets need of private parts. Clippy sees it too, so that it cannot rot.

use pgbase_core::Context;

use crate::config::Settings;
#[cfg(feature = "tls")]
pub use crate::tls::fuzzing::is_trusted;
pub use crate::wal::fuzzing::follow;
use crate::{ClientError, Config, Mode};

/// The completed settings, as a standby of this version would get them.
pub fn conninfo(config: &Config, major: u32) -> Result<Vec<u8>, ClientError> {
    Ok(Settings::resolve(config)?.standby_conninfo(major, None))
}

/// The password for replication from the first host.
pub fn password(config: &Config) -> Option<Vec<u8>> {
    let settings = Settings::resolve(config).ok()?;
    Some(
        settings
            .password(
                &settings.endpoints[0],
                settings.database(Mode::Replication),
                &Context::new(),
            )?
            .bytes,
    )
}
