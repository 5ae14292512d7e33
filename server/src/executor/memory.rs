//! Accounting for the memory that a client holds while it waits. See [`client_memory`].

use super::Executor;
use crate::state::limits::client_memory;

impl Executor<'_> {
    /// Reports how much memory the client holds, having shed some if memory is tight. It is called
    /// before every wait that can be long.
    #[inline]
    pub fn account_memory(&mut self) {
        if client_memory::is_tight() {
            self.shed_memory();
        }
        let Self { server, client, requests, output, .. } = self;
        let (input, argument_table) = requests.capacities();
        let input = if self.restored.is_some() { 0 } else { input + argument_table };
        let blocked = self.wait.memory();
        let queued = client.queue.as_ref().map_or(0, |queue| queue.memory());
        let watches = client.watched.as_ref().map_or(0, |watched| watched.weight());
        let names = client.subscriptions.weight() + watches + client.caching.prefix_weight;
        self.holding.set(server, input + blocked + queued, output.memory() + names);
    }

    /// Gives up the client's share of the memory for requests read back from a spool, so that a
    /// wait that may never end does not hold up other large requests. A paused client keeps its
    /// share, since a pause does end, and holds the other clients back too.
    #[inline]
    pub fn release_restored(&mut self) {
        if !self.wait.is_pause() {
            self.restored = None;
        }
    }

    #[cold]
    fn shed_memory(&mut self) {
        self.requests.shrink();
        self.client.meter.shrink();
        self.output.shed(client_memory::fair_share(self.server));
    }
}
