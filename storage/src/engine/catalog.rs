//! What the store knows without reading a row: its databases, their sizes and the next free id.

use thermocline_proto::schema::{self, Database};

use crate::base::row::Id;
use crate::base::units::Position;

/// Database `n` starts out as keyspace `n`, so other ids start above every database number.
const FIRST_ID: Id = 1 << 16;

pub(crate) struct Catalog {
    pub databases: Vec<Database>,
    pub next_id: Id,
    /// The journal position of the last change to which keyspace a database stands for.
    pub rebound_at: Position,
}

fn unused(number: u32) -> Database {
    Database { number, keyspace: number.into(), ..Database::default() }
}

impl Catalog {
    pub fn new(stored: &schema::Catalog, databases: u32) -> Self {
        let databases = (0..databases).map(unused).collect();
        let mut catalog = Self { databases, next_id: stored.next_id.max(FIRST_ID), rebound_at: 0 };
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

    /// The database that stands for `keyspace`, unless it was flushed.
    pub fn number_of(&self, keyspace: Id) -> Option<u32> {
        self.databases.iter().find(|database| database.keyspace == keyspace).map(|it| it.number)
    }

    pub fn stored(&self, seed: u64, position: Position) -> schema::Catalog {
        let used = self.databases.iter().filter(|database| **database != unused(database.number));
        let databases = used.copied().collect();
        schema::Catalog { position, seed, next_id: self.next_id, databases, replication: None }
    }
}
