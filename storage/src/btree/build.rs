//! Builds a tree from items that come in order. Each node is written once, when it is full. The
//! target key does not change until the end, so the items may be read from its old value.

use super::node::{self, Buffer, Child, RootHeader, push_sized};
use super::{Order, ROOT, Tree};
use crate::base::error::Result;
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::{Id, Part, Value, u48};
use crate::engine::entry::Entry;
use crate::engine::sorter::Sorter;
use crate::engine::txn::Txn;
use crate::hot::OnDisk;

pub(crate) struct Builder<'n> {
    tree: Tree<'n>,
    /// The collection's id, or `None` if the tree is packed.
    id: Option<Id>,
    last_number: u64,
    /// The last node of each level, from the leaf up.
    open: Vec<OpenNode>,
}

#[derive(Default)]
struct OpenNode {
    entries: Buffer,
    entry_count: usize,
    item_count: u64,
    separator: Buffer,
}

impl<'n> Tree<'n> {
    /// Returns a builder for this sorted tree, which must be empty, in the collection `id`.
    pub fn builder(self, id: Id) -> Builder<'n> {
        Builder { tree: self, ..Builder::new(Some(id)) }
    }
}

impl Builder<'_> {
    /// Returns a builder for a key's own tree. With an `id`, the items must be distinct and sorted.
    pub fn new(id: Option<Id>) -> Self {
        let tree = Tree::named(&[], Order::Sorted);
        Self { tree, id, last_number: 0, open: vec![OpenNode::default()] }
    }

    /// Appends the concatenation of `item`.
    #[inline]
    pub fn push(&mut self, txn: &mut Txn<'_>, item: &[&[u8]]) -> Result<()> {
        let leaf = &mut self.open[0];
        let start = leaf.entries.len();
        push_sized(&mut leaf.entries, item);
        if let Some(id) = self.id
            && start > 0
            && leaf.entries.len() > self.tree.leaf_limit(txn.options())
        {
            let (full, encoded) = leaf.entries.split_at(start);
            let next = OpenNode {
                entries: encoded.into(),
                separator: node::separator(node::last_item(full), node::last_item(encoded)).into(),
                ..OpenNode::default()
            };
            leaf.entries.truncate(start);
            self.close(txn, id, 0, next)?;
        }
        self.open[0].item_count += 1;
        Ok(())
    }

    /// Writes the open node at `height`, hands it to its parent, and puts `next` in its place.
    fn close(&mut self, txn: &mut Txn<'_>, id: Id, height: usize, next: OpenNode) -> Result<()> {
        let node = std::mem::replace(&mut self.open[height], next);
        self.last_number += 1;
        let number = self.last_number;
        debug_assert_eq!(node::count(&node.entries, height as u8), node.item_count);
        let directory = node::directory(&node.entries, height as u8, Order::Sorted);
        let value = Value::from_parts(&[&node.entries, &directory]);
        txn.put(&Part::Node.row(id, self.tree.name(), &u48(number)), value, OnDisk::No)?;
        let mut child = Buffer::new();
        Child { number, count: node.item_count, separator: &node.separator }.push_to(&mut child);
        match self.open.get(height + 1) {
            None => self.open.push(OpenNode::default()),
            // An inner node needs two children to be worth a level.
            Some(parent)
                if parent.entry_count >= 2
                    && parent.entries.len() + child.len() > 2 * txn.options().node_size =>
            {
                let next = OpenNode { separator: node.separator, ..OpenNode::default() };
                self.close(txn, id, height + 1, next)?;
            }
            Some(_) => {}
        }
        let parent = &mut self.open[height + 1];
        parent.entries.extend_from_slice(&child);
        parent.entry_count += 1;
        parent.item_count += node.item_count;
        Ok(())
    }

    /// Makes the tree the value of `target`, without a deadline. An empty one deletes the key.
    pub fn store(self, txn: &mut Txn<'_>, target: &mut Entry, kind: Kind) -> Result<()> {
        self.store_as(txn, target, Header::new(kind, None))
    }

    /// Like [`Builder::store`], but the key gets `header`, with the builder's id in place of its
    /// own.
    pub fn store_as(self, txn: &mut Txn<'_>, target: &mut Entry, header: Header) -> Result<()> {
        let header = Header { id: self.id, ..header };
        match self.root(txn)? {
            Some(body) => target.replace(txn, header, &body),
            None => target.delete(txn).map(drop),
        }
    }

    /// Writes the rest of a named tree.
    pub fn finish(self, txn: &mut Txn<'_>) -> Result<()> {
        let id = self.id.expect("only a key's own tree is ever packed");
        let row = Part::Node.row(id, self.tree.name(), &u48(ROOT));
        self.root(txn)?.map_or(Ok(()), |root| txn.put(&row, root, OnDisk::No))
    }

    /// Builds a whole named tree from the keys of `items`.
    pub fn fill(mut self, txn: &mut Txn<'_>, items: Sorter) -> Result<()> {
        let mut items = items.finish(txn)?;
        while let Some((item, _)) = items.next_record()? {
            self.push(txn, &[item])?;
        }
        self.finish(txn)
    }

    /// Writes the open nodes below the root, and returns the root, or `None` if the tree is empty.
    fn root(mut self, txn: &mut Txn<'_>) -> Result<Option<Value>> {
        let mut height = 0;
        while let Some(id) = self.id.filter(|_| height + 1 < self.open.len()) {
            self.close(txn, id, height, OpenNode::default())?;
            height += 1;
        }
        let OpenNode { entries, item_count: len, .. } = &self.open[height];
        let root = RootHeader { height: height as u8, len: *len, last_number: self.last_number };
        let directory = node::directory(entries, root.height, Order::Sorted);
        Ok((*len > 0).then(|| Value::from_parts(&[&root.bytes(), entries, &directory])))
    }
}
