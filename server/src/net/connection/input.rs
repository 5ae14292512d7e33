//! Requests that are too large to wait for their end in memory.
//!
//! The start of one goes to a spool, so a client that never sends the end costs no memory.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;

use tokio::task::block_in_place;

use super::{Connection, Stream};
use crate::app::governor;
use crate::executor::Executor;
use crate::io::spool::{Share, Spool};
use crate::scripting::rejoin_workers;
use crate::state::limits::client_memory;

/// Reading more than this from a spool would hold up the thread's other connections.
const QUICK_READ_MAX: usize = 1 << 20;

impl<S: Stream> Connection<'_, S> {
    /// Comes before the next read. A request that cannot be spooled stays in memory, and counts.
    #[inline]
    pub(super) fn bound_input(&mut self) {
        let Executor { server, requests, restored, .. } = &mut self.executor;
        *restored = None;
        let (read_max, kept_max) = match client_memory::is_tight() {
            true => (client_memory::fair_share(server) / 2, client_memory::fair_share(server)),
            false => (usize::MAX, client_memory::comfortable() / 4),
        };
        requests.set_read_max(read_max);
        if requests.buffered_bytes() > if self.arriving.is_some() { 0 } else { kept_max } {
            if let Err(error) = self.spool_input() {
                tracing::debug!("cannot spool a large request: {error}");
            }
            self.executor.account_memory();
        }
    }

    pub(super) fn has_partial_request(&self) -> bool {
        self.executor.requests.buffered_bytes() > 0 || self.arriving.is_some()
    }

    /// A client that is disconnected meanwhile stops waiting: its memory is what the others need.
    pub(super) async fn wait_for_memory(&mut self) {
        self.executor.account_memory();
        let Executor { server, client, .. } = &self.executor;
        let (mailbox, mut wait) = (&client.mailbox, pin!(governor::let_catch_up(server)));
        poll_fn(|cx| if mailbox.is_killed() { Poll::Ready(()) } else { wait.as_mut().poll(cx) })
            .await;
    }

    #[cold]
    fn spool_input(&mut self) -> io::Result<()> {
        let Executor { server, requests, .. } = &mut self.executor;
        requests.set_aside(|bytes| match &mut self.arriving {
            Some(spool) => spool.append(&[bytes], Share::Half),
            none => {
                let mut spool = Spool::create(&server.data_path)?;
                spool.append(&[bytes], Share::Half).map(|()| *none = Some(spool))
            }
        })
    }

    /// Brings back a request whose end has arrived.
    #[cold]
    pub(super) async fn restore_input(&mut self) -> io::Result<()> {
        let Some(spool) = self.arriving.take() else { return Ok(()) };
        let len = spool.len() as usize;
        self.executor.account_memory();
        self.executor.restored = client_memory::room_to_restore(len).await;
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
