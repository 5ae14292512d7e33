//! One source's full copy and stream, on their way into some slots.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use thermocline_proto::slot::SlotSet;
use thermocline_storage::ReplicationId;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Attempt;
use super::filter::Filter;
use super::replicas::Stagers;
use crate::dump_files::load_slots;
use crate::replication::peer::Peer;
use crate::replication::replica::handshake::{self, Offer, encode};
use crate::replication::replica::intake::{self, CHUNKS_AHEAD, Chunk, Input, read_copy};
use crate::replication::{HEARTBEAT, TICK};
use crate::state::cluster::map::Id;

pub(super) struct Feed<'a, 's> {
    attempt: &'a Attempt<'s>,
    pub stream: ReplicationId,
    filter: Filter<'s>,
    chunks: mpsc::Receiver<Chunk>,
    /// The offset that the source is told.
    acknowledged: watch::Sender<Option<u64>>,
    /// They serve the socket, and end when this is dropped.
    _tasks: JoinSet<()>,
}

impl<'a, 's> Feed<'a, 's> {
    /// Copies `slots` from `source`, and attaches them. With `mirrors_functions` the source's libraries
    /// replace the shard's, and otherwise only those are added that it lacks.
    pub fn load(
        attempt: &'a Attempt<'s>,
        source: Peer,
        slots: &SlotSet,
        mirrors_functions: bool,
    ) -> Result<Self> {
        let (server, cluster) = (attempt.node.server, attempt.node.cluster);
        let mut socket = source.into_socket();
        let offer = attempt.wait(async {
            handshake::introduce(server, &mut socket).await?;
            handshake::ask_to_resume(server, &mut socket, None).await
        })?;
        let Offer::Copy { id: stream, offset } = offer else { bail!("the source sends no copy") };
        let (reading, writing) = tokio::io::split(socket);
        let ((sender, mut chunks), (acknowledged, acks)) =
            (mpsc::channel(CHUNKS_AHEAD), watch::channel(None));
        let (mut tasks, directory, is_loaded) =
            (JoinSet::new(), server.data_path.clone(), acks.clone());
        let is_copying = move || is_loaded.borrow().is_none();
        let pump = async move { intake::pump(reading, sender, &directory, is_copying, drop).await };
        tasks.spawn_on(pump, &cluster.runtime);
        tasks.spawn_on(acknowledge(writing, acks), &cluster.runtime);

        let load = Id::random();
        let mut stagers = Stagers::begin(attempt, load, slots);
        let mut input = Input::new(|| {
            let chunk = loop {
                if let Some(chunk) =
                    receive(attempt, &mut chunks, TICK).map_err(io::Error::other)?
                {
                    break chunk;
                }
            };
            cluster.import_progress.lock().copied_bytes += chunk.len() as u64;
            stagers.send(&chunk);
            Ok(chunk)
        });
        let settings = server.settings();
        let loaded = read_copy(&mut input, drop, |rdb| {
            load_slots(&server.store, &settings, rdb, slots, attempt.source.is_some())
        });
        let (staged, libraries) = loaded.context("cannot load the copy")?.into_parts();
        let start_of_stream = input.into_rest();
        acknowledged.send_replace(Some(offset));

        stagers.finish();
        cluster.staged.lock().insert(load, staged);
        let attached = attempt.attach(load);
        let unattached = cluster.staged.lock().remove(&load);
        drop(unattached);
        attached?;
        // A replica keeps its load only while its link lasts.
        attempt.make_safe()?;
        drop(stagers);
        if mirrors_functions {
            attempt.apply(&[b"FUNCTION", b"FLUSH"])?;
        }
        for source in libraries {
            let outcome = attempt.apply(&[b"FUNCTION", b"LOAD", &source]);
            if mirrors_functions {
                outcome?;
            }
        }
        let mut filter = Filter::new(attempt.applier(), slots.clone(), offset, mirrors_functions);
        filter.take(&start_of_stream)?;
        Ok(Self { attempt, stream, filter, chunks, acknowledged, _tasks: tasks })
    }

    /// How much of the source's stream has been applied.
    pub fn offset(&self) -> u64 {
        self.filter.offset()
    }

    /// Applies the next bytes of the stream, and tells whether any came within `patience`.
    pub fn advance(&mut self, patience: Duration) -> Result<bool> {
        let Some(chunk) = receive(self.attempt, &mut self.chunks, patience)? else {
            return Ok(false);
        };
        self.filter.take(&chunk)?;
        // The next heartbeat is soon enough.
        self.acknowledged.send_if_modified(|offset| offset.replace(self.filter.offset()).is_none());
        Ok(true)
    }
}

fn receive(
    attempt: &Attempt<'_>,
    chunks: &mut mpsc::Receiver<Chunk>,
    patience: Duration,
) -> Result<Option<Vec<u8>>> {
    let Ok(chunk) = attempt.wait(async { Ok(timeout(patience, chunks.recv()).await) })? else {
        return Ok(None);
    };
    let chunk = chunk.transpose()?.filter(|bytes| !bytes.is_empty());
    chunk.map(Some).context("the source has closed the connection")
}

/// Tells the source how far the stream is applied, or only that the copy is still loading.
async fn acknowledge(
    mut socket: impl AsyncWrite + Unpin,
    mut offsets: watch::Receiver<Option<u64>>,
) {
    while !matches!(timeout(HEARTBEAT / 2, offsets.changed()).await, Ok(Err(_))) {
        let offset = *offsets.borrow_and_update();
        let ack = |offset: u64| encode(&["REPLCONF", "ACK", &offset.to_string()]);
        let message = offset.map_or(b"\n".to_vec(), ack);
        if socket.write_all(&message).await.is_err() || socket.flush().await.is_err() {
            return;
        }
    }
}
