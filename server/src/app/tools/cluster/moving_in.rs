//! Moving in from a Redis Cluster. The shards' primaries do the copying, and go on after the tool has ended.

use anyhow::{Result, anyhow, ensure};

use super::balance::{FAILURES_MAX, primary_report};
use super::nodes::{Nodes, name};
use crate::app::tools::Job;
use crate::app::tools::remote::Remote;
use crate::cluster::changes::Change;
use crate::cluster::import::read_layout;
use crate::settings::Primary;
use crate::state::cluster::map::{Address, Map, Source};

/// A shard's record names at most this many of the source's nodes.
const SEEDS_MAX: usize = 8;

pub(super) fn follow(
    nodes: &mut Nodes,
    job: &Job,
    redis: &Primary,
    existing: &Primary,
) -> Result<()> {
    let (map, settings) = (nodes.map(existing)?, job.settings.for_cluster_source());
    let layout =
        Remote::at(&settings, redis)?.with_peer(async |peer| read_layout(peer, &redis.host).await);
    let layout =
        layout.map_err(|error| anyhow!("{} is no working cluster: {error:#}", name(redis)))?;
    let seeds = layout.into_keys().map(|(host, port)| Address { host, port, tls_port: port });
    let source = Source { seeds: seeds.take(SEEDS_MAX).collect(), is_ending: false };
    for (.., address) in map.nodes() {
        let is_source = source.seeds.iter().any(|seed| seed.to_string() == address.to_string());
        ensure!(!is_source, "a cluster cannot follow itself");
    }
    for shard in map.shards.values().filter(|shard| shard.follows.is_none()) {
        let (address, keys) =
            (shard.primary_address(), primary_report(nodes, existing, shard.id)?.1.keys);
        ensure!(
            keys == 0,
            "{address} holds {keys} keys, which the copy would replace: empty the cluster first"
        );
    }
    // The password goes to each node rather than into etcd.
    let tls = if settings.tls_replication { "yes" } else { "no" };
    let login = [("user", &*settings.masteruser), ("password", &settings.masterauth), ("tls", tls)];
    for (.., address) in map.nodes().filter(|(_, id, _)| map.is_present(*id)) {
        for (name, value) in login.iter().filter(|(_, value)| !matches!(*value, "" | "no")) {
            nodes.call(
                &nodes.endpoint(address),
                &["CONFIG", "SET", &format!("cluster-source-{name}"), value],
            )?;
        }
    }
    for shard in map.shards.keys() {
        nodes.change(existing, &Change::Follow { shard: *shard, source: Some(source.clone()) })?;
    }
    wait_for_shards(nodes, existing, &map, false)?;
    println!("The cluster has all keys, and follows the Redis Cluster. It serves reads.");
    println!(
        "Stop the writers there, and then run 'thermocline cluster switch {}'.",
        name(existing)
    );
    Ok(())
}

pub(super) fn switch(nodes: &mut Nodes, existing: &Primary, is_forced: bool) -> Result<()> {
    let map = nodes.map(existing)?;
    for shard in map.shards.values() {
        let ending = shard.follows.clone().map(|source| Source { is_ending: true, ..source });
        nodes.change(
            existing,
            &Change::Follow { shard: shard.id, source: ending.filter(|_| !is_forced) },
        )?;
    }
    wait_for_shards(nodes, existing, &map, true)?;
    println!("The cluster follows nobody, and takes writes.");
    Ok(())
}

fn wait_for_shards(
    nodes: &mut Nodes,
    existing: &Primary,
    map: &Map,
    is_ending: bool,
) -> Result<()> {
    nodes.wait_for_agreement(existing)?;
    for id in map.shards.keys() {
        nodes.wait(|nodes| {
            let (shard, report) = primary_report(nodes, existing, *id)?;
            let (address, import) = (shard.primary_address(), report.import);
            if shard.follows.is_none() || (import.is_following && !is_ending) {
                return Ok(Ok(None));
            }
            Ok(match &import.last_error {
                Some(error) if import.failures >= FAILURES_MAX => Err(anyhow!(
                    "{address} keeps failing, and goes on trying until 'switch --force': {error}"
                )),
                _ => Ok(Some(format!("{address}: {import}"))),
            })
        })?;
    }
    nodes.wait_for_agreement(existing)
}
