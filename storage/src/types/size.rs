//! Estimates of a key's size: the bytes of its rows before compression, the same on every tier.

use super::{Part, names, sorted_set};
use crate::entry::{Entry, Kind};
use crate::error::Result;
use crate::row::{U48_LEN, U48_MAX, u48};
use crate::tree::{Order, Tree};
use crate::txn::Txn;

impl Entry {
    /// Reads up to `samples` evenly spaced elements of each structure that the value has.
    pub fn estimate_size(&self, txn: &mut Txn<'_>, samples: u64) -> Result<u64> {
        let Some(kind) = self.kind().filter(|_| self.is_sub_keyed()) else {
            return Ok(self.row_size());
        };
        let order = if kind == Kind::List { Order::Positional } else { Order::Sorted };
        let own = Tree::of_key(kind, order);
        let parts = match kind {
            Kind::String => super::Text::of(self.clone())?.estimate_chunks(txn, samples)?,
            Kind::List | Kind::Set => self.estimate_tree(txn, own, samples, None)?,
            Kind::SortedSet => {
                self.estimate_tree(txn, own, samples, Some(sorted_set::SCORE_LEN))?
            }
            Kind::Hash => {
                self.estimate_tree(txn, own, samples, Some(U48_LEN))?
                    + self.estimate_tree(txn, super::hash::DEADLINES, samples, None)?
            }
            Kind::Stream => self.estimate_named_trees(txn, samples)?,
        };
        Ok(self.row_size() + parts)
    }

    /// If each item has a map row too, `name_start` is where the item holds that row's name.
    fn estimate_tree(
        &self,
        txn: &mut Txn<'_>,
        tree: Tree<'_>,
        samples: u64,
        name_start: Option<usize>,
    ) -> Result<u64> {
        extrapolate(tree.len(txn, self)?, samples, |rank| {
            let item = tree.at(txn, self, rank)?.into_item();
            let Some(start) = name_start else { return Ok(item.len() + 1) };
            let row = names::map_row(txn, self, &item[start..]);
            Ok(item.len() + 1 + row.len() + txn.get(&row)?.unwrap_or_default().len())
        })
    }

    /// For a value with no tree of its own, whose trees' names all have one length.
    fn estimate_named_trees(&self, txn: &mut Txn<'_>, samples: u64) -> Result<u64> {
        let prefix = self.part_row(Part::Node, &[], &[]);
        let (mut from, mut size) = (Some(prefix.clone()), 0);
        while let Some(start) = from {
            let page = txn.scan(&prefix, &start, 16)?;
            from = page.resume;
            if let Some(node) = page.rows.keys().next() {
                let name = &node[prefix.len()..node.len() - U48_LEN];
                size += self.estimate_tree(txn, Tree::named(name, Order::Sorted), samples, None)?;
                from = Some(prefix.join(&[name, &u48(U48_MAX)]));
            }
        }
        Ok(size)
    }
}

/// The total size of `len` things, judged from the middle one of each of `samples` stretches.
pub(super) fn extrapolate(
    len: u64,
    samples: u64,
    mut size_of: impl FnMut(u64) -> Result<usize>,
) -> Result<u64> {
    let (len, samples) = (u128::from(len), u128::from(samples.min(len)));
    let mut sum = 0;
    for sample in 0..samples {
        sum += size_of(((2 * sample + 1) * len / (2 * samples)) as u64)? as u128;
    }
    Ok((sum * len / samples.max(1)) as u64)
}
