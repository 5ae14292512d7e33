//! A stream's trees, and bulk removals from them.
//!
//! A command first makes all its other changes, and then has [`Stream::purge`] remove the items
//! that have become garbage. Trees are purged in a fixed order, so after a crash the name of one
//! tree and the ranks that were left in it are enough to finish the job.

use std::ops::Range;

use super::{BODY_WORDS, Stream};
use crate::base::error::{Result, Stop};
use crate::base::row::{U48_LEN, read_u48, u48};
use crate::btree::{Order, Tree};
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;

#[derive(Clone, Copy)]
pub(super) enum Index {
    Entries,
    Blocks,
    Groups,
    /// Each group has its own `Pending`, `Consumers`, `Owned` and `Idle` tree.
    Pending,
    Consumers,
    Owned,
    Idle,
    Messages,
    Producers,
}

/// An [`Index`], then the number of its group or 0.
pub(super) struct TreeName([u8; 1 + U48_LEN]);

pub(super) const ENTRIES: Tree<'_> = const { &Index::Entries.of(0) }.tree();
pub(super) const BLOCKS: Tree<'_> = const { &Index::Blocks.of(0) }.tree();
pub(super) const GROUPS: Tree<'_> = const { &Index::Groups.of(0) }.tree();
pub(super) const MESSAGES: Tree<'_> = const { &Index::Messages.of(0) }.tree();
pub(super) const PRODUCERS: Tree<'_> = const { &Index::Producers.of(0) }.tree();

impl Index {
    const ALL: [Self; 9] = [
        Self::Entries,
        Self::Blocks,
        Self::Groups,
        Self::Pending,
        Self::Consumers,
        Self::Owned,
        Self::Idle,
        Self::Messages,
        Self::Producers,
    ];

    pub const fn of(self, group: u64) -> TreeName {
        let [a, b, c, d, e, f] = u48(group);
        TreeName([self as u8, a, b, c, d, e, f])
    }
}

impl TreeName {
    pub const fn tree(&self) -> Tree<'_> {
        let tree = Tree::named(&self.0, Order::Sorted);
        if self.0[0] == Index::Entries as u8 { tree.buffered(8 * BODY_WORDS) } else { tree }
    }
}

impl Stream {
    /// Finishes a purge that a crash interrupted in the tree called `name`.
    pub(crate) fn resume_purge(
        &mut self,
        txn: &mut Txn<'_>,
        name: &[u8],
        ranks: Range<u64>,
    ) -> Result<()> {
        let index = name.first().and_then(|index| Index::ALL.get(usize::from(*index)));
        let index = index.ok_or_else(|| Stop::inconsistent("a removal names an unknown tree"))?;
        self.purge(txn, *index, read_u48(&name[1..]), ranks)
    }

    /// Removes `ranks` from one tree, and then the garbage in the trees that follow it.
    pub(super) fn purge(
        &mut self,
        txn: &mut Txn<'_>,
        index: Index,
        group: u64,
        ranks: Range<u64>,
    ) -> Result<()> {
        let forget = |txn: &mut Txn<'_>, entry: &mut Entry, item: &[u8]| match index {
            Index::Entries => super::item::discard(txn, entry, item),
            Index::Consumers => super::group::forget_consumer(txn, entry, group, item),
            Index::Owned => super::pending::forget_owned(txn, entry, group, item),
            Index::Messages => super::producers::forget_message(txn, entry, item),
            _ => Ok(()),
        };
        index.of(group).tree().remove_range(txn, &mut self.entry, ranks, forget)?;
        match index {
            Index::Blocks => self.purge_down_to(txn, Index::Entries, group, self.summary.len),
            Index::Pending => self.purge_down_to(txn, Index::Consumers, group, 0),
            Index::Consumers => self.purge_down_to(txn, Index::Owned, group, 0),
            Index::Idle => self.purge_down_to(txn, Index::Pending, group, 0),
            Index::Messages => self.purge_down_to(txn, Index::Producers, group, 0),
            Index::Entries | Index::Groups | Index::Owned | Index::Producers => Ok(()),
        }
    }

    /// Purges all but the last `kept` items.
    pub(super) fn purge_down_to(
        &mut self,
        txn: &mut Txn<'_>,
        index: Index,
        group: u64,
        kept: u64,
    ) -> Result<()> {
        let len = index.of(group).tree().len(txn, &self.entry)?;
        self.purge(txn, index, group, 0..len - kept)
    }
}
