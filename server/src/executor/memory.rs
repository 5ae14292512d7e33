//! What a client holds while it waits. See [`client_memory`].

use super::Executor;
use crate::client_memory;

impl Executor<'_> {
    /// Comes before every wait.
    #[inline]
    pub fn account_memory(&mut self) {
        if client_memory::is_tight() {
            self.shed_memory();
        }
        let Self { server, client, requests, output, .. } = self;
        let (input, argument_table) = requests.capacities();
        // A blocked command is kept a second time, for whoever serves it.
        let copies = match self.waiter {
            Some(_) => 2,
            None => usize::from(self.restored.is_none()),
        };
        let queued = client.queue.as_ref().map_or(0, |queue| queue.bytes());
        let watches = client.watched.as_ref().map_or(0, |watched| watched.weight());
        let names = client.subscriptions.weight() + watches + client.caching.prefix_weight;
        let requests = copies * (input + argument_table) + queued;
        self.holding.set(server, requests, output.memory() + names);
    }

    #[cold]
    fn shed_memory(&mut self) {
        self.requests.shrink();
        self.client.meter.shrink();
        self.output.shed(client_memory::fair_share(self.server));
    }
}
