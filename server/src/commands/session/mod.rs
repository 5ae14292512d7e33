//! Commands about the client's own connection.

pub mod client;
pub mod connection;
pub mod pubsub;
pub mod tracking;
pub mod transaction;
