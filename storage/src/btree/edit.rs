//! Changing a tree's items. An edit splices one leaf, and one count on each level above it.

use std::ops::Range;

use super::node::{Buffer, ROOT_HEADER_LEN, RootHeader, push_len, push_sized, sized_at};
use super::reshape::Editor;
use super::{FLAG, Home, ROOT, Spot, Tree, ends};
use crate::base::error::Result;
use crate::base::header::Header;
use crate::base::row::{Slice, Value};
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;

impl Tree<'_> {
    /// Inserts the concatenation of `item` at `spot`.
    pub fn insert(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        spot: Spot,
        item: &[&[u8]],
    ) -> Result<()> {
        let mut encoded = Buffer::new();
        push_sized(&mut encoded, item);
        self.insert_run(txn, entry, spot, &encoded, 1)
    }

    /// Inserts a few ascending items that a sorted tree lacks. Neighbours go in with one edit.
    pub fn insert_sorted(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        items: &[impl AsRef<[u8]>],
    ) -> Result<()> {
        debug_assert!(items.is_sorted_by(|a, b| a.as_ref() < b.as_ref()));
        let Some(first) = items.first() else { return Ok(()) };
        let spot = self.find_unranked(txn, entry, first.as_ref())?;
        if let [_, .., last] = items {
            let place = |spot: &Spot| (spot.node.number, spot.offset);
            if place(&self.find_unranked(txn, entry, last.as_ref())?) != place(&spot) {
                drop(spot);
                let (front, back) = items.split_at(items.len() / 2);
                self.insert_sorted(txn, entry, front)?;
                return self.insert_sorted(txn, entry, back);
            }
        }
        let mut encoded = Buffer::new();
        for item in items {
            push_sized(&mut encoded, &[item.as_ref()]);
        }
        self.insert_run(txn, entry, spot, &encoded, items.len() as u64)
    }

    /// Inserts `count` items, encoded as in a leaf, at `spot`.
    pub(super) fn insert_run(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        spot: Spot,
        encoded: &[u8],
        count: u64,
    ) -> Result<()> {
        debug_assert_eq!(super::node::count(encoded, 0), count);
        let spot = self.make_room(txn, entry, spot, encoded.len())?;
        if let Some(end) = spot.buffer() {
            let offset = spot.offset;
            drop(spot);
            return self.edit_buffer(txn, entry, end, offset..offset, encoded, count as i64);
        }
        if spot.header.len == 0 && !(matches!(self.home, Home::Key(_)) && entry.exists()) {
            return self.create_root(txn, entry, encoded, count);
        }
        let Spot { header, path, node: leaf, offset, .. } = spot;
        let mut editor = Editor { tree: self, txn, entry, header, path };
        let size = leaf.entries.len();
        let limit = editor.limit(0);
        let is_large = encoded.len() > limit / 2;
        let goes_beside = (offset == 0 && (leaf.is_first || is_large))
            || (offset == size && (leaf.is_last || is_large));
        if goes_beside && size + encoded.len() > limit && leaf.number != ROOT {
            editor.add_leaf(&leaf.entries, offset, encoded, count)?;
        } else {
            drop(leaf.entries);
            editor.edit_leaf(leaf.number, offset..offset, encoded, count as i64, true)?;
        }
        editor.finish()
    }

    /// The same place as `spot`, outside any buffer that could not take `len` more bytes.
    #[inline]
    fn make_room(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        mut spot: Spot,
        len: usize,
    ) -> Result<Spot> {
        while let Some(end) = spot.buffer()
            && spot.node.entries.len() + len > ends::limit(txn)
        {
            self.flush(txn, entry, end)?;
            spot = self.at(txn, entry, spot.rank)?;
        }
        Ok(spot)
    }

    /// Replaces the item at `spot` with one that belongs in the same place.
    pub fn replace(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        spot: Spot,
        item: &[&[u8]],
    ) -> Result<()> {
        let mut encoded = Buffer::new();
        push_sized(&mut encoded, item);
        let spot = self.make_room(txn, entry, spot, encoded.len())?;
        let buffer = spot.buffer();
        let Spot { header, path, node: leaf, offset, .. } = spot;
        let end = sized_at(&leaf.entries, offset).end;
        drop(leaf.entries);
        if let Some(buffer) = buffer {
            return self.edit_buffer(txn, entry, buffer, offset..end, &encoded, 0);
        }
        let mut editor = Editor { tree: self, txn, entry, header, path };
        editor.edit_leaf(leaf.number, offset..end, &encoded, 0, true)?;
        if editor.header == header { Ok(()) } else { editor.finish() }
    }

    /// Like [`Tree::replace`], for a change to `range` of the item. The journal gets only that.
    pub fn splice_item(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        spot: Spot,
        range: Range<usize>,
        inserted: &[u8],
    ) -> Result<()> {
        debug_assert!(self.buffers_start.is_none());
        let Spot { header, path, node: leaf, offset, .. } = spot;
        let item = sized_at(&leaf.entries, offset);
        drop(leaf.entries);
        let mut editor = Editor { tree: self, txn, entry, header, path };
        let changed = item.start + range.start..item.start + range.end;
        editor.splice(leaf.number, changed, inserted)?;
        if inserted.len() == range.len() {
            return Ok(());
        }
        let mut len = Buffer::new();
        push_len(&mut len, item.len() - range.len() + inserted.len());
        editor.edit_leaf(leaf.number, offset..item.start, &len, 0, true)?;
        if editor.header == header { Ok(()) } else { editor.finish() }
    }

    /// Exchanges the item `old` of a sorted tree for `new`, wherever that belongs.
    pub fn relocate(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        old: &[u8],
        new: &[u8],
    ) -> Result<()> {
        debug_assert!(self.buffers_start.is_none());
        let [from, to] = self.find_two(txn, entry, [old, new])?;
        let from = from.expect(old)?;
        let mut encoded = Buffer::new();
        push_sized(&mut encoded, &[new]);
        let removed = from.offset..sized_at(&from.node.entries, from.offset).end;
        let limit = self.leaf_limit(txn.options());
        let keeps_shape = if from.node.number == to.node.number {
            removed.len() == encoded.len()
        } else {
            from.node.entries.len() - removed.len() >= limit / 4
                && to.node.entries.len() + encoded.len() <= limit
        };
        if !keeps_shape {
            drop(from);
            // Insert before removing. Otherwise moving the tree's only item would delete the key.
            self.insert_run(txn, entry, to, &encoded, 1)?;
            let from = self.find_known(txn, entry, old)?;
            return self.remove(txn, entry, from);
        }
        drop((from.node.entries, to.node.entries));
        let mut editor = Editor { tree: self, txn, entry, header: to.header, path: to.path };
        editor.shift_count(&from.path)?;
        let mut edits = [
            (from.node.number, removed, &[][..]),
            (to.node.number, to.offset..to.offset, &encoded[..]),
        ];
        // Within one leaf, apply the edit at the higher offset first, so that the other's offset
        // stays valid.
        if to.offset > from.offset {
            edits.reverse();
        }
        edits
            .into_iter()
            .try_for_each(|(leaf, range, bytes)| editor.splice(leaf, range, bytes).map(drop))
    }

    /// Removes the item at `spot`.
    pub fn remove(self, txn: &mut Txn<'_>, entry: &mut Entry, spot: Spot) -> Result<()> {
        let end = sized_at(&spot.node.entries, spot.offset).end;
        self.remove_from_leaf(txn, entry, spot, end, 1)
    }

    /// Removes the items with `ranks`. `removed` is called with each item before it goes, and may
    /// change the key's other structures. If `ranks` covers all of a key's own tree, the key is
    /// instead deleted in constant time, without calling `removed`.
    ///
    /// A large removal commits in steps (see [`Txn::removal_step`]), so its type's
    /// `DataType::resume_removal` must know how to resume it. In a key's own tree, ranks past the
    /// end go on from the start, so that trimming both ends is one removal.
    pub fn remove_range(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        mut ranks: Range<u64>,
        mut removed: impl FnMut(&mut Txn<'_>, &mut Entry, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let is_key = matches!(self.home, Home::Key(_));
        if is_key && ranks == (0..Self::len_of_key(entry)) {
            return entry.delete(txn).map(drop);
        }
        let mut prefetched = None;
        while !ranks.is_empty() {
            if is_key && ranks.start == Self::len_of_key(entry) {
                ranks = 0..ranks.end - ranks.start;
                prefetched = None;
            }
            ranks.end -= self.remove_first_of(txn, entry, &ranks, &mut prefetched, &mut removed)?;
            txn.removal_step(entry.row(), self.name(), ranks.clone())?;
        }
        Ok(())
    }

    /// Removes the first of `ranks`, and those that follow it in the same leaf. Returns their
    /// number. `prefetched` starts as `None`, and is kept between the calls for one range.
    pub fn remove_first_of(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        ranks: &Range<u64>,
        prefetched: &mut Option<u64>,
        mut removed: impl FnMut(&mut Txn<'_>, &mut Entry, &[u8]) -> Result<()>,
    ) -> Result<u64> {
        let start = self.leaf_within(txn, entry, ranks.start, ranks, prefetched)?;
        let spot = start.skip_to(ranks.start);
        let leaf = &*spot.node.entries;
        let mut end = spot.offset;
        let mut count = 0;
        while end < leaf.len() && count < ranks.end - ranks.start {
            let item = sized_at(leaf, end);
            removed(txn, entry, &leaf[item.clone()])?;
            end = item.end;
            count += 1;
        }
        self.remove_from_leaf(txn, entry, spot, end, count)?;
        Ok(count)
    }

    /// See [`Tree::is_flagged`].
    pub fn set_flag(txn: &mut Txn<'_>, entry: &mut Entry) -> Result<()> {
        let mut header = RootHeader::read(entry.body());
        header.last_number |= FLAG;
        entry.splice(txn, 0..ROOT_HEADER_LEN, &header.bytes())
    }

    /// Gives a packed tree's key an id, and divides its one leaf into nodes.
    pub fn unpack(self, txn: &mut Txn<'_>, entry: &mut Entry) -> Result<()> {
        entry.ensure_id(txn)?;
        let Spot { header, path, node: root, .. } = self.start(txn, entry)?;
        let mut editor = Editor { tree: self, txn, entry, header, path };
        editor.rebalance_root(root.entries)?;
        editor.finish()
    }

    /// Empties a key's own tree, or creates its key, and gives the key a new id. This is for a type whose
    /// items are encoded differently from then on. Returns the old body, for
    /// [`Tree::packed_items`]. The caller must insert an item, since no key may stay empty.
    pub fn restart_unpacked(self, txn: &mut Txn<'_>, entry: &mut Entry) -> Result<Slice> {
        let body = entry.body_slice();
        let Home::Key(kind) = self.home else {
            unreachable!("only a key's own tree is ever packed");
        };
        let header = entry.header().unwrap_or(Header::new(kind, None));
        let id = Some(txn.allocate_id());
        entry.replace(txn, Header { id, ..header }, &RootHeader::default().bytes())?;
        Ok(body)
    }

    /// Creates the root, with `len` items.
    fn create_root(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        encoded: &[u8],
        len: u64,
    ) -> Result<()> {
        let header = RootHeader { len, ..RootHeader::default() }.bytes();
        let root = Value::from_parts(&[&header, encoded]);
        match self.home {
            Home::Key(kind) => entry.replace(txn, Header::new(kind, None), &root),
            Home::Named(_) => entry.put_part(txn, &self.node_row(entry, ROOT), root),
        }
    }

    /// Removes `count` items, which reach from `spot` to the offset `end` of its leaf.
    pub(super) fn remove_from_leaf(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        spot: Spot,
        end: usize,
        count: u64,
    ) -> Result<()> {
        let buffer = spot.buffer();
        let Spot { header, path, node: leaf, offset, .. } = spot;
        drop(leaf.entries);
        if matches!(self.home, Home::Key(_)) && count == Self::len_of_key(entry) {
            return entry.delete(txn).map(drop);
        }
        if let Some(buffer) = buffer {
            return self.edit_buffer(txn, entry, buffer, offset..end, &[], -(count as i64));
        }
        // A root with one child is replaced by it, so the last items are always in the root.
        if matches!(self.home, Home::Named(_)) && count == header.len {
            return entry.put_part(txn, &self.node_row(entry, ROOT), Value::ABSENT);
        }
        let mut editor = Editor { tree: self, txn, entry, header, path };
        let is_edge = leaf.is_first || leaf.is_last;
        editor.edit_leaf(leaf.number, offset..end, &[], -(count as i64), is_edge)?;
        editor.finish()
    }
}
