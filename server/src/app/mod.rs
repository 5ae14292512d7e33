//! The program: start-up, the background tasks, the HTTP port and the command-line tools.

pub mod http;
#[expect(unsafe_code, reason = "daemonizes with `fork`")]
pub mod service;
#[expect(unsafe_code, reason = "releases code pages, and leaves with `_exit`")]
pub mod startup;
pub mod tools;
