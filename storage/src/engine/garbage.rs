//! The rows that a checkpoint need not write, since their collection is dead already.
//!
//! A stored result is often replaced or deleted within seconds. Its rows then never reach the cold
//! tier, and the sweeper never hears of it.

use foldhash::{HashMap, HashMapExt};

use crate::base::row::{Id, PendingWork, RowKey, Table, read_u48};
use crate::base::units::Position;
use crate::engine::external::Link;
use crate::hot::DirtyRows;

/// What is known of a checkpoint's rows at the moment that they are frozen.
#[derive(Clone, Copy)]
pub(super) struct Horizon {
    /// No long reader sees a collection that had died by this position.
    pub unseen_until: Position,
    /// The cold tier has no rows under the ids from this one up.
    pub first_new_id: Id,
}

/// Dead collections, each with whether the sweeper has anything of it to find.
#[derive(Default)]
pub(super) struct Garbage(HashMap<Id, bool>);

/// The collection that `row` marks as dead, if it is such a row.
fn dead_id(row: &RowKey) -> Option<Id> {
    PendingWork::DeadCollection.subject(row).map(read_u48)
}

impl Garbage {
    pub fn among(rows: &DirtyRows, horizon: Horizon) -> Self {
        let mut dead = HashMap::new();
        let mut linking = Vec::new();
        for (key, row) in rows.iter() {
            if let Some(id) = dead_id(key) {
                if !row.value.is_empty() && row.position <= horizon.unseen_until {
                    dead.insert(id, id < horizon.first_new_id);
                }
            } else if key.table() == Table::Elements && Link::is_row(key) {
                linking.push(key.owner());
            }
        }
        for id in linking {
            dead.entry(id).and_modify(|needs_sweeping| *needs_sweeping = true);
        }
        Self(dead)
    }

    /// Links are no garbage yet, since the sweeper follows them to external elements.
    #[inline]
    pub fn contains(&self, row: &RowKey) -> bool {
        match row.table() {
            _ if self.0.is_empty() => false,
            Table::Elements => self.0.contains_key(&row.owner()) && !Link::is_row(row),
            _ => dead_id(row).is_some_and(|id| self.0.get(&id) == Some(&false)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::session::{Intent, Session};
    use crate::engine::txn::Txn;
    use crate::testing::TestStore;
    use crate::types::Hash;

    /// Makes a hash with sub-keys, and returns its id.
    fn fill(store: &TestStore, value_len: usize) -> Id {
        store.write(|txn| {
            let mut hash = Hash::open(txn, b"h")?;
            for field in 0..200u8 {
                hash.set(txn, &[field], &vec![1; if field == 0 { value_len } else { 1 }])?;
            }
            Ok(txn.open(b"h")?.id().unwrap())
        })
    }

    /// Deletes the hash, takes a checkpoint, and returns the hash's rows on disk and whether it is
    /// left to the sweeper.
    fn remains(store: &TestStore, id: Id) -> (usize, bool) {
        store.write(|txn| txn.open(b"h")?.delete(txn));
        store.checkpoint_now();
        let prefix = RowKey::collection(id);
        let mark = store.cold.get(&PendingWork::DeadCollection.row(id)).unwrap();
        (store.cold.rows(&prefix, &prefix, usize::MAX).unwrap().len(), !mark.is_empty())
    }

    #[test]
    fn a_dead_collection_leaves_only_what_the_sweeper_or_a_reader_needs() {
        let store = TestStore::with(|_| {});
        store.alarms.sweeper.close();
        store.alarms.checkpointer.close();
        assert_eq!(remains(&store, fill(&store, 1)), (0, false));
        assert_eq!(remains(&store, fill(&store, 200_000)), (1, true), "a link");

        let id = fill(&store, 1);
        store.checkpoint_now();
        assert!(matches!(remains(&store, id), (200.., true)), "rows of an earlier checkpoint");

        let id = fill(&store, 1);
        let read = |txn: &mut Txn<'_>| {
            let hash = Hash::open(txn, b"h")?;
            assert!(matches!(remains(&store, id), (200.., true)));
            let mut fields = 0;
            hash.each(txn, hash.all(), |_, _| fields += 1).map(|()| fields)
        };
        assert_eq!(store.run_detached(&mut Session::default(), Intent::Read, read).unwrap().0, 200);
    }
}
