//! What the server keeps for each client, and how other tasks reach it.

mod client;
pub mod mailbox;
pub mod output;
pub mod pause;
pub mod profile;

pub use self::client::{Client, Replies, Takeover};
