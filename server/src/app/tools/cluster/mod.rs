//! `thermocline cluster`: sets up and changes a cluster. It talks only to the nodes, and they to etcd.
//!
//! Each action first finds out how far an earlier run has got, so an interrupted one can be run again.

mod balance;
mod membership;
mod moving_in;
mod nodes;
mod plan;
mod status;

use anyhow::{Result, bail, ensure};

use self::nodes::Nodes;
use super::remote::{connection_help, parse_address};
use super::{Job, Tool};

pub(super) const TOOL: Tool = Tool {
    name: "cluster",
    usage: USAGE,
    flags: &[
        "--replicas COUNT",
        "--keep-data",
        "--replica-of NODE",
        "--replace NODE",
        "--force",
        "--takeover",
        "--user NAME",
        "--tls",
    ],
    run,
};

const USAGE: &str = concat!(
    "\
Usage: thermocline cluster ACTION NODE... [OPTION...]

Runs a cluster whose nodes were started with --cluster-enabled yes and
--cluster-etcd URL. A node is given as HOST:PORT, and EXISTING is any member.

  create NODE... [--replicas COUNT] [--keep-data]
      Makes a cluster, with COUNT replicas for each primary. Only the first node
      may hold data. With --keep-data each primary keeps the slots of its keys
  add-node NEW EXISTING [--replica-of NODE | --replace NODE]
      Adds a shard without slots, or a replica to NODE's shard. With --replace,
      NEW keeps its data and takes over NODE's shard, whose nodes are all down
  rebalance EXISTING
      Moves slots until the shards hold equally many bytes
  del-node [EXISTING] NODE
      Removes a node, which may also be given by its id. A replica first takes
      over from it, or else the other shards take its slots
  failover NODE [--force | --takeover]
      Makes a replica the primary, or has a primary hand over. --force does not
      ask the primary, and --takeover also accepts a replica that lacks writes
  status EXISTING
      Shows the shards, and exits with 1 if one is down
  follow REDIS EXISTING
      Copies a Redis Cluster into an empty cluster, which then follows it
  switch EXISTING [--force]
      Takes the last writes from that Redis Cluster, and opens for writes.
      --force does not wait for them

",
    connection_help!()
);

fn run(job: Job) -> Result<()> {
    let mut nodes = Nodes::new(&job);
    let operands = Vec::from_iter(job.more_operands.iter().map(|it| it.to_string_lossy()));
    let address = |index: usize| parse_address(job.more_operands[index].as_os_str());
    match (&*job.operand.to_string_lossy(), operands.len()) {
        ("create", count @ 1..) => {
            let addresses = (0..count).map(address).collect::<Result<Vec<_>>>()?;
            let replicas = job.number("--replicas", 0)?;
            membership::create(&mut nodes, &addresses, replicas, job.has("--keep-data"))
        }
        ("add-node", 2) if let Some(dead) = job.value_of("--replace") => {
            ensure!(!job.has("--replica-of"), "give either --replace or --replica-of");
            membership::replace(&mut nodes, &address(0)?, &address(1)?, &dead.to_string_lossy())
        }
        ("add-node", 2) => {
            let beside = job.value_of("--replica-of").map(|it| it.to_string_lossy());
            membership::add(&mut nodes, &address(0)?, &address(1)?, beside.as_deref())
        }
        ("del-node", count @ (1 | 2)) => {
            membership::remove(&mut nodes, &address(0)?, &operands[count - 1])
        }
        ("failover", 1) => {
            let manner = ["--takeover", "--force"].into_iter().find(|flag| job.has(flag));
            membership::fail_over(&mut nodes, &address(0)?, manner.map(|flag| &flag[2..]))
        }
        ("rebalance", 1) => balance::rebalance(&mut nodes, &address(0)?, None),
        ("status", 1) => status::print(&mut nodes, &address(0)?),
        ("follow", 2) => moving_in::follow(&mut nodes, &job, &address(0)?, &address(1)?),
        ("switch", 1) => moving_in::switch(&mut nodes, &address(0)?, job.has("--force")),
        _ => bail!("no such action, or the wrong number of nodes: see 'thermocline help cluster'"),
    }
}
