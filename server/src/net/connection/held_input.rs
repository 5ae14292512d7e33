//! Spools the input that a blocked client sends beyond its share of memory.
//!
//! A disconnection is seen only after all earlier input has been read. So a blocked client's socket
//! is always read. Otherwise an element could be popped for a client that has gone, and be lost.

use std::io;
use std::pin::pin;
use std::task::{Context, Poll, ready};

use tokio::io::AsyncReadExt;

use super::{Connection, Stream};
use crate::io::spool::{Share, Spool};

const READ_BYTES: usize = 64 << 10;

/// Spooled input. It comes after the bytes in the request queue, and before those in the socket.
pub(super) struct HeldInput {
    spool: Spool,
    /// How many of the spool's bytes have been moved to the request queue.
    taken: u64,
}

impl HeldInput {
    fn len(&self) -> u64 {
        self.spool.len() - self.taken
    }
}

impl<S: Stream> Connection<'_, S> {
    /// Reads from the socket to the disk, and returns the number of bytes.
    #[cold]
    pub(super) fn poll_hold_input(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let mut bytes = Vec::with_capacity(READ_BYTES);
        let len = ready!(pin!(self.stream.read_buf(&mut bytes)).poll(cx))?;
        if len > 0
            && let Err(error) = self.hold(&bytes)
        {
            let client = self.executor.client.id();
            tracing::warn!(client, "disconnecting a blocked client that sent too much: {error}");
            return Poll::Ready(Err(error));
        }
        Poll::Ready(Ok(len))
    }

    fn hold(&mut self, bytes: &[u8]) -> io::Result<()> {
        let server = self.executor.server;
        let held = match &mut self.held_input {
            Some(held) => held,
            none => {
                let spool = Spool::create(&server.data_path)?;
                none.insert(Box::new(HeldInput { spool, taken: 0 }))
            }
        };
        if held.len() + bytes.len() as u64 > server.settings().client_query_buffer_limit as u64 {
            return Err(io::Error::other("it has reached client-query-buffer-limit"));
        }
        held.spool.append(&[bytes], Share::Half)
    }

    /// Moves one socket read's worth of bytes from the spool to the request queue.
    #[cold]
    pub(super) fn take_held_input(&mut self) -> io::Result<()> {
        let Some(held) = &mut self.held_input else { return Ok(()) };
        let input = self.executor.requests.input();
        let start = input.len();
        let len = held.len().min((input.capacity() - start) as u64);
        input.resize(start + len as usize, 0);
        held.spool.read(&mut input[start..], held.taken)?;
        held.taken += len;
        held.spool.release(held.taken);
        if held.len() == 0 {
            self.held_input = None;
        }
        Ok(())
    }
}
