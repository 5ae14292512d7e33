//! Frees memory a segment at a time: its rows are dropped or moved, and then the segment is freed.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::CleanRows;
use super::index::{Index, Place};
use super::segment::{Queue, Record, Stored, is_large};
use crate::base::row::Table;
use crate::base::units::MB;
use crate::compression::{SHORT_ROW_LEN_MAX, is_eligible};
use crate::hot::mark::Mark;

/// Probation must hold what a command has loaded until that command runs again.
pub(in crate::hot) const PROBATION_BYTES_MIN: usize = MB;

/// Records are handled in batches of this many, so that their cache misses in the index overlap.
const BATCH_LEN: usize = 16;

/// Work is counted in rows. Moving this many bytes, and perhaps compressing them, counts as one
/// more.
const BYTES_PER_WORK: usize = 32;

/// The work of moving a large row. Its bytes are not copied, but a few such rows fill a segment.
const LARGE_ROW_WORK: usize = 16;

/// For each byte of a long row that is compressed, this many must have come from the disk.
const LOADED_PER_COMPRESSED_BYTE: usize = 128;

/// A key's row is *slight* if this many of it fit in the mean row of its segment, as when it lies among
/// its leaves or chunks. It saves a load for little memory, so it need not have been reused.
const SLIGHT_ROWS_PER_ROW: usize = 4;

/// The bytes that probation keeps in a full tier of `limit` bytes.
pub(super) fn probation_share(limit: usize) -> usize {
    (limit / 32).max(PROBATION_BYTES_MIN)
}

/// Whether protected rows fill a tier that has reached its `limit`.
pub(super) fn is_protected_full(on_probation: usize, limit: usize, was_full: bool) -> bool {
    // Probation grows and shrinks with every checkpoint, so a little room counts as none.
    let room_min = if was_full { limit / 2 } else { 0 };
    on_probation <= room_min.max(probation_share(limit) / 2 * 3)
}

/// A segment that is being emptied, over several holds of the lock if need be.
#[derive(Clone, Copy)]
pub(super) struct Victim {
    /// The first record that has not been dealt with.
    next: Place,
    /// The segment was chosen for its garbage and not its age, so its rows are moved and not
    /// dropped.
    is_wasteful: bool,
    /// A key's row that takes less than this is *slight*.
    slight_len: usize,
}

impl CleanRows {
    /// Does about `work` rows' work to shrink to `limit` bytes, and tells whether the limit is met.
    #[inline]
    pub fn shrink(&mut self, limit: usize, mut work: usize) -> bool {
        loop {
            let is_over = self.bytes() > limit || self.segments.is_short_of_numbers();
            let Some(victim) = self.victim.take().or_else(|| self.choose_victim(limit, is_over))
            else {
                return true;
            };
            // Moving rows frees little, so a tier that is far too large drops them all.
            let is_urgent = self.bytes() > limit + (limit / 32).max(limit.min(MB));
            work = work.saturating_sub(self.empty_some(victim, is_urgent));
            if work == 0 {
                return !is_over;
            }
        }
    }

    #[inline]
    fn choose_victim(&mut self, limit: usize, is_over: bool) -> Option<Victim> {
        let wasteful = self.segments.find_wasteful();
        let segment = match wasteful {
            Some(segment) => segment,
            None if is_over => self.least_recently_used(limit)?,
            None => return None,
        };
        self.segments.take_out(segment);
        let chosen = self.segments.get(segment);
        Some(Victim {
            next: Place { segment, offset: 0 },
            is_wasteful: wasteful.is_some(),
            slight_len: chosen.weight() / chosen.live_rows.max(1) as usize / SLIGHT_ROWS_PER_ROW,
        })
    }

