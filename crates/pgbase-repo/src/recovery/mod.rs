//! Point-in-time recovery: what can be reached, how, and the settings that make a server do it.

mod command;
pub(crate) mod inventory;
mod marks;
mod options;
mod plan;
mod planner;
mod ranges;
pub(crate) mod route;
mod settings;
mod tablespace;
mod time;
mod unarchived;

pub use command::ShellCommand;
pub use options::{Recovery, RecoveryTarget, TargetAction};
pub use plan::RecoveryPlan;
pub use ranges::RecoverableRange;
pub use settings::PreparedRecovery;
pub use tablespace::OccupiedTablespace;
pub use time::{format_time, parse_duration, parse_time};
