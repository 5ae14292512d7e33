//! The commands that change the cluster. `thermocline cluster` is their usual client.

use thermocline_proto::slot::SlotSet;

use super::{member, refusal, slot_range};
use crate::cluster::changes::{self, Change};
use crate::cluster::failover::{self, Manner};
use crate::cluster::report::Report;
use crate::commands::prelude::*;
use crate::state::clients::Client;
use crate::state::server::Server;

const GOSSIP: &str = "Refused, since etcd holds the map: use thermocline cluster.";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::unlocked("cluster|failover", -2, take_over).served_when_stale()
        .doc("[FORCE | TAKEOVER]", "Makes this replica its shard's primary, and returns once it is.", ""),
    Command::unlocked("cluster|migration", -4, migration).served_when_stale()
        .doc("<IMPORT start-slot end-slot [start-slot end-slot ...] | STATUS <ALL | ID task-id> | CANCEL <ALL | ID task-id>>", "Moves slots to this primary's shard, in the background.", ""),
    Command::unlocked("cluster|report", 2, report).served_when_stale()
        .doc("", "For thermocline cluster: describes the node and the map, in JSON.", ""),
    Command::unlocked("cluster|change", 3, change).served_when_stale()
        .doc("json", "For thermocline cluster: changes the map in etcd.", ""),
    Command::control("cluster|saveconfig", 2, |context, _, out| member(context.server).map(|_| out.ok())).flags(Flags::ADMIN).served_when_stale()
        .doc("", "Confirms that the map is saved, as it always is.", ""),
    Command::control("cluster|meet", -4, refuse).flags(Flags::ADMIN).served_when_stale().doc("ip port", GOSSIP, ""),
    Command::control("cluster|forget", 3, refuse).flags(Flags::ADMIN).served_when_stale().doc("node-id", GOSSIP, ""),
    Command::control("cluster|replicate", 3, refuse).flags(Flags::ADMIN).served_when_stale().doc("node-id", GOSSIP, ""),
    Command::control("cluster|reset", -2, refuse).flags(Flags::ADMIN).served_when_stale().doc("[HARD | SOFT]", GOSSIP, ""),
    Command::control("cluster|addslots", -3, refuse).flags(Flags::ADMIN).served_when_stale().doc("slot [slot ...]", GOSSIP, ""),
    Command::control("cluster|addslotsrange", -4, refuse).flags(Flags::ADMIN).served_when_stale().doc("start-slot end-slot", GOSSIP, ""),
    Command::control("cluster|delslots", -3, refuse).flags(Flags::ADMIN).served_when_stale().doc("slot [slot ...]", GOSSIP, ""),
    Command::control("cluster|setslot", -4, refuse).flags(Flags::ADMIN).served_when_stale().doc("slot state [node-id]", GOSSIP, ""),
];

fn refuse(context: &mut Context<'_, '_>, _: Args<'_>, _: &mut Output) -> Outcome {
    member(context.server)?;
    Err("ERR etcd holds this cluster's map: change it with 'thermocline cluster'".into())
}

fn take_over(server: &Server, _: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let node = member(server)?;
    let manner = match args.keyword().as_deref() {
        None => Manner::Switchover,
        Some(b"FORCE") => Manner::Forced,
        Some(b"TAKEOVER") => Manner::Takeover,
        Some(_) => return Err(Error::SYNTAX),
    };
    args.end()?;
    failover::take_over(node, manner).map(|()| out.ok()).map_err(refusal)
}

/// A shard has one task at most, which has the shard's id. It is listed until its last slot has arrived.
fn migration(server: &Server, _: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let node = member(server)?;
    let shard = node.cluster.view().shard.clone();
    let (task, action) = (shard.id.to_string(), args.keyword().ok_or(Error::SYNTAX)?);
    if *action == *b"IMPORT" {
        let mut slots = SlotSet::default();
        while !args.is_empty() || slots.is_empty() {
            slot_range(&mut args)?.for_each(|slot| slots.insert(slot));
        }
        if shard.primary != node.cluster.node {
            return Err("ERR slot migration not allowed on replica.".into());
        } else if !slots.intersection(&shard.slots).is_empty() {
            return Err("ERR this node is already the owner of the slot range".into());
        }
        changes::make(node, &Change::Import { shard: shard.id, slots }).map_err(refusal)?;
        out.bulk(task);
        return Ok(());
    }
    let is_meant = args.eat("ALL") || (args.eat("ID") && args.bytes()? == task.as_bytes());
    let is_listed = is_meant && !shard.importing.is_empty();
    args.end()?;
    match &*action {
        b"CANCEL" if is_listed => {
            changes::make(node, &Change::CancelImport(shard.id)).map_err(refusal)?;
            out.integer(1);
        }
        b"CANCEL" => out.integer(0),
        b"STATUS" if is_listed => {
            let progress = node.cluster.import_progress.lock().clone();
            let state = if progress.is_following { "streaming" } else { "copying" };
            let slots = shard.importing.to_string().replace(',', " ");
            let error = progress.last_error.unwrap_or_default();
            out.array(1);
            out.map(5);
            for text in [
                "id",
                &task,
                "slots",
                &slots,
                "operation",
                "import",
                "state",
                state,
                "last_error",
                &error,
            ] {
                out.bulk(text);
            }
        }
        b"STATUS" => out.array(0),
        _ => return Err(Error::SYNTAX),
    }
    Ok(())
}

fn report(server: &Server, _: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    let json = Report::of(member(server)?).and_then(|report| Ok(serde_json::to_vec(&report)?));
    json.map(|json| out.bulk(json)).map_err(refusal)
}

fn change(server: &Server, _: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let node = member(server)?;
    let change = serde_json::from_slice(args.bytes()?).map_err(|error| refusal(error.into()))?;
    changes::make(node, &change).map(|()| out.ok()).map_err(refusal)
}
