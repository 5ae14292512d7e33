//! Accepting connections, and moving their bytes.

pub mod connection;
pub mod listener;
