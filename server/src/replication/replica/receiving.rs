//! A link's thread on a replica: it loads a full copy beside the old data, and applies the stream.

use std::convert::Infallible;
use std::io::BufRead;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use thermocline_proto::number::parse_i64;
use thermocline_storage::{Failure, Locked, Position, ReplicationId, RoleChange};
use tokio::sync::{mpsc, watch};

use super::handshake::Offer;
use super::intake::{Chunk, Input, read_copy};
use crate::applier::Applier;
use crate::dump_files::{self, Expired};
use crate::replication::role;
use crate::scripting;
use crate::state::clients::Client;
use crate::state::clients::mailbox::Mailbox;
use crate::state::replication::{Phase, Upstream};
use crate::state::server::{Author, Server};

const ABANDONED: &str = "the link was abandoned";

/// How far the stream is applied, and the journal's position there.
#[derive(Clone, Copy)]
pub struct Applied {
    pub offset: u64,
    pub position: Position,
}

pub struct Receiver {
    server: Arc<Server>,
    upstream: Arc<Upstream>,
    mailbox: Arc<Mailbox>,
    /// Notified only when an acknowledgement is due at once.
    applied: watch::Sender<Option<Applied>>,
}

impl Receiver {
    pub fn new(
        server: Arc<Server>,
        upstream: Arc<Upstream>,
        mailbox: Arc<Mailbox>,
        applied: watch::Sender<Option<Applied>>,
    ) -> Self {
        Self { server, upstream, mailbox, applied }
    }

    pub fn run(self, offer: Offer, mut chunks: mpsc::Receiver<Chunk>) -> Result<Infallible> {
        let mut input = Input::new(|| self.next_chunk(&mut chunks));
        let locked = match offer {
            Offer::Copy { id, offset } => self.load(&mut input, id, offset)?,
            Offer::Resume { id } => self.resume(id)?,
        };
        let end = self.go_online(locked).and_then(|start| self.apply(input, start));
        self.upstream.mailbox.lock().take();
        end
    }

    fn next_chunk(&self, chunks: &mut mpsc::Receiver<Chunk>) -> Chunk {
        let status = &self.upstream.status;
        status.lock().starved_since = Some(Instant::now());
        let chunk = chunks.blocking_recv().filter(|_| !self.mailbox.is_killed());
        let mut status = status.lock();
        status.starved_since = None;
        let chunk = chunk.transpose()?.unwrap_or_default();
        status.copied_bytes += chunk.len() as u64;
        Ok(chunk)
    }

    fn resume(&self, id: ReplicationId) -> Result<Locked<'_>> {
        let mut locked = self.server.store.lock();
        ensure!(!self.upstream.is_revoked(), ABANDONED);
        if locked.history().is_some_and(|history| history.id != id) {
            locked.change_role(RoleChange::Rename(id));
            role::drop_replicas(&self.server);
        }
        tracing::info!(
            offset = self.server.store.replication().offset(),
            "resuming the primary's stream"
        );
        Ok(locked)
    }

    fn load(&self, input: &mut impl BufRead, id: ReplicationId, offset: u64) -> Result<Locked<'_>> {
        let (server, started) = (&*self.server, Instant::now());
        tracing::info!("receiving a full copy from the primary");
        let note_len = |len| self.upstream.status.lock().copy_len = Some(len);
        let loaded = read_copy(input, note_len, |rdb| {
            dump_files::load_rdb(&server.store, &server.settings(), rdb, Expired::Keep)
        });
        let loaded = loaded.context("cannot load its copy")?;
        let db = loaded.aux("repl-stream-db").and_then(parse_i64);
        let db = db.and_then(|db| u32::try_from(db).ok()).unwrap_or(0);
        let mut locked = loaded.commit(&server.store, |txn| {
            if self.upstream.is_revoked() {
                return Err(Failure::new(ABANDONED).into());
            }
            txn.replication().change_role(RoleChange::Adopt { id, offset, db });
            Ok(())
        })?;
        self.upstream.status.lock().awaits_first_copy = false;
        role::drop_replicas(server);
        server.after_commit(&mut locked, Author::default());
        tracing::info!(seconds = started.elapsed().as_secs(), "the copy has replaced the data");
        Ok(locked)
    }

    /// Marks the link as up, within the same hold of the lock that settled the stream's id. Returns
    /// the journal's position at that moment.
    fn go_online(&self, mut locked: Locked<'_>) -> Result<Position> {
        let mut clients = self.server.clients.lock();
        ensure!(!self.mailbox.is_killed(), ABANDONED);
        clients.insert(self.mailbox.id, self.mailbox.clone());
        *self.upstream.mailbox.lock() = Some(self.mailbox.clone());
        self.upstream.enter(&self.server, Phase::Connected);
        Ok(locked.queue_log())
    }

    fn apply(&self, mut input: impl BufRead, start: Position) -> Result<Infallible> {
        let mut applier = Applier::new(&self.server, Client::new(self.mailbox.clone()));
        // Check for a change of role once here. Any later change stops the applier directly.
        ensure!(!self.upstream.is_revoked(), ABANDONED);
        scripting::load_libraries(&self.server);
        // The first acknowledgement tells the primary that its copy is loaded.
        let mut is_asked = true;
        let mut read_offset = applier.offset();
        loop {
            self.applied.send_if_modified(|applied| {
                *applied = Some(Applied {
                    offset: applier.offset(),
                    position: applier.position().max(start),
                });
                is_asked
            });
            let bytes = input.fill_buf()?;
            applier.input().extend_from_slice(bytes);
            read_offset += bytes.len() as u64;
            self.upstream.status.lock().read_offset = read_offset;
            let len = bytes.len();
            input.consume(len);
            // In a cluster the primary's replies wait for each acknowledgement.
            is_asked = applier.apply()? || self.server.cluster().is_some();
        }
    }
}
