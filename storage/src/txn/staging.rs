//! A staged load: builds every database anew beside the live ones, then swaps them in at once.
//!
//! Nothing of it passes through the hot tier or the journal. Collections spill to the cold tier as
//! a large result does. Keys come in no useful order, so their rows are sorted on disk, and then
//! written as whole table files.
//!
//! Its keyspaces and collections take their ids from *blocks*. Each block has a mark, which makes
//! all of its rows garbage unless the swap removes it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use thermocline_proto::schema::Database;

use super::workspace::{Ground, Workspace};
use super::{Access, Txn};
use crate::cold::{ColdTier, Tables};
use crate::entry::{Entry, Header};
use crate::error::{Failure, Result, Stop};
use crate::hot::OnDisk;
use crate::lock::Locked;
use crate::options::MB;
use crate::progress::Progress;
use crate::row::{Chore, Id, Table, U48_LEN, Value, u48};
use crate::session::{Intent, Session};
use crate::sorter::{Sorted, Sorter};
use crate::store::Store;

const BLOCK_LEN: Id = 1 << 16;

/// Within the data directory, for table files that are being written.
const DRAFTS_FOLDER: &str = "staging";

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
            let first = locked.state.allocate_id();
            locked.state.catalog.next_id = first + BLOCK_LEN - 1;
            locked.state.allocate_id();
            locked.state.put(&Chore::Staging.row(first), Value::MARK, OnDisk::No);
            locked.state.commit();
            drop(locked);
            // The mark must reach the cold tier before any row of the block.
            store.cut_now();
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
    /// The rows of keys. In place of its keyspace each has the index of that in
    /// `staged.databases`, which sorts the same and leaves room in the sorter's leading word.
    keys: Sorter,
    /// The index of the latest key's database.
    place: usize,
}

/// A load that is whole and durable. Dropping it, or its [`Staging`], leaves it to the sweeper.
pub struct Staged {
    store: Arc<Store>,
    workspace: Workspace,
    /// In the order of their keyspaces.
    databases: Vec<Database>,
}

impl Store {
    /// Starts a load. The clock of its transactions stands at zero, so they keep what has expired.
    pub fn stage(self: &Arc<Self>) -> Staging {
        let state = self.state.lock();
        let (ground, options) = (Ground::Staging(Blocks::default()), state.options.clone());
        let keys = Sorter::with_budget(options.budget().sorting());
        let workspace = Workspace::on(ground, options, state.budget, Intent::Write);
        let staged = Staged { store: self.clone(), workspace, databases: Vec::new() };
        Staging { staged, session: Session::default(), keys, place: 0 }
    }
}

impl Staging {
    /// Adds a key, which `fill` gets absent and may leave so. After an error the load is spoilt.
    pub fn add<E: From<Stop>>(
        &mut self,
        db: u32,
        name: &[u8],
        fill: impl FnOnce(&mut Txn<'_>, Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.staged.databases.get(self.place).is_none_or(|latest| latest.number != db) {
            self.select(db)?;
        }
        let Staged { store, workspace, .. } = &mut self.staged;
        let mut txn = Txn::detached(store, workspace, &mut self.session, 0);
        let entry = txn.open(name)?;
        fill(&mut txn, entry)?;
        if let Access::Detached(workspace) = &mut txn.access
            && let Some((row, value)) = workspace.take_staged_key()
        {
            let place = (self.place as u16).to_be_bytes();
            self.keys.push(&mut txn, &[&place, &row.disk_key()[U48_LEN..]], &value)?;
        }
        Ok(())
    }

    fn select(&mut self, db: u32) -> Result<()> {
        let Staged { store, workspace, databases } = &mut self.staged;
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
        let Self { mut staged, mut session, keys, .. } = self;
        let Staged { store, workspace, databases } = &mut staged;
        let Some(first) = databases.first() else { return Ok(staged) };
        let draft = Draft::new(store.path(), first.keyspace)?;
        let progress = Progress::start("writing the loaded keys", "keys", Some(keys.len()));
        workspace.spill(store)?;
        // A table file is durable at once, so the marks must be too.
        store.cold.flush()?;

        let txn = &mut Txn::detached(store, workspace, &mut session, 0);
        let budget = store.state.lock().budget;
        let options = store.cold.table_options(keys.len(), budget)?;
        let mut tables = Tables::new(store, Table::Keys, &options, &draft.0);
        let (mut keys, mut dues) = (keys.finish(txn)?, Sorter::with_budget(budget.sorting() / 2));
        let (mut row, mut previous) = (Vec::new(), Vec::new());
        while let Some((key, value)) = keys.next_record()? {
            let (place, rest) = key.split_at(2);
            let database = &mut databases[usize::from(u16::from_be_bytes([place[0], place[1]]))];
            let (keyspace, name) = (u48(database.keyspace), &rest[U48_LEN..]);
            std::mem::swap(&mut row, &mut previous);
            row.clear();
            [&keyspace, rest].iter().for_each(|part| row.extend_from_slice(part));
            if row == previous {
                let name = name[..name.len().min(100)].escape_ascii();
                return Err(Failure::new(format_args!("key \"{name}\" comes twice")).into());
            }
            tables.put(&row, value)?;
            let (header, _) = Header::read(value);
            database.keys += 1;
            database.expiring_keys += u64::from(header.deadline.is_some());
            if let Some(due) = header.due() {
                dues.push(txn, &[&due.to_be_bytes(), &keyspace, name], &[])?;
            }
            progress.advance(1);
        }
        tables.finish()?;
        drop(keys);
        // These come last, since the sweeper finds them through their keys.
        write_expiry_index(store, dues.finish(txn)?)?;
        store.cold.flush()?;
        Ok(staged)
    }
}

