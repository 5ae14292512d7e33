//! Keeping etcd's list of a shard's synced replicas true.
//!
//! The primary awaits a replica before it lists it, and unlists it before it stops awaiting it. It stops
//! only on adopting a later revision of the record, so a write that is still on its way cannot list a
//! replica that is no longer awaited.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Node;
use crate::state::cluster::gate::Follower;
use crate::state::cluster::map::{Id, Shard};
use crate::state::cluster::registry::Write;

/// A replica is awaited once it is this few bytes behind. Replies wait while it makes those up.
const LAG_MAX: u64 = 8 << 20;

/// A primary gives up its shard once its disk has saved nothing for this many node timeouts.
const STALLED_TIMEOUTS: u32 = 5;

/// For each replica that is awaited but not listed: the record's revision, and the offset that it must
/// reach. Writes before that may have been acknowledged without it.
#[derive(Default)]
pub(super) struct Candidates(BTreeMap<Id, (u64, u64)>);

/// Tells the gate whether replies are to wait.
pub(super) fn review_gate(node: Node<'_>) {
    let (Node { server, cluster }, timeout) = (node, node.timeout());
    // A replica that is silent may have been promoted, so even in asynchronous mode replies stop.
    let is_in_doubt = |it: &Follower| it.is_awaited && it.heard_at.elapsed() > timeout;
    let is_strict =
        server.settings().cluster_is_lossless || cluster.gate.followers().values().any(is_in_doubt);
    cluster.gate.review(&server.store, is_strict);
}

pub(super) fn tend(node: Node<'_>, candidates: &mut Candidates) -> Result<()> {
    // No map is adopted while the choice is made.
    let local = node.cluster.local.lock();
    let Some(shard) = node.cluster.led_shard() else { return Ok(()) };
    review_gate(node);
    let change = match successor(node, &shard) {
        Some((replica, why)) => {
            tracing::warn!(%replica, "a replica takes over, since {why}");
            let epoch = node.next_epoch();
            Some(Shard { primary: replica, epoch, synced: [].into(), ..Shard::clone(&shard) })
        }
        None => revise(node, &shard, candidates),
    };
    drop(local);
    let Some(new) = change else { return Ok(()) };
    let (added, removed) = (&new.synced - &shard.synced, &shard.synced - &new.synced);
    if node.write(&[Write::Shard(new)])? {
        for replica in added {
            tracing::info!(%replica, "a replica is in sync, and may be promoted");
        }
        for replica in removed {
            tracing::warn!(%replica, "going on without a replica, which may no longer be promoted");
        }
    }
    Ok(())
}

/// The synced replica that should be the primary in place of this node, and why.
fn successor(node: Node<'_>, shard: &Shard) -> Option<(Id, &'static str)> {
    let Node { server, cluster } = node;
    if let Some(ahead) = cluster.replica_ahead.lock().take().filter(|it| shard.synced.contains(it))
    {
        return Some((ahead, "it has writes that this node has lost"));
    }
    let is_stalled = cluster.gate.disk_delay() > STALLED_TIMEOUTS * node.timeout();
    let first = shard
        .synced
        .first()
        .filter(|_| is_stalled && !server.settings().cluster_replica_no_failover);
    first.map(|replica| (*replica, "this node's disk has stalled"))
}

/// The record to write, if a replica has caught up or is holding replies back.
fn revise(node: Node<'_>, shard: &Shard, Candidates(goals): &mut Candidates) -> Option<Shard> {
    let (Node { server, cluster }, timeout) = (node, node.timeout());
    let end = || server.store.replication().offset();
    goals.retain(|_, (revision, _)| *revision == shard.revision);
    // Only etcd can release a replica that is awaited.
    let has_etcd = cluster.registry.as_ref()?.trouble().is_none();
    let mut new = None;
    for (id, follower) in cluster.gate.followers() {
        let idle = follower.heard_at.min(follower.advanced_at).elapsed();
        if !follower.is_awaited {
            let is_near = follower.saved.is_some_and(|saved| saved + LAG_MAX >= end());
            if has_etcd && is_near && follower.is_linked == Some(true) && idle < timeout / 4 {
                cluster.gate.begin_awaiting(id);
                goals.insert(id, (shard.revision, end()));
            }
        } else if follower.is_linked == Some(false) || idle > timeout {
            new.get_or_insert_with(|| shard.clone()).synced.remove(&id);
        } else if goals.get(&id).is_some_and(|(_, goal)| follower.saved >= Some(*goal)) {
            new.get_or_insert_with(|| shard.clone()).synced.insert(id);
        }
    }
    new
}
