//! The commands that only nodes send to each other.

use thermocline_proto::slot::SlotSet;
use thermocline_storage::{ReplicationId, slots};

use super::{member, refusal};
use crate::cluster::hold;
use crate::commands::prelude::*;
use crate::commands::session::pubsub;
use crate::state::clients::{Client, Takeover};
use crate::state::cluster::map::Id;
use crate::state::cluster::{ATTACH, DISCARD};
use crate::state::command::Scope;
use crate::state::events::channels::Topic;
use crate::state::server::Server;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::unlocked("cluster|probes", 4, probes).served_when_stale()
        .doc("primary-id replica-id", "Between nodes: begins the link by which a replica confirms its primary.", ""),
    Command::unlocked("cluster|stage", 4, stage).served_when_stale()
        .doc("load-id slots", "Between nodes: has a replica load a copy of slots that are moving to its shard.", ""),
    Command::unlocked("cluster|hold-slots", 5, hold_slots)
        .doc("slots replicationid offset", "Between nodes: holds the requests for slots that are about to leave.", ""),
    Command::unlocked("cluster|hold-shard", 3, hold_shard)
        .doc("replica-id", "Between nodes: holds all requests, for a replica to take over.", ""),
    Command::detachable("cluster|deliver", 5, deliver).flags(Flags::ADMIN).served_when_stale()
        .doc("<CHANNEL | SHARD> channel message", "Between nodes: passes on a published message.", ""),
];

pub const PRIMARY_ONLY: &[Command] = &[
    Command::control(ATTACH, 2, attach).flags(Flags::WRITE),
    Command::control(DISCARD, -2, discard).flags(Flags::WRITE),
];

fn id(args: &mut Args<'_>) -> Outcome<Id> {
    Id::parse(args.bytes()?).ok_or(Error::SYNTAX)
}

fn slot_set(args: &mut Args<'_>) -> Outcome<SlotSet> {
    String::from_utf8_lossy(args.bytes()?).parse().map_err(|error| format!("ERR {error}").into())
}

fn probes(server: &Server, client: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (cluster, primary) = (member(server)?.cluster, id(&mut args)?);
    if id(&mut args)? != cluster.node || !cluster.follows(primary) {
        return Err("ERR this node is not that replica of that primary".into());
    }
    client.give_over_to(Takeover::Probes { primary });
    out.ok();
    Ok(())
}

fn stage(server: &Server, client: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let cluster = member(server)?.cluster;
    if cluster.view().shard.primary == cluster.node {
        return Err("ERR this node is not a replica".into());
    }
    client.give_over_to(Takeover::Load { id: id(&mut args)?, slots: slot_set(&mut args)? });
    out.ok();
    Ok(())
}

fn hold_slots(server: &Server, _: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (node, slots) = (member(server)?, slot_set(&mut args)?);
    let stream = ReplicationId::parse(args.bytes()?).ok_or(Error::SYNTAX)?;
    let offset_max = args.at_least(0, "ERR the offset is out of range")?;
    match hold::hold_slots(node, slots, (stream, offset_max)).map_err(refusal)? {
        Some((revision, end)) => {
            out.array(2);
            out.integer(revision);
            out.integer(end);
        }
        None => out.null(),
    }
    Ok(())
}

fn hold_shard(server: &Server, _: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(hold::hold_shard(member(server)?, id(&mut args)?).map_err(refusal)?);
    Ok(())
}

fn deliver(scope: &mut Scope<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    member(scope.server)?;
    let topic = match args.keyword().as_deref() {
        Some(b"CHANNEL") => Topic::Channel,
        Some(b"SHARD") => Topic::Shard,
        _ => return Err(Error::SYNTAX),
    };
    pubsub::deliver(scope, topic, args, out)
}

fn attach(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (load, mut loads) = (id(&mut args)?, member(context.server)?.cluster.staged.lock());
    loads
        .get_mut(&load)
        .ok_or("ERR this node has missed the copy of the slots")?
        .attach(context.txn)?;
    loads.remove(&load);
    out.ok();
    Ok(())
}

fn discard(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (cluster, gone) = (member(context.server)?.cluster, slot_set(&mut args)?);
    slots::discard(context.txn, &gone)?;
    // Slots that have left come with the shard's epoch. A replica that has yet to hear of that from
    // etcd must not answer that their keys are absent.
    if !args.is_empty() && args.within(0, i64::MAX)? as u64 > cluster.view().shard.epoch {
        cluster.close_routes(&gone);
    }
    out.ok();
    Ok(())
}
