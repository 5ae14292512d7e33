//! A staged load: builds every database anew beside the live ones, or some slots of database 0, and
//! then swaps them in at once.
//!
//! Nothing of it passes through the hot tier or the journal. Collections spill to the cold tier as
//! a large result does. Keys come in no useful order, so their rows are sorted on disk, and then
//! written as whole table files.
//!
//! The load's keyspaces and collections take their ids from *blocks* of ids. Each block has a
//! *mark*, a row of pending work that makes all of the block's rows garbage unless the swap deletes
//! it.

mod keys;

use std::sync::Arc;

use thermocline_proto::schema::{Bypass, Database};
use thermocline_proto::slot::SlotSet;

use self::keys::Keys;
pub(crate) use self::keys::remove_staging_folder;
use super::Txn;
use super::shipment::Unpacker;
use super::workspace::{Base, Workspace};
use crate::base::error::{Failure, Result, Stop};
use crate::base::row::{Id, PendingWork, Table, Value, key_row, u48};
use crate::cold::ColdTier;
use crate::engine::entry::Entry;
use crate::engine::lock::Locked;
use crate::engine::session::{Intent, Session};
use crate::engine::slot_table::KeyCounts;
use crate::engine::state::State;
use crate::engine::store::Store;
use crate::engine::txn::locked::LockedTxn;
use crate::engine::{keyspace, slots};
use crate::hot::OnDisk;

const BLOCK_LEN: Id = 1 << 16;

/// The blocks of ids that a load has taken.
#[derive(Default)]
pub(super) struct Blocks {
    firsts: Vec<Id>,
    unused: std::ops::Range<Id>,
}

impl Blocks {
    pub fn allocate_id(&mut self, store: &Store) -> Id {
        if self.unused.is_empty() {
            let mut locked = store.lock();
            let first = locked.state.allocate_ids(BLOCK_LEN);
            locked.state.put(&PendingWork::Staging.row(first), Value::MARK, OnDisk::No);
            locked.state.commit();
            drop(locked);
            // The mark must reach the cold tier before any row of the block.
            store.checkpoint_now();
            self.firsts.push(first);
            self.unused = first..first + BLOCK_LEN;
        }
        self.unused.start += 1;
        self.unused.start - 1
    }
}

/// A load that is taking keys.
pub struct Staging {
    staged: Staged,
    session: Session,
    keys: Keys,
    unpacker: Unpacker,
    /// The index of the latest key's database.
    place: usize,
}

/// A load that is whole and durable. Dropping it, or its [`Staging`], leaves it to the sweeper.
pub struct Staged {
    store: Arc<Store>,
    workspace: Workspace,
    /// In the order of their keyspaces.
    databases: Vec<Database>,
    /// The slots that the keys may be in, and what each holds in database 0.
    slots: SlotSet,
    slot_counts: Vec<KeyCounts>,
}

impl Staging {
    /// Starts a load. The clock of its transactions stands at zero, so they keep what has expired.
    pub fn new(store: &Arc<Store>) -> Self {
        Self::of_slots(store, SlotSet::all())
    }

    /// Starts a load whose keys are all in `slots`.
    pub fn of_slots(store: &Arc<Store>, slots: SlotSet) -> Self {
        let state = store.state();
        let options = state.options().clone();
        let keys = Keys::new(store.path(), options.budget().sorting(), slots.clone());
        let base = Base::Staging(Blocks::default());
        let workspace = Workspace::on(base, options, state.budget(), Intent::Write);
        let (databases, slot_counts) = (Vec::new(), KeyCounts::by_slot());
        let staged = Staged { store: store.clone(), workspace, databases, slots, slot_counts };
        Self { staged, session: Session::default(), keys, unpacker: Unpacker::default(), place: 0 }
    }

