//! What clients ask about replicas and clusters, answered by a server that stands alone.

use super::prelude::*;
use crate::blocking::{Block, Timeout};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("role", 1, role).fast().no_script()
        .doc("", "Tells that the server is a primary without replicas.", ""),
    Command::control("readonly", 1, no_cluster).fast()
        .doc("", "Fails, as in Redis outside a cluster.", ""),
    Command::control("readwrite", 1, no_cluster).fast()
        .doc("", "Fails, as in Redis outside a cluster.", ""),
];

#[rustfmt::skip]
pub const WAIT_COMMANDS: &[Command] = &[
    Command::control("wait", 3, wait)
        .doc("numreplicas timeout", "Waits for replicas, of which there are none, and returns 0.", ""),
    Command::control("waitaof", 4, waitaof)
        .doc("numlocal numreplicas timeout", "Syncs the connection's writes to disk, whatever appendfsync is.", "One fsync"),
];

fn role(_: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    out.array(3);
    out.bulk("master");
    out.integer(0);
    out.array(0);
    Ok(())
}

fn no_cluster(_: &mut Context<'_, '_>, _: Args<'_>, _: &mut Output) -> Outcome {
    Err("ERR This instance has cluster support disabled".into())
}

fn wait(_: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (replicas, timeout) = (args.integer()?, Timeout::millis(args.bytes()?)?);
    reply_without(replicas > 0, timeout, b":0\r\n", out)
}

fn waitaof(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let wants_local = args.within(0, 1)? == 1;
    let wants_replicas = args.at_least(0, "ERR value is out of range, must be positive")? > 0;
    let timeout = Timeout::millis(args.bytes()?)?;
    // A script would see the answer before the sync.
    let waits = (wants_local || wants_replicas) && !context.client.is_nested();
    context.client.awaits_sync |= waits;
    let is_synced = waits || context.server.store.journal().is_synced(context.txn.observed());
    let reply = if is_synced { b"*2\r\n:1\r\n:0\r\n" } else { b"*2\r\n:0\r\n:0\r\n" };
    reply_without(wants_replicas, timeout, reply, out)
}

/// No replica will come, but a client that asked for one is kept for as long as it said.
fn reply_without(
    wants_replicas: bool,
    timeout: Timeout,
    reply: &'static [u8],
    out: &mut Output,
) -> Outcome {
    if wants_replicas {
        return Block::until(timeout, reply).wait(out);
    }
    out.raw(reply);
    Ok(())
}
