//! What the store knows without reading a row: its databases, their sizes and the next free id.

use thermocline_proto::schema::{self, Database};

use crate::base::row::{Id, RowKey, Stretch, key_row, key_row_by_slot};
use crate::base::units::Position;
use crate::engine::slot_table::{KeyCounts, SlotTable};

/// Database `n` starts out as keyspace `n`, so other ids start above every database number.
const FIRST_ID: Id = 1 << 16;

#[derive(Clone)]
pub(crate) struct Catalog {
    pub databases: Vec<Database>,
    /// If this is present, it decides where the keys of database 0 lie. That database's own counts
    /// are then the sums over all slots, served or not.
    pub slots: Option<SlotTable>,
    pub next_id: Id,
    /// The journal position of the last change to which keyspace a database or a slot stands for.
    pub rebound_at: Position,
}

fn unused(number: u32) -> Database {
    Database { number, keyspace: number.into(), ..Database::default() }
}

impl Catalog {
    pub fn new(stored: &schema::Catalog, databases: u32) -> Self {
        let databases = (0..databases).map(unused).collect();
        let slots = stored.slots.as_ref().and_then(SlotTable::from_stored);
        let next_id = stored.next_id.max(FIRST_ID);
        let mut catalog = Self { databases, slots, next_id, rebound_at: 0 };
        for database in &stored.databases {
            catalog.set(*database);
        }
        catalog
    }

    /// Returns what was there before.
    #[inline]
    pub fn set(&mut self, database: Database) -> Database {
        let known = self.databases.len() as u32;
        self.databases.extend((known..=database.number).map(unused));
        std::mem::replace(&mut self.databases[database.number as usize], database)
    }

    #[inline]
    pub fn slots_of(&self, db: u32) -> Option<&SlotTable> {
        self.slots.as_ref().filter(|_| db == 0)
    }

    pub fn holds_slots(&self) -> bool {
        self.slots.as_ref().is_some_and(|slots| !slots.map.held.is_empty())
    }

    #[inline]
    pub fn key_row(&self, seed: u64, db: u32, name: &[u8]) -> RowKey {
        match self.slots_of(db) {
            None => key_row(seed, self.databases[db as usize].keyspace, name),
            Some(slots) => key_row_by_slot(seed, |slot| slots.map.keyspace(slot), name),
        }
    }

    /// The database of a key's row, unless the row is garbage or staged.
    pub fn database_of(&self, key: &RowKey) -> Option<u32> {
        let has_key = |database: &&Database| match self.slots_of(database.number) {
            None => database.keyspace == key.owner(),
            Some(slots) => slots.has(key),
        };
        self.databases.iter().find(has_key).map(|database| database.number)
    }

    /// Like [`Catalog::database_of`], unless the key's slot is not served.
    pub fn served_database_of(&self, key: &RowKey) -> Option<u32> {
        let is_served = |slots: &SlotTable| slots.map.served.contains(key.slot());
        self.database_of(key).filter(|db| self.slots_of(*db).is_none_or(is_served))
    }

    /// A database as clients see it: without the keys of the slots that are not served.
    #[inline]
    pub fn served(&self, db: u32) -> Database {
        let mut database = self.databases[db as usize];
        if let Some(slots) = self.slots_of(db) {
            database.keys -= slots.unserved().keys;
            database.expiring_keys -= slots.unserved().expiring_keys;
        }
        database
    }

    /// Every database, as [`Catalog::served`] gives it.
    pub fn all_served(&self) -> Vec<Database> {
        self.databases.iter().map(|database| self.served(database.number)).collect()
    }

    /// Where the served keys of a database lie, and how many each stretch has.
    pub fn served_stretches(&self, db: u32) -> Vec<(Stretch, KeyCounts)> {
        let Some(slots) = self.slots_of(db) else {
            let Database { keyspace, keys, expiring_keys, .. } = self.databases[db as usize];
            return vec![(Stretch::whole(keyspace), KeyCounts { keys, expiring_keys })];
        };
        let stretches = slots.map.stretches(&slots.map.served).into_iter();
        stretches.map(|stretch| (stretch.clone(), slots.sum(stretch.slots))).collect()
    }

    pub fn stored(&self, seed: u64, position: Position) -> schema::Catalog {
        let used = self.databases.iter().filter(|database| **database != unused(database.number));
        let databases = used.copied().collect();
        let slots = self.slots.as_ref().map(SlotTable::stored);
        let next_id = self.next_id;
        schema::Catalog { position, seed, next_id, databases, slots, ..Default::default() }
    }
}
