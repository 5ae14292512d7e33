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
#[expect(unsafe_code, reason = "reads a thread's disk reads with `getrusage`")]
pub mod loader;
pub mod loading;
pub mod mailbox;
pub mod pause;
pub mod replication;
pub mod server;
pub mod shutdown;
