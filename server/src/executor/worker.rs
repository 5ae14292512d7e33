//! How a connection's task waits for the driver, without holding up the other tasks of its thread.

use std::future::poll_fn;
use std::task::Poll;

use thermocline_storage::driver::Host;
use thermocline_storage::{Misses, Session, Store};
use tokio::task::block_in_place;

use crate::scripting::rejoin_workers;
use crate::state::command::{Command, Flags};
use crate::state::server::Server;

pub(super) struct Worker<'s> {
    pub server: &'s Server,
    /// The command that has to run again.
    pub command: &'static Command,
}

impl Host for Worker<'_> {
    async fn load(&self, _: &Store, misses: Misses) -> Misses {
        let Server { loader, stats, .. } = self.server;
        stats.events.time("cold-read", loader.load(misses)).await.unwrap_or_default()
    }

    async fn wait(&self, store: &Store, session: &Session) {
        let Server { scripting, stats, .. } = self.server;
        let _stalled = session.waits_for_disk().then(|| stats.write_stalls.join());
        poll_fn(|context| {
            // Polling the store takes the execution lock, which a slow script may hold for long.
            if scripting.stall.is_on() {
                return Poll::Ready(());
            }
            store.poll_unblocked(session, context)
        })
        .await;
    }

    async fn run_long<T>(&self, work: impl FnOnce() -> T) -> T {
        let _migration = if self.command.flags.contains(Flags::CONNECTS_OUT) {
            Some(self.server.migration_slots.acquire().await)
        } else {
            None
        };
        let slot = self.server.long_command_slots.acquire().await;
        let output = block_in_place(work);
        drop(slot);
        rejoin_workers().await;
        output
    }
}
