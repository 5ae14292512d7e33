//! Deadlines of fields.
//!
//! The key's header holds a time before which no field expires. Once that time has passed, opening
//! the key counts the expired fields, which takes one descent of the tree of deadlines. Readers
//! skip expired fields, so removing them can wait for a transaction that may write, and can go in
//! steps.
//!
//! A packed hash has no such tree. It loses all its expired fields at once, before any other write.

use super::{Hash, PACKED, deadline_of, find_stored, has_passed, remove_unpacked, split_packed};
use crate::base::error::{Result, Stop};
use crate::base::row::{U48_LEN, read_u48, u48};
use crate::base::units::Millis;
use crate::btree::{Buffer, Direction, Order, Tree};
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::types::names;

pub(in crate::types) const DEADLINES: Tree<'_> = Tree::named(b"d", Order::Sorted);

fn packed_deadline(item: &[u8]) -> Option<Millis> {
    deadline_of(split_packed(item).1)
}

/// Tells replicas and subscribers that a field has expired.
fn announce_expiry(txn: &mut Txn<'_>, entry: &Entry, field: &[u8]) {
    entry.propagate(txn, b"HDEL", Some(field));
    txn.events().name_expired_field(field);
}

impl Hash {
    /// Updates the tree of deadlines and the key's header after a field's deadline has changed.
    #[inline]
    pub(super) fn reschedule(
        &mut self,
        txn: &mut Txn<'_>,
        field: &[u8],
        old: Option<Millis>,
        new: Option<Millis>,
    ) -> Result<()> {
        if old == new {
            return Ok(());
        }
        let entry = &mut self.entry;
        if entry.is_sub_keyed() {
            let name = names::item(txn, field);
            let item = |deadline| Buffer::from_iter(u48(deadline).into_iter().chain(name.clone()));
            if let Some(item) = old.map(item) {
                let spot = DEADLINES.find_known(txn, entry, &item)?;
                DEADLINES.remove(txn, entry, spot)?;
            }
            if let Some(item) = new.map(item) {
                let spot = DEADLINES.find(txn, entry, &item)?;
                DEADLINES.insert(txn, entry, spot, &[&item])?;
            }
        }
        if new.is_some_and(|new| entry.element_deadline().is_none_or(|first| new < first)) {
            entry.edit_header(txn, |header| header.element_deadline = new)?;
        }
        Ok(())
    }

    /// The first deadline of a field that has not expired.
    pub(crate) fn earliest_deadline(&self, view: &mut View<'_>) -> Result<Option<Millis>> {
        let entry = &self.entry;
        let now = view.expiry_time();
        if entry.element_deadline().is_none() {
            return Ok(None);
        }
        if entry.is_sub_keyed() {
            return Ok(DEADLINES.at(view, entry, entry.expired_elements)?.item().map(read_u48));
        }
        let deadlines = Tree::packed_items(entry.body()).filter_map(packed_deadline);
        Ok(deadlines.filter(|deadline| !has_passed(Some(*deadline), now)).min())
    }

    pub(crate) fn count_expired(view: &mut View<'_>, entry: &Entry) -> Result<u64> {
        let now = view.expiry_time();
        if entry.is_sub_keyed() {
            return Ok(DEADLINES.find(view, entry, &u48(now))?.rank);
        }
        view.spend(Tree::len_of_key(entry) / 64)?;
        let deadlines = Tree::packed_items(entry.body()).map(packed_deadline);
        Ok(deadlines.filter(|deadline| has_passed(*deadline, now)).count() as u64)
    }

    /// Names the fields of a hash, which have all expired, in the latest event.
    pub(crate) fn name_all_expired(txn: &mut Txn<'_>, entry: &Entry) -> Result<()> {
        if !entry.is_sub_keyed() {
            for item in Tree::packed_items(entry.body()) {
                txn.events().name_expired_field(split_packed(item).0);
            }
            return Ok(());
        }
        let mut items = DEADLINES.cursor(0..entry.expired_elements, Direction::Forward);
        while let Some(item) = items.next(txn, entry)?
            && txn.events().name_expired_field(names::name_of(&item[U48_LEN..]))
        {}
        Ok(())
    }

    /// Removes up to `most` expired fields, or all if the hash is packed. At least one field must
    /// be alive.
    pub(crate) fn remove_expired(txn: &mut Txn<'_>, entry: &mut Entry, most: u64) -> Result<()> {
        let first = if entry.is_sub_keyed() {
            let count = entry.expired_elements.min(most);
            // Avoid `remove_range`: it commits in steps, which would commit half of the command
            // that opened the key.
            for _ in 0..count {
                let spot = DEADLINES.at(txn, entry, 0)?;
                let item = spot.item().ok_or_else(|| Stop::inconsistent("a deadline is lost"))?;
                announce_expiry(txn, entry, names::name_of(&item[U48_LEN..]));
                remove_unpacked(txn, entry, &item[U48_LEN..])?;
                DEADLINES.remove(txn, entry, spot)?;
            }
            entry.expired_elements -= count;
            DEADLINES.at(txn, entry, 0)?.item().map(read_u48)
        } else {
            let now = txn.expiry_time();
            for _ in 0..std::mem::take(&mut entry.expired_elements) {
                let is_expired = |item: &[u8]| has_passed(packed_deadline(item), now);
                let spot = PACKED.search_packed(txn, entry, is_expired)?;
                announce_expiry(txn, entry, spot.item().map_or(&[], |item| split_packed(item).0));
                PACKED.remove(txn, entry, spot)?;
            }
            Tree::packed_items(entry.body()).filter_map(packed_deadline).min()
        };
        if first == entry.element_deadline() {
            return Ok(());
        }
        entry.edit_header(txn, |header| header.element_deadline = first)
    }

    /// Visits the rank that each expired field has among all that are stored.
    pub(super) fn each_expired_rank(
        &self,
        view: &mut View<'_>,
        mut visit: impl FnMut(u64),
    ) -> Result<()> {
        let entry = &self.entry;
        if !entry.is_sub_keyed() {
            let ranked = (0..).zip(Tree::packed_items(entry.body()));
            let expired =
                ranked.filter(|(_, item)| has_passed(packed_deadline(item), view.expiry_time()));
            for (rank, _) in expired {
                visit(rank);
            }
            return Ok(());
        }
        view.expect_work(entry.expired_elements)?;
        let mut items = DEADLINES.cursor(0..entry.expired_elements, Direction::Forward);
        while let Some(item) = items.next(view, entry)? {
            visit(find_stored(view, entry, &item[U48_LEN..])?.rank);
        }
        Ok(())
    }
}
