//! A repository through its library, against real servers.

mod support;
mod target;
