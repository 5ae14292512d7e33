//! Thermocline's server: connections, commands and settings. It knows no byte layout on disk.
//!
//! The modules are layers: each imports only those that are declared after it.
//! The one exception is that `state` imports `scripting`, since the `Server` owns the script engines.
//! `tests/suite/layers.rs` checks this.

// Start-up, background tasks, the HTTP port and the command-line tools.
mod app;
// Listening, and each connection's reads and writes.
mod net;
// Admitting a client's requests and running them.
mod executor;
// The commands: a declaration and a handler each.
mod commands;
// The tasks of a cluster's node: following etcd, failing over and moving slots.
mod cluster;
// Serving replicas, and following a primary.
mod replication;
// The continuous copy in a folder or on S3, and restoring from it.
mod archive;
// Reading and writing Redis's RDB and append-only files.
mod dump_files;
// Running a stream of commands from a primary or a file.
mod applier;
// Lua.
mod scripting;
// The shared `Server`, each `Client`, and what a command's declaration says.
mod state;
// Reply buffers, TLS and etcd.
mod io;
// The configuration.
pub mod settings;
// The allocator and the operating system.
mod sys;

pub use app::serve;
pub use app::tools;
pub use commands::GROUPS;
pub use state::cluster::{map as cluster_map, registry as cluster_registry};
pub use state::command;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The Redis whose commands are served, for clients that check.
const REDIS_VERSION: &str = "8.8.0";
