//! Encryption, judged by the `age` program.

mod damage;
mod judge;
mod keys;
mod storage;
mod store;
mod support;
