//! The writes of a long command that have outgrown its memory, and that others must not see yet.
//!
//! They lie in the cold tier, in a collection of their own. That is under construction until the
//! command commits, and so a crash discards it. The commit marks it as [`PendingWork::Commit`] instead,
//! and its rows are then copied to their places in steps. Their keys stay hidden until the mark is
//! gone, so recovery can simply copy them all again.
//!
//! ```text
//! key    collection id | the row's table | its key as on disk; if long, its start and a SHA-256
//! value  length of the row's key if that is long, or else 0 (4) | that key | the row's value
//! ```

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};

use super::scan::Page;
use super::spill_batch::SpillBatch;
use crate::base::error::Failure;
use crate::base::row::{Id, PendingWork, RowKey, U48_LEN, Value};
use crate::base::units::KB;
use crate::cold::{BATCH_ROW_OVERHEAD, ColdSnapshot, ColdTier};
use crate::engine::store::Store;

/// The longest key that the cold tier would store in order, after the collection's id and a table.
const KEY_LEN_MAX: usize = 256 - U48_LEN - 1;

/// Rows sort here as they do elsewhere, unless their keys share this many bytes.
const ORDERED_LEN: usize = KEY_LEN_MAX - SHA256_OUTPUT_LEN;

/// What is read at a time, and what one hold of the lock copies.
const STEP_ROWS_MAX: usize = 2 * KB;
const STEP_BYTES_MAX: usize = 256 * KB;

#[derive(Clone, Copy)]
pub(crate) struct Spill(pub Id);

impl Spill {
    fn prefix(self) -> RowKey {
        RowKey::collection(self.0)
    }

    /// Where `row` lies, and whether that leaves out some of its key.
    fn place_of(self, row: &RowKey) -> (RowKey, bool) {
        let key = row.disk_key();
        if key.len() < KEY_LEN_MAX {
            return (self.prefix().join(&[&row[..1], &key]), false);
        }
        let digest = digest(&SHA256, &key);
        (self.prefix().join(&[&row[..1], &key[..ORDERED_LEN], digest.as_ref()]), true)
    }

    /// Returns a row and its value, which is empty if the row was deleted.
    fn decode(place: &RowKey, stored: &[u8]) -> Result<(RowKey, Value), Failure> {
        let parts = stored
            .split_first_chunk()
            .and_then(|(len, rest)| rest.split_at_checked(u32::from_be_bytes(*len) as usize));
        let (key, value) = parts.ok_or_else(|| Failure::new("a spilled row cannot be read"))?;
        let key = if key.is_empty() { &place[1 + U48_LEN..] } else { key };
        Ok((RowKey::from_parts(&[key]), value.into()))
    }

    /// Adds rows, in place of any earlier values.
    pub fn write(self, store: &Store, rows: BTreeMap<RowKey, Value>) -> Result<(), Failure> {
        let bytes: usize = rows.iter().map(|(row, value)| row.len() + value.len()).sum();
        let capacity = bytes + rows.len() * (KEY_LEN_MAX + BATCH_ROW_OVERHEAD);
        let mut batch = SpillBatch::new(store, capacity, false);
        let mut stored = Vec::new();
        for (row, value) in rows {
            let (place, is_shortened) = self.place_of(&row);
            let key = if is_shortened { &row[..] } else { &[] };
            stored.clear();
            stored.extend((key.len() as u32).to_be_bytes());
            stored.extend_from_slice(key);
            stored.extend_from_slice(&value);
            batch.put(&place, &stored)?;
        }
        batch.commit()
    }

    /// What was written to `row`, if anything.
    pub fn get(self, cold: &ColdTier, row: &RowKey) -> Result<Option<Value>, Failure> {
        let (place, _) = self.place_of(row);
        let Some(stored) = cold.get(&place)?.present() else { return Ok(None) };
        Ok(Some(Self::decode(&place, &stored)?.1))
    }

    /// Lays the spilled rows from `from` on over `page`, which ends early if there are many.
    pub(super) fn overlay(
        self,
        cold: &ColdTier,
        page: &mut Page,
        (prefix, from): (&RowKey, &RowKey),
        most: usize,
    ) -> Result<(), Failure> {
        let from_key = from.disk_key();
        let start = self.prefix().join(&[&from[..1], &from_key[..from_key.len().min(ORDERED_LEN)]]);
        let mut rows = BTreeMap::new();
        let mut bytes = 0;
        let mut group = from.clone();
        let scan = cold.scan(&self.prefix().join(&[prefix]), &start, |place, stored| {
            // The page may only end where no earlier row can follow.
            let key = &place[1 + U48_LEN..];
            let next_group = RowKey::from_parts(&[&key[..key.len().min(1 + ORDERED_LEN)]]);
            if page.resume.as_ref().is_some_and(|end| next_group >= *end) {
                return ControlFlow::Break(Ok(()));
            }
            if (rows.len() >= most || bytes >= STEP_BYTES_MAX) && next_group > group {
                page.end_at(&next_group);
                return ControlFlow::Break(Ok(()));
            }
            group = next_group;
            match Self::decode(&place, stored) {
                Ok((row, _)) if row < *from => {}
                Ok((row, value)) => {
                    bytes += stored.len();
                    rows.insert(row, value);
                }
                Err(failure) => return ControlFlow::Break(Err(failure)),
            }
            ControlFlow::Continue(())
        })?;
        scan.break_value().transpose()?;
        page.overlay(prefix, rows.iter(), usize::MAX);
        Ok(())
    }

    /// Visits all that is stored, a few rows at a time. No read is under way during a visit.
    fn each_step(
        self,
        cold: &ColdTier,
        mut visit: impl FnMut(Vec<(RowKey, Value)>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let prefix = self.prefix();
        let mut from = Some(prefix.clone());
        while let Some(start) = from {
            let mut rows = Vec::new();
            let mut bytes = 0;
            let scan = cold.scan(&prefix, &start, |place, stored| {
                if rows.len() >= STEP_ROWS_MAX || bytes >= STEP_BYTES_MAX {
                    return ControlFlow::Break(place);
                }
                bytes += stored.len();
                rows.push((place, stored.into()));
                ControlFlow::Continue(())
            })?;
            from = scan.break_value();
            visit(rows)?;
        }
        Ok(())
    }

    /// Takes back what was written since `earlier` was taken.
    pub fn restore(self, store: &Store, earlier: &ColdSnapshot) -> Result<(), Failure> {
        self.each_step(&store.cold, |rows| {
            let mut batch = SpillBatch::new(store, 0, false);
            for (place, stored) in rows {
                let old = store.cold.get_with(&place, earlier.reads())?;
                if *old != *stored {
                    batch.put(&place, &old)?;
                }
            }
            batch.commit()
        })
    }

    /// Hands `put` every row in steps, and last those that turn the spill into garbage.
    pub fn apply(
        self,
        cold: &ColdTier,
        mut put: impl FnMut(Vec<(RowKey, Value)>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.each_step(cold, |rows| {
            let rows = rows.iter().map(|(place, stored)| Self::decode(place, stored));
            put(rows.collect::<Result<_, _>>()?)
        })?;
        put(vec![
            (PendingWork::Commit.row(self.0), Value::ABSENT),
            (PendingWork::DeadCollection.row(self.0), Value::MARK),
        ])
    }
}
