//! Passing published messages to the other nodes.
//!
//! As in Redis, the publisher's node sends a message straight to every node that may have subscribers,
//! at most once and in order. It is in no replication stream.

use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::time::timeout;

use super::Node;
use crate::replication::peer::Peer;
use crate::settings::Settings;
use crate::state::cluster::map::Address;
use crate::state::cluster::{MESSAGE_BYTES_MAX, Parcel, Publication};

/// Hands messages to the links, waiting while those are too far behind.
pub async fn forward(Node { server, cluster }: Node<'_>, publications: Vec<Publication>) {
    for Publication { request, is_for_shard } in publications {
        let share = (request.len() + size_of::<Parcel>()).min(MESSAGE_BYTES_MAX) as u32;
        let Ok(room) = cluster.message_room.clone().acquire_many_owned(share).await else { return };
        let (parcel, view) = (Arc::new((request, room)), cluster.view());
        let mut links = cluster.message_links.lock();
        for (shard, id, address) in view.map.nodes() {
            if id == cluster.node || (is_for_shard && shard.id != view.shard.id) {
                continue;
            }
            if links.get(&id).is_none_or(|link| link.send(parcel.clone()).is_err()) {
                let (link, parcels) = mpsc::unbounded_channel();
                let _ = link.send(parcel.clone());
                links.insert(id, link);
                let is_present = view.map.is_present(id);
                tokio::spawn(carry(server.settings(), address.clone(), is_present, parcels));
            }
        }
    }
}

async fn carry(
    settings: Arc<Settings>,
    address: Address,
    is_present: bool,
    mut parcels: UnboundedReceiver<Parcel>,
) {
    let connecting = Peer::of_node(&settings, &address);
    let peer = if is_present {
        connecting.await
    } else {
        // Publishers must not wait for a node that is probably dead. A frozen one's kernel still
        // accepts connections, so it has to answer.
        let answering = async {
            let mut peer = connecting.await?;
            peer.call(&["PING"]).await.map(|_| peer)
        };
        dropping(&mut parcels, answering).await
    };
    let sent = async { send(&settings, peer?, &mut parcels).await };
    if let Err(error) = sent.await {
        tracing::debug!(node = %address, "messages for another node are dropped: {error:#}");
        dropping(&mut parcels, tokio::time::sleep(settings.node_timeout() / 8)).await;
    }
}

/// Awaits `work`, and drops the messages that come meanwhile.
async fn dropping<T>(parcels: &mut UnboundedReceiver<Parcel>, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    loop {
        tokio::select! {
            outcome = &mut work => return outcome,
            Some(_) = parcels.recv() => {}
        }
    }
}

async fn send(
    settings: &Settings,
    peer: Peer,
    parcels: &mut UnboundedReceiver<Parcel>,
) -> Result<()> {
    let mut socket = BufWriter::new(peer.into_socket());
    socket.write_all(b"CLIENT REPLY OFF\r\n").await?;
    loop {
        let parcel = tokio::select! {
            biased;
            // A node that has closed an idle link gets the next message on a new one, without a pause.
            read = socket.read_u8() => match read {
                Ok(_) => bail!("it has refused the link"),
                Err(_) => return Ok(()),
            },
            Some(parcel) = parcels.recv() => parcel,
        };
        for piece in parcel.0.chunks(MESSAGE_BYTES_MAX) {
            timeout(settings.node_timeout(), socket.write_all(piece)).await??;
        }
        if parcels.is_empty() {
            timeout(settings.node_timeout(), socket.flush()).await??;
        }
    }
}
