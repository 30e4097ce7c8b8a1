//! The stages that know about PostgreSQL.

mod exclude;
mod standby;

pub(crate) use exclude::Excluder;
pub use exclude::Exclusion;
pub use standby::{StandbyConfig, Upstream};
