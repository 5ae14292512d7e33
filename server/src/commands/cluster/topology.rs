//! The commands that describe the cluster. They answer from memory, also while etcd is away.

use std::fmt::Write;
use std::sync::Arc;

use thermocline_proto::slot::SLOT_COUNT;

use super::member;
use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::state::cluster::map::{Address, Id, Map, Shard};
use crate::state::cluster::{Standing, View};
use crate::sys::endpoints::Endpoints;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("cluster|slots", 2, slots).served_when_stale().varies()
        .doc("", "Lists each range of slots, with its primary and its synced replicas.", ""),
    Command::control("cluster|shards", 2, shards).served_when_stale().varies()
        .doc("", "Lists each shard, with its slots and nodes.", ""),
    Command::control("cluster|nodes", 2, nodes).served_when_stale().varies()
        .doc("", "Describes each node in a line of text.", ""),
    Command::control("cluster|replicas", 3, replicas).flags(Flags::ADMIN).served_when_stale().varies()
        .doc("node-id", "Describes the replicas of a primary.", ""),
    Command::control("cluster|slaves", 3, replicas).flags(Flags::ADMIN).served_when_stale().varies()
        .doc("node-id", "The old name of CLUSTER REPLICAS.", ""),
    Command::control("cluster|info", 2, info).served_when_stale().varies()
        .doc("", "Returns the cluster's state, as this node sees it.", ""),
    Command::control("cluster|myid", 2, |context, _, out| Chart::of(context).map(|it| out.bulk(it.own.to_string()))).served_when_stale()
        .doc("", "Returns the node's id.", ""),
    Command::control("cluster|myshardid", 2, |context, _, out| Chart::of(context).map(|it| out.bulk(it.view.shard.id.to_string()))).served_when_stale()
        .varies()
        .doc("", "Returns the id of the node's shard.", ""),
    Command::control("cluster|links", 2, |context, _, out| member(context.server).map(|_| out.array(0))).served_when_stale()
        .varies()
        .doc("", "Lists the links of Redis's cluster bus, of which there are none.", ""),
    Command::control("cluster|count-failure-reports", 3, count_failure_reports).flags(Flags::ADMIN).served_when_stale()
        .varies()
        .doc("node-id", "Returns 1 if the node's lease in etcd has ended, and otherwise 0.", ""),
    Command::control("cluster|help", 2, help).always_served()
        .doc("", "Lists the subcommands.", ""),
];

/// The cluster as one client is to see it.
struct Chart {
    view: Arc<View>,
    own: Id,
    is_tls: bool,
    /// The host at which the client has reached this node, for a node that is in no cluster.
    reached_at: String,
}

impl Chart {
    fn of(context: &Context<'_, '_>) -> Outcome<Self> {
        let (cluster, client) =
            (member(context.server)?.cluster, &context.client.mailbox.endpoints);
        let reached_at = match client {
            Endpoints::Tcp { local, .. } => local.ip().to_canonical().to_string(),
            Endpoints::Unix { .. } => "127.0.0.1".to_owned(),
        };
        Ok(Self { view: cluster.view(), own: cluster.node, is_tls: client.is_tls(), reached_at })
    }

    fn map(&self) -> &Map {
        &self.view.map
    }

    fn host<'a>(&'a self, address: &'a Address) -> &'a str {
        if address.host.is_empty() { &self.reached_at } else { &address.host }
    }

    fn is_up(&self, node: Id) -> bool {
        node == self.own || self.map().is_present(node)
    }

    fn shard_of(&self, node: &[u8]) -> Outcome<(Id, &Shard)> {
        let found = Id::parse(node).and_then(|id| Some((id, &**self.map().shard_of(id)?)));
        found.ok_or_else(|| Error::quoting("ERR Unknown node ", node, ""))
    }

    /// A node's line in `CLUSTER NODES`. Nodes talk on their clients' port, so that is the bus's too.
    fn line(&self, shard: &Shard, id: Id, address: &Address) -> String {
        let (host, port, is_primary) =
            (self.host(address), address.port_for(self.is_tls), id == shard.primary);
        let myself = if id == self.own { "myself," } else { "" };
        let (role, primary) =
            if is_primary { ("master", "-".into()) } else { ("slave", shard.primary.to_string()) };
        let (fail, link) =
            if self.is_up(id) { ("", "connected") } else { (",fail", "disconnected") };
        let epoch = shard.epoch;
        let mut line =
            format!("{id} {host}:{port}@{port} {myself}{role}{fail} {primary} 0 0 {epoch} {link}");
        if is_primary && !shard.slots.is_empty() {
            line.extend([" ", &shard.slots.to_string().replace(',', " ")]);
        }
        line
    }
}

