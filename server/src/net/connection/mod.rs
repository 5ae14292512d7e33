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
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, timeout, timeout_at};

use self::held_input::HeldInput;
use crate::executor::Executor;
use crate::io::spool::Spool;
use crate::replication;
use crate::state::acl;
use crate::state::client::Client;
use crate::state::limits::{Limits, client_memory};
use crate::state::mailbox::Mailbox;
use crate::state::server::Server;
use crate::sys::endpoints::Endpoints;

/// A blocked client's further input waits in memory up to this size, and then on the disk.
const BLOCKED_INPUT_MAX: usize = 1 << 20;

/// An unauthenticated client with more unsent replies is not served until it reads them, and is
/// dropped if that takes too long.
const STRANGER_OUTPUT_MAX: u64 = 1 << 10;
const STRANGER_PATIENCE: Duration = Duration::from_secs(2);

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

/// When a socket that has been served is to close.
#[derive(PartialEq, Eq)]
pub enum Closing {
    Now,
    /// Its client sent `SHUTDOWN`, and takes the closing to mean that the server has gone.
    AtExit,
}

pub async fn serve(stream: impl Stream, server: &Server, endpoints: Endpoints) -> Closing {
    let id = server.last_client_id.fetch_add(1, Relaxed) + 1;
    server.introspection.traffic.connections_received.fetch_add(1, Relaxed);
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
    let (executor, limits) = (Executor::new(server, client), Limits::new(server));
    let mut connection = Connection { executor, limits, arriving: None, held_input: None, stream };
    if !is_admitted {
        server.introspection.traffic.connections_rejected.fetch_add(1, Relaxed);
        connection.executor.output.error(acl::PROTECTED_MODE_REFUSAL);
        connection.executor.client.is_closing = true;
    }
    if let Err(error) = connection.run().await {
        connection.executor.client.shutdown = None;
        tracing::debug!(client = id, "connection lost: {error}");
    } else if let Some(psync) = connection.executor.client.accepted_psync.take() {
        connection.executor.requests = Default::default();
        // Boxed, or every connection would carry its state.
        Box::pin(replication::feed(server, *psync, &mut connection.stream)).await;
    }
    connection.executor.let_stall_pass().await;
    if connection.executor.client.shutdown.is_some() { Closing::AtExit } else { Closing::Now }
}

struct Connection<'s, S> {
    executor: Executor<'s>,
    limits: Limits<'s>,
    /// The start of a request that is too large to wait for its end in memory.
    arriving: Option<Spool>,
    held_input: Option<Box<HeldInput>>,
    stream: S,
}

