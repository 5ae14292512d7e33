//! Following a primary, serving replicas, and waiting for them.

use std::time::Duration;

use thermocline_proto::number::parse_u64;
use thermocline_storage::ReplicationId;

use crate::commands::prelude::*;
use crate::replication::{failover, role, working_set};
use crate::settings::{Primary, host_name};
use crate::state::clients::Client;
use crate::state::cluster::map::Id;
use crate::state::events::blocking::{Block, Timeout};
use crate::state::replication::{AcceptedPsync, AckWait, Confirmation, Phase, ReplconfOptions};
use crate::state::server::Server;

const REPLICAOF_IN_CLUSTER: Error = Error::fixed("ERR REPLICAOF not allowed in cluster mode.");
const FAILOVER_IN_CLUSTER: Error =
    Error::fixed("ERR FAILOVER not allowed in cluster mode. Use CLUSTER FAILOVER command instead.");

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    // It runs under the lock, since Sentinel sends it within a transaction.
    Command::control("replicaof", 3, replicaof).flags(Flags::ADMIN).served_when_stale().in_cluster(|_| Err(REPLICAOF_IN_CLUSTER))
        .doc("<host port | NO ONE>", "Copies and then follows a primary, or stops following and takes writes.", ""),
    Command::control("slaveof", 3, replicaof).flags(Flags::ADMIN).served_when_stale().in_cluster(|_| Err(REPLICAOF_IN_CLUSTER))
        .doc("<host port | NO ONE>", "The old name of REPLICAOF.", ""),
    Command::control("failover", -1, failover).flags(Flags::ADMIN).served_when_stale().in_cluster(|_| Err(FAILOVER_IN_CLUSTER))
        .doc("[TO host port [FORCE]] [ABORT] [TIMEOUT milliseconds]", "Pauses writes until a replica has them all, and then changes places with it.", ""),
    Command::control("role", 1, role).fast().no_script().always_served()
        .doc("", "Tells whether the server is a primary or a replica, and how far its links are.", ""),
    Command::local("replconf", -1, replconf).flags(Flags::ADMIN).always_served()
        .doc("[option value [option value ...]]", "Describes a replica before its PSYNC.", ""),
    Command::unlocked("psync", -3, psync)
        .doc("replicationid offset [FAILOVER]", "Sends the replication stream from an offset, or else after a full copy.", "O(data) for a copy"),
    Command::unlocked("sync", 1, sync)
        .doc("", "Sends a full copy, and then the replication stream.", "O(data)"),
];

#[rustfmt::skip]
pub const WAIT_COMMANDS: &[Command] = &[
    Command::control("wait", 3, wait).blocking().fans_out("all_shards", "agg_min")
        .doc("numreplicas timeout", "Waits until so many replicas have the connection's writes, and counts those that do.", ""),
    Command::control("waitaof", 4, waitaof).blocking().fans_out("all_shards", "agg_min")
        .doc("numlocal numreplicas timeout", "Syncs the connection's writes to disk, whatever appendfsync is, and waits until so many replicas have too.", "One fsync"),
];

fn replicaof(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if context.server.replication.failover.is_on() {
        return Err("ERR REPLICAOF not allowed while failing over.".into());
    }
    let wanted =
        Primary::parse(args.bytes()?, args.bytes()?).map_err(|why| format!("ERR {why}"))?;
    match (&context.server.settings().replicaof, &wanted) {
        (None, None) => out.ok(),
        (Some(old), Some(new))
            if old.host.eq_ignore_ascii_case(&new.host) && old.port == new.port =>
        {
            out.status("OK Already connected to specified master");
        }
        _ => {
            role::change(context, wanted);
            out.ok();
        }
    }
    Ok(())
}

fn failover(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if args.len() == 1 && args.eat("ABORT") {
        failover::abort(context)?;
    } else {
        failover::begin(context, failover_options(args)?)?;
    }
    out.ok();
    Ok(())
}

