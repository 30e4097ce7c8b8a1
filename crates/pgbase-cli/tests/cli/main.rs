//! The `pgbase` binary as a user runs it, against real servers, judged by the stock tools.

mod connections;
mod damage;
mod extract;
mod failures;
mod fixtures;
mod formats;
mod interruptions;
mod limits;
mod options;
mod output;
mod program;
mod standby;
mod targets;
mod versions;
