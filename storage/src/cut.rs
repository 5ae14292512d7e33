//! Cuts: moving dirty rows to the cold tier, so that it is the whole database as of one position.

use std::sync::Arc;
use std::time::{Duration, Instant};

use thermocline_proto::schema;

use crate::cold::ColdTier;
use crate::error::Failure;
use crate::hot::DirtyRows;
use crate::journal::Position;
use crate::lock::Locked;
use crate::options::{Budget, KB};
use crate::row::{Millis, Table};
use crate::state::State;
use crate::store::Store;
use crate::uses::{RecentUses, usage_row};

/// Frozen rows made clean in one hold of the lock.
const THAWED_PER_HOLD: usize = 512;

const TICK: Duration = Duration::from_millis(100);

/// After this long without a write, everything is cut and flushed, which lets the journal go and
/// brings deletions to the sweeper and to compaction.
const IDLE_AFTER: Duration = Duration::from_secs(3);

/// The same happens this often under a trickle of writes.
const FLUSH_INTERVAL_MAX: Duration = Duration::from_secs(60);

/// While compactions are behind, a cut may shrink to this size.
const SLOWED_SIZE_MIN: usize = 256 * KB;

/// The dirty rows and the catalog at one moment between transactions.
pub(crate) struct Cut {
    rows: Arc<DirtyRows>,
    catalog: schema::Catalog,
    /// If they are being tracked.
    uses: Option<RecentUses>,
}

impl Cut {
    pub fn freeze(state: &mut State, seed: u64, next: DirtyRows) -> Self {
        state.cut_at = state.position();
        let uses = Some(std::mem::take(&mut state.uses)).filter(|_| state.options.tracks_uses());
        let mut catalog = state.catalog.stored(seed, state.cut_at);
        catalog.replication = Some(state.tap.stored());
        Self { rows: state.hot.freeze(next), catalog, uses }
    }

    /// Takes every key that was written for used, since a crash has lost the truth.
    pub fn assume_uses(&mut self, now: Millis) {
        if let Some(uses) = &mut self.uses {
            let keys =
                self.rows.iter().map(|(key, _)| key).filter(|row| row.table() == Table::Keys);
            keys.for_each(|key| uses.note(key, now));
        }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn write(&mut self, cold: &ColdTier) -> Result<(), Failure> {
        let changed = self.rows.iter().filter(|(_, row)| row.needs_writing());
        // The leading bytes decide nearly every comparison without a visit to the row.
        let mut rows: Vec<_> = changed.map(|(key, row)| (leading(key), key, row)).collect();
        rows.sort_unstable_by(|a, b| (a.0, a.1).cmp(&(b.0, b.1)));
        let size: usize = self.rows.iter().map(|(key, row)| key.len() + row.value.len() + 8).sum();
        let mut batch = cold.batch(size + 4096);
        for (_, key, row) in rows {
            batch.put(key, &row.value);
            batch.note_freed(key, (row.disk_len as usize).saturating_sub(row.value.len()));
        }
        if let Some(uses) = &mut self.uses {
            let keys = self.rows.iter().filter(|(key, _)| key.table() == Table::Keys);
            for (key, row) in keys.filter(|(_, row)| row.value.is_empty()) {
                uses.forget(key);
                row.needs_writing().then(|| batch.delete(&usage_row(key)));
            }
            uses.write(&mut batch);
        }
        batch.put_catalog(&self.catalog);
        batch.commit()
    }
}

fn leading(key: &[u8]) -> u128 {
    let (mut bytes, len) = ([0; 16], key.len().min(16));
    bytes[..len].copy_from_slice(&key[..len]);
    u128::from_be_bytes(bytes)
}

impl Store {
    /// Returns once the cold tier holds every write that came before the call.
    pub(crate) fn cut_now(&self) {
        let _turn = self.cut_turn.lock();
        self.cut_if(|_| true);
    }

