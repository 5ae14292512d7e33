//! Estimates the size of a value's structures from samples.

use super::names;
use crate::base::error::Result;
use crate::btree::Tree;
use crate::engine::entry::Entry;
use crate::engine::external::StandIn;
use crate::engine::txn::view::View;

/// Estimates the bytes of a tree outside its key's row. If each item also has a sub-key, `name_start` is the offset of
/// that sub-key's name in the item, and the sub-keys are counted too.
pub(super) fn estimate_tree(
    view: &mut View<'_>,
    entry: &Entry,
    tree: Tree<'_>,
    samples: u64,
    name_start: Option<usize>,
) -> Result<u64> {
    let stand_ins = tree.buffered_items(entry).filter_map(StandIn::ending);
    let buffered_external: u64 = stand_ins.map(StandIn::len).sum();
    let ranks = tree.ranks_in_nodes(view, entry)?;
    let in_nodes = extrapolate(ranks.end - ranks.start, samples, |rank| {
        let item = tree.at(view, entry, ranks.start + rank)?.into_item();
        let Some(start) = name_start else { return Ok(size_with_external(&item) + 1) };
        let row = names::sub_key(view, entry, &item[start..]);
        Ok(item.len() + 1 + row.len() + size_with_external(&view.get(&row)?.unwrap_or_default()))
    })?;
    Ok(in_nodes + buffered_external)
}

fn size_with_external(stored: &[u8]) -> usize {
    stored.len() + StandIn::ending(stored).map_or(0, |stand_in| stand_in.len() as usize)
}

/// Estimates the total size of `len` items, by dividing them into `samples` stretches and measuring
/// the middle item of each.
pub(super) fn extrapolate(
    len: u64,
    samples: u64,
    mut size_of: impl FnMut(u64) -> Result<usize>,
) -> Result<u64> {
    let samples = u128::from(samples.min(len));
    let len = u128::from(len);
    let mut sum = 0;
    for sample in 0..samples {
        sum += size_of(((2 * sample + 1) * len / (2 * samples)) as u64)? as u128;
    }
    Ok((sum * len / samples.max(1)) as u64)
}
