//! A replica's side of a link: connecting, and reconnecting until the role changes.
//!
//! An async task owns the socket, and the link's thread applies what comes in. So heartbeats go out
//! on time however long applying takes.

pub mod handshake;
pub mod intake;
mod receiving;

use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use self::handshake::{Offer, encode};
use self::intake::{CHUNKS_AHEAD, Chunk};
use self::receiving::{Applied, Receiver};
use super::{HEARTBEAT, TICK, failover, working_set};
use crate::applier::Halt;
use crate::state::clients::mailbox::Mailbox;
use crate::state::replication::{Peer, Phase, Upstream};
use crate::state::server::Server;

const RETRY: Duration = Duration::from_millis(500);
/// After a switchover replies wait for the link, so a node of a cluster first tries again sooner.
const RETRY_IN_CLUSTER: Duration = Duration::from_millis(5);
const RETRY_ON_FULL_DISK: Duration = Duration::from_secs(3);

/// The longest pause before reconnecting. A full copy is costly to the primary, so the pause
/// doubles with each consecutive copy.
const RETRY_MAX: Duration = Duration::from_secs(60);

/// Keeps a link to the primary whenever the server is a replica. Runs for the life of the server.
pub async fn follow(server: Arc<Server>) {
    // A failover makes this server a replica of its target, which the loop below then follows.
    tokio::spawn(failover::conduct(server.clone()));
    let mut upstreams = server.replication.upstream.subscribe();
    let thread_slot = Arc::default();
    loop {
        let Some(upstream) = upstreams.borrow_and_update().clone() else {
            let _ = upstreams.changed().await;
            continue;
        };
        let follower =
            Follower { server: &server, upstream, thread_slot: &thread_slot, copies_in_a_row: 0 };
        tokio::select! {
            biased;
            _ = upstreams.changed() => {}
            () = follower.run() => {}
        }
    }
}

pub async fn within_timeout<T, E: Into<anyhow::Error>>(
    server: &Server,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    let started = Instant::now();
    tokio::select! {
        result = work => result.map_err(E::into),
        silence = time_out(server, || Some(started)) => Err(silence),
    }
}

async fn time_out(server: &Server, since: impl Fn() -> Option<Instant>) -> anyhow::Error {
    let patience = || Duration::from_secs(server.settings().repl_timeout);
    while since().is_none_or(|since| since.elapsed() <= patience()) {
        sleep(TICK).await;
    }
    anyhow!("the primary was silent for repl-timeout")
}

/// Says why a link ended, for `INFO` and the HTTP port. The details are left to the log, because
/// they may name a key.
fn summary(error: &anyhow::Error) -> String {
    if error.is::<Halt>() {
        return "cannot apply the primary's commands; the log says why".into();
    }
    let text = error.to_string().replace(char::is_control, " ");
    if error.source().is_some() { text + "; the log says why" } else { text }
}

struct Follower<'a> {
    server: &'a Arc<Server>,
    upstream: Arc<Upstream>,
    /// Held by a link's thread. The next link waits for it, because the offset to resume from is
    /// not known until that thread has ended.
    thread_slot: &'a Arc<Mutex<()>>,
    copies_in_a_row: u32,
}

