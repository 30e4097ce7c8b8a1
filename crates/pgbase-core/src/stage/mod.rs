//! The stages that know about PostgreSQL.

mod configurer;
mod exclude;
mod inherited;
mod recovery;
mod standby;

pub(crate) use exclude::Excluder;
pub use exclude::Exclusion;
pub(crate) use inherited::Inherited;
pub use recovery::RecoveryConfig;
pub use standby::{StandbyConfig, Upstream};
