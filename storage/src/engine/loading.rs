//! Reads the cold rows that transactions have missed, off the execution lock.

use std::ops::{Range, RangeInclusive};

use crate::base::row::{BATCH_KEY_BYTES_MAX, RowKey, Value};
use crate::base::units::{KB, MB};
use crate::cold::NEIGHBOURS_MIN;
use crate::engine::store::Store;
use crate::engine::txn::page_load::PageLoad;
use crate::hot::Epoch;

/// What one load may bring in, and what all that are under way may together. A command that needs
/// more comes back for it. These rows are outside the hot tier's budget.
const LOAD_BYTES: RangeInclusive<usize> = 32 * KB..=256 * KB;
const ALL_LOADS_BYTES_MAX: usize = 4 * MB;

/// A batch whose rows are longer than expected may exceed its share this many times.
const OVERSHOOT_MAX: usize = 4;

/// The rows that are sorted and read together. Batches follow the order of the commands, so a load
/// that reaches its size limit serves the first commands fully rather than each one partly.
const BATCH_LEN_MAX: usize = 64;

/// The threads among which one load may be shared.
const THREADS_MAX: usize = 16;

/// Cold rows on their way to the hot tier.
#[derive(Debug, Default)]
pub struct Misses {
    /// In the order in which the commands need them.
    wanted: Vec<RowKey>,
    /// The bytes of the keys in `wanted`.
    key_bytes: usize,
    /// The stretches of `wanted` that are neighbours on disk.
    neighbours: Vec<Range<usize>>,
    pub(super) loaded: Vec<(RowKey, Value)>,
    /// What a scan has asked for. It goes to its session, not to the hot tier.
    pub(super) page: Option<Box<PageLoad>>,
    /// The hot tier's epoch at the first miss. See [`HotTier::fill`].
    pub(super) epoch: Epoch,
    pub(super) is_for_write: bool,
    /// The client's previous load found no row at all.
    pub(super) follows_absent_rows: bool,
}

impl Misses {
    /// Rows that a scan of the cold tier has read, which began at `epoch`.
    pub(super) fn scanned(loaded: Vec<(RowKey, Value)>, epoch: Epoch) -> Self {
        Self { loaded, epoch, ..Self::default() }
    }

    /// The rows that are yet to be loaded, with those of any page.
    pub fn row_count(&self) -> usize {
        self.wanted.len() + self.page.as_ref().map_or(0, |page| page.most)
    }

    /// The single rows that are yet to be loaded.
    pub(super) fn wanted_len(&self) -> usize {
        self.wanted.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.row_count() == 0
    }

    /// Leaves the row for a later load if this one has enough.
    pub(super) fn push(&mut self, row: RowKey, epoch: Epoch) {
        if self.wanted.is_empty() {
            self.epoch = epoch;
            self.key_bytes = 0;
        }
        if self.key_bytes < 2 * BATCH_KEY_BYTES_MAX {
            self.key_bytes += row.len();
            self.wanted.push(row);
        }
    }

    pub(super) fn clear(&mut self) {
        self.wanted.clear();
        self.neighbours.clear();
        self.page = None;
    }

    /// Notes that the rows from the `first` on ascend, with few others between them on disk.
    pub(super) fn note_neighbours(&mut self, first: usize) {
        if self.wanted.len() - first >= NEIGHBOURS_MIN {
            self.neighbours.push(first..self.wanted.len());
        }
    }

    pub(super) fn has_found_nothing(&self) -> bool {
        self.loaded.iter().all(|(_, value)| value.is_empty())
    }

    /// Loads a lone miss if that needs no disk, and tells whether it did. RocksDB's filters know
    /// most absent rows, and a writer's row is often new. For a row that is likely to exist, asking
    /// twice would be a waste.
    pub fn load_from_memory(&mut self, store: &Store) -> bool {
        if let ([row], true) = (&self.wanted[..], self.is_for_write || self.follows_absent_rows)
            && let Some(value) = store.cold.get_from_memory(row)
        {
            self.loaded.extend(self.wanted.pop().map(|row| (row, value)));
        }
        self.is_empty()
    }

    /// Reads the rows from the disk, blocking. The driver adds them to the hot tier. `loads` is how
    /// many are under way in all.
    ///
    /// A row that cannot be read stays cold. The command that needs it is detached after a few
    /// loads and meets the error then, while its neighbours in a pipeline are spared.
    pub fn load(&mut self, store: &Store, loads: usize) {
        let mut wanted = std::mem::take(&mut self.wanted).into_iter();
        let mut neighbours = std::mem::take(&mut self.neighbours).into_iter().peekable();
        let len = wanted.len();
        let share = ALL_LOADS_BYTES_MAX / loads.max(1);
        let mut bytes_left = share.clamp(*LOAD_BYTES.start(), *LOAD_BYTES.end());
        if let Some(page) = &mut self.page {
            page.read(&store.cold, bytes_left);
        }
        self.loaded.reserve(len);
        while wanted.len() > 0 && bytes_left > 0 {
            let at = len - wanted.len();
            let (rows, values) = if let Some(run) = neighbours.next_if(|run| run.start == at) {
                let rows = Vec::from_iter(wanted.by_ref().take(run.len()));
                let values = store.cold.get_neighbours(&rows, bytes_left, None);
                (rows, values.unwrap_or_default())
            } else {
                let end = neighbours.peek().map_or(len, |run| run.start).min(at + BATCH_LEN_MAX);
                let coming = wanted.as_slice()[..end - at].iter().enumerate();
                let fits = |(index, row): &(usize, &RowKey)| {
                    *index < store.cold.rows_within(row.table(), bytes_left)
                };
                let count = coming.take_while(fits).count();
                let mut rows = Vec::from_iter(wanted.by_ref().take(count));
                let first = rows[0].clone();
                rows.sort_unstable();
                rows.dedup();
                let values =
                    store.cold.get_many(&rows, OVERSHOOT_MAX * bytes_left).unwrap_or_default();
                // The first wanted row belongs to the stopped command. It is read even if the batch
                // ended early, so that every load makes progress.
                if at == 0
                    && rows[values.len()..].contains(&first)
                    && let Ok(value) = store.cold.get(&first)
                {
                    self.loaded.push((first, value));
                }
                (rows, values)
            };
            bytes_left = bytes_left.saturating_sub(values.iter().map(|value| value.len()).sum());
            self.loaded.extend(rows.into_iter().zip(values));
        }
    }

    /// Like [`Misses::load`], with a thread for every `rows_per_thread` rows, so that reads
    /// overlap.
    pub(super) fn load_in_parallel(&mut self, store: &Store, rows_per_thread: usize) {
        let rows_per_thread = rows_per_thread.max(self.wanted.len().div_ceil(THREADS_MAX));
        self.neighbours.retain(|run| run.end <= rows_per_thread);
        let others = self.wanted.split_off(rows_per_thread.min(self.wanted.len()));
        let share = |rows: &[RowKey]| Self { wanted: rows.to_vec(), ..Self::default() };
        let mut shares: Vec<Self> = others.chunks(rows_per_thread).map(share).collect();
        std::thread::scope(|scope| {
            for share in &mut shares {
                // Without a thread the rows stay cold, until their commands miss them again.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || share.load(store, 1));
            }
            self.load(store, 1);
        });
        self.loaded.extend(shares.into_iter().flat_map(|share| share.loaded));
    }
}
