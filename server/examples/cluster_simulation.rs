//! Runs the part of many nodes that talks to etcd, against a real etcd on loopback, and prints etcd's
//! load and the time for a change of the map to reach them all. It ends by itself.
//!
//! ```text
//! cargo run --release -p thermocline --example cluster_simulation -- [NODES] [--name value ...]
//! ```

use std::env;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use thermocline::cluster_map::{Address, Id, Map, Shard};
use thermocline::cluster_registry::{Registry, Write};
use thermocline::settings::{Invocation, Settings, from_command_line};
use thermocline_proto::slot::SLOT_COUNT;
use thermocline_tests::cluster::etcd::Etcd;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

const NODES_MAX: usize = 2000;
const TIME_MAX: Duration = Duration::from_secs(900);
const IDLE_TIME: Duration = Duration::from_secs(20);
const CHANGES: usize = 20;
const DEATHS: usize = 5;

/// etcd's limit on the operations of one transaction is 128.
const SHARDS_PER_WRITE: usize = 100;

struct Node {
    id: Id,
    registry: Arc<Registry>,
    task: JoinHandle<()>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut args = env::args_os().skip(1).peekable();
    let count = args.next_if(|arg| !arg.as_encoded_bytes().starts_with(b"--"));
    let count = count.map_or(Some(1000), |count| count.to_str()?.parse().ok());
    let count = count.filter(|count| (2 * DEATHS..=NODES_MAX).contains(count));
    let count = count.with_context(|| format!("NODES is from {} to {NODES_MAX}", 2 * DEATHS))?;
    let Invocation::Serve(mut settings) = from_command_line(args)? else { bail!("give settings") };
    thermocline_tests::process::raise_open_files_limit()?;
    let etcd = Etcd::start(1, &[])?;
    settings.cluster_etcd = vec![etcd.urls()];
    timeout(TIME_MAX, simulate(&etcd, &settings, count)).await.context("it has taken too long")?
}

async fn simulate(etcd: &Etcd, settings: &Settings, count: usize) -> Result<()> {
    let ids = Vec::from_iter((0..count).map(|_| Id::random()));
    let author = Registry::new(settings, Id::random())?;
    create(&author, &ids).await?;

    let (mut nodes, started) = (Vec::new(), Instant::now());
    for id in ids {
        let registry = Arc::new(Registry::new(settings, id)?);
        let running = registry.clone();
        nodes.push(Node { id, registry, task: tokio::spawn(async move { running.run().await }) });
        spread(&nodes, |map| map.is_present(id)).await?;
    }
    println!("{count} nodes have started, one after another, in {:.1?}", started.elapsed());

    let (before, revision) = (Usage::of(etcd)?, nodes[0].registry.map().revision);
    sleep(IDLE_TIME).await;
    let (after, seconds) = (Usage::of(etcd)?, IDLE_TIME.as_secs_f64());
    println!(
        "Idle, etcd has {:.0} requests a second, {:.0}% of a core and {:.0} MB; the map changed {} times",
        (after.requests - before.requests) / seconds,
        100.0 * (after.cpu_seconds - before.cpu_seconds) / seconds,
        after.resident_bytes / 1e6,
        nodes[0].registry.map().revision - revision,
    );

    let mut times = Vec::new();
    for index in 0..CHANGES {
        let map = author.map();
        let shard = map.shards.values().cycle().nth(index).context("there is no shard")?;
        let (id, epoch, started) = (shard.id, shard.epoch + 1, Instant::now());
        ensure!(author.write(&[Write::Shard(Shard { epoch, ..Shard::clone(shard) })]).await?);
        spread(&nodes, |map| map.shards[&id].epoch == epoch).await?;
        times.push(started.elapsed());
        sleep(Duration::from_millis(200)).await;
    }
    summarize("A change of a shard has reached every node", times);

    let mut times = Vec::new();
    for _ in 0..DEATHS {
        let (dead, started) = (nodes.pop().context("no node is left")?, Instant::now());
        dead.task.abort();
        spread(&nodes, |map| !map.is_present(dead.id)).await?;
        times.push(started.elapsed());
    }
    summarize("Every node knows of a death", times);
    Ok(())
}

/// Writes shards of two nodes each, with even shares of the slots.
async fn create(author: &Registry, nodes: &[Id]) -> Result<()> {
    let address = |index: usize| Address { host: format!("node-{index}"), port: 6379, tls_port: 0 };
    let bound =
        |node: usize| (node.min(nodes.len()) * usize::from(SLOT_COUNT) / nodes.len()) as u16;
    let mut writes = vec![Write::Membership { cluster: Id::random(), revision: 0 }];
    for (pair, first) in nodes.chunks(2).zip((0..).step_by(2)) {
        let slots = (bound(first)..bound(first + 2)).collect();
        let mut shard = Shard::new(pair[0], address(first), slots);
        shard.nodes.extend(pair.get(1).map(|replica| (*replica, address(first + 1))));
        shard.synced.extend(pair.get(1));
        writes.push(Write::Shard(shard));
    }
    for writes in writes.chunks(SHARDS_PER_WRITE) {
        ensure!(author.write(writes).await?);
    }
    Ok(())
}

/// Waits until every node's map satisfies `has_arrived`.
async fn spread(nodes: &[Node], has_arrived: impl Fn(&Map) -> bool) -> Result<()> {
    for node in nodes {
        node.registry.changes().wait_for(|map| has_arrived(map)).await?;
    }
    Ok(())
}

fn summarize(what: &str, mut times: Vec<Duration>) {
    times.sort();
    println!(
        "{what} in {:.0?} (median), {:.0?} at most",
        times[times.len() / 2],
        times[times.len() - 1]
    );
}

/// etcd's own figures. The first two are running totals.
struct Usage {
    requests: f64,
    cpu_seconds: f64,
    resident_bytes: f64,
}

impl Usage {
    fn of(etcd: &Etcd) -> Result<Self> {
        let page = etcd.members[0].request("GET /metrics", "")?;
        let total = |name: &str| -> f64 {
            let lines = page.lines().filter(|line| line.starts_with(name));
            lines.filter_map(|line| line.rsplit_once(' ')?.1.parse::<f64>().ok()).sum()
        };
        Ok(Self {
            requests: total("grpc_server_started_total"),
            cpu_seconds: total("process_cpu_seconds_total"),
            resident_bytes: total("process_resident_memory_bytes"),
        })
    }
}
