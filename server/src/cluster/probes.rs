//! The link by which a primary learns that a replica still follows it. See `state::cluster::gate`.
//!
//! A probe is one byte, which the replica echoes. The link is apart from the replication stream, so
//! a probe costs no disk write and does not wait for the replica's applier.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::Node;
use crate::io::Stream;
use crate::replication::peer::Peer;
use crate::state::cluster::Cluster;
use crate::state::cluster::map::{Address, Id, Shard};
use crate::state::server::Server;

/// An idle primary still probes this often within each node timeout.
const HEARTBEATS: u32 = 8;

/// The first pause before reconnecting. It is short, since after a switchover replies wait for the link.
const RETRY_MIN: Duration = Duration::from_millis(5);

/// A primary's task for each of its replicas.
pub(super) struct Probers {
    server: Arc<Server>,
    /// The clients' own threads run the tasks, which spares each probe two changes of thread.
    workers: Handle,
    tasks: BTreeMap<Id, (Address, AbortHandle)>,
}

impl Probers {
    pub fn new(server: Arc<Server>, workers: Handle) -> Self {
        Self { server, workers, tasks: BTreeMap::new() }
    }

    pub fn keep_to(&mut self, led: Option<&Shard>) {
        let wanted = BTreeMap::from_iter(led.into_iter().flat_map(Shard::replicas));
        let ended =
            self.tasks.extract_if(.., |id, (address, _)| wanted.get(id) != Some(&&*address));
        ended.for_each(|(_, (_, task))| task.abort());
        for (id, address) in wanted {
            self.tasks.entry(id).or_insert_with(|| {
                let task = keep_probing(self.server.clone(), id, address.clone());
                (address.clone(), self.workers.spawn(task).abort_handle())
            });
        }
    }
}

async fn keep_probing(server: Arc<Server>, replica: Id, address: Address) -> Option<()> {
    let (node, mut pause) = (Node::of(&server)?, RETRY_MIN);
    loop {
        let started = Instant::now();
        let Err(error) = probe(node, replica, &address).await;
        tracing::debug!(%replica, "cannot probe a replica: {error:#}");
        node.cluster.gate.note_broken_link(replica);
        pause = if started.elapsed() > node.timeout() { RETRY_MIN } else { 2 * pause };
        pause = pause.min(node.timeout() / HEARTBEATS);
        sleep(pause).await;
    }
}

async fn probe(node: Node<'_>, replica: Id, address: &Address) -> Result<Infallible> {
    let (Node { server, cluster }, patience) = (node, node.timeout());
    let mut peer = Peer::of_node(&server.settings(), address).await?;
    let words = ["CLUSTER", "PROBES", &cluster.node.to_string(), &replica.to_string()];
    peer.call(&words).await?.text()?;
    let (mut socket, mut probes) = (peer.into_socket(), cluster.gate.probes());
    loop {
        let number = *probes.borrow_and_update();
        socket.write_u8(b'?').await?;
        socket.flush().await?;
        timeout(2 * patience, socket.read_u8()).await??;
        cluster.gate.note_echo(replica, number);
        let _ = timeout(patience / HEARTBEATS, probes.changed()).await;
        // Let the other clients that are ready run first, so that one probe serves them all.
        tokio::task::yield_now().await;
    }
}

/// A replica's side of the link. It ends as soon as the replica has another primary, or is one.
pub(super) async fn echo(cluster: &Cluster, primary: Id, mut socket: impl Stream) -> Result<()> {
    loop {
        let probe = socket.read_u8().await?;
        ensure!(cluster.follows(primary), "this node no longer follows it");
        *cluster.probed_at.lock() = Instant::now();
        socket.write_u8(probe).await?;
        socket.flush().await?;
    }
}