    /// Adds a key. `fill` is given its absent entry, and need not write it. After an error the load
    /// must be abandoned.
    pub fn add<E: From<Stop>>(
        &mut self,
        db: u32,
        name: &[u8],
        fill: impl FnOnce(&mut Txn<'_>, Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        self.select(db)?;
        let Staged { store, workspace, slots, .. } = &mut self.staged;
        let mut txn = Txn::detached(store, workspace, &mut self.session, 0);
        let entry = txn.open(name)?;
        fill(&mut txn, entry)?;
        if let Some((row, value)) = workspace.take_staged_key() {
            assert!(slots.contains(row.slot()), "the load has only keys of its own slots");
            self.keys.push(self.place as u16, &row, &value)?;
        }
        Ok(())
    }

    /// Adds keys of database 0 that [`Snapshot::ship`](super::snapshot::Snapshot::ship) gave.
    pub fn add_shipment(&mut self, bytes: &[u8]) -> Result<()> {
        self.select(0)?;
        let Staged { store, databases, slots, .. } = &self.staged;
        let (seed, keyspace) = (store.seed, databases[self.place].keyspace);
        self.unpacker.unpack(&store.cold, bytes, |name, stored| {
            let row = key_row(seed, keyspace, name);
            if !slots.contains(row.slot()) {
                return Err(Failure::new("a shipment has a key of another slot").into());
            }
            self.keys.push(self.place as u16, &row, stored)
        })
    }

    #[inline]
    fn select(&mut self, db: u32) -> Result<()> {
        let Staged { store, workspace, databases, .. } = &mut self.staged;
        if databases.get(self.place).is_some_and(|latest| latest.number == db) {
            return Ok(());
        }
        if db >= store.database_count {
            let least = u64::from(db) + 1;
            let reason =
                format!("database {db} holds keys, so 'databases' must be at least {least}");
            return Err(Failure::new(reason).into());
        }
        self.place = databases.iter().position(|it| it.number == db).unwrap_or_else(|| {
            let keyspace = workspace.allocate_id(store);
            databases.push(Database { number: db, keyspace, ..Database::default() });
            databases.len() - 1
        });
        workspace.keyspaces = vec![(db, databases[self.place].keyspace)];
        self.session.db = db;
        Ok(())
    }

    /// Puts all that was added on the disk.
    pub fn finish(self) -> Result<Staged> {
        let Self { mut staged, keys, unpacker, .. } = self;
        let Staged { store, workspace, databases, slot_counts, .. } = &mut staged;
        if !databases.is_empty() {
            workspace.writes.spill_private(store, true)?;
            // A table file is durable as soon as it is added, so the blocks' marks must be durable
            // first.
            store.cold.flush()?;
            keys.write(store, databases, slot_counts, unpacker.may_hide_deadlines)?;
            store.cold.flush()?;
        }
        Ok(staged)
    }
}

impl Staged {
    pub fn key_count(&self) -> u64 {
        self.databases.iter().map(|database| database.keys).sum()
    }

    /// Replaces every database, in one transaction with `more`, once no long command is using any.
    /// On success the lock is returned still held, with [`Locked::changes`] set.
    pub fn commit<E: From<Stop>>(
        mut self,
        store: &Store,
        more: impl FnOnce(&mut LockedTxn<'_>) -> Result<(), E>,
    ) -> Result<Locked<'_>, E> {
        let mut state = store.state();
        while state.key_locks().has_reservations() || !state.key_locks_mut().drain() {
            store.unblocked.wait(&mut state);
        }
        let mut locked = Locked::new(store, state);
        // `Intent::Read` skips the check for a write stall, which need not delay these few writes.
        locked.run(&mut Session::default(), Intent::Read, |txn| {
            txn.run_alone();
            for db in 0..txn.database_count() {
                keyspace::flush(txn, db)?;
            }
            let state = txn.state();
            self.databases.iter().for_each(|database| state.set_database(*database));
            if let Some(table) = &state.catalog().slots {
                let keyspace = state.catalog().databases[0].keyspace;
                let counts_of = |slot| self.slot_counts[usize::from(slot)];
                state.set_slots(Some(table.rebound(&SlotSet::all(), keyspace, counts_of)));
            }
            self.unmark(state);
            more(txn)
        })?;
        self.workspace.blocks().firsts.clear();
        Ok(locked)
    }

    pub fn slots(&self) -> &SlotSet {
        &self.slots
    }

    /// Replaces the keys of the load's slots in database 0. No change is listed. After a success the
    /// load is spent: if the transaction is rolled back, only the next start frees its space.
    pub fn attach(&mut self, txn: &mut LockedTxn<'_>) -> Result<()> {
        assert!(self.databases.iter().all(|database| database.number == 0));
        txn.lock_all()?;
        let keyspace = self.databases.first().map_or_else(|| txn.allocate_id(), |it| it.keyspace);
        let counts_of = |slot| self.slot_counts[usize::from(slot)];
        slots::rebind(txn.state(), &self.slots, keyspace, counts_of)?;
        self.unmark(txn.state());
        self.workspace.blocks().firsts.clear();
        Ok(())
    }

