//! CLIENT, INFO, COMMAND, SLOWLOG, LATENCY, MONITOR and MEMORY, and the tools that rely on them.

mod catalog;
mod clients;
mod figures;
mod logs;
mod tools;

use anyhow::{Context, Result};
use thermocline_tests::client::split;
use thermocline_tests::{Client, Program, Server};

use crate::support::NO_FSYNC;

/// The totals are reset, since the wait for the server may have been answered with `LOADING`.
fn start() -> Result<Server> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    server.client()?.run_ok("CONFIG RESETSTAT")?;
    Ok(server)
}

/// Sends commands as one pipeline, and leaves their replies unread.
fn send(client: &mut Client, lines: &[&str]) -> Result<()> {
    for line in lines {
        client.send(&split(line)?);
    }
    client.flush()
}

fn next(client: &mut Client) -> Result<String> {
    Ok(client.read()?.to_string())
}

/// The value of `name` among `name=value` pairs.
fn field<'a>(pairs: &'a str, name: &str) -> Result<&'a str> {
    let mut pairs = pairs.trim_end().split([' ', ',']).filter_map(|pair| pair.split_once('='));
    pairs.find(|pair| pair.0 == name).map(|pair| pair.1).with_context(|| format!("no {name}"))
}