    fn least_recently_used(&mut self, limit: usize) -> Option<usize> {
        self.has_been_full = true;
        let on_probation = self.segments.bytes_in(Queue::Probation);
        self.is_protected_full = is_protected_full(on_probation, limit, self.is_protected_full);
        if on_probation <= probation_share(limit) {
            while let Some(oldest) = self.segments.oldest(Queue::Protected) {
                let segment = self.segments.get(oldest);
                let unused_rows = segment.live_rows.saturating_sub(segment.used_rows.load(Relaxed));
                // Emptying a segment whose rows are nearly all in use would free little, so it is
                // skipped.
                if unused_rows >= segment.live_rows / 8 || segment.garbage >= segment.len / 8 {
                    return Some(oldest);
                }
                self.segments.promote(oldest);
            }
        }
        let oldest = self.segments.oldest(Queue::Probation);
        // With no segment left, the tier starts afresh.
        if oldest.is_none() {
            self.has_been_full = false;
            self.doorkeeper.forget();
            self.index = Index::default();
        }
        oldest
    }

    /// Whether to compress a row of `len` bytes that is being moved. A short one is tried once, as it
    /// becomes protected. A long one takes longer to compress than to read again, so those must
    /// earn it, and have their chance in every round.
    fn may_compress(&mut self, len: usize, becomes_protected: bool) -> bool {
        if len <= SHORT_ROW_LEN_MAX {
            return becomes_protected;
        }
        let left = self.loaded_bytes.checked_sub(len * LOADED_PER_COMPRESSED_BYTE);
        self.loaded_bytes = left.unwrap_or(self.loaded_bytes);
        left.is_some()
    }

    /// Deals with the victim's next records, and returns the work that this took.
    fn empty_some(&mut self, mut victim: Victim, is_urgent: bool) -> usize {
        let number = victim.next.segment;
        let segment = self.segments.get(number);
        if segment.live_rows == 0 {
            self.segments.free(number);
            return 1;
        }
        let bytes = segment.bytes().clone();
        let mut records = SmallVec::<[(Record<'_>, u64); BATCH_LEN]>::new();
        while records.len() < BATCH_LEN && victim.next.offset < segment.len {
            let record = Record::read(&bytes, victim.next.offset);
            victim.next.offset = record.extent.end;
            let hash = record.identity.hash_word();
            records.push((record, hash));
        }
        assert!(!records.is_empty(), "the segment's live rows lie in its records");
        std::hint::black_box(
            records.iter().fold(0, |sum, (_, hash)| sum ^ self.index.touch(*hash)),
        );

        let queue = segment.queue;
        let needs_reuse = queue == Queue::Probation && self.is_protected_full;
        let mut work = records.len();
        for (record, hash) in records {
            let place = Place { segment: number, offset: record.extent.start };
            let is_here = |indexed| (indexed == place).then_some(());
            let Some((found, ())) = self.index.find(hash, is_here) else { continue };
            let large = self.segments.retire(place);
            let is_slight = queue == Queue::Probation
                && record.identity.table() == Table::Keys
                && large.is_none()
                && record.extent.len() < victim.slight_len;
            if is_urgent || !(found.mark().is_kept(needs_reuse) || is_slight || victim.is_wasteful)
            {
                self.index.remove(found);
                if !matches!(&record.value, Stored::Here(absent) if absent.is_empty()) {
                    self.coverage
                        .exclude_below(record.identity.table(), record.identity.owner() + 1);
                }
                continue;
            }
            let (target, mark) = if victim.is_wasteful {
                (queue, found.mark())
            } else {
                (Queue::Protected, Mark::UNUSED)
            };
            let large = large.unwrap_or_default();
            let mut value = match record.value {
                Stored::Here(range) => &bytes[range],
                Stored::Large(_) => &large[..],
            };
            let new_place = if is_large(value.len()) {
                work += LARGE_ROW_WORK;
                self.segments.append_beside(target, record.identity, &large)
            } else {
                work += value.len() / BYTES_PER_WORK;
                let table = record.identity.table();
                if is_eligible(table, value) && self.may_compress(value.len(), target != queue) {
                    value = self.compressor.stored_form(table, value);
                }
                self.segments.append(target, record.identity, value)
            };
            self.index.update(found, mark, new_place);
        }
        self.victim = Some(victim);
        work
    }
}
