//! Accepting connections, and moving their bytes.

pub mod connection;
#[expect(unsafe_code, reason = "looks up the socket's group with `getgrnam`")]
pub mod listener;
