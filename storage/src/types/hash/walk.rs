//! Walking and picking fields, leaving out those that have expired but are still stored.

use std::ops::Range;

use super::{Form, Hash, INDEX, deadline_of, has_passed, split_packed, value_of};
use crate::base::error::{Result, Stop};
use crate::base::row::{BATCH_KEY_BYTES_MAX, Part, RowKey, Value};
use crate::base::units::Millis;
use crate::btree::Direction;
use crate::engine::external;
use crate::engine::txn::batches::{Placement, read_each};
use crate::engine::txn::view::{PREFETCH_MAX, Reads, View};
use crate::types::names;

/// The most blocks into which a [`Picker`] divides the stored fields, which bounds its memory.
const BLOCKS_MAX: u64 = 1 << 16;

/// A range of a hash's stored fields, in an order that only a write changes.
pub struct Span(Range<u64>);

impl Hash {
    pub fn all(&self) -> Span {
        Span(0..self.stored_len())
    }

    /// One step of `HSCAN`, and the next cursor.
    pub fn scan_span(&self, view: &mut View<'_>, cursor: u64, count: u64) -> Result<(Span, u64)> {
        let (ranks, next) = names::scan_ranks(view, INDEX, &self.entry, cursor, count)?;
        Ok((Span(ranks), next))
    }

    pub fn each_field(
        &self,
        view: &mut View<'_>,
        span: Span,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<()> {
        if Form::of(&self.entry) != Form::WithSubKeys || self.entry.expired_elements > 0 {
            return self.each(view, span, |field, _| visit(field));
        }
        let mut items = INDEX.cursor(span.0, Direction::Forward);
        while let Some(item) = items.next(view, &self.entry)? {
            visit(names::name_of(item));
        }
        Ok(())
    }

    /// Visits each field with its value.
    pub fn each(
        &self,
        view: &mut View<'_>,
        span: Span,
        mut visit: impl FnMut(&[u8], &[u8]),
    ) -> Result<()> {
        self.each_with_deadline(view, span, |field, value, _| {
            visit(field, value);
            Ok(())
        })
    }

    /// Visits each field with its value and its deadline.
    #[inline]
    pub fn each_with_deadline<E: From<Stop>>(
        &self,
        view: &mut View<'_>,
        span: Span,
        mut visit: impl FnMut(&[u8], &[u8], Option<Millis>) -> Result<(), E>,
    ) -> Result<(), E> {
        let now = view.expiry_time();
        self.each_stored(view, span.0, |view, field, content| {
            let (deadline, value) = (deadline_of(content), value_of(content));
            if has_passed(deadline, now) {
                return Ok(());
            }
            let external = external::load(view, &self.entry, value)?;
            visit(field, external.as_deref().unwrap_or(value), deadline)
        })
    }

    /// Visits each field with its content, whether or not it has expired.
    fn each_stored<E: From<Stop>>(
        &self,
        view: &mut View<'_>,
        ranks: Range<u64>,
        mut visit: impl FnMut(&mut View<'_>, &[u8], &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        if let Some(start) = Form::of(&self.entry).packed_item_start() {
            let mut items = INDEX.cursor(ranks, Direction::Forward);
            while let Some(item) = items.next(view, &self.entry)? {
                let (field, content) = split_packed(&item[start..]);
                visit(view, field, content)?;
            }
            return Ok(());
        }
        self.each_sub_key(view, ranks, |view, row, content| {
            visit(view, names::name_of(row.in_part()), &content)
        })
    }

    /// Visits the sub-keys of the fields with `ranks`, each with its content.
    #[inline]
    pub(super) fn each_sub_key<'a, R: Reads<'a>, E: From<Stop>>(
        &self,
        txn: &mut R,
        ranks: Range<u64>,
        mut visit: impl FnMut(&mut R, &RowKey, Value) -> Result<(), E>,
    ) -> Result<(), E> {
        let len = ranks.end - ranks.start;
        txn.view().expect_work(len)?;
        let mut items = INDEX.cursor(ranks, Direction::Forward);
        let mut rows = Vec::with_capacity(PREFETCH_MAX.min(len as usize));
        loop {
            rows.clear();
            let mut key_bytes = 0;
            while rows.len() < PREFETCH_MAX
                && key_bytes < BATCH_KEY_BYTES_MAX
                && let Some(item) = items.next(txn.view(), &self.entry)?
            {
                key_bytes += item.len();
                rows.push(self.entry.part_row(Part::SubKey, &[], item));
            }
            if rows.is_empty() {
                return Ok(());
            }
            read_each(txn, &rows, Placement::Neighbours, |txn, row, content| {
                if content.is_empty() {
                    return Err(Stop::inconsistent("a hash lacks a field").into());
                }
                txn.view().spend(content.len() as u64 / 1024)?;
                visit(txn, row, content)
            })?;
        }
    }

    /// Prepares to pick live fields by rank. That takes one descent of the index for each expired
    /// field that is still stored. Usually there is none.
    pub fn picker(&self, view: &mut View<'_>) -> Result<Picker<'_>> {
        let len = self.stored_len();
        let mut live_before = Vec::new();
        let block_len = len.div_ceil(BLOCKS_MAX).max(16);
        if self.entry.expired_elements > 0 {
            view.spend(len / block_len / 256)?;
            let mut expired = vec![0; len.div_ceil(block_len) as usize];
            self.each_expired_rank(view, |rank| expired[(rank / block_len) as usize] += 1)?;
            let mut live = 0;
            for expired in expired {
                live_before.push(live);
                live += block_len - expired;
            }
        }
        Ok(Picker { hash: self, block_len, live_before })
    }
}

/// Finds fields by their ranks among the [`Hash::len`] live ones.
pub struct Picker<'a> {
    hash: &'a Hash,
    block_len: u64,
    /// For each block of stored fields, the number of live fields before it. Empty if all are live.
    live_before: Vec<u64>,
}

impl Picker<'_> {
    pub fn span(&self, view: &mut View<'_>, ranks: Range<u64>) -> Result<Span> {
        if self.live_before.is_empty() || ranks.is_empty() {
            return Ok(Span(ranks));
        }
        Ok(Span(self.stored_rank(view, ranks.start)?..self.stored_rank(view, ranks.end - 1)? + 1))
    }

    fn stored_rank(&self, view: &mut View<'_>, rank: u64) -> Result<u64> {
        let block = self.live_before.partition_point(|before| *before <= rank) - 1;
        let start = block as u64 * self.block_len;
        let now = view.expiry_time();
        let end = self.hash.stored_len().min(start + self.block_len);
        let mut live = self.live_before[block];
        let mut stored_rank = start;
        self.hash.each_stored(view, start..end, |_, _, content| {
            live += u64::from(!has_passed(deadline_of(content), now));
            stored_rank += u64::from(live <= rank);
            Ok::<_, Stop>(())
        })?;
        Ok(stored_rank)
    }
}
