//! Which keyspaces and collections the hot tier holds *whole*, so that a row of theirs which it lacks
//! is absent, without a look at the disk.
//!
//! Ids only grow, and the rows of a new one are all in memory. So one number for each table is enough:
//! it passes an id when a row of that is dropped, or goes to the disk without coming through here.

use crate::base::row::{Id, Identity, Table};

/// For keys and for elements, the lowest id from which all are held whole.
#[derive(Default)]
pub(super) struct Coverage([Id; 2]);

impl Coverage {
    #[inline]
    pub fn includes(&self, row: Identity<'_>) -> bool {
        self.0.get(row.table() as usize).is_some_and(|first| row.owner() >= *first)
    }

    /// Notes that the disk may have rows that the tier lacks, under the ids of `table` below `end`.
    #[inline]
    pub fn exclude_below(&mut self, table: Table, end: Id) {
        let first = &mut self.0[table as usize];
        *first = end.max(*first);
    }
}
