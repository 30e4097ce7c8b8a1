//! The `pgbase` binary as a user runs it, against real servers, judged by the stock tools.

mod combine;
mod connections;
mod damage;
mod drop_in;
mod exclude;
mod extract;
mod failures;
mod fixtures;
mod formats;
mod histories;
mod incremental;
mod interruptions;
mod layouts;
mod limits;
mod options;
mod output;
mod program;
mod prompt;
mod receivewal;
mod recovery_conf;
mod reporting;
mod standby;
mod streaming;
mod targets;
mod verify;
mod versions;
