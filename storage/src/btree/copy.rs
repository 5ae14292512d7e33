//! Copies a tree to another collection, node for node.

use super::node::{Inner, ROOT_HEADER_LEN, RootHeader, sized_items};
use super::{Home, ROOT, Tree};
use crate::base::error::{Result, Stop};
use crate::base::row::{Id, RowKey, Value};
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;
use crate::engine::txn::batches::{Placement, read_each};
use crate::hot::OnDisk;

impl Tree<'_> {
    /// Copies the tree's rows to the new collection `to`, and shows `visit` each item. What lies in
    /// the key's row is left to the caller.
    pub fn copy(
        self,
        txn: &mut Txn<'_>,
        entry: &Entry,
        to: Id,
        mut visit: impl FnMut(&mut Txn<'_>, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.buffered_items(entry).try_for_each(|item| visit(txn, item))?;
        let root = self.root(txn, entry)?;
        let Some(node) = root.get(ROOT_HEADER_LEN..) else { return Ok(()) };
        if let Home::Named(_) = self.home {
            txn.put(&self.node_row(entry, ROOT).moved_to(to), Value::from(&*root), OnDisk::No)?;
        }
        self.copy_below(txn, entry, to, (node, RootHeader::read(&root).height), &mut visit)
    }

    fn copy_below(
        self,
        txn: &mut Txn<'_>,
        entry: &Entry,
        to: Id,
        (node, height): (&[u8], u8),
        visit: &mut impl FnMut(&mut Txn<'_>, &[u8]) -> Result<()>,
    ) -> Result<()> {
        if height == 0 {
            txn.spend(node.len() as u64 / 256)?;
            return sized_items(node).try_for_each(|item| visit(txn, item));
        }
        let inner = Inner::of(node, self.order);
        let children: Vec<RowKey> =
            (0..inner.len).map(|at| self.node_row(entry, inner.child(at).number)).collect();
        read_each(txn, &children, Placement::Scattered, |txn, row, child| {
            let child =
                child.present().ok_or_else(|| Stop::inconsistent("an index lacks a node"))?;
            txn.duplicate(row, child.clone(), to)?;
            self.copy_below(txn, entry, to, (&child, height - 1), visit)
        })
    }
}
