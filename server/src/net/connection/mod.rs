//! One connection: read, parse, run, reply.

mod held_input;
mod input;
mod lifecycle;

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use thermocline_proto::reply::ReplyWriter;
use thermocline_proto::request::ProtocolError;
use thermocline_storage::driver::journal_due;
use tokio::io::AsyncReadExt;
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, timeout, timeout_at};

use self::held_input::HeldInput;
use crate::cluster::{self, Node};
use crate::executor::Executor;
use crate::io::Stream;
use crate::io::spool::Spool;
use crate::replication;
use crate::state::acl;
use crate::state::clients::Client;
use crate::state::clients::mailbox::Mailbox;
use crate::state::limits::{Limits, client_memory};
use crate::state::server::Server;
use crate::sys::endpoints::Endpoints;

/// A blocked client's further input waits in memory up to this size, and then on the disk.
const BLOCKED_INPUT_MAX: usize = 1 << 20;

/// An unauthenticated client with more bytes of unsent replies than this is not served until it
/// reads them, and is disconnected if that takes too long.
const UNAUTHENTICATED_OUTPUT_MAX: u64 = 1 << 10;
const UNAUTHENTICATED_PATIENCE: Duration = Duration::from_secs(2);

/// In a cluster, a reply waits for its shard for at most this many node timeouts.
const GATE_TIMEOUTS: u32 = 10;

/// When a socket that has been served is to close.
#[derive(PartialEq, Eq)]
pub enum Closing {
    Now,
    /// The socket stays open until the process exits. Its client sent `SHUTDOWN`, and takes the
    /// closing to mean that the server has gone.
    AtExit,
}

pub async fn serve(stream: impl Stream, server: &Server, endpoints: Endpoints) -> Closing {
    let id = server.last_client_id.fetch_add(1, Relaxed) + 1;
    server.stats.traffic.connections_received.fetch_add(1, Relaxed);
    tracing::debug!(
        client = id,
        peer = endpoints.peer(),
        is_local = endpoints.is_local(),
        "accepted"
    );
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let is_admitted = server.acl.admits(&endpoints, &server.settings());
    let client =
        Client::new(Arc::new(Mailbox::new(id, endpoints, server.acl.first_account(), waker)));
    let executor = Executor::new(server, client);
    let limits = Limits::new(server);
    let mut connection = Connection { executor, limits, arriving: None, held_input: None, stream };
    if !is_admitted {
        server.stats.traffic.connections_rejected.fetch_add(1, Relaxed);
        connection.executor.output.error(acl::PROTECTED_MODE_REFUSAL);
        connection.executor.client.is_closing = true;
    }
    if let Err(error) = connection.run().await {
        connection.executor.client.shutdown = None;
        tracing::debug!(client = id, "connection lost: {error}");
    } else if let Some(psync) = connection.executor.client.accepted_psync.take() {
        connection.executor.requests = Default::default();
        // The future is boxed, or its size would be added to every connection's task.
        Box::pin(replication::serve_replica(server, *psync, &mut connection.stream)).await;
    } else if let Some((node, takeover)) =
        Node::of(server).zip(connection.executor.client.takeover.take())
    {
        Box::pin(cluster::serve(node, *takeover, &mut connection.stream)).await;
    }
    connection.executor.let_stall_pass().await;
    if connection.executor.client.shutdown.is_some() { Closing::AtExit } else { Closing::Now }
}

struct Connection<'s, S> {
    executor: Executor<'s>,
    limits: Limits<'s>,
    /// The spooled start of a request that is too large to keep in memory while it arrives.
    arriving: Option<Spool>,
    held_input: Option<Box<HeldInput>>,
    stream: S,
}

/// What one parse of the input has found, besides its requests.
struct Batch {
    /// The size of the input when it was parsed.
    input_len: usize,
    /// Whether the client had authenticated when the input was parsed.
    is_authenticated: bool,
    /// It is one request, which was read back from a spool.
    is_restored: bool,
    /// What made the input unreadable after the last request.
    error: Option<ProtocolError>,
}

