//! Element names in hash order, which gives `HSCAN`, `SSCAN` and `ZSCAN` a cursor that survives any
//! change.
//!
//! A name's *position* is six bytes of seeded hash. Sub-keys are keyed by position and name, and
//! the index of a large hash or set holds those same bytes as its items.

use std::cmp::Ordering;
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::base::error::Result;
use crate::base::row::{Id, Part, RowKey, U48_LEN, U48_MAX, read_u48, u48};
use crate::btree::{Buffer, Direction, Tree};
use crate::engine::entry::Entry;
use crate::engine::txn::view::View;

#[inline]
pub(crate) fn position(seed: u64, name: &[u8]) -> [u8; U48_LEN] {
    u48(xxh3_64_with_seed(name, seed))
}

/// The index item for `name`.
#[inline]
pub(super) fn item(view: &View<'_>, name: &[u8]) -> Buffer {
    let mut item = Buffer::from_slice(&position(view.store.seed, name));
    item.extend_from_slice(name);
    item
}

/// Compares two items. Their positions nearly always decide, without a call to `memcmp`.
#[inline]
pub(super) fn compare_items(a: &[u8], b: &[u8]) -> Ordering {
    read_u48(a).cmp(&read_u48(b)).then_with(|| a.cmp(b))
}

pub(super) fn name_of(item: &[u8]) -> &[u8] {
    &item[U48_LEN..]
}

#[inline]
pub(super) fn sub_key(view: &View<'_>, entry: &Entry, name: &[u8]) -> RowKey {
    entry.part_row(Part::SubKey, &position(view.store.seed, name), name)
}

#[inline]
pub(crate) fn sub_key_in(seed: u64, id: Id, name: &[u8]) -> RowKey {
    Part::SubKey.row(id, &position(seed, name), name)
}

/// Loads the sub-keys of `names` in one batch, where using them in turn would miss once each.
pub(super) fn prefetch<'n>(
    view: &mut View<'_>,
    entry: &Entry,
    names: impl ExactSizeIterator<Item = &'n [u8]>,
) -> Result<()> {
    view.expect_work(names.len() as u64)?;
    if names.len() < 2 || !entry.is_sub_keyed() {
        return Ok(());
    }
    let seed = view.store.seed;
    view.prefetch(names.map(|name| entry.part_row(Part::SubKey, &position(seed, name), name)))
}

/// One step of a scan through a key's own tree: about `count` ranks, and the next cursor
/// or 0. A packed collection comes whole, as in Redis.
pub(super) fn scan_ranks(
    view: &mut View<'_>,
    tree: Tree<'_>,
    entry: &Entry,
    cursor: u64,
    count: u64,
) -> Result<(Range<u64>, u64)> {
    let len = Tree::len_of_key(entry);
    if !entry.is_sub_keyed() {
        return Ok((0..len, 0));
    }
    let start = if cursor > U48_MAX { len } else { tree.find(view, entry, &u48(cursor))?.rank };
    let mut end = start.saturating_add(count.max(1)).min(len);
    // A cursor cannot point between two names that share a position.
    let mut position_at = |rank: u64| -> Result<u64> {
        let mut item = tree.cursor(rank..rank + 1, Direction::Forward);
        Ok(item.next(view, entry)?.map_or(0, read_u48))
    };
    while end < len {
        let position = position_at(end)?;
        if position != position_at(end - 1)? {
            return Ok((start..end, position));
        }
        end += 1;
    }
    Ok((start..end, 0))
}

/// Detects a name that occurs twice in a run of sorted items.
#[derive(Default)]
pub(super) struct Repeats {
    /// The last item seen. It starts empty, which no item is.
    previous: Buffer,
}

impl Repeats {
    #[inline]
    pub fn is_repeat(&mut self, item: &[u8]) -> bool {
        let is_repeat = is_same(&self.previous, item);
        self.previous.clear();
        self.previous.extend_from_slice(item);
        is_repeat
    }
}

/// Compares two names, for a linear search. Names tend to differ at the end, so checking that first
/// usually saves a call to `memcmp`.
#[inline]
pub(super) fn is_same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && a.last() == b.last() && a == b
}