/// Not as table files: their range overlaps the live rows.
fn write_expiry_index(store: &Store, mut dues: Sorted) -> Result<()> {
    let cold = &store.cold;
    let (index, mut batch) = (Table::Expiry.prefix(), cold.batch(0));
    while let Some((key, _)) = dues.next_record()? {
        batch.put(&index.join(&[key]), &Value::MARK);
        if batch.size() > MB / 2 {
            store.check_room(batch.size() as u64)?;
            std::mem::replace(&mut batch, cold.batch(0)).commit()?;
        }
    }
    Ok(batch.commit()?)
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
        more: impl FnOnce(&mut Txn<'_>) -> Result<(), E>,
    ) -> Result<Locked<'_>, E> {
        let mut state = store.state.lock();
        while state.claims.has_reservations() || !state.claims.drain() {
            store.room_made.wait(&mut state);
        }
        let (mut locked, blocks) = (store.hold(state), &mut self.workspace.blocks().firsts);
        // A backlog of writes need not hold back these few.
        locked.run(&mut Session::default(), Intent::Read, |txn| {
            txn.run_alone();
            (0..txn.database_count()).try_for_each(|db| txn.flush(db))?;
            let state = txn.state();
            self.databases.iter().for_each(|database| state.set_database(*database));
            for first in &*blocks {
                state.put(&Chore::Staging.row(*first), Value::ABSENT, OnDisk::Unknown);
            }
            // The expirer may have passed the new deadlines while they were in no database.
            state.next_due = 0;
            more(txn)
        })?;
        blocks.clear();
        Ok(locked)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        for first in &self.workspace.blocks().firsts {
            match condemn_block(&self.store.cold, *first) {
                Ok(()) => self.store.sweeper.ring(),
                Err(why) => {
                    tracing::warn!("a failed load stays on disk until the next start: {why}")
                }
            }
        }
    }
}

/// The path of a table file that is being written. Whatever is left there goes with it.
struct Draft(PathBuf);

impl Draft {
    fn new(directory: &Path, keyspace: Id) -> Result<Self, Failure> {
        let folder = directory.join(DRAFTS_FOLDER);
        fs::create_dir_all(&folder).map_err(Failure::at(&folder))?;
        Ok(Self(folder.join(format!("{keyspace}.sst"))))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// At start-up, removes the table files that a crash left unfinished.
pub(crate) fn remove_drafts(directory: &Path) -> Result<(), Failure> {
    let drafts = directory.join(DRAFTS_FOLDER);
    if drafts.exists() { fs::remove_dir_all(&drafts).map_err(Failure::at(&drafts)) } else { Ok(()) }
}

/// Turns every keyspace and collection of a block into garbage.
pub(crate) fn condemn_block(cold: &ColdTier, first: Id) -> Result<(), Failure> {
    let mut batch = cold.batch(0);
    for (table, chore) in
        [(Table::Keys, Chore::DeadKeyspace), (Table::Elements, Chore::DeadCollection)]
    {
        let (prefix, mut id) = (table.prefix(), first);
        while let [(row, _)] = &cold.rows(&prefix, &prefix.join(&[&u48(id)]), 1)?[..]
            && row.owner() < first + BLOCK_LEN
        {
            batch.put(&chore.row(row.owner()), &Value::MARK);
            id = row.owner() + 1;
        }
    }
    batch.delete(&Chore::Staging.row(first));
    batch.commit()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::TestStore;
    use crate::types::Text;

    const FAR: u64 = 1 << 45;

    fn small_store() -> TestStore {
        let store = TestStore::with(|options| {
            (options.string_inline_size, options.dirty_size) = (4, Some(16 << 10))
        });
        store.write(|txn| txn.open(b"old").and_then(|it| Text::set(txn, it, b"kept", None)));
        store
    }

    fn stage(store: &TestStore, numbers: impl Iterator<Item = u32>) -> Result<Staged> {
        let mut staging = store.shared().stage();
        for number in numbers {
            let (name, deadline) = (number.to_be_bytes(), (number % 2 == 0).then_some(FAR));
            let value = format!("value {number}");
            staging.add(2 - number % 3, &name, |txn, entry| {
                Text::set(txn, entry, value.as_bytes(), deadline).map(drop)
            })?;
        }
        staging.finish()
    }

    fn get(store: &TestStore, db: u32, name: &[u8]) -> Vec<u8> {
        store.write(|txn| Ok(Text::of(txn.open_in(db, name)?)?.bytes(txn)?.to_vec()))
    }

    fn row_counts(store: &TestStore) -> [usize; 3] {
        store.cut_now();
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
        let counts = store.write(|txn| Ok(txn.key_counts(2)));
        assert_eq!((counts.keys, counts.expiring_keys), (200, 100));
        assert_eq!(row_counts(&store), [600, 600, 300]);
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
