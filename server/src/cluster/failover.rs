//! Making a replica the primary of its shard.
//!
//! Promoting a synced replica is safe at any time, since the old primary can acknowledge nothing without
//! it. So leases and timeouts decide only when to do it.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::hold::{self, Extent};
use super::{Node, TICK};
use crate::replication::peer::Peer;
use crate::state::cluster::map::{Address, Shard};
use crate::state::cluster::registry::Write;
use crate::state::server::Server;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// The primary holds its requests and hands over, so no client sees an error.
    Switchover,
    /// The primary is not asked.
    Forced,
    /// The replica need not even be synced, so acknowledged writes may be lost.
    Takeover,
}

/// Promotes this replica if its primary has lost its lease and stopped probing. A primary that is cut
/// off from etcd alone still probes, and so stays.
pub(super) fn replace_dead_primary(node: Node<'_>) -> Result<()> {
    let (Node { server, cluster }, view) = (node, node.cluster.view());
    let (shard, silence) = (&view.shard, cluster.probed_at.lock().elapsed());
    if !shard.synced.contains(&cluster.node)
        || view.map.is_present(shard.primary)
        || silence < node.timeout() / 2
        || server.settings().cluster_replica_no_failover
        || cluster.registry()?.trouble().is_some()
        || cluster.local.lock().hold.is_some()
        || (silence < 2 * node.timeout() && is_another_ahead(node, shard))
    {
        return Ok(());
    }
    tracing::warn!(primary = %shard.primary, "the primary is gone, so this replica takes over");
    promote(node, Manner::Forced, shard.revision)
}

/// A replica that is ahead of the new primary would need a full copy, so it gets the first chance.
fn is_another_ahead(Node { server, cluster }: Node<'_>, shard: &Shard) -> bool {
    let (settings, own) = (server.settings(), server.store.replication().offset());
    let offset_at = async |address: &Address| {
        anyhow::Ok(Peer::of_node(&settings, address).await?.replication_offset().await?.1)
    };
    shard.synced.iter().filter(|id| **id != cluster.node).any(|id| {
        let asked = async { tokio::time::timeout(4 * TICK, offset_at(&shard.nodes[id])).await };
        matches!(cluster.runtime.block_on(asked), Ok(Ok(offset)) if offset > own)
    })
}

/// `CLUSTER FAILOVER`. It blocks until this node is the primary.
pub fn take_over(node: Node<'_>, manner: Manner) -> Result<()> {
    let (Node { server, cluster }, shard) = (node, node.cluster.view().shard.clone());
    ensure!(shard.primary != cluster.node, "You should send CLUSTER FAILOVER to a replica");
    node.write(&[])?;
    let revision = if manner == Manner::Switchover {
        let asked = cluster.runtime.block_on(async {
            let mut primary = Peer::of_node(&server.settings(), shard.primary_address()).await?;
            primary.call(&["CLUSTER", "HOLD-SHARD", &cluster.node.to_string()]).await?.number()
        });
        asked.context("the primary does not hand over")?
    } else {
        cluster.view().shard.revision
    };
    promote(node, manner, revision)
}

fn promote(node: Node<'_>, manner: Manner, revision: u64) -> Result<()> {
    const CHANGED: &str = "the shard has changed meanwhile";
    let own = node.cluster.node;
    let shard = hold::begin(node, Extent::Shard, |shard, _| {
        ensure!(shard.revision == revision, CHANGED);
        ensure!(
            shard.synced.contains(&own) || manner == Manner::Takeover,
            "this replica may lack acknowledged writes: only TAKEOVER promotes it"
        );
        Ok(true)
    })?;
    let shard = shard.context("another handover is under way")?;
    // After a switchover all have the same writes. Otherwise another replica may be ahead of this one.
    let mut synced = BTreeSet::new();
    if manner == Manner::Switchover {
        synced.extend(shard.synced.iter().filter(|id| **id != own).chain([&shard.primary]));
    }
    let new = Shard { primary: own, epoch: node.next_epoch(), synced, ..Shard::clone(&shard) };
    ensure!(node.write(&[Write::Shard(new)])?, CHANGED);
    Ok(())
}

/// Has a synced replica take over from a primary that is shutting down, so that nobody waits for a failover.
pub async fn step_aside(server: &Server) {
    let Some(node) = Node::of(server) else { return };
    let Some(shard) = node.cluster.led_shard() else { return };
    let Some(address) = shard.synced.first().map(|replica| &shard.nodes[replica]) else { return };
    let switchover = async {
        let mut replica = Peer::of_node(&server.settings(), address).await?;
        replica.call(&["CLUSTER", "FAILOVER"]).await?.text().map(drop)
    };
    if let Err(error) = switchover.await {
        return tracing::warn!("no replica takes over: {error:#}");
    }
    // The requests that were held are redirected once the new map is adopted.
    let started = Instant::now();
    while node.cluster.led_shard().is_some() && started.elapsed() < node.timeout() {
        tokio::time::sleep(TICK).await;
    }
    tokio::time::sleep(TICK).await;
}