impl Follower<'_> {
    async fn run(mut self) {
        let (primary, mut logged) = (self.upstream.primary.to_string(), String::new());
        loop {
            let started = Instant::now();
            let Err(error) = self.link().await;
            let (why, phase) = (format!("{error:#}"), self.upstream.status().phase);
            self.upstream.status.lock().last_error = Some(summary(&error).into());
            self.upstream.enter(self.server, Phase::Idle);
            failover::conclude(self.server, &self.upstream, Some(&error)).await;
            if matches!(phase, Phase::Copying | Phase::Connected) || why != logged {
                tracing::warn!(primary, "the link to the primary is down: {why}");
                logged = why;
            }
            sleep(self.pause_after(&error, phase, started.elapsed())).await;
        }
    }

    fn pause_after(&mut self, error: &anyhow::Error, phase: Phase, lasted: Duration) -> Duration {
        let can_resume = self.server.store.replication().resumable().is_some();
        match phase {
            _ if matches!(error.downcast_ref(), Some(Halt::Deferred { .. })) => RETRY_ON_FULL_DISK,
            Phase::Connecting | Phase::Handshake if self.server.cluster().is_some() => {
                RETRY.min(RETRY_IN_CLUSTER * (1 << self.upstream.status().attempts.min(16)))
            }
            Phase::Connected if can_resume || lasted > RETRY_MAX => {
                self.copies_in_a_row = 0;
                RETRY.saturating_sub(lasted)
            }
            Phase::Connected | Phase::Copying => {
                RETRY_MAX.min(RETRY * (1 << self.copies_in_a_row.min(16)))
            }
            _ => RETRY,
        }
    }

    /// Connects and follows the primary, and returns why the link has ended.
    async fn link(&mut self) -> Result<Infallible> {
        let (server, upstream) = (self.server, &self.upstream);
        let thread_slot = self.thread_slot.clone().lock_owned().await;
        upstream.enter(server, Phase::Connecting);
        let settings = server.settings();
        let connecting = handshake::connect(&settings, &upstream.primary);
        let (mut socket, endpoints) = within_timeout(server, connecting).await?;
        upstream.enter(server, Phase::Handshake);
        handshake::log_in(server, &mut socket).await?;
        let offers_working_set = handshake::introduce(server, &mut socket).await?;
        let offer = handshake::negotiate(server, &mut socket).await?;
        failover::conclude(server, upstream, None).await;
        if let Offer::Copy { .. } = offer {
            self.copies_in_a_row += 1;
            upstream.enter(server, Phase::Copying);
        }

        let id = server.last_client_id.fetch_add(1, Relaxed) + 1;
        let waker: Waker = poll_fn(|cx| cx.waker().clone().into()).await;
        let mailbox = Arc::new(Mailbox::new(id, endpoints, server.acl.first_account(), waker));
        mailbox.profile.set_peer(Peer::Primary);
        let _closing = Closing(server, &mailbox);
        let (chunks, input) = mpsc::channel(CHUNKS_AHEAD);
        let (applied, reports) = watch::channel(None);
        let (ended, end) = oneshot::channel();
        let receiver = Receiver::new(server.clone(), upstream.clone(), mailbox.clone(), applied);
        std::thread::Builder::new().name("link".into()).spawn(move || {
            let _ = ended.send(receiver.run(offer, input));
            drop(thread_slot);
        })?;

        let (reading, writing) = tokio::io::split(socket);
        tokio::select! {
            end = end => end?,
            never = self.pump(reading, chunks) => Ok(never),
            never = self.report(writing, reports) => Ok(never),
            never = working_set::keep_fetching(server, upstream), if offers_working_set => Ok(never),
            silence = time_out(server, || upstream.status().starved_since) => Err(silence),
            () = mailbox.killed() => Err(anyhow!("it was killed")),
        }
    }

    /// Passes the socket's bytes to the link's thread. This never returns: if the socket breaks, the
    /// thread reports that after applying what it has received.
    async fn pump(
        &self,
        socket: impl AsyncRead + Unpin,
        chunks: mpsc::Sender<Chunk>,
    ) -> Infallible {
        let is_copying = || self.upstream.status().phase == Phase::Copying;
        let note_read = |len: usize| {
            self.upstream.status.lock().heard_at = Some(Instant::now());
            self.server.replication.totals.bytes_received.fetch_add(len as u64, Relaxed);
        };
        intake::pump(socket, chunks, self.server.store.path(), is_copying, note_read).await;
        pending().await
    }

    /// Sends acknowledgements, or bare line ends while the copy is loading.
    async fn report(
        &self,
        mut socket: impl AsyncWrite + Unpin,
        mut reports: watch::Receiver<Option<Applied>>,
    ) -> Infallible {
        let journal = self.server.store.journal();
        // `unsynced` is the oldest report whose journal position is not known to be synced.
        // `synced` is the latest stream offset that is on disk, which is sent as `FACK`.
        let (mut unsynced, mut synced) = (None, None);
        while !matches!(timeout(HEARTBEAT / 2, reports.changed()).await, Ok(Err(_))) {
            let latest = *reports.borrow_and_update();
            let mut message = b"\n".to_vec();
            if let Some(applied) = latest {
                // An acknowledgement promises the same durability as a reply to a client.
                poll_fn(|cx| journal.poll_safe(applied.position, cx)).await;
                for report in [unsynced.take(), Some(applied)].into_iter().flatten() {
                    if journal.is_synced(report.position) {
                        synced = Some(report.offset.to_string());
                    } else {
                        unsynced = unsynced.or(Some(report));
                    }
                }
                message = match (applied.offset.to_string(), &synced) {
                    (offset, Some(synced)) => encode(&["REPLCONF", "ACK", &offset, "FACK", synced]),
                    (offset, None) => encode(&["REPLCONF", "ACK", &offset]),
                };
            }
            if socket.write_all(&message).await.is_err() || socket.flush().await.is_err() {
                break;
            }
        }
        pending().await
    }
}

/// Stops the link's thread and unlists its client when dropped, however the link ends.
struct Closing<'a>(&'a Server, &'a Mailbox);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        let Self(server, mailbox) = self;
        mailbox.kill();
        server.clients.lock().remove(&mailbox.id);
    }
}
