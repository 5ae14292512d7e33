//! A harness that drives Thermocline and its peers from outside, as processes on loopback ports.

pub mod client;
pub mod cluster;
pub mod greedy;
pub mod identity;
pub mod peers;
#[expect(unsafe_code, reason = "ties a child to this process with `pre_exec`")]
pub mod process;
pub mod reply;
pub mod server;

pub use client::Client;
pub use reply::Reply;
pub use server::{Program, Server};
