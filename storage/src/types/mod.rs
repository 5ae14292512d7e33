//! The data types. Each is a view of an open key: a missing key reads as an empty value, the first
//! write creates it, and a collection's key goes with its last element.

mod algebra;
mod bitmap;
pub mod geo;
mod hash;
mod list;
pub(crate) mod names;
mod set;
mod size;
mod sorted_set;
pub mod stream;
mod string;

use std::ops::Range;

pub use self::algebra::{Algebra, Combine, Operation};
pub use self::bitmap::BitOperation;
pub(crate) use self::hash::HashBuilder;
pub use self::hash::{Hash, Picker, Span};
pub use self::list::{Elements, List, ListWriter};
pub use self::set::{Members, Set, SetBuilder};
pub use self::sorted_set::{
    LexBound, ScoreBound, ScoredMembers, SortedSet, SortedSetBuilder, encode as sortable_score,
};
pub use self::string::Text;
use crate::entry::{Entry, Kind};
use crate::error::{Result, Stop};
use crate::row::{Id, RowKey, Table, u48};
use crate::txn::Txn;

/// The byte after a collection's id, which keeps the rows of its structures apart.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    /// One row for each hash field or sorted-set member.
    Map,
    /// A node of a ranked index.
    Node,
    /// A stretch of a long string.
    Chunk,
}

impl Part {
    #[inline(always)]
    pub fn row(self, id: Id, first: &[u8], second: &[u8]) -> RowKey {
        RowKey::from_parts(&[&[Table::Elements as u8], &u48(id), &[self as u8], first, second])
    }
}

/// Finishes a bulk removal that a crash interrupted. `tree` is empty for a key's own tree, but for
/// a set it describes the draw.
pub(crate) fn remove_range(
    txn: &mut Txn<'_>,
    entry: Entry,
    tree: &[u8],
    ranks: Range<u64>,
) -> Result<()> {
    match entry.kind() {
        Some(Kind::SortedSet) => SortedSet::of(entry)?.remove_range(txn, ranks),
        Some(Kind::List) => List::of(entry)?.remove_range(txn, ranks),
        Some(Kind::Set) => Set::of(entry)?.resume_pop(txn, tree, ranks.start),
        Some(Kind::Stream) => stream::Stream::of(entry)?.resume_purge(txn, tree, ranks),
        // The key has expired since.
        None => Ok(()),
        Some(_) => Err(Stop::inconsistent("a removal names a key of another type")),
    }
}
