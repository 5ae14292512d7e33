//! The changes that an operator makes to the map. Making one again changes nothing.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use thermocline_proto::slot::{SLOT_COUNT, SlotSet};

use super::Node;
use crate::state::cluster::map::{Address, Id, Map, Shard, Source, slots_as_text};
use crate::state::cluster::registry::Write;

/// One of etcd's transactions has at most 128 operations.
pub const CREATED_SHARDS_MAX: usize = 120;

const TRIES_MAX: usize = 20;

#[derive(Serialize, Deserialize)]
pub enum Change {
    Create(Vec<Shard>),
    /// Makes a node the primary of a new shard without slots, or a replica in the given one.
    Add {
        node: Id,
        address: Address,
        shard: Option<Id>,
    },
    /// Makes a node the only one of a shard whose nodes are all down.
    Replace {
        node: Id,
        address: Address,
        shard: Id,
    },
    Remove(Id),
    /// Has a shard import these slots too.
    Import {
        shard: Id,
        #[serde(with = "slots_as_text")]
        slots: SlotSet,
    },
    CancelImport(Id),
    Follow {
        shard: Id,
        source: Option<Source>,
    },
}

/// Makes a change, blocking.
pub fn make(node: Node<'_>, change: &Change) -> Result<()> {
    node.write(&[])?;
    if let Some(objection) = &node.cluster.local.lock().objection {
        bail!("this node does not go by etcd's map: {objection}");
    }
    for _ in 0..TRIES_MAX {
        if node.write(&change.writes(&node.cluster.registry()?.map())?)? {
            return Ok(());
        }
    }
    bail!("the map keeps changing: try again")
}

impl Change {
    fn writes(&self, map: &Map) -> Result<Vec<Write>> {
        let epoch = map.epoch().max(map.revision) + 1;
        let membership = |cluster| Write::Membership { cluster, revision: map.membership_revision };
        let cluster = || map.id.context("there is no cluster yet: create one first");
        let edit = |id: &Id| map.shards.get(id).map(|it| Shard::clone(it)).context("no such shard");
        Ok(match self {
            Self::Create(shards) => {
                ensure!(map.id.is_none(), "etcd already has a cluster of this name");
                check_layout(shards)?;
                let shards = shards.iter().zip(epoch..);
                let shards =
                    shards.map(|(shard, epoch)| Write::Shard(Shard { epoch, ..shard.clone() }));
                shards.chain([membership(Id::random())]).collect()
            }
            Self::Add { node, .. } | Self::Replace { node, .. }
                if map.shard_of(*node).is_some() =>
            {
                Vec::new()
            }
            Self::Add { node, address, shard } => {
                let first = || Ok(Shard::new(*node, address.clone(), SlotSet::default()));
                let mut shard = shard.as_ref().map_or_else(first, edit)?;
                shard.nodes.insert(*node, address.clone());
                vec![Write::Shard(Shard { epoch, ..shard }), membership(cluster()?)]
            }
            Self::Replace { node, address, shard } => {
                let old = edit(shard)?;
                if let Some((_, running)) = old.members().find(|(id, _)| map.is_present(*id)) {
                    bail!("{running} is still running: stop every node of the shard first");
                }
                let new = Shard::new(*node, address.clone(), old.slots);
                let new = Shard { id: old.id, epoch, revision: old.revision, ..new };
                vec![Write::Shard(new), membership(cluster()?)]
            }
            Self::Remove(node) => match map.shard_of(*node) {
                Some(shard) => vec![removal(shard, *node)?, membership(cluster()?)],
                None => Vec::new(),
            },
            Self::Import { shard, slots } => {
                let mut shard = edit(shard)?;
                for other in map.shards.values() {
                    ensure!(
                        other.follows.is_none(),
                        "the cluster is still following a Redis Cluster"
                    );
                    let taken = other.importing.intersection(slots);
                    ensure!(
                        other.id == shard.id || taken.is_empty(),
                        "slots {taken} are moving elsewhere"
                    );
                }
                shard.importing = shard.importing.union(slots).difference(&shard.slots);
                vec![Write::Shard(shard)]
            }
            Self::CancelImport(shard) => {
                vec![Write::Shard(Shard { importing: SlotSet::default(), ..edit(shard)? })]
            }
            Self::Follow { shard, source } => {
                let shard = edit(shard)?;
                let is_over =
                    shard.follows.is_none() && source.as_ref().is_none_or(|it| it.is_ending);
                if is_over {
                    return Ok(Vec::new());
                }
                ensure!(shard.importing.is_empty(), "slots are still moving to a shard");
                vec![Write::Shard(Shard { follows: source.clone(), ..shard })]
            }
        })
    }
}

fn removal(shard: &Arc<Shard>, node: Id) -> Result<Write> {
    if shard.primary == node {
        ensure!(shard.nodes.len() == 1, "the node is a primary with replicas");
        ensure!(shard.slots.union(&shard.importing).is_empty(), "the node still has slots");
        return Ok(Write::Removal(shard.clone()));
    }
    let mut shard = Shard::clone(shard);
    shard.nodes.remove(&node);
    shard.synced.remove(&node);
    Ok(Write::Shard(shard))
}

fn check_layout(shards: &[Shard]) -> Result<()> {
    ensure!(
        shards.len() <= CREATED_SHARDS_MAX,
        "a cluster begins with at most {CREATED_SHARDS_MAX} shards: add the others afterwards"
    );
    let covered = shards.iter().fold(SlotSet::default(), |all, shard| all.union(&shard.slots));
    let given: usize = shards.iter().map(|shard| shard.slots.len()).sum();
    ensure!(
        covered.len() == given && given == usize::from(SLOT_COUNT),
        "each slot needs one owner"
    );
    let mut nodes = Vec::from_iter(shards.iter().flat_map(|shard| shard.nodes.keys()));
    nodes.sort();
    ensure!(nodes.windows(2).all(|pair| pair[0] != pair[1]), "a node is given twice");
    let is_new = |shard: &Shard| shard.is_sound() && shard.synced.is_empty();
    ensure!(shards.iter().all(is_new), "a shard is malformed");
    Ok(())
}
