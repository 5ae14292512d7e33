//! Reads the cold rows that transactions have missed, off the execution lock.

use crate::base::row::{RowKey, Value};
use crate::base::units::MB;
use crate::engine::store::Store;
use crate::hot::Epoch;

/// What one load may bring in. A command that needs more comes back for it.
const LOAD_BYTES_MAX: usize = MB;

/// The threads among which one load may be shared.
const THREADS_MAX: usize = 16;

/// Cold rows on their way to the hot tier.
#[derive(Debug, Default)]
pub struct Misses {
    wanted: Vec<RowKey>,
    pub(super) loaded: Vec<(RowKey, Value)>,
    /// The hot tier's epoch at the first miss. See [`HotTier::fill`].
    pub(super) epoch: Epoch,
    pub(super) is_for_write: bool,
}

impl Misses {
    /// The rows that are yet to be loaded.
    pub fn row_count(&self) -> usize {
        self.wanted.len()
    }

    pub(super) fn push(&mut self, row: RowKey, epoch: Epoch) {
        if self.wanted.is_empty() {
            self.epoch = epoch;
        }
        self.wanted.push(row);
    }

    pub(super) fn clear(&mut self) {
        self.wanted.clear();
    }

    /// Loads a writer's one miss if that needs no disk, and tells whether it did. A writer's row is
    /// often new, which RocksDB's filters know. For any other row, asking twice would be a waste.
    pub fn load_from_memory(&mut self, store: &Store) -> bool {
        if let ([row], true) = (&self.wanted[..], self.is_for_write)
            && let Some(value) = store.cold.get_from_memory(row)
        {
            self.loaded.extend(self.wanted.pop().map(|row| (row, value)));
        }
        self.wanted.is_empty()
    }

    /// Reads the rows from the disk, blocking. [`Locked::fill`] takes the result.
    ///
    /// A row that cannot be read stays cold. The command that needs it is detached after a few
    /// loads and meets the error then, while its neighbours in a pipeline are spared.
    pub fn load(&mut self, store: &Store) {
        let mut rows = std::mem::take(&mut self.wanted);
        let first = rows.first().cloned();
        rows.sort_unstable();
        rows.dedup();
        let values = store.cold.get_many(&rows, LOAD_BYTES_MAX).unwrap_or_default();
        // The first row is the stopped command's own, so with it each load makes progress.
        if let Some(first) = first.filter(|first| rows[values.len()..].contains(first))
            && let Ok(value) = store.cold.get(&first)
        {
            self.loaded.push((first, value));
        }
        self.loaded.extend(rows.into_iter().zip(values));
    }

    /// The same with a thread for every `rows_per_thread` rows, so that the reads overlap.
    pub(super) fn load_in_parallel(&mut self, store: &Store, rows_per_thread: usize) {
        let rows_per_thread = rows_per_thread.max(self.wanted.len().div_ceil(THREADS_MAX));
        let others = self.wanted.split_off(rows_per_thread.min(self.wanted.len()));
        let share = |rows: &[RowKey]| Self { wanted: rows.to_vec(), ..Self::default() };
        let mut shares: Vec<Self> = others.chunks(rows_per_thread).map(share).collect();
        std::thread::scope(|scope| {
            for share in &mut shares {
                // Without a thread the rows stay cold, until their commands miss them again.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || share.load(store));
            }
            self.load(store);
        });
        self.loaded.extend(shares.into_iter().flat_map(|share| share.loaded));
    }
}
