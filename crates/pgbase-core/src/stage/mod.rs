//! The stages that know about PostgreSQL.

mod exclude;
mod inherited;
mod standby;

pub(crate) use exclude::Excluder;
pub use exclude::Exclusion;
pub(crate) use inherited::Inherited;
pub use standby::{StandbyConfig, Upstream};
