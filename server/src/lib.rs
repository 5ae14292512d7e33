//! Thermocline's server: connections, commands and settings. It knows no byte layout on disk.

#![deny(unsafe_code)]

mod acl;
mod applier;
mod blocking;
mod channels;
mod client;
mod client_memory;
pub mod command;
mod connection;
mod disk;
mod endpoints;
mod executor;
mod families;
mod files;
mod governor;
mod http;
mod introspection;
mod key_map;
mod late;
mod limits;
mod links;
#[expect(unsafe_code, reason = "looks up the socket's group with `getgrnam`")]
mod listener;
#[expect(unsafe_code, reason = "reads a thread's disk reads with `getrusage`")]
mod loader;
mod loading;
mod logging;
mod mailbox;
#[expect(unsafe_code, reason = "controls jemalloc, and releases pages with `madvise`")]
mod memory;
mod notifications;
mod output;
mod pause;
mod propagation;
mod scripting;
mod server;
#[expect(unsafe_code, reason = "daemonizes with `fork`")]
mod service;
pub mod settings;
mod shutdown;
mod spool;
#[expect(unsafe_code, reason = "releases code pages, and leaves with `_exit`")]
mod startup;
mod tls;
pub mod tools;
mod tracking;
mod watches;

pub use startup::serve;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The Redis whose commands are served, for clients that check.
const REDIS_VERSION: &str = "7.4.0";
