//! A repository through its library, against real servers.

mod faulty;
mod made_up;
mod outages;
mod recipe;
mod runs;
mod shelf;
mod support;
mod target;
mod verify;
mod volumes;
