//! Adding many items at one end of a tree, with one descent and one edit for each leaf.

use super::node::{Buffer, push_sized};
use super::{Direction, Spot, Tree};
use crate::base::error::Result;
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Front,
    Back,
}

impl End {
    /// The direction that leads away from this end.
    pub fn inward(self) -> Direction {
        match self {
            Self::Front => Direction::Forward,
            Self::Back => Direction::Backward,
        }
    }
}

/// Gathers items until they fill a leaf. Nothing else may change the tree before the last
/// [`Pusher::flush`].
pub(crate) struct Pusher<'n> {
    tree: Tree<'n>,
    end: End,
    run: Buffer,
    count: u64,
    /// Where the gathered items will be inserted, and how many bytes fit there.
    place: Option<(Spot, usize)>,
}

impl<'n> Tree<'n> {
    pub fn pusher(self, end: End) -> Pusher<'n> {
        Pusher { tree: self, end, run: Buffer::new(), count: 0, place: None }
    }

    /// Where an item that is added at `end` goes.
    #[inline]
    pub(super) fn spot_at_end(self, view: &mut View<'_>, entry: &Entry, end: End) -> Result<Spot> {
        let rank = if end == End::Front { 0 } else { self.len(view, entry)? };
        self.at(view, entry, rank)
    }
}

impl Pusher<'_> {
    #[inline]
    pub fn push(&mut self, txn: &mut Txn<'_>, entry: &mut Entry, item: &[u8]) -> Result<()> {
        let size = item.len() + (item.len() | 1).ilog2() as usize / 7 + 1;
        if self.place.as_ref().is_some_and(|(_, free)| self.run.len() + size > *free) {
            self.flush(txn, entry)?;
        }
        if self.place.is_none() {
            let spot = self.tree.spot_at_end(txn, entry, self.end)?;
            let limit = txn.options().node_size;
            let free = limit.saturating_sub(spot.node.entries.len());
            // If the end leaf is full, the gathered items become a new leaf, so they may fill a
            // node.
            self.place = Some((spot, if size <= free { free } else { limit }));
        }
        push_sized(&mut self.run, &[item]);
        if self.end == End::Front {
            self.run.rotate_right(size);
        }
        self.count += 1;
        Ok(())
    }

    #[inline]
    pub fn flush(&mut self, txn: &mut Txn<'_>, entry: &mut Entry) -> Result<()> {
        let Some((spot, _)) = self.place.take() else { return Ok(()) };
        txn.spend(self.count / 4)?;
        self.tree.insert_run(txn, entry, spot, &self.run, std::mem::take(&mut self.count))?;
        self.run.clear();
        Ok(())
    }
}