fn slots(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let chart = Chart::of(context)?;
    let shards = chart.map().shards.values();
    let mut ranges =
        Vec::from_iter(shards.flat_map(|it| it.slots.ranges().map(move |range| (range, it))));
    ranges.sort_by_key(|(range, _)| *range.start());
    out.array(ranges.len() as u64);
    for (range, shard) in ranges {
        let serves =
            |id: &Id| *id == shard.primary || (shard.synced.contains(id) && chart.is_up(*id));
        let nodes = Vec::from_iter(shard.members().filter(|(id, _)| serves(id)));
        out.array(2 + nodes.len() as u64);
        out.integer(*range.start());
        out.integer(*range.end());
        for (id, address) in nodes {
            out.array(4);
            out.bulk(chart.host(address));
            out.integer(address.port_for(chart.is_tls));
            out.bulk(id.to_string());
            out.map(0);
        }
    }
    Ok(())
}

fn shards(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let chart = Chart::of(context)?;
    let own_offset = context.txn.history().map_or(0, |history| history.offset);
    out.array(chart.map().shards.len() as u64);
    for shard in chart.map().shards.values() {
        out.map(2);
        out.bulk("slots");
        out.array(2 * shard.slots.ranges().count() as u64);
        shard
            .slots
            .ranges()
            .flat_map(|it| [*it.start(), *it.end()])
            .for_each(|slot| out.integer(slot));
        out.bulk("nodes");
        out.array(shard.nodes.len() as u64);
        for (id, address) in shard.members() {
            let ports = [("port", address.port), ("tls-port", address.tls_port)];
            let ports = ports.into_iter().filter(|(_, port)| *port != 0);
            out.map(6 + ports.clone().count() as u64);
            out.bulk("id");
            out.bulk(id.to_string());
            for (name, port) in ports {
                out.bulk(name);
                out.integer(port);
            }
            let (host, is_primary) = (chart.host(address), id == shard.primary);
            let role = if is_primary { "master" } else { "replica" };
            for text in ["ip", host, "endpoint", host, "role", role, "replication-offset"] {
                out.bulk(text);
            }
            out.integer(if id == chart.own { own_offset } else { 0 });
            out.bulk("health");
            out.bulk(match (chart.is_up(id), is_primary || shard.synced.contains(&id)) {
                (false, _) => "fail",
                (true, false) => "loading",
                (true, true) => "online",
            });
        }
    }
    Ok(())
}

fn nodes(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let chart = Chart::of(context)?;
    let lines =
        chart.map().nodes().map(|(shard, id, address)| chart.line(shard, id, address) + "\n");
    out.verbatim(lines.collect::<String>());
    Ok(())
}

fn replicas(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let chart = Chart::of(context)?;
    let (id, shard) = chart.shard_of(args.bytes()?)?;
    if id != shard.primary {
        return Err("ERR The specified node is not a master".into());
    }
    out.array(shard.replicas().count() as u64);
    shard.replicas().for_each(|(id, address)| out.bulk(chart.line(shard, id, address)));
    Ok(())
}

fn count_failure_reports(
    context: &mut Context<'_, '_>,
    mut args: Args<'_>,
    out: &mut Output,
) -> Outcome {
    let chart = Chart::of(context)?;
    out.flag(!chart.is_up(chart.shard_of(args.bytes()?)?.0));
    Ok(())
}

/// As with Redis's `cluster-require-full-coverage no`, the state stays `ok` while a shard is down, since
/// the others go on serving.
fn info(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let (chart, cluster) = (Chart::of(context)?, member(context.server)?.cluster);
    let (map, own) = (chart.map(), &chart.view.shard);
    let count = |counts: &dyn Fn(&Shard) -> bool| -> usize {
        map.shards.values().filter(|it| counts(it)).map(|it| it.slots.len()).sum()
    };
    let (assigned, failed) = (count(&|_| true), count(&|shard| !chart.is_up(shard.primary)));
    let is_ok = assigned == usize::from(SLOT_COUNT) && chart.view.standing != Standing::Unknown;
    let mut text = format!("cluster_state:{}\r\n", if is_ok { "ok" } else { "fail" });
    let has_etcd = cluster.registry.as_ref().is_some_and(|registry| registry.trouble().is_none());
    for (name, value) in [
        ("slots_assigned", assigned),
        ("slots_ok", assigned - failed),
        ("slots_pfail", 0),
        ("slots_fail", failed),
        ("known_nodes", map.nodes().count()),
        ("size", map.shards.values().filter(|shard| !shard.slots.is_empty()).count()),
        ("current_epoch", map.epoch() as usize),
        ("my_epoch", own.epoch as usize),
        ("stats_messages_sent", 0),
        ("stats_messages_received", 0),
        ("slot_migration_active_tasks", (!own.importing.is_empty()).into()),
        ("etcd_connected", has_etcd.into()),
        ("synced_replicas", own.synced.len()),
    ] {
        // Writing to a string cannot fail.
        let _ = write!(text, "cluster_{name}:{value}\r\n");
    }
    out.verbatim(text);
    Ok(())
}
