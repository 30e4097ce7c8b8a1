//! Connections that are cut, stalled or damaged, and servers that go away: a run either fails and
//! leaves no backup, or succeeds and restores.

mod fixtures;
mod hazards;
mod judge;
mod positions;
mod receiving;
mod server_events;
mod silence;
mod sweeps;
