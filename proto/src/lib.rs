//! Bytes on the wire and on disk. This crate knows nothing of storage or sockets.

#![forbid(unsafe_code)]

pub mod aof;
pub mod geohash;
pub mod glob;
pub mod hyperloglog;
pub mod number;
pub mod rdb;
pub mod reply;
pub mod request;
pub mod schema;
pub mod slot;
pub mod words;
