//! A primary's side of a link: a full copy if one is needed, and then the stream.
//!
//! A replica reads the backlog at its own pace, so a slow one costs disk rather than memory or time.

mod copy;
pub mod failover;
mod shutdown_wait;
mod vetting;

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use thermocline_proto::number::parse_i64;
use thermocline_proto::rdb::Version;
use thermocline_proto::request::{Request, RequestQueue};
use thermocline_storage::LogReader;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::copy::{Piece, Sent};
pub use self::shutdown_wait::wait_for_replicas;
use self::vetting::Vetter;
use super::{HEARTBEAT, TICK};
use crate::io::Stream;
use crate::state::replication::{AcceptedPsync, Record, Replica, Stage};
use crate::state::server::Server;

/// A replica sends nothing but acknowledgements, which are short.
const REQUEST_BYTES_MAX: usize = 4 << 10;

/// How long to pause after a failed full copy. A Redis replica that cannot load a copy asks for
/// another at once, and each copy costs a snapshot and a pass over the keys.
const PAUSE_AFTER_FAILED_COPY: Duration = Duration::from_secs(5);

/// Serves the replica until it leaves or is dropped.
pub async fn serve_replica(server: &Server, mut psync: AcceptedPsync, socket: impl Stream) {
    let (resumed, replica) = (psync.resumed.take(), &*psync.replica);
    let name = replica.name();
    match &resumed {
        Some(stream) => {
            tracing::info!(replica = name, offset = stream.offset(), "a replica resumes")
        }
        None => tracing::info!(replica = name, "a replica asks for a full copy"),
    }
    let link = Link { server, replica, version_min: psync.version_min, has_acked: Notify::new() };
    let (input, mut output) = tokio::io::split(socket);
    let end = tokio::select! {
        end = link.supply(&mut output, resumed) => end,
        end = link.listen(input) => end,
        end = link.watch() => end,
        () = replica.mailbox.killed() => Ok(()),
    };
    match end {
        Ok(()) => tracing::info!(replica = name, "the link to a replica is closed"),
        Err(why) => tracing::warn!(replica = name, "a replica is dropped: {why:#}"),
    }
    if let Some((cluster, node)) = server.cluster().zip(replica.replconf.node) {
        cluster.gate.forget_saved(node);
    }
    drop(psync);
    server.replication.review_refusals(server);
}

struct Link<'a> {
    server: &'a Server,
    replica: &'a Replica,
    version_min: Version,
    has_acked: Notify,
}

