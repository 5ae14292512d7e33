//! A connection's waits for the server to start and to stop.

use std::future::poll_fn;
use std::io;
use std::pin::pin;

use thermocline_proto::reply::ReplyWriter;

use super::{Connection, Stream};
use crate::state::clients::Replies;
use crate::state::shutdown;

impl<S: Stream> Connection<'_, S> {
    /// Answers one request, or else waits until there is a store to run it on.
    #[cold]
    pub(super) async fn run_during_recovery(&mut self) -> io::Result<()> {
        if !self.executor.answer_without_store() {
            poll_fn(|cx| self.poll_send(cx)).await?;
            self.executor.server.loading.wait_for_store().await;
        }
        Ok(())
    }

    /// Waits for the outcome of the client's `SHUTDOWN`. If the shutdown is cancelled or fails, the
    /// client gets an error and is served again.
    #[cold]
    pub(super) async fn is_shutdown_final(&mut self) -> bool {
        let Some(mut ticket) = self.executor.client.shutdown.take() else { return false };
        let is_final = {
            let mut outcome = pin!(ticket.is_final());
            poll_fn(|cx| {
                // The shutdown goes on whether or not the client reads its earlier replies.
                let _ = self.poll_send(cx);
                outcome.as_mut().poll(cx)
            })
            .await
        };
        let client = &mut self.executor.client;
        if is_final {
            client.shutdown = Some(ticket);
        } else {
            client.is_closing = false;
            if client.replies == Replies::On {
                self.executor.output.error(shutdown::FAILED);
            }
        }
        is_final
    }
}
