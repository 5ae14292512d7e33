//! Bytes on the wire and on disk. This crate knows nothing of storage or sockets.

#![forbid(unsafe_code)]

pub mod aof;
mod compat;
pub mod json;
pub mod rdb;
pub mod reply;
pub mod request;
pub mod schema;
pub mod words;

pub use compat::{bits, bloom, geohash, glob, hyperloglog, number, slot};
