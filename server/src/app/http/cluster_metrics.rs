//! The metrics of a cluster's node. Each node gives all shards, as it sees them.

use super::metrics::{Exposition, Metric};
use crate::state::cluster::map::{Map, Shard};
use crate::state::cluster::{Cluster, Standing};

#[rustfmt::skip]
const OF_NODE: &[Metric<Cluster>] = &[
    ("cluster_member", "1 if the node is in a shard of etcd's map.",
        |it| (it.view().standing == Standing::Member).into()),
    ("cluster_primary", "1 if the node is its shard's primary.",
        |it| (it.view().shard.primary == it.node).into()),
    ("cluster_etcd_up", "1 while the node is in touch with etcd.",
        |it| it.registry.as_ref().is_some_and(|registry| registry.trouble().is_none()).into()),
    ("cluster_import_failures", "Attempts to import slots that have failed in a row.",
        |it| it.import_progress.lock().failures.into()),
];

type ShardMetric = (&'static str, &'static str, fn(&Shard, &Map) -> usize);

#[rustfmt::skip]
const OF_SHARD: &[ShardMetric] = &[
    ("slots", "The slots that a shard owns.", |shard, _| shard.slots.len()),
    ("importing_slots", "The slots that are moving to it.", |shard, _| shard.importing.len()),
    ("up", "1 while its primary renews its lease.", |shard, map| map.is_present(shard.primary).into()),
    ("replicas", "Its replicas.", |shard, _| shard.replicas().count()),
    ("synced_replicas", "Those that may be promoted.", |shard, _| shard.synced.len()),
];

pub(super) fn write(out: &mut Exposition, cluster: &Cluster) {
    out.metrics(OF_NODE, cluster);
    let map = &cluster.view().map;
    for (name, help, read) in OF_SHARD {
        out.family(&format!("cluster_shard_{name}"), "gauge", help);
        for shard in map.shards.values() {
            let labels = format!("shard=\"{}\",primary=\"{}\"", shard.id, shard.primary_address());
            out.sample(format_args!("cluster_shard_{name}{{{labels}}}"), read(shard, map));
        }
    }
}
