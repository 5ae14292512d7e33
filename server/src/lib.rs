//! Thermocline's server: connections, commands and settings. It knows no byte layout on disk.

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
mod listener;
mod loader;
mod loading;
mod logging;
mod mailbox;
mod memory;
mod notifications;
mod output;
mod pause;
mod propagation;
mod scripting;
mod server;
mod service;
pub mod settings;
mod shutdown;
mod spool;
mod startup;
mod tls;
pub mod tools;
mod tracking;
mod watches;

pub use startup::serve;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The Redis whose commands are served, for clients that check.
const REDIS_VERSION: &str = "7.4.0";