impl Link<'_> {
    /// Sends a full copy, unless the replica resumes, and then the stream.
    async fn supply(
        &self,
        socket: &mut (impl AsyncWrite + Unpin),
        resumed: Option<LogReader>,
    ) -> Result<()> {
        let (replconf, records) =
            (&self.replica.replconf, &self.server.replication.replicas.records);
        let mut stream = if let Some(stream) = resumed {
            self.go_online(&stream);
            let id =
                if replconf.takes_new_id { format!(" {}", stream.id()) } else { String::new() };
            self.send(socket, format!("+CONTINUE{id}\r\n").as_bytes()).await?;
            stream
        } else {
            let (version, Some(stream)) = self.send_copy(socket).await? else { return Ok(()) };
            self.go_online(&stream);
            // Redis looks for the copy's end mark only at the end of what it has read, so nothing
            // may follow the mark until the replica has acknowledged the copy.
            if replconf.takes_mark {
                self.replica.progress.lock().sending_since = Some(Instant::now());
                self.has_acked.notified().await;
                self.replica.progress.lock().sending_since = None;
            }
            records.put(self.replica, Record::Loaded(version));
            stream
        };
        let (mut bytes, mut vetter) = (Vec::new(), Vetter::new(self.replica, records));
        loop {
            poll_fn(|cx| stream.poll_read(cx, &mut bytes)).await?;
            if let Some(vetter) = &mut vetter {
                vetter.check(&bytes, &self.server.settings())?;
            }
            self.send(socket, &bytes).await?;
            self.replica.progress.lock().needs = Some(stream.offset());
            bytes.clear();
            // Let the clients that are ready run first, so that one write carries all their commands.
            if stream.offset() >= self.server.store.replication().offset() {
                tokio::task::yield_now().await;
            }
        }
    }

    fn go_online(&self, stream: &LogReader) {
        let mut progress = self.replica.progress.lock();
        progress.stage = Stage::Online;
        progress.needs = Some(stream.offset());
        progress.heard_at = Instant::now();
        progress.kept_up_at = progress.heard_at;
        drop(progress);
        self.server.replication.review_refusals(self.server);
    }

    async fn send_copy(&self, socket: &mut (impl AsyncWrite + Unpin)) -> Result<Sent> {
        let Self { server, replica, .. } = self;
        if server.replication.replicas.records.begin_copy(replica) {
            self.with_heartbeats(socket, sleep(PAUSE_AFTER_FAILED_COPY)).await?;
        }
        let slots = server.replication.replicas.copy_slots.clone();
        let slot = self.with_heartbeats(socket, slots.acquire_owned()).await??;
        let mut pieces = copy::start(server, replica.replconf.clone(), self.version_min, slot)?;
        loop {
            let piece = match replica.progress().stage {
                Stage::Waiting => self.with_heartbeats(socket, pieces.recv()).await?,
                _ => pieces.recv().await,
            };
            match piece.context("its copy has stopped")? {
                Piece::Point(id, offset) => {
                    replica.progress.lock().needs =
                        (!replica.replconf.wants_no_stream).then_some(offset);
                    if replica.is_modern {
                        self.send(socket, format!("+FULLRESYNC {id} {offset}\r\n").as_bytes())
                            .await?;
                    }
                }
                Piece::Bytes(bytes) => {
                    replica.progress.lock().stage = Stage::Copying;
                    self.send(socket, &bytes).await?;
                    replica.progress.lock().copied_bytes += bytes.len() as u64;
                }
                Piece::End(end) => return end.context("its copy has failed"),
            }
        }
    }

    /// Awaits `work`, and sends empty lines meanwhile so that the replica does not time out.
    async fn with_heartbeats<T>(
        &self,
        socket: &mut (impl AsyncWrite + Unpin),
        work: impl Future<Output = T>,
    ) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            match timeout(HEARTBEAT / 2, &mut work).await {
                Ok(result) => return Ok(result),
                Err(_) => self.send(socket, b"\n").await?,
            }
        }
    }

    async fn send(&self, socket: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
        self.replica.progress.lock().sending_since = Some(Instant::now());
        socket.write_all(bytes).await?;
        socket.flush().await?;
        self.replica.progress.lock().sending_since = None;
        self.server.replication.totals.bytes_sent.fetch_add(bytes.len() as u64, Relaxed);
        Ok(())
    }

    /// Reads the replica's acknowledgements until it closes the connection.
    async fn listen(&self, mut socket: impl AsyncRead + Unpin) -> Result<()> {
        let mut requests = RequestQueue::default();
        requests.set_limits(REQUEST_BYTES_MAX, REQUEST_BYTES_MAX);
        while socket.read_buf(requests.input()).await? > 0 {
            // A replica that is loading its copy sends only line ends.
            self.replica.progress.lock().heard_at = Instant::now();
            self.replica.mailbox.profile.note_activity("replconf");
            if let Err(error) = requests.parse() {
                bail!("{}", error.to_string().escape_debug());
            }
            for index in 0..requests.len() {
                self.note_ack(requests.get(index));
            }
            requests.clear();
        }
        Ok(())
    }

    /// Reads `REPLCONF ACK offset [FACK offset]`. Any other request is ignored.
    fn note_ack(&self, request: Request<'_>) {
        let is = |at, word: &[u8]| request.get(at).is_some_and(|it| it.eq_ignore_ascii_case(word));
        let offset_after = |at, word| {
            let number = request.get(at + 1).filter(|_| is(0, b"REPLCONF") && is(at, word));
            u64::try_from(parse_i64(number?)?).ok()
        };
        let Some(applied) = offset_after(1, b"ACK") else { return };
        let is_caught_up = applied >= self.server.store.replication().offset();
        let mut progress = self.replica.progress.lock();
        if is_caught_up || Some(applied) > progress.applied {
            progress.kept_up_at = Instant::now();
        }
        progress.applied = progress.applied.max(Some(applied));
        progress.synced = progress.synced.max(offset_after(3, b"FACK"));
        drop(progress);
        if let Some((cluster, node)) = self.server.cluster().zip(self.replica.replconf.node)
            && !self.replica.mailbox.is_killed()
        {
            cluster.gate.note_saved(node, applied);
        }
        self.has_acked.notify_one();
        self.server.waiters.release_acknowledged();
    }

    /// Fails once the replica is silent for too long, or too far behind.
    async fn watch(&self) -> Result<()> {
        let Self { server, replica, .. } = self;
        loop {
            sleep(TICK).await;
            let settings = server.settings();
            replica.check_liveness(Duration::from_secs(settings.repl_timeout))?;
            if let Err(why) = replica.check_lag(server.store.replication().offset(), &settings) {
                server.stats.traffic.connections_lagging.fetch_add(1, Relaxed);
                return Err(why);
            }
            server.replication.review_refusals(server);
            self.ping_if_due(Duration::from_secs(settings.repl_ping_period));
        }
    }

    /// Adds a `PING` to the stream if one is due; it serves all replicas. A server that is itself a
    /// replica only passes on its primary's `PING`s.
    fn ping_if_due(&self, period: Duration) {
        let Server { replication, scripting, store, .. } = self.server;
        let Some(mut pinged_at) = replication.replicas.pinged_at.try_lock() else { return };
        if pinged_at.elapsed() >= period
            && self.replica.progress().needs.is_some()
            && let Some(mut locked) = scripting.stall.lock(store)
            && !self.server.pause.is_failing_over()
        {
            locked.send_to_replicas(&[b"PING"]);
            *pinged_at = Instant::now();
        }
    }
}
