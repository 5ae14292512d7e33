//! `thermocline ping`: a health check for a container, which has no `redis-cli`.

use anyhow::Result;

use super::remote::{Remote, connection_help};
use super::{Job, Tool};
use crate::replication::peer::Reply;

pub(super) const TOOL: Tool =
    Tool { name: "ping", usage: USAGE, flags: &["--user NAME", "--tls"], run };

const USAGE: &str = concat!(
    "\
Usage: thermocline ping HOST:PORT

Exits with 0 if the server is ready for clients, and with 1 while it is loading,
busy or away. It needs no password.

",
    connection_help!()
);

fn run(job: Job) -> Result<()> {
    match Remote::connect(&job)?.call(&["PING"])? {
        // A server that is loading says so even to a client that has not logged in.
        Reply::Error(error) if error.starts_with("NOAUTH") => {}
        reply => drop(reply.text()?),
    }
    println!("ready");
    Ok(())
}
