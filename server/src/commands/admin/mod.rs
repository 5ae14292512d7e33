//! Commands about the server as a whole.

pub mod acl;
pub mod backup;
pub mod cluster;
pub mod command;
pub mod config;
pub mod info;
pub mod latency;
pub mod memory;
pub mod replication;
pub mod save;
pub mod server;
pub mod slowlog;
