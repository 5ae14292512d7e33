//! Buffers for replies, their overflow on disk, and TLS.

pub mod output;
pub mod spool;
pub mod tls;
