//! Having a shard's replicas stage the same copy as their primary.
//!
//! A replica that misses any of it cannot attach the load, and then asks for a full copy of the shard.

use std::sync::Arc;

use anyhow::{Result, bail};
use thermocline_proto::slot::SlotSet;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};

use super::Attempt;
use crate::cluster::{Node, TICK};
use crate::dump_files::load_slots;
use crate::io::Stream;
use crate::replication::peer::Peer;
use crate::replication::replica::intake::{self, CHUNKS_AHEAD, Input, read_copy};
use crate::state::cluster::map::Id;

/// A primary's links to the replicas that are staging a load.
pub(super) struct Stagers<'a, 's> {
    attempt: &'a Attempt<'s>,
    links: Vec<(Id, Peer)>,
}

impl<'a, 's> Stagers<'a, 's> {
    pub fn begin(attempt: &'a Attempt<'s>, load: Id, slots: &SlotSet) -> Self {
        let Node { server, cluster } = attempt.node;
        let words = ["CLUSTER", "STAGE", &load.to_string(), &slots.to_string()].map(str::to_owned);
        let shard = cluster.view().shard.clone();
        let links = shard.replicas().filter_map(|(id, address)| {
            let link = while_alive(attempt, id, async {
                let mut peer = Peer::of_node(&server.settings(), address).await?;
                peer.call(&words).await?.text()?;
                Ok(peer)
            });
            Some((id, link?))
        });
        Self { attempt, links: links.collect() }
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.links
            .retain_mut(|(id, peer)| while_alive(self.attempt, *id, peer.send(bytes)).is_some());
    }

    /// Waits until each replica has its load on the disk.
    pub fn finish(&mut self) {
        self.links.retain_mut(|(id, peer)| {
            while_alive(self.attempt, *id, async { peer.read().await?.text().map(drop) }).is_some()
        });
    }
}

/// Waits for a replica for as long as it echoes probes. Sorting a huge collection may take it long.
fn while_alive<T>(
    attempt: &Attempt<'_>,
    replica: Id,
    work: impl Future<Output = Result<T>>,
) -> Option<T> {
    let (gate, timeout) = (&attempt.node.cluster.gate, attempt.node.timeout());
    let silence = async {
        while gate.followers().get(&replica).is_some_and(|it| it.heard_at.elapsed() < timeout) {
            tokio::time::sleep(TICK).await;
        }
    };
    let outcome = attempt.wait(async {
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = silence => bail!("it is silent"),
        }
    });
    outcome
        .inspect_err(|why| tracing::warn!(%replica, "a replica misses imported slots: {why:#}"))
        .ok()
}

/// A replica's side of the link. The load waits to be attached until the primary closes that.
pub async fn stage_for_primary(
    Node { server, cluster }: Node<'_>,
    load: Id,
    slots: SlotSet,
    mut socket: impl Stream,
) -> Result<()> {
    let (store, settings) = (Arc::clone(&server.store), server.settings());
    let ((sender, mut chunks), (ended, end)) = (mpsc::channel(CHUNKS_AHEAD), oneshot::channel());
    std::thread::Builder::new().name("import".into()).spawn(move || {
        let mut input = Input::new(|| chunks.blocking_recv().unwrap_or(Ok(Vec::new())));
        let loaded =
            read_copy(&mut input, drop, |rdb| load_slots(&store, &settings, rdb, &slots, true));
        let _ = ended.send(loaded);
    })?;
    let pump = async {
        intake::pump(&mut socket, sender, &server.data_path, || false, drop).await;
        std::future::pending().await
    };
    let loaded = tokio::select! { end = end => end?, never = pump => never }?;
    cluster.staged.lock().insert(load, loaded.into_parts().0);
    let outcome = async {
        socket.write_all(b"+OK\r\n").await?;
        socket.flush().await?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    let outcome = outcome.await;
    let unattached = cluster.staged.lock().remove(&load);
    tokio::task::spawn_blocking(move || drop(unattached));
    Ok(outcome.map(drop)?)
}
