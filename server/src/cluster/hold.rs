//! Holding requests while slots or a whole shard are handed over. See [`Hold`].
//!
//! The new owner conducts a handover. It has the old one hold, takes the last writes, holds too, and
//! then writes to etcd, comparing the revisions at which both began to hold.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use thermocline_proto::slot::SlotSet;
use thermocline_storage::{Locked, ReplicationId};

use super::{Node, adoption};
use crate::state::cluster::map::{Id, Shard};
use crate::state::cluster::registry::Write;
use crate::state::cluster::{Hold, Standing};
use crate::state::server::MIGRATIONS_MAX;

/// What is to be held: some slots, or the whole shard for a change of its primary.
pub(super) enum Extent {
    Slots(SlotSet),
    Shard,
}

/// Begins a hold if `is_due`, which runs under the execution lock. Returns the shard's record as of then.
pub(super) fn begin(
    node: Node<'_>,
    extent: Extent,
    is_due: impl FnOnce(&Shard, &mut Locked<'_>) -> Result<bool>,
) -> Result<Option<Arc<Shard>>> {
    let Node { server, cluster } = node;
    // Only etcd can end a hold.
    if let Some(trouble) = cluster.registry()?.trouble() {
        bail!(trouble);
    }
    // A `MIGRATE` cannot start again, so it would delete its keys during the hold.
    let Ok(_migrations) = server.migration_slots.try_acquire_many(MIGRATIONS_MAX as u32) else {
        return Ok(None);
    };
    let local = &mut *cluster.local.lock();
    adoption::adopt(node, local);
    let view = cluster.view();
    let is_current = view.standing == Standing::Member && local.objection.is_none();
    ensure!(is_current, "this node is not in the cluster");
    let mut locked = server.store.lock();
    if local.hold.is_some() || !is_due(&view.shard, &mut locked)? {
        return Ok(None);
    }
    let (slots, is_whole_shard) = match extent {
        Extent::Slots(slots) => (slots, false),
        Extent::Shard => (view.shard.slots.clone(), true),
    };
    if is_whole_shard && view.shard.primary == cluster.node {
        cluster.end_imports();
    }
    let revision = view.shard.revision;
    let hold = Hold { slots, revision, since: Instant::now(), is_whole_shard, is_drained: false };
    adoption::grant_access(node, &mut locked, Some(local.hold.insert(hold)));
    Ok(Some(view.shard.clone()))
}

/// Ends a hold whose handover has stalled, by writing the record as it is.
pub(super) fn end_if_overdue(node: Node<'_>) -> Result<()> {
    let local = node.cluster.local.lock();
    if local.hold.as_ref().is_some_and(|hold| hold.since.elapsed() > node.timeout() / 2) {
        let shard = Shard::clone(&node.cluster.view().shard);
        drop(local);
        node.write(&[Write::Shard(shard)])?;
    }
    Ok(())
}

/// Holds `slots` for a node that is importing them from the stream called `stream`, unless that has
/// passed `offset_max`. Returns the revision of the hold, and the offset after which they stay unchanged.
pub fn hold_slots(
    node: Node<'_>,
    slots: SlotSet,
    (stream, offset_max): (ReplicationId, u64),
) -> Result<Option<(u64, u64)>> {
    let mut end = 0;
    let shard = begin(node, Extent::Slots(slots.clone()), |shard, locked| {
        let owns = shard.primary == node.cluster.node && slots.is_subset(&shard.slots);
        ensure!(owns, "this node does not own the slots");
        ensure!(shard.follows.is_none(), "this shard is still following a Redis Cluster");
        let history = locked.history().filter(|history| history.id == stream);
        end = history.context("this node's replication stream has changed")?.offset;
        // After a restart, a synced replica may yet turn out to have writes that this node has lost.
        let mut followers = node.cluster.gate.followers().into_values();
        Ok(end <= offset_max && followers.all(|it| !it.is_awaited || it.saved.is_some()))
    })?;
    Ok(shard.map(|shard| (shard.revision, end)))
}

/// Holds the whole shard for the replica that is to take it over, and waits until that has saved
/// everything. Returns the revision of the hold.
pub fn hold_shard(node: Node<'_>, replica: Id) -> Result<u64> {
    let Node { server, cluster } = node;
    let drain = || {
        let drained =
            async { tokio::time::timeout(node.timeout(), cluster.gate.drain(&server.store)).await };
        anyhow::Ok(cluster.runtime.block_on(drained).ok().context("a replica is too far behind")??)
    };
    // Most of the catching up is done before anyone has to wait for it.
    drain()?;
    let shard = begin(node, Extent::Shard, |shard, _| {
        ensure!(shard.primary == cluster.node, "this node is not a primary");
        ensure!(shard.synced.contains(&replica), "the replica is not in sync yet");
        Ok(true)
    })?;
    let revision = shard.context("another handover is under way")?.revision;
    drain()?;
    let mut local = cluster.local.lock();
    let hold = local.hold.as_mut().filter(|hold| hold.revision == revision);
    hold.context("the shard has changed meanwhile")?.is_drained = true;
    Ok(revision)
}
