//! Keeps a tree in shape. A node that an edit leaves too large, too small or empty is split, merged
//! or removed, which in turn edits its parent.
//!
//! Nodes on the tree's two edges may be as small as they like, so a queue fills and drains whole
//! leaves without ever moving an item.

use std::ops::Range;

use smallvec::SmallVec;

use super::node::{self, Buffer, Child, ROOT_HEADER_LEN, RootHeader, sized_at};
use super::{Home, Order, ROOT, Step, Tree};
use crate::base::error::Result;
use crate::base::row::{Slice, U48_LEN, Value, u48};
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;

pub(super) struct Editor<'a, 't> {
    pub tree: Tree<'a>,
    pub txn: &'a mut Txn<'t>,
    pub entry: &'a mut Entry,
    pub header: RootHeader,
    /// The ancestors of the node that is being rebalanced.
    pub path: SmallVec<[Step; 4]>,
}

impl Editor<'_, '_> {
    pub fn limit(&self, height: u8) -> usize {
        let Tree { home, order, .. } = self.tree;
        let is_updated_anywhere = matches!(home, Home::Key(_)) && order == Order::Sorted;
        let options = self.txn.options();
        match height {
            0 => self.tree.leaf_limit(options),
            // Among so many items, few edits between two checkpoints share a leaf's parent. Each edit then
            // costs a whole parent on the disk, which outweighs a further level in memory.
            1 if self.header.len >= (options.node_size as u64).pow(2) && is_updated_anywhere => {
                options.node_size / 2
            }
            _ => 2 * options.node_size,
        }
    }

    pub fn finish(mut self) -> Result<()> {
        self.splice_root(0..ROOT_HEADER_LEN, &self.header.bytes()).map(drop)
    }

    #[inline]
    fn splice_root(&mut self, range: Range<usize>, inserted: &[u8]) -> Result<Slice> {
        if let Home::Key(_) = self.tree.home {
            let start = self.tree.buffers(self.entry).end();
            self.entry.splice(self.txn, start + range.start..start + range.end, inserted)?;
            return Ok(self.entry.body_slice().skip(start));
        }
        let row = self.tree.node_row(self.entry, ROOT);
        Ok(self.entry.splice_part(self.txn, &row, range, inserted)?.into())
    }

    /// Splices a node, and returns its new bytes. The edit must not change any child's offset,
    /// since the directory is not rebuilt.
    #[inline]
    pub fn splice(&mut self, number: u64, range: Range<usize>, inserted: &[u8]) -> Result<Slice> {
        if number == ROOT {
            let range = ROOT_HEADER_LEN + range.start..ROOT_HEADER_LEN + range.end;
            return Ok(self.splice_root(range, inserted)?.skip(ROOT_HEADER_LEN));
        }
        let row = self.tree.node_row(self.entry, number);
        Ok(self.entry.splice_part(self.txn, &row, range, inserted)?.into())
    }

    /// Replaces some of an inner node's children, and returns its entries.
    fn splice_children(
        &mut self,
        number: u64,
        span: Range<usize>,
        children: &[u8],
    ) -> Result<Slice> {
        let node = self.splice(number, span, children)?;
        if self.tree.order == Order::Positional {
            return Ok(node);
        }
        // The directory is stale now, but its length still tells where it starts.
        let len = node.len();
        let entries = self.tree.entries_of(node, 1);
        let start = entries.len();
        let directory = node::directory(&entries, 1, Order::Sorted);
        drop(entries);
        Ok(self.splice(number, start..len, &directory)?.narrow(0..start))
    }

    fn entries(&mut self, number: u64, height: u8) -> Result<Slice> {
        Ok(self.tree.entries_of(self.tree.node(self.txn, self.entry, number)?, height))
    }

    fn node_of(&self, entries: &[u8], height: u8) -> Value {
        Value::from_parts(&[entries, &node::directory(entries, height, self.tree.order)])
    }

    fn write(&mut self, number: u64, node: Value) -> Result<()> {
        self.entry.put_part(self.txn, &self.tree.node_row(self.entry, number), node)
    }

    fn create(&mut self, node: Value) -> Result<u64> {
        self.header.last_number += 1;
        let row = self.tree.node_row(self.entry, self.header.last_number);
        self.entry.create_part(self.txn, &row, node)?;
        Ok(self.header.last_number)
    }