fn failover_options(mut args: Args<'_>) -> Outcome<failover::Options<'_>> {
    let mut options = failover::Options::default();
    while let Some(option) = args.keyword() {
        match &*option {
            b"TIMEOUT" if options.timeout.is_none() && !args.is_empty() => {
                let millis = u64::try_from(args.integer()?).ok().filter(|millis| *millis > 0);
                let millis = millis.ok_or("ERR FAILOVER timeout must be greater than 0")?;
                options.timeout = Some(Duration::from_millis(millis));
            }
            b"TO" if options.target.is_none() && args.len() >= 2 => {
                options.target = Some((args.bytes()?, args.integer()?));
            }
            b"FORCE" if !options.is_forced => options.is_forced = true,
            _ => return Err(Error::SYNTAX),
        }
    }
    Ok(options)
}

fn role(
    Context { server, txn, .. }: &mut Context<'_, '_>,
    _: Args<'_>,
    out: &mut Output,
) -> Outcome {
    let offset = txn.history().map_or(0, |history| history.offset);
    if let Some(primary) = &server.settings().replicaof {
        let phase = server.replication.status_of(primary).phase;
        out.array(5);
        out.bulk("slave");
        out.bulk(&primary.host);
        out.integer(primary.port);
        out.bulk(phase.name());
        out.integer(if phase == Phase::Connected { offset as i64 } else { -1 });
        return Ok(());
    }
    let replicas: Vec<_> = server.replication.replicas.online().collect();
    out.array(3);
    out.bulk("master");
    out.integer(offset);
    out.array(replicas.len() as u64);
    for replica in replicas {
        out.array(3);
        out.bulk(replica.host());
        out.bulk_integer(replica.replconf.port);
        out.bulk_integer(replica.progress().applied.unwrap_or(0));
    }
    Ok(())
}

fn replconf(server: &Server, client: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if args.len() % 2 == 1 {
        return Err(Error::SYNTAX);
    }
    let replconf = client.replconf.get_or_insert_default();
    while let Some(option) = args.next() {
        match &*Keyword::of(option) {
            b"LISTENING-PORT" => replconf.port = args.integer()?,
            b"IP-ADDRESS" => {
                let host = host_name(args.bytes()?);
                replconf.host = Some(host.ok_or("ERR REPLCONF ip-address is not a host")?.into());
            }
            b"CAPA" => match &*Keyword::of(args.bytes()?) {
                b"EOF" => replconf.takes_mark = true,
                b"PSYNC2" => replconf.takes_new_id = true,
                b"RDB-CHANNEL-REPL" => replconf.is_redis_8 = true,
                b"THERMOCLINE" => replconf.is_thermocline = true,
                _ => {}
            },
            b"VERSION" => {
                let release = args.bytes()?.split(|byte| *byte == b'.').next();
                replconf.valkey_release = release.and_then(parse_u64);
            }
            // A node names the primary that it expects, since another server may have taken its address.
            b"PRIMARY-ID" => {
                let led = server.cluster().and_then(|cluster| cluster.led_shard());
                if led.is_none() || led.map(|it| it.primary) != Id::parse(args.bytes()?) {
                    return Err("ERR this server is not that primary".into());
                }
            }
            b"NODE-ID" => replconf.node = Some(Id::parse(args.bytes()?).ok_or(Error::SYNTAX)?),
            b"SLOTS" => {
                let slots = String::from_utf8_lossy(args.bytes()?).parse();
                replconf.slots = Some(slots.map_err(|error| format!("ERR {error}"))?);
            }
            b"FORMAT" => {
                replconf.shares_format =
                    args.bytes()? == thermocline_storage::FORMAT_VERSION.as_bytes()
            }
            b"RDB-ONLY" => replconf.wants_no_stream = args.within(0, 1)? == 1,
            b"RDB-FILTER-ONLY" => filter(replconf, args.bytes()?)?,
            b"WORKING-SET" => replconf.known_working_set = Some(args.integer()?),
            // These options let the primary skip compression or the checksum. This server skips
            // neither.
            b"RDB-NO-COMPRESS" | b"RDB-NO-CHECKSUM" => drop(args.within(0, 1)?),
            // These are sent only between a primary and its replica, and never get a reply.
            b"ACK" | b"GETACK" => return Ok(()),
            _ => return Err(Error::quoting("ERR Unrecognized REPLCONF option: ", option, "")),
        }
    }
    out.status(if replconf.is_thermocline { working_set::OFFER } else { "OK" });
    Ok(())
}

fn filter(replconf: &mut ReplconfOptions, parts: &[u8]) -> Outcome {
    let parts =
        thermocline_proto::words::split(parts).or(Err("ERR Missing rdb-filter-only values"))?;
    if let Some(other) = parts.iter().find(|part| !part.eq_ignore_ascii_case(b"functions")) {
        return Err(Error::quoting("ERR Unsupported rdb-filter-only option: ", other, ""));
    }
    replconf.wants_no_keys = true;
    replconf.wants_no_functions = parts.is_empty();
    Ok(())
}

fn psync(server: &Server, client: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (id, next) = (args.bytes()?, args.integer()?);
    if let Some(known) = client.replconf.as_mut().and_then(|it| it.known_working_set.take()) {
        return working_set::send(server, known, out);
    }
    if args.eat("FAILOVER") {
        take_over(server, id)?;
    }
    expect_current_data(server)?;
    expect_replica_behind(server, client, (id, next))?;
    hand_over(server, client, Some((id, next)));
    Ok(())
}

/// Refuses a full copy to a synced replica that has writes which this primary has lost, as after a power
/// cut or a return to an older disk. That replica is made the primary instead.
fn expect_replica_behind(server: &Server, client: &Client, (id, next): (&[u8], i64)) -> Outcome {
    let replica = client.replconf.as_ref().and_then(|replconf| replconf.node);
    let Some((cluster, replica)) = server.cluster().zip(replica) else { return Ok(()) };
    let follower = cluster.gate.followers().get(&replica).copied();
    let is_shared = |id| {
        let history = server.store.replication().history();
        history.is_some_and(|history| history.shares(id, next.max(1) as u64 - 1))
    };
    if follower.is_some_and(|it| it.is_awaited && it.saved.is_none())
        && ReplicationId::parse(id).is_some_and(|id| !is_shared(id))
    {
        *cluster.replica_ahead.lock() = Some(replica);
        return Err("NOMASTERLINK The replica is ahead of this primary".into());
    }
    Ok(())
}

/// Promotes this replica, as the last step of its primary's `FAILOVER`. It blocks on the execution
/// lock.
fn take_over(server: &Server, id: &[u8]) -> Outcome {
    if server.cluster().is_some() {
        return Err(FAILOVER_IN_CLUSTER);
    }
    let mut locked = server.store.lock();
    if server.replication.upstream().is_none() {
        return Err("ERR PSYNC FAILOVER can't be sent to a master.".into());
    }
    let own = locked.history().map(|history| history.id.to_string());
    if own.is_none_or(|own| !id.eq_ignore_ascii_case(own.as_bytes())) {
        return Err("ERR PSYNC FAILOVER replid must match my replid.".into());
    }
    expect_no_failover(server)?;
    Ok(role::switch(server, &mut locked, None)?)
}

fn sync(server: &Server, client: &mut Client, _: Args<'_>, _: &mut Output) -> Outcome {
    expect_current_data(server).map(|()| hand_over(server, client, None))
}

fn expect_no_failover(server: &Server) -> Outcome {
    if server.replication.failover.is_on() {
        return Err("NOMASTERLINK Can't SYNC while failing over".into());
    }
    Ok(())
}

fn expect_current_data(server: &Server) -> Outcome {
    expect_no_failover(server)?;
    if server.replication.upstream().is_some_and(|it| it.status().phase != Phase::Connected) {
        return Err("NOMASTERLINK Can't SYNC while not connected with my master".into());
    }
    Ok(())
}

/// Turns the connection over to replication. It runs no further command.
fn hand_over(server: &Server, client: &mut Client, asked: Option<(&[u8], i64)>) {
    client.accepted_psync = Some(AcceptedPsync::new(server, client, asked).into());
    client.is_closing = true;
}

fn wait(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if context.server.settings().replicaof.is_some() {
        return Err("ERR WAIT cannot be used with replica instances. Please also note that since \
            Redis 4.0 if a replica is configured to be writable (which is not the default) writes \
            to replicas are just local and are not propagated."
            .into());
    }
    let wanted = args.integer()?.max(0) as u64;
    let timeout = Timeout::millis(args.bytes()?)?;
    wait_for_acks(context, (wanted, Confirmation::Applied), timeout, out)
}

fn waitaof(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let wants_local = args.within(0, 1)? == 1;
    let wanted = args.at_least(0, "ERR value is out of range, must be positive")?;
    let timeout = Timeout::millis(args.bytes()?)?;
    if context.server.settings().replicaof.is_some() {
        return Err("ERR WAITAOF cannot be used with replica instances. Please also note that \
            writes to replicas are just local and are not propagated."
            .into());
    }
    // A nested command cannot wait, since a script would see the reply before the sync.
    let waits = (wants_local || wanted > 0) && !context.client.is_nested();
    context.client.awaits_sync |= waits;
    let locally = waits || context.server.store.journal().is_synced(context.txn.observed());
    wait_for_acks(context, (wanted, Confirmation::Synced { locally }), timeout, out)
}

fn wait_for_acks(
    Context { server, client, txn }: &mut Context<'_, '_>,
    (wanted, confirmation): (u64, Confirmation),
    timeout: Timeout,
    out: &mut Output,
) -> Outcome {
    let offset = client.written_offset.min(txn.history().map_or(0, |history| history.offset));
    let wait =
        AckWait { replicas: server.replication.replicas.clone(), offset, wanted, confirmation };
    if !client.is_nested() {
        client.written_offset = offset;
    }
    if !wait.is_met() {
        return Block::for_acks(wait, timeout).wait(out);
    }
    wait.write_reply(out);
    Ok(())
}