impl<S: Stream> Connection<'_, S> {
    /// Serves the client until it closes, or is to be closed.
    async fn run(&mut self) -> io::Result<()> {
        while !self.executor.client.is_closing {
            let batch = self.parse().await?;
            if self.run_requests(batch.input_len).await? == Closing::AtExit {
                return Ok(());
            }
            let has_more_input = self.end_batch(batch).await?;
            if !has_more_input && !self.executor.client.is_closing {
                self.reply_and_read().await?;
            }
        }
        self.close().await
    }

    /// Parses the input that has arrived.
    #[inline]
    async fn parse(&mut self) -> io::Result<Batch> {
        let is_authenticated = self.is_authenticated();
        let requests = &mut self.executor.requests;
        self.limits.apply_to(requests);
        requests.set_authenticated(is_authenticated);
        let mut parsed = requests.parse();
        let is_restored = requests.needs_restoring();
        if is_restored {
            self.restore_input().await?;
            parsed = self.executor.requests.parse_restored();
        }
        let input_len = self.executor.requests.buffered_bytes();
        Ok(Batch { input_len, is_authenticated, is_restored, error: parsed.err() })
    }

    /// Runs all requests that were parsed, unless one of them shuts the server down.
    #[inline]
    async fn run_requests(&mut self, input_len: usize) -> io::Result<Closing> {
        self.executor.gather().await;
        while self.executor.has_work() {
            if self.executor.server.loading.has_store() {
                self.executor.run().await;
                self.release_output().await?;
            } else {
                self.run_during_recovery().await?;
            }
            if self.executor.client.shutdown.is_some() && self.is_shutdown_final().await {
                return Ok(Closing::AtExit);
            }
            if self.executor.wait.is_on() {
                self.wait_until_served(input_len).await?;
            }
            if self.executor.output.is_long() && !self.executor.client.is_closing {
                poll_fn(|cx| self.poll_make_room(cx)).await?;
            }
        }
        Ok(Closing::Now)
    }

    /// Forgets the requests that have run, and answers a protocol error that followed them. Tells
    /// whether there may be more to parse without a read.
    #[inline]
    async fn end_batch(&mut self, batch: Batch) -> io::Result<bool> {
        let requests = &self.executor.requests;
        // Unparsed input may remain: more is read while a client is blocked, a restored request is
        // parsed alone, and an unauthenticated client's input only a little at a time.
        let has_more_input = requests.buffered_bytes() > batch.input_len
            || batch.is_restored
            || (!batch.is_authenticated && !requests.is_empty());
        self.executor.clear();
        if !batch.is_authenticated
            && !self.is_authenticated()
            && self.executor.output.unsent_len() > UNAUTHENTICATED_OUTPUT_MAX
        {
            timeout(UNAUTHENTICATED_PATIENCE, poll_fn(|cx| self.poll_send(cx))).await??;
        }
        let Executor { client, output, .. } = &mut self.executor;
        if let Some(error) = batch.error
            && !client.is_closing
        {
            output.error(format!("ERR {error}"));
            client.is_closing = true;
        }
        Ok(has_more_input)
    }

    /// Sends the replies, and waits for more input or for mail.
    #[inline]
    async fn reply_and_read(&mut self) -> io::Result<()> {
        self.bound_input();
        if client_memory::is_tight() && self.has_partial_request() {
            self.wait_for_memory().await;
        }
        poll_fn(|cx| self.poll_event(cx, usize::MAX)).await?;
        self.forward_mail().await
    }

    /// Ends all that the server keeps for the client, and sends the last replies.
    async fn close(&mut self) -> io::Result<()> {
        self.executor.let_stall_pass().await;
        self.executor.withdraw();
        poll_fn(|cx| match self.poll_send(cx) {
            Poll::Pending => self.pending_unless_idle(),
            sent => sent,
        })
        .await
    }

    #[inline]
    fn is_authenticated(&self) -> bool {
        !self.executor.server.acl.must_authenticate(&self.executor.client.account)
    }

    /// Waits until a blocked client's command has its reply. This never waits for the client to
    /// read, since others may be waiting for its turn to end.
    async fn wait_until_served(&mut self, input_len: usize) -> io::Result<()> {
        while self.executor.wait.is_on() {
            let share = client_memory::fair_share(self.executor.server);
            let input_max = input_len + BLOCKED_INPUT_MAX.min(share);
            let deadline = self.executor.wait.deadline();
            let alarm = deadline.into_iter().chain(self.executor.wait.retry_at).min();
            let event = poll_fn(|cx| self.poll_event(cx, input_max));
            let event = match alarm {
                Some(alarm) => timeout_at(alarm, event).await.ok(),
                None => Some(event.await),
            };
            event.transpose()?;
            if self.executor.client.is_closing {
                break;
            }
            self.forward_mail().await?;
            self.executor.let_stall_pass().await;
            if self.executor.wait.has_turn() {
                self.executor.take_turn().await;
            } else if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                self.executor.time_out();
            } else {
                self.executor.retry_if_due();
            }
            self.release_output().await?;
        }
        Ok(())
    }

    async fn forward_mail(&mut self) -> io::Result<()> {
        if !self.executor.client.mailbox.has_mail() {
            return Ok(());
        }
        // Endless mail must not keep other tasks from running.
        consume_budget().await;
        self.executor.collect_mail();
        self.release_output().await
    }

    /// Checks the output's limits and waits for the journal, so that new output may be sent. It
    /// must be called after anything that adds to the output.
    async fn release_output(&mut self) -> io::Result<()> {
        let Executor { server, client, output, is_lagging, .. } = &self.executor;
        if *is_lagging || self.limits.is_too_far_behind(output.unsent_len(), client.is_listening())
        {
            server.stats.traffic.connections_lagging.fetch_add(1, Relaxed);
            let client = client.id();
            tracing::warn!(client, "disconnecting a client that is too far behind its replies");
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        self.hold_replies().await;
        if let Some(node) = Node::of(self.executor.server) {
            self.hold_replies_for_shard(node).await?;
        }
        if self.executor.output.is_long() {
            let _ = poll_fn(|cx| Poll::Ready(self.poll_make_room(cx))).await?;
        }
        Ok(())
    }

    /// Waits until the journal holds every write that the replies have observed. A pipeline's replies
    /// also wait for other connections that are ready to run.
    async fn hold_replies(&mut self) {
        let server = self.executor.server;
        let position = self.executor.session.observed();
        let journal = server.store.journal();
        if std::mem::take(&mut self.executor.client.awaits_sync) {
            self.executor.account_memory();
            poll_fn(|cx| journal.poll_synced(position, cx)).await;
        } else if !journal.is_safe(position) {
            self.executor.account_memory();
            // Let other ready connections run first, so that one journal write covers them all, unless
            // too much is waiting in memory already.
            if journal.is_safe(journal_due(&self.executor.session)) {
                tokio::task::yield_now().await;
            }
            let wait = poll_fn(|cx| journal.poll_safe(position, cx));
            server.stats.events.time("journal-wait", wait).await;
        } else if self.executor.requests.len() > 1
            && !self.executor.has_work()
            && !client_memory::is_tight()
        {
            self.executor.account_memory();
            // Yield so that replies leave together, and wake a client with many connections once.
            tokio::task::yield_now().await;
        }
    }

    /// Waits until no failover can contradict the replies, and passes published messages on.
    async fn hold_replies_for_shard(&mut self, node: Node<'_>) -> io::Result<()> {
        let Executor { client, session, .. } = &mut self.executor;
        if let Some(arrival) = client.arrival.take() {
            let passed = node.cluster.gate.pass(&node.server.store, arrival, session.observed());
            // Clients that give up and connect again must not pile up. Closing without a reply is safe.
            let patience = GATE_TIMEOUTS * node.server.settings().node_timeout();
            tokio::time::timeout(patience, passed).await?.map_err(io::Error::other)?;
        }
        if !client.publications.is_empty() {
            Box::pin(cluster::messages::forward(node, std::mem::take(&mut client.publications)))
                .await;
        }
        Ok(())
    }

    /// Sends replies until there is input, mail or a turn. Many clients write a whole pipeline before
    /// they read any of it, so a blocked send must not stop the reading.
    fn poll_event(&mut self, cx: &mut Context<'_>, input_max: usize) -> Poll<io::Result<()>> {
        let _ = self.poll_send(cx)?;
        let is_holding = self.held_input.is_some();
        if is_holding && !self.executor.wait.is_on() {
            return Poll::Ready(self.take_held_input());
        }
        let read = if is_holding || self.executor.requests.buffered_bytes() >= input_max {
            self.poll_hold_input(cx)?
        } else {
            pin!(self.stream.read_buf(self.executor.requests.input())).poll(cx)?
        };
        let Executor { server, client, .. } = &mut self.executor;
        if let Poll::Ready(len) = read {
            client.is_closing |= len == 0;
            server.stats.traffic.count_read(len);
            self.limits.note_activity();
            return Poll::Ready(Ok(()));
        }
        if client.mailbox.has_mail() || self.executor.wait.has_turn() {
            return Poll::Ready(Ok(()));
        }
        self.pending_unless_idle()
    }

    /// Gets replies out of memory: to the client, or else to the spool while that has space.
    fn poll_make_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.poll_send(cx)?.is_ready() || self.executor.output.spool_unsent() {
            return Poll::Ready(Ok(()));
        }
        self.pending_unless_idle()
    }

    /// Gets ready to wait for the socket, or fails if the client has been idle for too long. As in
    /// Redis, `timeout` spares clients that are waiting for the server.
    fn pending_unless_idle(&mut self) -> Poll<io::Result<()>> {
        self.executor.release_restored();
        self.executor.account_memory();
        let Executor { client, requests, output, .. } = &self.executor;
        client.mailbox.profile.note_buffers(requests, output);
        let is_waiting = self.executor.wait.is_on() || client.is_listening();
        if !is_waiting && self.limits.is_idle_too_long() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        Poll::Pending
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Executor { server, client, output, .. } = &mut self.executor;
        // Every wait for the socket comes through here, so this one check notices any kill.
        if client.mailbox.is_killed() {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        while let bytes @ [_, ..] = output.unsent()? {
            let sent = ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))?;
            if sent == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            output.advance(sent);
            server.stats.traffic.count_write(sent);
            self.limits.note_activity();
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}
