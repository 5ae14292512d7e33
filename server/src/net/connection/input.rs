//! Requests that are too large to keep in memory while they arrive.
//!
//! Such a request goes to a spool until it is complete, so a client that never finishes sending it
//! costs no memory.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;

use tokio::task::block_in_place;

use super::{Connection, Stream};
use crate::executor::Executor;
use crate::io::request_spool::set_aside;
use crate::scripting::rejoin_workers;
use crate::state::limits::{client_memory, governor};

/// Reading more than this from a spool would hold up the thread's other connections.
const QUICK_READ_MAX: usize = 1 << 20;

impl<S: Stream> Connection<'_, S> {
    /// Limits the size of the next read, and spools the start of a large request. If spooling
    /// fails, the request stays in memory and counts towards the client's memory.
    #[inline]
    pub(super) fn bound_input(&mut self) {
        let Executor { server, requests, restored, .. } = &mut self.executor;
        *restored = None;
        let (read_max, kept_max) = if client_memory::is_tight() {
            let share = client_memory::fair_share(server);
            (share / 2, share)
        } else {
            (usize::MAX, client_memory::request_kept_max())
        };
        requests.set_read_max(read_max);
        // Once the start of a request is in the spool, the rest follows it there.
        let kept_max = if self.arriving.is_some() { 0 } else { kept_max };
        if requests.buffered_bytes() > kept_max {
            if let Err(error) = set_aside(requests, &mut self.arriving, &server.data_path) {
                tracing::debug!("cannot spool a large request: {error}");
            }
            self.executor.account_memory();
        }
    }

    pub(super) fn has_partial_request(&self) -> bool {
        self.executor.requests.buffered_bytes() > 0 || self.arriving.is_some()
    }

    /// Waits while the process is over `maxmemory`. A client that is disconnected meanwhile stops
    /// waiting, since its memory is what the others need.
    pub(super) async fn wait_for_memory(&mut self) {
        self.executor.account_memory();
        let Executor { server, client, .. } = &self.executor;
        let mailbox = &client.mailbox;
        let mut wait = pin!(governor::let_catch_up(server));
        poll_fn(|cx| if mailbox.is_killed() { Poll::Ready(()) } else { wait.as_mut().poll(cx) })
            .await;
    }

    /// Reads a spooled request back into memory, now that all of it has arrived.
    #[cold]
    pub(super) async fn restore_input(&mut self) -> io::Result<()> {
        let Some(spool) = self.arriving.take() else { return Ok(()) };
        let len = spool.len() as usize;
        self.executor.account_memory();
        self.executor.restored = client_memory::reserve_for_restoring(len).await;
        governor::let_catch_up(self.executor.server).await;
        let mut restore = || self.executor.requests.restore(|bytes| spool.read(bytes, 0));
        if len <= QUICK_READ_MAX {
            return restore();
        }
        let outcome = block_in_place(restore);
        rejoin_workers().await;
        outcome
    }
}
