//! The greedy clients of the harness, on the smallest server.

use anyhow::{Context, Result};
use thermocline_tests::greedy::{ACTS, Scene};
use thermocline_tests::{Program, Server};

use crate::support::{NO_FSYNC, expect};

#[test]
fn greedy_clients_are_served_held_back_or_refused() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("maxmemory", "64mb"), NO_FSYNC[0]])?;
    let mut bystander = server.client()?;
    for (number, (name, act)) in ACTS.iter().enumerate() {
        let outcome = act(Scene { port: server.port(), megabytes: 48, connections: 1000 });
        outcome.with_context(|| format!("in {name}. {}", server.log_tail()))?;
        expect(&mut bystander, "INCR acts", &(number + 1).to_string())?;
    }
    Ok(())
}

#[test]
fn one_transaction_may_be_larger_than_the_clients_share_of_memory() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("maxmemory", "64mb"), NO_FSYNC[0]])?;
    let (mut client, value) = (server.client()?, "v".repeat(20_000));
    client.run_ok("MULTI")?;
    client.pipeline((0..1500).map(|key| ["SET", &key.to_string(), &value].map(String::from)))?;
    assert_eq!(client.run("EXEC")?.items()?.len(), 1500);
    expect(&mut client, "DBSIZE", "1500")
}

#[test]
fn a_pause_holds_large_writes_back_and_disconnects_nobody() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("maxmemory", "64mb"), NO_FSYNC[0]])?;
    let (mut client, value) = (server.client()?, "v".repeat(500_000));
    let mut writers = (0..50).map(|_| server.client()).collect::<Result<Vec<_>>>()?;
    client.run_ok("CLIENT PAUSE 1500 WRITE")?;
    for (key, writer) in writers.iter_mut().enumerate() {
        writer.send(&["SET", &key.to_string(), &value]);
        writer.flush()?;
    }
    for writer in &mut writers {
        assert_eq!(writer.read()?.to_string(), "+OK");
    }
    Ok(())
}
