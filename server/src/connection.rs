//! One connection: read, parse, run, reply.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use thermocline_proto::reply::ReplyWriter;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::client::Client;
use crate::executor::Executor;
use crate::server::Server;

pub async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, server: Arc<Server>) {
    let id = server.counters.connections_received.fetch_add(1, Relaxed) + 1;
    server.counters.connected_clients.fetch_add(1, Relaxed);
    let mut connection = Connection { stream, executor: Executor::new(&server, Client::new(id)) };
    if let Err(error) = connection.run().await {
        tracing::debug!(client = id, "connection lost: {error}");
    }
    server.counters.connected_clients.fetch_sub(1, Relaxed);
}

struct Connection<'s, S> {
    stream: S,
    executor: Executor<'s>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<'_, S> {
    async fn run(&mut self) -> io::Result<()> {
        while !self.executor.client.is_closing && poll_fn(|cx| self.poll_receive(cx)).await? > 0 {
            let parsed = self.executor.requests.parse();
            while self.executor.has_work() {
                self.executor.run().await;
                self.wait_for_journal().await;
                if self.executor.output.is_long() {
                    poll_fn(|cx| self.poll_make_room(cx)).await?;
                }
            }
            self.executor.clear();
            if let Err(error) = parsed
                && !std::mem::replace(&mut self.executor.client.is_closing, true)
            {
                self.executor.output.error(format!("ERR {error}"));
            }
        }
        poll_fn(|cx| self.poll_send(cx)).await
    }

    /// No reply leaves before the journal holds what it observed.
    async fn wait_for_journal(&mut self) {
        let (journal, position) =
            (self.executor.server.store.journal(), self.executor.session.observed());
        if !journal.is_safe(position) {
            // Connections that are ready run first, so that one write serves them all.
            tokio::task::yield_now().await;
            poll_fn(|cx| journal.poll_safe(position, cx)).await;
        }
    }

    /// Sends replies until more input arrives. Many clients write a whole pipeline before they read
    /// any of it, so a blocked send must not stop the reading.
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let _ = self.poll_send(cx)?;
        pin!(self.stream.read_buf(self.executor.requests.input())).poll(cx)
    }

    /// Gets replies out of memory: to the client, or else to the spool while that has room.
    fn poll_make_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.poll_send(cx)?.is_ready() || self.executor.output.spool_backlog() {
            return Poll::Ready(Ok(()));
        }
        Poll::Pending
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let output = &mut self.executor.output;
        while let bytes @ [_, ..] = output.unsent()? {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => output.advance(sent),
            }
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}