impl<S: Stream> Connection<'_, S> {
    async fn run(&mut self) -> io::Result<()> {
        while !self.executor.client.is_closing {
            self.limits.apply_to(&mut self.executor.requests);
            let was_stranger = self.is_stranger();
            self.executor.requests.set_authenticated(!was_stranger);
            let mut parsed = self.executor.requests.parse();
            if self.executor.requests.needs_restoring() {
                self.restore_input().await?;
                parsed = self.executor.requests.parse();
            }
            let parsed_bytes = self.executor.requests.buffered_bytes();
            self.executor.gather().await;
            while self.executor.has_work() {
                if self.executor.server.loading.has_store() {
                    self.executor.run().await;
                    self.release_output().await?;
                } else {
                    self.run_during_recovery().await?;
                }
                if self.executor.client.shutdown.is_some() && self.is_shutdown_final().await {
                    return Ok(());
                }
                if self.executor.is_blocked() {
                    self.wait_until_served(parsed_bytes).await?;
                }
                if self.executor.output.is_long() && !self.executor.client.is_closing {
                    poll_fn(|cx| self.poll_make_room(cx)).await?;
                }
            }
            let has_more_input = self.executor.requests.buffered_bytes() > parsed_bytes
                || (was_stranger && !self.executor.requests.is_empty());
            self.executor.clear();
            if was_stranger
                && self.is_stranger()
                && self.executor.output.unsent_len() > STRANGER_OUTPUT_MAX
            {
                timeout(STRANGER_PATIENCE, poll_fn(|cx| self.poll_send(cx))).await??;
            }
            if let Err(error) = parsed
                && !std::mem::replace(&mut self.executor.client.is_closing, true)
            {
                self.executor.output.error(format!("ERR {error}"));
            }
            if !has_more_input && !self.executor.client.is_closing {
                self.bound_input();
                if client_memory::is_tight() && self.has_partial_request() {
                    self.wait_for_memory().await;
                }
                poll_fn(|cx| self.poll_event(cx, usize::MAX)).await?;
                self.forward_mail().await?;
            }
        }
        self.executor.let_stall_pass().await;
        self.executor.withdraw();
        poll_fn(|cx| match self.poll_send(cx) {
            Poll::Pending => self.pending_unless_idle(),
            sent => sent,
        })
        .await
    }

    #[inline]
    fn is_stranger(&self) -> bool {
        self.executor.server.acl.is_stranger(&self.executor.client.account)
    }

    /// Never waits for the client to read, since others may be waiting for its turn to end.
    async fn wait_until_served(&mut self, parsed_bytes: usize) -> io::Result<()> {
        while self.executor.is_blocked() {
            let share = client_memory::fair_share(self.executor.server);
            let input_max = parsed_bytes + BLOCKED_INPUT_MAX.min(share);
            let deadline = self.executor.deadline();
            let event = poll_fn(|cx| self.poll_event(cx, input_max));
            let event = match deadline {
                Some(deadline) => timeout_at(deadline, event).await.ok(),
                None => Some(event.await),
            };
            event.transpose()?;
            if self.executor.client.is_closing {
                break;
            }
            self.forward_mail().await?;
            self.executor.let_stall_pass().await;
            if self.executor.has_turn() {
                self.executor.take_turn().await;
            } else if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                self.executor.time_out();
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

    /// Follows whatever adds to the output, before any of that is sent.
    async fn release_output(&mut self) -> io::Result<()> {
        let Executor { server, client, output, is_lagging, .. } = &self.executor;
        if *is_lagging || self.limits.is_too_far_behind(output.unsent_len(), client.is_listening())
        {
            server.introspection.traffic.connections_lagging.fetch_add(1, Relaxed);
            let client = client.id();
            tracing::warn!(client, "disconnecting a client that is too far behind its replies");
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        self.hold_replies().await;
        if self.executor.output.is_long() {
            let _ = poll_fn(|cx| Poll::Ready(self.poll_make_room(cx))).await?;
        }
        Ok(())
    }

    /// No reply leaves before the journal holds what it observed, and a pipeline's wait for those of
    /// other connections that are ready.
    async fn hold_replies(&mut self) {
        let (server, position) = (self.executor.server, self.executor.session.observed());
        let journal = server.store.journal();
        if std::mem::take(&mut self.executor.client.awaits_sync) {
            self.executor.account_memory();
            poll_fn(|cx| journal.poll_synced(position, cx)).await;
        } else if !journal.is_safe(position) {
            self.executor.account_memory();
            // Connections that are ready run first, so that one write serves them all.
            tokio::task::yield_now().await;
            let wait = poll_fn(|cx| journal.poll_safe(position, cx));
            server.introspection.events.time("journal-wait", wait).await;
        } else if self.executor.requests.len() > 1
            && !self.executor.has_work()
            && !client_memory::is_tight()
        {
            self.executor.account_memory();
            // Replies that leave together wake a client with many connections only once.
            tokio::task::yield_now().await;
        }
    }

    /// Sends replies until there is input, mail or a turn. Many clients write a whole pipeline before
    /// they read any of it, so a blocked send must not stop the reading.
    fn poll_event(&mut self, cx: &mut Context<'_>, input_max: usize) -> Poll<io::Result<()>> {
        let _ = self.poll_send(cx)?;
        let is_holding = self.held_input.is_some();
        if is_holding && !self.executor.is_blocked() {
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
            server.introspection.traffic.count_read(len);
            self.limits.note_activity();
            return Poll::Ready(Ok(()));
        }
        if client.mailbox.has_mail() || self.executor.has_turn() {
            return Poll::Ready(Ok(()));
        }
        self.pending_unless_idle()
    }

    /// Gets replies out of memory: to the client, or else to the spool while that has room.
    fn poll_make_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.poll_send(cx)?.is_ready() || self.executor.output.spool_backlog() {
            return Poll::Ready(Ok(()));
        }
        self.pending_unless_idle()
    }

    /// As in Redis, `timeout` spares clients that are waiting for the server.
    fn pending_unless_idle(&mut self) -> Poll<io::Result<()>> {
        self.executor.give_up_room();
        self.executor.account_memory();
        let Executor { client, requests, output, .. } = &self.executor;
        client.mailbox.profile.note_buffers(requests, output);
        let is_waiting = self.executor.is_blocked() || client.is_listening();
        if !is_waiting && self.limits.is_idle_too_long() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        Poll::Pending
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Executor { server, client, output, .. } = &mut self.executor;
        // Every wait for the socket comes through here.
        if client.mailbox.is_killed() {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        while let bytes @ [_, ..] = output.unsent()? {
            let sent = ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))?;
            if sent == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            output.advance(sent);
            server.introspection.traffic.count_write(sent);
            self.limits.note_activity();
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}
