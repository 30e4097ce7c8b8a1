//! A backup in a repository, as an input.

mod index;
mod objects;
mod rebuild;
