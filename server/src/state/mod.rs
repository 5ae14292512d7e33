//! What the server's tasks share. [`server::Server`] owns all of it.

// Users and their permissions.
pub mod acl;
// Whether a command may run now.
pub mod admission;
// How far the archive has got.
pub mod archive;
// What is kept for each connection.
pub mod clients;
// A cluster's map, and this node's place in it.
pub mod cluster;
// What a command's declaration says, and what its handler is given.
pub mod command;
// What follows a commit: blocked clients, watches, messages and invalidations.
pub mod events;
// Guessing which rows a request will use.
pub mod guess;
mod late;
// The limits on memory, disk space and idle time.
pub mod limits;
// The threads that read rows from the cold tier.
pub mod loader;
// How far start-up has got.
pub mod loading;
// The replicas and the primary.
pub mod replication;
// Whether an RDB is being saved.
pub mod saves;
pub mod server;
// A request to shut down.
pub mod shutdown;
// Counters, latencies, the slow log and monitors.
pub mod stats;
