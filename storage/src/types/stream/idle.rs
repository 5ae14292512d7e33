//! Pending entries by how long they have been idle, for `XREADGROUP CLAIM`.
//!
//! A group gets its `Idle` tree when it is first asked for such entries, so other groups pay nothing
//! for it. From then on that tree names the same ids as `Pending`.

use super::id::{Words, read_words};
use super::{ConsumerNumber, Group, Index, Pending, Stream, StreamId};
use crate::base::error::{Result, Stop};
use crate::base::units::Millis;
use crate::btree::Direction;
use crate::engine::entry::Entry;
use crate::engine::sorter::Sorter;
use crate::engine::txn::Txn;

/// Released entries sort first.
fn item(pending: Pending) -> Words<4> {
    let is_owned = pending.owner != ConsumerNumber::NOBODY;
    Words::of([is_owned.into(), pending.delivered_at, pending.id.ms, pending.id.seq])
}

/// Removes an entry from a group's `Idle` tree, if that has it.
pub(super) fn forget(txn: &mut Txn<'_>, entry: &mut Entry, group: u64, old: Pending) -> Result<()> {
    let name = Index::Idle.of(group);
    let item = item(old);
    let spot = name.tree().find(txn, entry, item.as_ref())?;
    if spot.item() == Some(item.as_ref()) { name.tree().remove(txn, entry, spot) } else { Ok(()) }
}

impl Stream {
    /// Returns up to `most` pending entries that were delivered no later than `latest`, longest idle
    /// first, and the delivery time of the next. Entries that the stream no longer has are left out.
    pub fn longest_idle(
        &mut self,
        txn: &mut Txn<'_>,
        group: &mut Group,
        latest: Option<Millis>,
        most: u64,
    ) -> Result<(Vec<Pending>, Option<Millis>)> {
        if !group.tracks_idle {
            self.build_idle(txn, group)?;
        }
        let name = Index::Idle.of(group.number);
        let len = name.tree().len(txn, &self.entry)?;
        let mut found = Vec::new();
        let mut start = 0;
        while start < len {
            // A cursor loads ahead over its whole range, so the stretches start short and grow.
            let end = len.min(4 * start + 16);
            let mut cursor = name.tree().cursor(start..end, Direction::Forward);
            while let Some([_, _, ms, seq]) = cursor.next(txn, &self.entry)?.map(read_words) {
                let id = StreamId::new(ms, seq);
                if self.locate(txn, id)?.is_none() {
                    continue;
                }
                let pending = self.pending(txn, group, id)?;
                let pending =
                    pending.ok_or_else(|| Stop::inconsistent("an idle entry is not pending"))?;
                if found.len() as u64 == most || Some(pending.delivery_time()) > latest {
                    return Ok((found, Some(pending.delivery_time())));
                }
                found.push(pending);
            }
            start = end;
        }
        Ok((found, None))
    }

    fn build_idle(&mut self, txn: &mut Txn<'_>, group: &mut Group) -> Result<()> {
        let count = self.pending_count(txn, group, None)?;
        txn.expect_work(count)?;
        group.tracks_idle = true;
        self.save_group(txn, group)?;
        let mut items = Sorter::new(txn);
        let mut walk = group.pending(None, StreamId::ZERO..=StreamId::MAX, count);
        while let Some(pending) = walk.next(txn, self)? {
            items.push(txn, &[item(pending).as_ref()], &[])?;
        }
        let id = self.entry.id().expect("a stream always has an id");
        Index::Idle.of(group.number).tree().builder(id).fill(txn, items)
    }

    /// Brings the group's `Idle` tree, if it keeps one, in line with a change to a pending entry.
    #[inline]
    pub(super) fn track_idle(
        &mut self,
        txn: &mut Txn<'_>,
        group: &Group,
        old: Option<Pending>,
        new: Option<Pending>,
    ) -> Result<()> {
        if !group.tracks_idle {
            return Ok(());
        }
        if let Some(old) = old {
            forget(txn, &mut self.entry, group.number, old)?;
        }
        let Some(new) = new else { return Ok(()) };
        // A client that waits for idle entries may now get one sooner than it had reckoned.
        txn.events().signal(self.entry.name());
        Index::Idle.of(group.number).tree().insert_sorted(txn, &mut self.entry, &[item(new)])
    }
}