    /// Makes the load's rows live ones, as part of the transaction that swaps them in.
    fn unmark(&mut self, state: &mut State) {
        for first in &self.workspace.blocks().firsts {
            state.put(&PendingWork::Staging.row(*first), Value::ABSENT, OnDisk::Unknown);
        }
        if self.store.journal.is_archived() {
            state.note_bypass(Bypass::StagedLoad);
            self.store.journal.note_staged_load();
        }
        // The expirer may have passed the new deadlines while they were in no database.
        state.note_due(0);
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        for first in &self.workspace.blocks().firsts {
            match mark_block_dead(&self.store.cold, *first) {
                Ok(()) => self.store.alarms.sweeper.ring(),
                Err(why) => {
                    tracing::warn!("a failed load stays on disk until the next start: {why}")
                }
            }
        }
    }
}

/// Turns every keyspace and collection of a block into garbage.
pub(crate) fn mark_block_dead(cold: &ColdTier, first: Id) -> Result<(), Failure> {
    let mut batch = cold.batch(0);
    for (table, work) in
        [(Table::Keys, PendingWork::DeadKeyspace), (Table::Elements, PendingWork::DeadCollection)]
    {
        let (prefix, mut id) = (table.prefix(), first);
        while let [(row, _)] = &cold.rows(&prefix, &prefix.join(&[&u48(id)]), 1)?[..]
            && row.owner() < first + BLOCK_LEN
        {
            batch.put(&work.row(row.owner()), &Value::MARK);
            id = row.owner() + 1;
        }
    }
    batch.delete(&PendingWork::Staging.row(first));
    batch.commit()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::TestStore;
    use crate::types::StringValue;

    const FAR: u64 = 1 << 45;

    fn small_store() -> TestStore {
        let store = TestStore::with(|options| {
            (options.string_inline_size, options.dirty_size) = (4, Some(16 << 10))
        });
        store.write(|txn| txn.open(b"old").and_then(|it| StringValue::set(txn, it, b"kept", None)));
        store
    }

    fn stage(store: &TestStore, numbers: impl Iterator<Item = u32>) -> Result<Staged> {
        let mut staging = Staging::new(store);
        for number in numbers {
            let (name, deadline) = (number.to_be_bytes(), (number % 2 == 0).then_some(FAR));
            let value = format!("value {number}");
            staging.add(2 - number % 3, &name, |txn, entry| {
                StringValue::set(txn, entry, value.as_bytes(), deadline).map(drop)
            })?;
        }
        staging.finish()
    }

    fn get(store: &TestStore, db: u32, name: &[u8]) -> Vec<u8> {
        store.write(|txn| Ok(StringValue::of(txn.open_in(db, name)?)?.bytes(txn)?.to_vec()))
    }

    fn row_counts(store: &TestStore) -> [usize; 3] {
        store.checkpoint_now();
        store.wait_for_sweeper();
        [Table::Keys, Table::Elements, Table::Expiry]
            .map(|table| store.cold.rows(&table.prefix(), &table.prefix(), 9999).unwrap().len())
    }

    #[test]
    fn the_swap_replaces_everything_and_survives_a_restart() {
        let store = small_store();
        let staged = stage(&store, 0..600).unwrap();
        assert_eq!(get(&store, 0, b"old"), b"kept");
        drop(staged.commit(&store, |_| Ok::<_, Stop>(())).unwrap());
        let store = store.reopen();
        assert_eq!(get(&store, 0, b"old"), b"");
        assert_eq!(get(&store, 1, &7u32.to_be_bytes()), b"value 7");
        let counts = store.write(|txn| Ok(keyspace::key_counts(txn, 2)));
        assert_eq!((counts.keys, counts.expiring_keys), (200, 100));
        assert_eq!(row_counts(&store), [600, 600, 300]);
    }

    #[test]
    fn keys_that_outgrow_the_sorters_arrive_in_files_that_overlap_no_others() {
        let (store, value) = (TestStore::with(|options| options.memory = 128 << 20), [7; 4000]);
        let mut staging = Staging::new(&store);
        for number in 0..4000u32 {
            let set =
                |txn: &mut Txn<'_>, entry| StringValue::set(txn, entry, &value, None).map(drop);
            staging.add(number % 2, &number.to_be_bytes(), set).unwrap();
        }
        let staged = staging.finish().unwrap();
        assert_eq!(staged.key_count(), 4000);
        drop(staged.commit(&store, |_| Ok::<_, Stop>(())).unwrap());
        (0..4000u32).for_each(|it| assert_eq!(get(&store, it % 2, &it.to_be_bytes()), value));
        assert_eq!(store.cold.waste(Table::Keys), 0.0);
    }

    #[test]
    fn a_load_that_fails_is_refused_or_meets_a_crash_leaves_only_the_old_data() {
        let store = small_store();
        let twice = stage(&store, (0..600).chain([7])).map(drop);
        assert!(matches!(twice, Err(Stop::Failed(why)) if why.to_string().contains("twice")));
        assert!(stage(&store, 0..600).unwrap().commit(&store, |_| Err(Stop::WrongType)).is_err());
        assert_eq!(row_counts(&store), [1, 0, 0]);

        let mut interrupted = stage(&store, 0..600).unwrap();
        interrupted.workspace.blocks().firsts.clear();
        drop(interrupted);
        assert_eq!(row_counts(&store), [601, 600, 300]);
        let store = store.reopen();
        assert_eq!(row_counts(&store), [1, 0, 0]);
        assert_eq!(get(&store, 0, b"old"), b"kept");
    }
}
