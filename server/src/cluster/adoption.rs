//! Going by a new map: the node's role, its routes, and the clients of slots that have left.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use thermocline_proto::slot::{SlotSet, key_slot};
use thermocline_storage::Locked;

use super::{Node, announced, synced};
use crate::replication::role;
use crate::state::clients::mailbox::Letter;
use crate::state::cluster::identity::Identity;
use crate::state::cluster::map::{Map, Shard};
use crate::state::cluster::{Hold, Local, Standing, View};
use crate::state::events::channels::Topic;

/// Adopts the latest map. It blocks on the execution lock if the node's own shard has changed.
pub fn refresh(node: Node<'_>) {
    adopt(node, &mut node.cluster.local.lock());
}

pub(super) fn adopt(node: Node<'_>, local: &mut Local) {
    let Some(map) = node.cluster.registry.as_ref().map(|registry| registry.map()) else { return };
    if Arc::ptr_eq(&map, &local.seen) && local.objection.is_none() {
        return;
    }
    let objection = match interpret(node, local, &map) {
        Ok(Some(_)) if !local.has_claimed => return,
        Ok(view) => {
            view.into_iter().for_each(|view| install(node, local, view));
            None
        }
        Err(error) => Some(format!("{error:#}")),
    };
    if let Some(why) = objection.as_ref().filter(|_| objection != local.objection) {
        tracing::error!("this node does not go by etcd's map: {why}");
    }
    (local.seen, local.objection) = (map, objection);
}

/// The node's shard in `map`. Fails if going by that map could lose data.
pub(super) fn own_shard(map: &Map, identity: Identity) -> Result<Option<&Arc<Shard>>> {
    if let Some(own) = identity.cluster {
        let found = if map.id.is_some() { "another cluster" } else { "no cluster" };
        ensure!(
            map.id == Some(own),
            "its data is of cluster {own}, but etcd has {found} of that name"
        );
    }
    let shard = map.shard_of(identity.node);
    let is_current = match shard {
        Some(shard) => shard.epoch >= identity.epoch,
        None => identity.cluster.is_none() || map.membership_revision > identity.membership,
    };
    ensure!(is_current, "the map is older than one that it has seen, as if etcd had been restored");
    Ok(shard)
}

/// The view that `map` gives, or none if the node has never been in a cluster and still is not.
fn interpret(node: Node<'_>, local: &mut Local, map: &Arc<Map>) -> Result<Option<View>> {
    let (Node { server, cluster }, identity) = (node, local.identity);
    let Some(shard) = own_shard(map, identity)? else {
        let own = || (cluster.node, announced(&server.settings(), ""));
        return Ok(identity.cluster.map(|_| View::outside(map, own(), SlotSet::default())));
    };
    if identity.cluster.is_none() {
        let kept = if shard.primary == cluster.node { &shard.slots } else { &SlotSet::default() };
        let fits = server.store.lock().occupied_slots().is_subset(kept);
        ensure!(fits, "it holds keys that joining would delete");
        let joined = identity.as_member(map, shard);
        joined.write(server.store.path())?;
        local.identity = joined;
    }
    Ok(Some(View { map: map.clone(), shard: shard.clone(), standing: Standing::Member }))
}

fn install(node: Node<'_>, local: &mut Local, view: View) {
    let (Node { server, cluster }, old, new) = (node, node.cluster.view(), Arc::new(view));
    let record = |view: &View| (view.standing, view.shard.id, view.shard.revision);
    if record(&old) == record(&new) {
        return cluster.set_view(new);
    }
    let (hold, mut locked) = (local.hold.take(), server.store.lock());
    let had_led = cluster.led_shard().is_some();
    cluster.set_view(new.clone());
    let leadership = |view: &View| {
        (view.standing, view.shard.id, view.shard.primary, view.shard.primary_address().clone())
    };
    let has_new_role = leadership(&old) != leadership(&new);
    if has_new_role && had_led {
        let is_drained = hold.as_ref().is_some_and(|hold| hold.is_drained);
        cluster.gate.end_term(is_drained || old.shard.slots.is_empty(), locked.queue_log());
    }
    let led = cluster.led_shard();
    if let Some(shard) = &led {
        cluster
            .gate
            .set_followers(shard.replicas().map(|(id, _)| (id, shard.synced.contains(&id))));
        synced::review_gate(node);
    }
    let seeds = |view: &View| view.shard.follows.as_ref().map(|source| source.seeds.clone());
    if has_new_role
        || seeds(&old) != seeds(&new)
        || !old.shard.importing.is_subset(&new.shard.importing)
    {
        cluster.end_imports();
    }
    server.pause.set_read_only(new.shard.follows.is_some());
    grant_access(node, &mut locked, None);
    if has_new_role {
        change_role(node, &mut locked, &new);
    }
    if hold.is_some_and(|hold| hold.is_whole_shard) {
        server.waiters.release_paused();
    }
    drop(locked);
    let identity = local.identity.as_member(&new.map, &new.shard);
    if new.standing == Standing::Member && identity != local.identity {
        local.identity = identity;
        if let Err(error) = local.identity.write(server.store.path()) {
            tracing::warn!("{error:#}");
        }
    }
}

fn change_role(Node { server, cluster }: Node<'_>, locked: &mut Locked<'_>, view: &View) {
    let is_replica = view.shard.primary != cluster.node;
    let primary = view.shard.primary_address().endpoint(server.settings().links_use_tls());
    if is_replica {
        server.waiters.dismiss(|key, client| Some(cluster.redirection(key_slot(key), client)));
    }
    *cluster.probed_at.lock() = Instant::now();
    match view.standing {
        Standing::Member if is_replica => {}
        Standing::Member => {
            let Shard { id, epoch, slots, .. } = &*view.shard;
            tracing::info!(shard = %id, epoch, slots = slots.len(), "now the primary of a shard");
        }
        _ => tracing::warn!("this node has been removed from its cluster, and keeps its data"),
    }
    if let Err(stop) = role::switch(server, locked, is_replica.then_some(primary)) {
        tracing::error!("cannot take the role: {stop:?}");
    }
}

/// Opens, holds and closes slots as the view and `hold` say.
pub(super) fn grant_access(node: Node<'_>, locked: &mut Locked<'_>, hold: Option<&Hold>) {
    let (Node { server, cluster }, view) = (node, node.cluster.view());
    let (own, held) = (&view.shard.slots, hold.map(|hold| hold.slots.clone()).unwrap_or_default());
    let open = if view.shard.primary == cluster.node { own.union(&held) } else { held.clone() };
    let lost = cluster.set_routes(&open, own);
    // Outside a cluster the keys stay visible, so that they can be counted and saved.
    let served = if view.standing == Standing::Member { own.clone() } else { SlotSet::all() };
    locked.set_slot_access(served, held);
    server.pause.set_failing_over(hold.is_some_and(|hold| hold.is_whole_shard));
    if !lost.is_empty() {
        see_off_clients(node, locked, &lost);
    }
}

fn see_off_clients(Node { server, cluster }: Node<'_>, locked: &mut Locked<'_>, lost: &SlotSet) {
    let is_lost = |name: &[u8]| lost.contains(key_slot(name));
    server
        .waiters
        .dismiss(|key, client| is_lost(key).then(|| cluster.redirection(key_slot(key), client)));
    server.channels.each_subscription(|topic, channel, mailbox| {
        if topic == Topic::Shard && is_lost(channel) {
            mailbox.post(Letter::ChannelGone(channel.into()), 0);
        }
    });
    server.watches.touch_matching(is_lost);
    server.tracking.invalidate_all(server, locked);
}
