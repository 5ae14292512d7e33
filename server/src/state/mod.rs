//! What connections share, what each of them keeps, and how a command is declared.

pub mod acl;
pub mod admission;
pub mod client;
pub mod command;
pub mod events;
pub mod guess;
pub mod introspection;
pub mod late;
pub mod limits;
pub mod loader;
pub mod loading;
pub mod mailbox;
pub mod output;
pub mod pause;
pub mod replication;
pub mod saves;
pub mod server;
pub mod shutdown;
