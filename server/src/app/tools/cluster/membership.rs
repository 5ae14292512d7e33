//! Creating a cluster, adding and removing nodes, and changing a shard's primary.

use anyhow::{Context, Result, bail, ensure};
use thermocline_proto::slot::SlotSet;

use super::nodes::{Nodes, name};
use super::{balance, plan};
use crate::cluster::changes::Change;
use crate::cluster::report::Report;
use crate::settings::Primary;
use crate::state::cluster::map::{Id, Shard};

/// Fails unless the node uses the same etcd and the same name as the one that gave `other`.
fn expect_same_registry(node: &Primary, report: &Report, other: &Report) -> Result<()> {
    let (own, wanted) = (&report.cluster_name, &other.cluster_name);
    ensure!(report.map.store == other.map.store, "{} uses another etcd", name(node));
    ensure!(own == wanted, "{} has the cluster-name '{own}', not '{wanted}'", name(node));
    Ok(())
}

fn holds_data(node: &Primary, report: &Report) -> String {
    format!("{} holds {} keys, which joining would delete: empty it first", name(node), report.keys)
}

pub(super) fn create(
    nodes: &mut Nodes,
    given: &[Primary],
    replicas: usize,
    keeps_data: bool,
) -> Result<()> {
    let shard_count = given.len() / (replicas + 1);
    ensure!(shard_count > 0, "--replicas {replicas} needs at least {} nodes", replicas + 1);
    let reports = given.iter().map(|node| nodes.sound_report(node)).collect::<Result<Vec<_>>>()?;
    for (node, report) in given.iter().zip(&reports) {
        expect_same_registry(node, report, &reports[0])?;
    }
    let Report { map, cluster_name, .. } = &reports[0];
    if map.id.is_none() {
        let shards = lay_out(given, &reports, shard_count, keeps_data)?;
        nodes.change(&given[0], &Change::Create(shards))?;
    } else if reports.iter().any(|report| map.shard_of(report.node).is_none()) {
        bail!(
            "etcd already has a cluster called '{cluster_name}': use add-node, or another cluster-name"
        );
    }
    let map = nodes.map(&given[0])?;
    for shard in map.shards.values() {
        let replicas = shard.replicas().map(|(_, address)| format!(", replica {address}"));
        println!(
            "{} slots: primary {}{}",
            shard.slots.len(),
            shard.primary_address(),
            String::from_iter(replicas)
        );
    }
    for report in &reports {
        wait_until_joined(nodes, &given[0], report.node)?;
    }
    // The first node has kept every slot if it has data, and gives some away now.
    if reports[0].keys > 0 && !keeps_data && map.shards.len() > 1 {
        balance::rebalance(nodes, &given[0], None)?;
    }
    nodes.wait_for_agreement(&given[0])?;
    println!("The cluster '{cluster_name}' is ready.");
    Ok(())
}

fn lay_out(
    given: &[Primary],
    reports: &[Report],
    shard_count: usize,
    keeps_data: bool,
) -> Result<Vec<Shard>> {
    let holders = if keeps_data { shard_count } else { 1 };
    if let Some((node, report)) =
        given.iter().zip(reports).skip(holders).find(|(_, it)| it.keys > 0)
    {
        bail!(holds_data(node, report));
    }
    let mut kept = Vec::from_iter(reports[..shard_count].iter().map(|it| it.occupied.clone()));
    if !keeps_data && !kept[0].is_empty() {
        kept[0] = SlotSet::all();
    }
    let slots = plan::divide(&kept).context("two of the nodes hold keys of the same slot")?;
    let mut members = given.iter().zip(reports).map(|(node, it)| (it.node, it.address(&node.host)));
    let mut shards = Vec::from_iter(
        slots
            .into_iter()
            .zip(&mut members)
            .map(|(slots, (id, address))| Shard::new(id, address, slots)),
    );
    for (id, address) in members {
        // A shard should not lose two nodes with one machine.
        let cost = |shard: &&mut Shard| {
            (shard.nodes.len(), shard.nodes.values().any(|other| other.host == address.host))
        };
        let shard = shards.iter_mut().min_by_key(cost).context("there is no shard")?;
        ensure!(shard.nodes.insert(id, address).is_none(), "a node is given twice");
    }
    Ok(shards)
}

/// Waits until a member serves, and is synced if it is a replica.
fn wait_until_joined(nodes: &mut Nodes, existing: &Primary, id: Id) -> Result<()> {
    nodes.wait(|nodes| {
        let map = nodes.map(existing)?;
        let shard = map.shard_of(id).context("the node is not in the map")?;
        let address = &shard.nodes[&id];
        let report = nodes.sound_report(&nodes.endpoint(address))?;
        if let Some(error) = report.link_error {
            bail!("{address} cannot copy its primary: {error}");
        }
        let is_ready =
            report.cluster == map.id && (shard.primary == id || shard.synced.contains(&id));
        Ok(Ok((!is_ready).then(|| format!("{address} is copying its primary"))))
    })
}