    /// Only with `cut_turn`. `is_wanted` is asked under the lock, at the very point of the cut.
    pub(crate) fn cut_if(&self, is_wanted: impl FnOnce(&mut Locked<'_>) -> bool) {
        let expected_len = self.state.lock().hot.dirty_len();
        let next = DirtyRows::with_capacity(expected_len);
        let mut locked = self.lock();
        if !is_wanted(&mut locked)
            || (locked.state.position() == locked.state.cut_at && locked.state.uses.len() == 0)
        {
            return;
        }
        // One copy is the batch, and one the memtable's.
        let size_max = locked.options().memory.saturating_sub(2 * locked.state.hot.dirty_bytes());
        let mut cut = Cut::freeze(&mut locked.state, self.seed, next);
        locked.wake_blocked();
        drop(locked);

        // A clean row carries no position, so no row may become clean before it is safe.
        self.journal.sync(cut.catalog.position);
        // Recovery can rebuild the backlog only from the cut on.
        self.feed.write();
        self.before_copy.get().inspect(|listener| listener(size_max));
        while let Err(failure) = cut.write(&self.cold) {
            self.outlast(failure);
        }

        let mut locked = self.lock();
        locked.state.hot.advance_epoch();
        for start in (0..cut.len()).step_by(THAWED_PER_HOLD) {
            locked.state.hot.thaw(start..cut.len().min(start + THAWED_PER_HOLD));
            locked.yield_to_clients();
        }
        let _freed_off_the_lock = locked.state.hot.end_cut();
        drop(locked);
        if cut.rows.iter().any(|(row, _)| row.table() == Table::Chores) {
            self.sweeper.ring();
        }
    }

    /// Pauses if the cold tier has failed for lack of space: RocksDB resumes by itself once there is
    /// some, and the journal holds everything meanwhile. Any other failure ends the process.
    fn outlast(&self, failure: Failure) {
        if !failure.is_out_of_space() || self.cutter.is_closed() {
            failure.fatal();
        }
        std::thread::sleep(5 * TICK);
    }

    /// Follows a change to the budget, the hot tier's limit or the leeway.
    ///
    /// A large cut merges more writes to a row, and dirty rows answer reads as well as clean ones.
    /// While compactions are behind, cuts shrink instead: that slows writers without longer waits.
    pub(crate) fn size_cuts(&self, state: &mut State) {
        let Budget { dirty, dirty_max, .. } = state.budget;
        let was_backlogged = state.is_backlogged();
        state.cut_size = if state.leeway < 1.0 {
            ((dirty as f64 * state.leeway.powi(2)) as usize).max(dirty.min(SLOWED_SIZE_MIN))
        } else {
            (state.hot.limit / 5 * 2).clamp(dirty, dirty_max)
        };
        if was_backlogged && !state.is_backlogged() {
            self.wake_blocked(state);
        }
    }

    /// Holds a cut back while the cold tier is behind with compacting or flushing.
    fn pace(&self) {
        let leeway = self.cold.pace();
        let mut state = self.state.lock();
        state.leeway = leeway;
        self.size_cuts(&mut state);
        // The cut's own copy comes on top.
        let memtables_max = (2 * state.budget.memtables).saturating_sub(state.hot.dirty_bytes());
        drop(state);
        self.cold.await_flush(memtables_max);
    }

    /// The background thread that cuts, flushes and trims the journal.
    pub(crate) fn run_cutter(&self) {
        let start = self.state.lock().position();
        let mut written = (start, Instant::now());
        let mut flushed = written;
        while self.cutter.wait(TICK) {
            let state = self.state.lock();
            let (position, needs_cut) = (state.position(), state.needs_cut());
            let Budget { journal: journal_max, memtables: memtables_max, .. } = state.budget;
            let durable_at = state.durable_at;
            drop(state);
            if position != written.0 {
                written = (position, Instant::now());
            }
            let unflushed = position - flushed.0.max(durable_at);
            if unflushed == 0 {
                flushed.1 = Instant::now();
            }
            let is_due =
                written.1.elapsed() >= IDLE_AFTER || flushed.1.elapsed() >= FLUSH_INTERVAL_MAX;
            let needs_flush = unflushed >= journal_max || (unflushed > 0 && is_due);
            if needs_cut || needs_flush {
                self.pace();
                self.cut_now();
                // The gauger's own tick is too slow for a small disk. It reports any failure.
                self.gauger.ring();
            }
            // RocksDB would only notice full memtables during the next cut, and then hold that too.
            if needs_flush || (needs_cut && self.cold.unflushed_bytes() > memtables_max / 8 * 7) {
                let cut_at = self.state.lock().cut_at;
                // Waiting for a refused flush would stop all writers until a compaction ends.
                match self.cold.start_flush() {
                    Ok(true) => flushed = (cut_at, Instant::now()),
                    Ok(false) => {}
                    Err(failure) => self.outlast(failure),
                }
            }
            if durable_at < position {
                self.trim_journal(durable_at);
            }
        }
    }

    /// Lets go of the journal as far as RocksDB has flushed, whoever made it do so.
    fn trim_journal(&self, known: Position) {
        let catalog = self.cold.durable_catalog().unwrap_or_else(|failure| failure.fatal());
        let durable_at = catalog.map_or(0, |catalog| catalog.position);
        if durable_at > known {
            let mut locked = self.lock();
            locked.state.durable_at = durable_at;
            locked.wake_blocked();
            drop(locked);
            self.cold.note_flushed().unwrap_or_else(|failure| failure.fatal());
            self.journal.trim(durable_at);
            self.tidier.ring();
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::options::{KB, MB};
    use crate::testing::TestStore;

    #[test]
    fn cuts_grow_with_the_hot_tier_and_shrink_behind_compactions() {
        let store = TestStore::with(|options| options.memory = 140 * MB);
        let mut state = store.state.lock();
        state.budget = state.options.budget();
        let mut size = |hot_limit: usize, leeway: f64| {
            (state.hot.limit, state.leeway) = (hot_limit * MB, leeway);
            store.size_cuts(&mut state);
            state.cut_size
        };
        assert_eq!([0, 40, 100].map(|limit| size(limit, 1.0)), [10 * MB, 16 * MB, 24 * MB]);
        assert_eq!([0.5, 0.0].map(|leeway| size(100, leeway)), [10 * MB / 4, 256 * KB]);
    }
}
