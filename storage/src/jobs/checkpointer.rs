//! Takes checkpoints, has RocksDB flush them, and deletes the journal that they make needless.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::budget::Budget;
use crate::base::error::Failure;
use crate::base::units::Position;
use crate::engine::store::Store;

const TICK: Duration = Duration::from_millis(100);

/// After this long without a write, everything is checkpointed and flushed. Old journal files can
/// then be deleted, and the sweeper and compactions get to see recent deletions.
const IDLE_AFTER: Duration = Duration::from_secs(3);

/// Under a trickle of writes, everything is checkpointed and flushed at least this often.
const FLUSH_INTERVAL_MAX: Duration = Duration::from_secs(60);

pub(crate) struct Checkpointer {
    store: Arc<Store>,
    /// The end of the journal, and when it was first seen there.
    written: Sighting,
    /// The position up to which the latest flush was begun, and the last time that a flush began or
    /// nothing needed one.
    flushed: Sighting,
}

#[derive(Clone, Copy)]
struct Sighting {
    position: Position,
    time: Instant,
}

impl Sighting {
    fn now(position: Position) -> Self {
        Self { position, time: Instant::now() }
    }
}

impl Checkpointer {
    pub fn new(store: Arc<Store>) -> Self {
        let start = Sighting::now(store.state().position());
        Self { store, written: start, flushed: start }
    }

    pub fn run(mut self) {
        while self.store.alarms.checkpointer.wait(TICK) && self.store.damage().is_none() {
            self.tick();
        }
    }

    fn tick(&mut self) {
        let state = self.store.state();
        let position = state.position();
        let durable_at = state.durable_at();
        let needs_checkpoint = state.needs_checkpoint();
        let budget = state.budget();
        drop(state);

        let needs_flush = self.needs_flush(position, durable_at, budget);
        if needs_checkpoint || needs_flush {
            self.pace();
            self.store.checkpoint_now();
            // Measure the disk now: a small one could fill up before the monitor's next tick.
            self.store.alarms.disk_monitor.ring();
        }
        // Full memtables are flushed now. RocksDB would notice them only during the next
        // checkpoint, and would then hold that checkpoint in memory too.
        let are_memtables_full = || self.store.cold.unflushed_bytes() > budget.memtables / 8 * 7;
        if needs_flush || (needs_checkpoint && are_memtables_full()) {
            self.start_flush();
        }
        if durable_at < position
            && let Err(failure) = self.trim_journal(durable_at)
        {
            self.store.endure(failure);
        }
        // If no write has followed a checkpoint with drafts, no other flush will.
        if durable_at == position
            && self.store.cold.has_spent_drafts()
            && let Err(failure) = self.store.cold.flush()
        {
            self.store.endure(failure);
        }
    }

    fn needs_flush(&mut self, position: Position, durable_at: Position, budget: Budget) -> bool {
        if position != self.written.position {
            self.written = Sighting::now(position);
        }
        let unflushed = position - self.flushed.position.max(durable_at);
        if unflushed == 0 {
            self.flushed.time = Instant::now();
            return false;
        }
        unflushed >= budget.journal
            || self.written.time.elapsed() >= IDLE_AFTER
            || self.flushed.time.elapsed() >= FLUSH_INTERVAL_MAX
    }

    /// Holds a checkpoint back while the cold tier is behind with compacting or flushing.
    fn pace(&self) {
        let headroom = self.store.cold.pace();
        let mut state = self.store.state();
        self.store.ease_stall(&mut state, |state| state.set_headroom(headroom));
        // The checkpoint's own copy comes on top of the memtables.
        let memtables_max =
            (2 * state.budget().memtables).saturating_sub(state.hot().dirty_bytes());
        drop(state);
        self.store.cold.await_flush(memtables_max);
    }

    fn start_flush(&mut self) {
        let checkpoint_at = self.store.state().checkpoint_at();
        match self.store.cold.start_flush() {
            Ok(true) => self.flushed = Sighting::now(checkpoint_at),
            // A later tick tries again. Waiting here would stop all writers until a compaction
            // ends.
            Ok(false) => {}
            Err(failure) => self.store.endure(failure),
        }
    }

    /// Deletes the journal up to the latest flushed checkpoint, whichever thread caused the flush.
    fn trim_journal(&self, known: Position) -> Result<(), Failure> {
        let store = &self.store;
        let catalog = store.cold.durable_catalog()?;
        let durable_at = catalog.map_or(0, |catalog| catalog.position);
        if durable_at > known {
            let mut locked = store.lock();
            locked.state.note_durable(durable_at);
            locked.wake_blocked();
            drop(locked);
            store.cold.note_flushed()?;
            store.journal.trim(durable_at);
            store.alarms.merger.ring();
            store.alarms.compactor.ring();
        }
        Ok(())
    }
}