    fn replace_root(&mut self, entries: &[u8], height: u8) -> Result<Slice> {
        let len = self.tree.node(self.txn, self.entry, ROOT)?.len();
        self.header.height = height;
        Ok(self.splice(ROOT, 0..len, &self.node_of(entries, height))?.narrow(0..entries.len()))
    }

    fn recount(&mut self, added: i64) -> Result<()> {
        self.header.len = self.header.len.wrapping_add_signed(added);
        for index in (0..self.path.len()).filter(|_| added != 0) {
            self.recount_child(self.path[index], added)?;
        }
        Ok(())
    }

    /// Counts one item as having moved from under `source` to under the editor's own path.
    pub fn shift_count(&mut self, source: &[Step]) -> Result<()> {
        for (index, from) in source.iter().enumerate() {
            let to = self.path[index];
            if (from.number, from.offset) != (to.number, to.offset) {
                self.recount_child(*from, -1)?;
                self.recount_child(to, 1)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn recount_child(
        &mut self,
        Step { number, offset, count, .. }: Step,
        added: i64,
    ) -> Result<()> {
        let field = offset + U48_LEN..offset + 2 * U48_LEN;
        self.splice(number, field, &u48(count.wrapping_add_signed(added))).map(drop)
    }

    pub fn edit_leaf(
        &mut self,
        number: u64,
        range: Range<usize>,
        inserted: &[u8],
        added: i64,
        may_be_small: bool,
    ) -> Result<()> {
        self.recount(added)?;
        let entries = self.splice(number, range, inserted)?;
        self.rebalance(number, entries, 0, may_be_small)
    }

    /// Puts `len` items in a leaf of their own, before or after the full `leaf`, which stays as it
    /// is.
    pub fn add_leaf(&mut self, leaf: &[u8], offset: usize, encoded: &[u8], len: u64) -> Result<()> {
        self.recount(len as i64)?;
        let step = self.path.pop().expect("the leaf is not the root");
        let parent = self.entries(step.number, 1)?;
        let (old, end) = Child::at(&parent, step.offset);
        let mut nodes =
            [(old.number, step.count, leaf), (self.create(encoded.into())?, len, encoded)];
        if offset == 0 {
            nodes.reverse();
        }
        let separators = [old.separator, self.separator(nodes[0].2, nodes[1].2, 0)];
        let mut children = Buffer::new();
        for ((number, count, _), separator) in nodes.into_iter().zip(separators) {
            Child { number, count, separator }.push_to(&mut children);
        }
        drop(parent);
        let entries = self.splice_children(step.number, step.offset..end, &children)?;
        self.rebalance(step.number, entries, 1, true)
    }

    fn separator<'e>(&self, left: &[u8], right: &'e [u8], height: u8) -> &'e [u8] {
        match (self.tree.order, height) {
            (Order::Positional, _) => &[],
            (_, 0) => node::separator(node::last_item(left), &right[sized_at(right, 0)]),
            _ => Child::at(right, 0).0.separator,
        }
    }

    /// Brings a node that has just changed back into shape, and then its ancestors.
    fn rebalance(
        &mut self,
        number: u64,
        entries: Slice,
        height: u8,
        may_be_small: bool,
    ) -> Result<()> {
        let Some(step) = self.path.pop() else { return self.rebalance_root(entries) };
        let limit = self.limit(height);
        let is_small = !may_be_small
            && (entries.len() < limit / 4 || (height > 0 && is_single_child(&entries)));
        if !entries.is_empty() && !is_small && entries.len() <= limit {
            return Ok(());
        }
        let parent = self.entries(step.number, 1)?;
        let (child, end) = Child::at(&parent, step.offset);
        let mut span = step.offset..end;
        let mut children = Buffer::new();
        if entries.is_empty() {
            self.write(number, Value::ABSENT)?;
        } else if is_small {
            let Some(merged) = self.merge(&parent, step.offset, height)? else { return Ok(()) };
            (span, children) = merged;
        } else if let pieces @ [_, _, ..] = &self.divide(&entries, height)[..] {
            children = self.regroup(&entries, pieces, height, &[number], child.separator)?;
        } else {
            return Ok(());
        }
        drop(parent);
        let may_be_small = step.is_edge || !(is_small || entries.is_empty());
        let entries = self.splice_children(step.number, span, &children)?;
        self.rebalance(step.number, entries, height + 1, may_be_small)
    }

    /// Merges the child at `offset` with a sibling, and splits the result if it is too large.
    /// Returns their span in `parent`, and what is to replace it.
    fn merge(
        &mut self,
        parent: &[u8],
        offset: usize,
        height: u8,
    ) -> Result<Option<(Range<usize>, Buffer)>> {
        let is_last = Child::at(parent, offset).1 == parent.len();
        let start = if is_last { node::offsets(&parent[..offset], 1).last() } else { Some(offset) };
        let Some(start) = start else { return Ok(None) };
        let (left, middle) = Child::at(parent, start);
        let (right, end) = Child::at(parent, middle);
        let left_entries = self.entries(left.number, height)?;
        let right_entries = self.entries(right.number, height)?;
        // Merging would rewrite a neighbour's huge item, only to split it off again.
        if height == 0 && left_entries.len() + right_entries.len() > 2 * self.limit(0) {
            return Ok(None);
        }
        let mut content = Buffer::from_slice(&left_entries);
        let mut rest = 0;
        if height > 0 {
            // The right node's first separator was unused, but now needs its true value, from the
            // parent.
            let (first, after_first) = Child::at(&right_entries, 0);
            Child { separator: right.separator, ..first }.push_to(&mut content);
            rest = after_first;
        }
        content.extend_from_slice(&right_entries[rest..]);
        let pieces = self.divide(&content, height);
        let numbers = [left.number, right.number];
        Ok(Some((start..end, self.regroup(&content, &pieces, height, &numbers, left.separator)?)))
    }

    fn divide(&self, content: &[u8], height: u8) -> Vec<Range<usize>> {
        let mut pieces = Vec::new();
        node::divide(content, 0..content.len(), height, self.limit(height), &mut pieces);
        pieces
    }

    /// Stores `pieces` of `content` as nodes in place of `numbers`, and returns them as children.
    fn regroup(
        &mut self,
        content: &[u8],
        pieces: &[Range<usize>],
        height: u8,
        numbers: &[u64],
        first_separator: &[u8],
    ) -> Result<Buffer> {
        let mut numbers = numbers.iter().copied();
        let mut children = Buffer::new();
        let mut left = None;
        for piece in pieces.iter().map(|piece| &content[piece.clone()]) {
            let number = match numbers.next() {
                Some(number) => self.write(number, self.node_of(piece, height)).map(|()| number)?,
                None => self.create(self.node_of(piece, height))?,
            };
            let separator = match left.replace(piece) {
                Some(left) => self.separator(left, piece, height),
                None => first_separator,
            };
            Child { number, count: node::count(piece, height), separator }.push_to(&mut children);
        }
        numbers.try_for_each(|unused| self.write(unused, Value::ABSENT))?;
        Ok(children)
    }

    /// Adds levels while the root is too large, and removes them while it has one child.
    pub fn rebalance_root(&mut self, mut entries: Slice) -> Result<()> {
        // A root with a row of its own may be as large as an inner node even while it is a leaf. A
        // small tree then takes one read after its key's, and not two.
        let least_height = u8::from(matches!(self.tree.home, Home::Named(_)));
        while self.entry.is_sub_keyed()
            && entries.len() > self.limit(self.header.height.max(least_height))
        {
            let pieces = self.divide(&entries, self.header.height);
            if pieces.len() == 1 {
                break;
            }
            let children = self.regroup(&entries, &pieces, self.header.height, &[], &[])?;
            entries = self.replace_root(&children, self.header.height + 1)?;
        }
        while self.header.height > 0 && is_single_child(&entries) {
            let number = Child::at(&entries, 0).0.number;
            let child = self.entries(number, self.header.height - 1)?;
            self.write(number, Value::ABSENT)?;
            entries = self.replace_root(&child, self.header.height - 1)?;
        }
        Ok(())
    }
}

fn is_single_child(inner: &[u8]) -> bool {
    !inner.is_empty() && Child::at(inner, 0).1 == inner.len()
}
