//! Estimates the size of a value's structures from samples.

use super::names;
use crate::base::error::Result;
use crate::btree::Tree;
use crate::engine::entry::Entry;
use crate::engine::txn::view::View;

/// The bytes of a tree. If each item has a sub-key too, `name_start` is where the item holds that
/// sub-key's name.
pub(super) fn estimate_tree(
    view: &mut View<'_>,
    entry: &Entry,
    tree: Tree<'_>,
    samples: u64,
    name_start: Option<usize>,
) -> Result<u64> {
    extrapolate(tree.len(view, entry)?, samples, |rank| {
        let item = tree.at(view, entry, rank)?.into_item();
        let Some(start) = name_start else { return Ok(item.len() + 1) };
        let row = names::sub_key(view, entry, &item[start..]);
        Ok(item.len() + 1 + row.len() + view.get(&row)?.unwrap_or_default().len())
    })
}

/// The total size of `len` things, judged from the middle one of each of `samples` stretches.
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
