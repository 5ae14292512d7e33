//! Sorts a checkpoint's rows, and divides them between its batch and its drafts.

use std::hint::black_box;

use crate::base::budget::Budget;
use crate::base::error::Failure;
use crate::base::row::{RowKey, Table};
use crate::cold::{BATCH_ROW_OVERHEAD, BLOB_LEN_MIN, Batch, Drafts};
use crate::compression::Compressor;
use crate::engine::garbage::Garbage;
use crate::hot::{BATCH_LEN, DirtyRow, DirtyRows, OnDisk};

/// A row with the [`leading`] bytes of its key, which decide nearly every comparison without a visit to
/// the row.
type Sorted<'a> = (u128, &'a RowKey, &'a DirtyRow);

/// The memory that writing takes for each row beside any copies: for sorting, and for building a filter.
pub(super) const WRITING_BYTES_PER_ROW: usize = size_of::<Sorted<'_>>() + 10;

/// The rows that a checkpoint must write.
pub(super) struct SortedRows<'a> {
    rows: Vec<Sorted<'a>>,
    tables: [Portion; Table::ALL.len()],
}

/// What a checkpoint has for one table.
#[derive(Clone, Copy, Default)]
struct Portion {
    rows: usize,
    /// The most that the rows take in a batch.
    bytes: usize,
    blob_bytes: usize,
    is_drafted: bool,
}

impl<'a> SortedRows<'a> {
    pub fn new(frozen: &'a DirtyRows, garbage: &Garbage) -> Self {
        let mut rows = Vec::with_capacity(frozen.len());
        let mut tables = [Portion::default(); Table::ALL.len()];
        let changed =
            frozen.iter().filter(|(key, row)| row.needs_writing() && !garbage.contains(key));
        for (key, row) in changed {
            let (portion, len) = (&mut tables[key.table() as usize], row.value.len());
            portion.rows += 1;
            portion.bytes += key.len() + len + BATCH_ROW_OVERHEAD;
            portion.blob_bytes += if len >= BLOB_LEN_MIN { len } else { 0 };
            rows.push((leading(key), key, row));
        }
        rows.sort_unstable_by(|a, b| (a.0, a.1).cmp(&(b.0, b.1)));
        Self { rows, tables }
    }

    /// Chooses the tables that get drafts, and tells whether any does. Few rows had better gather in the
    /// memtables. Long ones would be written once more, by the compaction that moves them to blob files, so
    /// they count against a draft unless memory is `too_short` for a batch.
    pub fn choose_drafts(&mut self, budget: Budget, too_short: bool) -> bool {
        for (table, portion) in Table::ALL.into_iter().zip(&mut self.tables) {
            portion.is_drafted = table.is_cached()
                && portion.bytes >= budget.memtables / 3
                && (too_short || portion.blob_bytes <= portion.bytes / 4);
        }
        self.tables.iter().any(|portion| portion.is_drafted)
    }

    pub fn forgo_drafts(&mut self) {
        self.tables.iter_mut().for_each(|portion| portion.is_drafted = false);
    }

    /// The most that the rows without a draft take in a batch.
    pub fn batch_bytes(&self) -> usize {
        self.tables.iter().filter(|portion| !portion.is_drafted).map(|portion| portion.bytes).sum()
    }

    /// The share of all bytes that is for drafts.
    pub fn drafted_share(&self) -> f64 {
        let all: usize = self.tables.iter().map(|portion| portion.bytes).sum();
        (all - self.batch_bytes()) as f64 / all.max(1) as f64
    }

    pub fn plain(&self) -> impl Iterator<Item = (Table, &[u8])> {
        self.rows.iter().map(|(_, key, row)| (key.table(), &*row.value))
    }

    /// There must be `drafts` if any were chosen.
    pub fn write(
        &self,
        compressor: &mut Compressor,
        batch: &mut Batch<'_>,
        mut drafts: Option<&mut Drafts<'_>>,
    ) -> Result<(), Failure> {
        let mut rest = &self.rows[..];
        for portion in self.tables {
            let rows = rest.split_off(..portion.rows).unwrap_or_default();
            match (drafts.as_mut().filter(|_| portion.is_drafted), rows.first().zip(rows.last())) {
                (Some(drafts), Some((first, last))) => drafts.write(first.1..=last.1, |draft| {
                    store_each(rows, compressor, batch, |_, key, value| draft.put(key, value))
                })?,
                _ => store_each(rows, compressor, batch, |batch, key, value| {
                    batch.put(key, value);
                    Ok(())
                })?,
            }
        }
        Ok(())
    }
}

/// Passes `put` each row as the cold tier stores it, and notes in `batch` what that frees.
fn store_each(
    rows: &[Sorted<'_>],
    compressor: &mut Compressor,
    batch: &mut Batch<'_>,
    mut put: impl FnMut(&mut Batch<'_>, &RowKey, &[u8]) -> Result<(), Failure>,
) -> Result<(), Failure> {
    for rows in rows.chunks(BATCH_LEN) {
        // Sorted rows lie all over memory, so their cache misses are made to overlap.
        black_box(rows.iter().fold(0, |sum, (_, key, row)| sum ^ key.hash_word() ^ row.position));
        for (_, _, row) in rows {
            black_box(row.value.iter().step_by(64).take(4).fold(0, |sum, byte| sum ^ byte));
        }
        for (_, key, row) in rows {
            put(batch, key, compressor.stored_form(key.table(), &row.value))?;
            let old_len = (row.on_disk != OnDisk::Unknown).then_some(row.disk_len as usize);
            batch.note_replaced(key, old_len, row.value.len());
        }
    }
    Ok(())
}

fn leading(key: &[u8]) -> u128 {
    let mut bytes = [0; 16];
    let len = key.len().min(bytes.len());
    bytes[..len].copy_from_slice(&key[..len]);
    u128::from_be_bytes(bytes)
}
