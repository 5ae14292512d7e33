//! Showing a cluster's shards.

use anyhow::{Result, ensure};

use super::nodes::{Nodes, name};
use crate::settings::Primary;
use crate::state::cluster::map::Shard;
use crate::sys::memory::for_people;

pub(super) fn print(nodes: &mut Nodes, existing: &Primary) -> Result<()> {
    // While etcd is away, a node still has the last map that it saw.
    let report = nodes.report(existing)?;
    let map = if report.map.id.is_some() && report.cluster == report.map.id {
        report.map
    } else {
        nodes.map(existing)?
    };
    println!(
        "Cluster '{}': {} shards, {} nodes",
        report.cluster_name,
        map.shards.len(),
        map.nodes().count()
    );
    if let Some(trouble) = report.trouble {
        println!("{} may have an old map: {trouble}", name(existing));
    }
    let mut shards = Vec::from_iter(map.shards.values());
    shards.sort_by_key(|shard| shard.slots.iter().next().unwrap_or(u16::MAX));
    let down = shards.into_iter().filter(|shard| !print_shard(nodes, shard)).count();
    ensure!(down == 0, "shards that are down: {down}");
    Ok(())
}

/// Tells whether the shard's primary answers.
fn print_shard(nodes: &mut Nodes, shard: &Shard) -> bool {
    println!("\n{} slots, epoch {}: {}", shard.slots.len(), shard.epoch, shard.slots);
    let mut is_up = false;
    for (id, address) in shard.members() {
        let role = match id == shard.primary {
            true => "primary",
            false if shard.synced.contains(&id) => "replica, in sync",
            false => "replica, behind",
        };
        let report = nodes.report(&nodes.endpoint(address)).and_then(|report| {
            ensure!(report.node == id, "another node has its address");
            Ok(report)
        });
        let state = match &report {
            Ok(report) => {
                let trouble =
                    report.trouble.iter().chain(&report.link_error).map(|it| format!("; {it}"));
                let size = for_people(report.disk_bytes as usize);
                format!("{} keys, {size} on disk{}", report.keys, String::from_iter(trouble))
            }
            Err(error) => format!("down: {}", error.root_cause()),
        };
        println!("  {:<21} {id} {role:<16} {state}", address.to_string());
        let Some(report) = report.ok().filter(|_| id == shard.primary) else { continue };
        is_up = true;
        if shard.follows.is_some() {
            println!("    following a Redis Cluster: {}", report.import);
        } else if !shard.importing.is_empty() {
            println!("    importing {} slots: {}", shard.importing.len(), report.import);
        }
    }
    is_up
}