pub(super) fn add(
    nodes: &mut Nodes,
    new: &Primary,
    existing: &Primary,
    beside: Option<&str>,
) -> Result<()> {
    let (map, report) = (nodes.map(existing)?, nodes.sound_report(new)?);
    expect_same_registry(new, &report, &nodes.sound_report(existing)?)?;
    let shard = match beside {
        Some(text) => {
            let shard = map.shard_of(nodes.identify(&map, text)?);
            Some(shard.with_context(|| format!("the cluster has no node {text}"))?.id)
        }
        None => None,
    };
    match map.shard_of(report.node) {
        Some(own) => {
            ensure!(shard.is_none_or(|it| it == own.id), "{} is in another shard", name(new))
        }
        // What a former member holds is an old copy of the cluster's own data.
        None => ensure!(report.keys == 0 || report.cluster == map.id, holds_data(new, &report)),
    }
    let change = Change::Add { node: report.node, address: report.address(&new.host), shard };
    nodes.change(existing, &change)?;
    wait_until_joined(nodes, existing, report.node)?;
    nodes.wait_for_agreement(existing)?;
    match shard {
        Some(_) => println!("{} is a replica, and in sync.", name(new)),
        None => println!("{} is a new shard. 'rebalance' gives it slots.", name(new)),
    }
    Ok(())
}

/// Gives the slots of the shard of the node `dead` to a new node, which keeps its data.
pub(super) fn replace(
    nodes: &mut Nodes,
    new: &Primary,
    existing: &Primary,
    dead: &str,
) -> Result<()> {
    let (map, report) = (nodes.map(existing)?, nodes.sound_report(new)?);
    expect_same_registry(new, &report, &nodes.sound_report(existing)?)?;
    let old = nodes.identify(&map, dead).ok().and_then(|id| map.shard_of(id));
    match (map.shard_of(report.node), old) {
        (None, None) => bail!("the cluster has no node {dead}"),
        (None, Some(shard)) => {
            let foreign = report.occupied.difference(&shard.slots);
            ensure!(
                foreign.is_empty(),
                "{} has keys of {} slots of other shards",
                name(new),
                foreign.len()
            );
            let address = report.address(&new.host);
            nodes.change(
                existing,
                &Change::Replace { node: report.node, address, shard: shard.id },
            )?;
        }
        (Some(own), old) => {
            ensure!(old.is_none_or(|it| it.id == own.id), "{} is in another shard", name(new))
        }
    }
    wait_until_joined(nodes, existing, report.node)?;
    nodes.wait_for_agreement(existing)?;
    println!("{} is the shard's primary, with {} keys and no replica.", name(new), report.keys);
    Ok(())
}

pub(super) fn remove(nodes: &mut Nodes, existing: &Primary, text: &str) -> Result<()> {
    let map = nodes.map(existing)?;
    let id = nodes.identify(&map, text)?;
    let Some(shard) = map.shard_of(id) else {
        println!("{text} is not in the cluster.");
        return Ok(());
    };
    if shard.primary == id && shard.nodes.len() > 1 {
        fail_over(nodes, &nodes.endpoint(shard.primary_address()), None)?;
        nodes.wait_for_agreement(existing)?;
    } else if shard.primary == id {
        ensure!(map.shards.len() > 1, "{text} is the cluster's last node");
        nodes.change(existing, &Change::CancelImport(shard.id))?;
        if !nodes.map(existing)?.shards[&shard.id].slots.is_empty() {
            balance::rebalance(nodes, existing, Some(shard.id))?;
        }
    }
    nodes.change(existing, &Change::Remove(id))?;
    nodes.wait_for_agreement(existing)?;
    println!("{text} has left the cluster. While it runs, it redirects clients.");
    Ok(())
}

pub(super) fn fail_over(nodes: &mut Nodes, node: &Primary, manner: Option<&str>) -> Result<()> {
    let (map, id) = (nodes.map(node)?, nodes.report(node)?.node);
    let shard = map.shard_of(id).with_context(|| format!("{} has left its cluster", name(node)))?;
    let successor = match shard.synced.first() {
        _ if shard.primary != id => node.clone(),
        Some(replica) => nodes.endpoint(&shard.nodes[replica]),
        None => bail!("{} has no synced replica to hand over to", name(node)),
    };
    nodes.call(&successor, &Vec::from_iter(["CLUSTER", "FAILOVER"].into_iter().chain(manner)))?;
    if manner.is_none() {
        nodes.wait_for_agreement(&successor)?;
    }
    println!("{} is the primary now.", name(&successor));
    Ok(())
}
