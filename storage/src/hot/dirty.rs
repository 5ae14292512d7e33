//! The rows written between two checkpoints.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::mark::{CommandId, Mark};
use super::row_map::RowMap;
use crate::base::row::{RowKey, Table, Value};
use crate::base::units::Position;

/// The memory for a dirty row's entry and hash slots, allowing for spare capacity.
pub(super) const ROW_OVERHEAD: usize = size_of::<(RowKey, DirtyRow)>() + 32;

/// Whether the cold tier has a row, once earlier checkpoints have reached it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnDisk {
    No,
    Yes,
    Unknown,
}

pub(crate) struct DirtyRow {
    pub value: Value,
    /// No reply may show this value until the journal holds this much.
    pub position: Position,
    pub on_disk: OnDisk,
    /// The length of the row on disk, where that is known.
    pub disk_len: u32,
    mark: AtomicU8,
}

impl DirtyRow {
    /// A row that is about to be written. Its value starts out absent.
    pub(super) fn new(position: Position, on_disk: OnDisk, disk_len: usize, mark: Mark) -> Self {
        let disk_len = disk_len as u32;
        Self { value: Value::ABSENT, position, on_disk, disk_len, mark: mark.0.into() }
    }

    #[inline]
    pub(super) fn mark(&self) -> Mark {
        Mark(self.mark.load(Relaxed))
    }

    #[inline]
    pub(super) fn note_use(&self, user: CommandId) {
        let mark = self.mark().after_use(user);
        if mark != self.mark() {
            self.mark.store(mark.0, Relaxed);
        }
    }

    /// Whether a checkpoint must write the row. It need not if the row was created and deleted
    /// since the last one.
    pub fn needs_writing(&self) -> bool {
        !self.value.is_empty() || self.on_disk != OnDisk::No
    }
}

/// In order of first write, so that an index names a row until the next checkpoint.
pub(crate) type DirtyRows = RowMap<DirtyRow>;

pub(super) fn weight(key: &RowKey, value: &Value) -> usize {
    ROW_OVERHEAD + key.heap_size() + value.heap_size()
}

/// The rows of one [`DirtyRows`] that a scan of the cold tier might not meet, sorted. Most
/// workloads never scan, so a table's rows are only added once a scan asks for them.
#[derive(Default)]
pub(crate) struct NewKeys {
    pub(super) sorted: BTreeSet<RowKey>,
    rows_seen: [usize; Table::ALL.len()],
}

impl NewKeys {
    /// Looks at up to `most` more rows, and tells whether that was all.
    pub(super) fn catch_up(&mut self, rows: &DirtyRows, table: Table, most: usize) -> bool {
        let seen = &mut self.rows_seen[table as usize];
        let end = seen.saturating_add(most).min(rows.len());
        for (key, row) in &rows[*seen..end] {
            if key.table() == table && row.on_disk != OnDisk::Yes {
                self.sorted.insert(key.clone());
            }
        }
        *seen = end;
        end == rows.len()
    }

    /// Notes that a rollback has removed the dirty rows from index `len` on.
    pub(super) fn forget_from(&mut self, len: usize) {
        self.rows_seen.iter_mut().for_each(|seen| *seen = len.min(*seen));
    }
}
