//! The databases as a detached transaction sees them.

use std::sync::Arc;

use smallvec::SmallVec;
use thermocline_proto::schema::Database;
use thermocline_proto::slot::SlotSet;

use super::{Base, Workspace};
use crate::base::row::{Id, RowKey};
use crate::engine::session::Session;
use crate::engine::store::Store;

/// What the transaction has done to the catalog.
#[derive(Clone, Default)]
pub(super) struct Databases {
    /// Those that it has flushed or swapped.
    pub replaced: Vec<Database>,
    /// What it has since added to each one's counts of keys and of expiring keys.
    pub counts: SmallVec<[(u32, i64, i64); 2]>,
}

impl Workspace {
    /// The keyspace of `db`. It can be cached, since nobody else flushes or swaps a database while
    /// the transaction holds locks.
    pub fn keyspace(&mut self, store: &Store, session: &mut Session, db: u32) -> Id {
        if let Some(database) = self.databases.replaced.iter().find(|it| it.number == db) {
            return database.keyspace;
        }
        if let Some((_, keyspace)) = self.keyspaces.iter().find(|(known, _)| *known == db) {
            return *keyspace;
        }
        session.observe(self.rebound_at);
        let keyspace = match &self.base {
            Base::View(reader) => reader.databases[db as usize].keyspace,
            _ => store.look().catalog().databases[db as usize].keyspace,
        };
        self.keyspaces.push((db, keyspace));
        keyspace
    }

    /// A database as the transaction sees it, with its own changes. `live` finds it in the catalog.
    pub fn database(&self, db: u32, live: impl FnOnce() -> Database) -> Database {
        let replaced = self.databases.replaced.iter().find(|it| it.number == db);
        let mut database = match (replaced, &self.base) {
            (Some(database), _) => *database,
            (None, Base::View(reader)) => reader.databases[db as usize],
            (None, _) => live(),
        };
        if let Some((_, keys, expiring_keys)) = self.databases.counts.iter().find(|it| it.0 == db) {
            database.keys = database.keys.saturating_add_signed(*keys);
            database.expiring_keys = database.expiring_keys.saturating_add_signed(*expiring_keys);
        }
        database
    }

    /// The transaction must hold every key.
    pub fn set_database(&mut self, database: Database) {
        let Databases { replaced, counts } = &mut self.databases;
        counts.retain(|(db, ..)| *db != database.number);
        replaced.retain(|known| known.number != database.number);
        replaced.push(database);
        if let Some(slots) = self.slots.as_mut().filter(|_| database.number == 0) {
            *slots = Arc::new(slots.rebound(&SlotSet::all(), database.keyspace));
        }
    }

    pub fn count(&mut self, db: u32, key: &RowKey, keys: i64, expiring_keys: i64) {
        if db == 0 && self.slots.is_some() {
            self.slot_use.count(key, keys, expiring_keys);
        }
        match self.databases.counts.iter_mut().find(|(known, ..)| *known == db) {
            Some(count) => *count = (db, count.1 + keys, count.2 + expiring_keys),
            None => self.databases.counts.push((db, keys, expiring_keys)),
        }
    }
}
