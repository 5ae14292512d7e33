//! A link's thread on a replica: it loads a full copy beside the old data, and applies the stream.

use std::convert::Infallible;
use std::io::{self, BufRead, Read};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use thermocline_proto::number::parse_i64;
use thermocline_storage::{Failure, Locked, Position, ReplicationId, RoleChange};
use tokio::sync::{mpsc, watch};

use super::handshake::{LINE_BYTES_MAX, Offer};
use crate::applier::Applier;
use crate::dump_files::{self, Expired};
use crate::replication::{MARK_LEN, role};
use crate::scripting;
use crate::settings::text_file::printable;
use crate::state::clients::Client;
use crate::state::clients::mailbox::Mailbox;
use crate::state::replication::{Phase, Upstream};
use crate::state::server::{Author, Server};

const ABANDONED: &str = "the link was abandoned";

/// What one read of the socket gave.
pub type Chunk = io::Result<Vec<u8>>;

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

    pub fn run(self, offer: Offer, chunks: mpsc::Receiver<Chunk>) -> Result<Infallible> {
        let mut input = Input { receiver: &self, chunks, chunk: Vec::new(), consumed: 0 };
        let locked = match offer {
            Offer::Copy { id, offset } => self.load(&mut input, id, offset)?,
            Offer::Resume { id } => self.resume(id)?,
        };
        let end = self.go_online(locked).and_then(|start| self.apply(input, start));
        self.upstream.mailbox.lock().take();
        end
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

    fn load(&self, input: &mut Input<'_>, id: ReplicationId, offset: u64) -> Result<Locked<'_>> {
        let (server, started) = (&*self.server, Instant::now());
        tracing::info!("receiving a full copy from the primary");
        let loaded = self.read_copy(input).context("cannot load its copy")?;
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

    fn read_copy(&self, input: &mut Input<'_>) -> Result<dump_files::Loaded> {
        let (store, settings) = (&self.server.store, self.server.settings());
        let mut line = Vec::new();
        while line.trim_ascii().is_empty() {
            line.clear();
            input.by_ref().take(LINE_BYTES_MAX).read_until(b'\n', &mut line)?;
        }
        let heading = line.trim_ascii();
        if let Some(mark) = heading.strip_prefix(b"$EOF:").filter(|it| it.len() == MARK_LEN) {
            let loaded = dump_files::load_rdb(store, &settings, &mut *input, Expired::Keep)?;
            let mut end = [0; MARK_LEN];
            input.read_exact(&mut end)?;
            ensure!(end == mark, "it does not end with its mark");
            return Ok(loaded);
        }
        let len = heading.strip_prefix(b"$").and_then(parse_i64).map(u64::try_from);
        let Some(Ok(len)) = len else { bail!("it begins with {}", printable(heading)) };
        self.upstream.status.lock().copy_len = Some(len);
        let mut file = input.take(len);
        let loaded = dump_files::load_rdb(store, &settings, &mut file, Expired::Keep)?;
        ensure!(file.limit() == 0, "it is shorter than was announced");
        Ok(loaded)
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

    fn apply(&self, mut input: Input<'_>, start: Position) -> Result<Infallible> {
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
            input.consumed = input.chunk.len();
            is_asked = applier.apply()?;
        }
    }
}

/// Reads the socket's bytes. Their end is an error, since a primary's stream never ends.
struct Input<'r> {
    receiver: &'r Receiver,
    chunks: mpsc::Receiver<Chunk>,
    chunk: Vec<u8>,
    consumed: usize,
}

impl Input<'_> {
    #[cold]
    fn next_chunk(&mut self) -> io::Result<()> {
        let status = &self.receiver.upstream.status;
        status.lock().starved_since = Some(Instant::now());
        let chunk = self.chunks.blocking_recv().filter(|_| !self.receiver.mailbox.is_killed());
        let mut status = status.lock();
        status.starved_since = None;
        self.chunk = chunk.transpose()?.unwrap_or_default();
        self.consumed = 0;
        status.copied_bytes += self.chunk.len() as u64;
        if self.chunk.is_empty() {
            return Err(io::Error::other("the primary has closed the connection"));
        }
        Ok(())
    }
}

impl BufRead for Input<'_> {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.chunk.len() {
            self.next_chunk()?;
        }
        Ok(&self.chunk[self.consumed..])
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        self.consumed += len;
    }
}

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}
