//! Operations on whole databases.

use std::ops::ControlFlow;

use thermocline_proto::schema::Database;

use crate::changes::Cause;
use crate::entry::{Header, Kind};
use crate::error::{Result, Stop};
use crate::hot::OnDisk;
use crate::row::{Chore, Millis, RowKey, U48_MAX, Value};
use crate::txn::Txn;

/// How many keys a database holds, counting expired ones that nobody has noticed yet.
#[derive(Clone, Copy, Debug)]
pub struct KeyCounts {
    pub keys: u64,
    pub expiring_keys: u64,
}

fn live_kind(value: &[u8], now: Millis) -> Option<Kind> {
    let (header, _) = Header::read(value);
    (!header.is_expired(now)).then_some(header.kind)
}

impl Txn<'_> {
    pub fn key_counts(&mut self, db: u32) -> KeyCounts {
        let Database { keys, expiring_keys, .. } =
            self.observe(|state| state.catalog.databases[db as usize]);
        KeyCounts { keys, expiring_keys }
    }

    /// Empties a database in constant time. Only under the lock.
    pub fn flush(&mut self, db: u32) -> Result<()> {
        let has_keys = self.key_counts(db).keys > 0;
        let state = self.exclusive()?;
        if has_keys {
            let old = state.catalog.databases[db as usize].keyspace;
            let keyspace = state.allocate_id();
            state.set_database(Database { number: db, keyspace, ..Database::default() });
            state.put(&Chore::DeadKeyspace.row(old), Value::MARK, OnDisk::No);
        }
        self.record(Cause::Replaced, db, &[]);
        Ok(())
    }

    /// Exchanges two databases in constant time. Only under the lock.
    pub fn swap(&mut self, first: u32, second: u32) -> Result<()> {
        let state = self.exclusive()?;
        let [a, b] = [first, second].map(|db| state.catalog.databases[db as usize]);
        state.set_database(Database { number: first, ..b });
        state.set_database(Database { number: second, ..a });
        self.record(Cause::Replaced, first, &[]);
        self.record(Cause::Replaced, second, &[]);
        Ok(())
    }

    fn key_prefix(&mut self) -> RowKey {
        RowKey::keyspace(self.keyspace(self.db()))
    }

    /// One step of `SCAN`. Returns the next cursor, or 0 at the end.
    pub fn scan_keys(
        &mut self,
        cursor: u64,
        count: u64,
        mut visit: impl FnMut(&[u8], Kind),
    ) -> Result<u64> {
        if self.key_counts(self.db()).keys == 0 {
            return Ok(0);
        }
        let (prefix, now) = (self.key_prefix(), self.expiry_time());
        self.scan_step(&prefix, cursor, count, |row, value| {
            live_kind(value, now).inspect(|kind| visit(row.key_name(), *kind));
        })
    }

    /// Visits the name of every key, as the database stood at one moment.
    pub fn each_key(&mut self, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let (prefix, now) = (self.key_prefix(), self.expiry_time());
        let mut visit = |row: &RowKey, value: &[u8]| {
            live_kind(value, now).inspect(|_| visit(row.key_name()));
        };
        let page = self.scan(&prefix, &prefix, usize::MAX)?;
        if page.resume.is_none() {
            page.rows.iter().for_each(|(row, value)| visit(row, value));
        } else if self.is_detached() {
            // Pages are read at different moments; the cold tier always stands at one.
            self.store.cut_now();
            let _ = self.store.cold.scan::<()>(&prefix, &prefix, |row, value| {
                visit(&row, value);
                ControlFlow::Continue(())
            })?;
        } else {
            self.scan_all(&prefix, |_, row, value| {
                visit(&row, &value);
                Ok::<_, Stop>(())
            })?;
        }
        Ok(())
    }

    /// A key near a random position: close to uniform, as in Redis.
    pub fn random_key(&mut self) -> Result<Option<Vec<u8>>> {
        // Choosing among neighbours evens out the gaps between positions.
        const CANDIDATES: usize = 16;
        let (mut cursor, mut has_wrapped) = (self.rng().u64(..=U48_MAX), false);
        let mut names: Vec<Vec<u8>> = Vec::new();
        while names.len() < CANDIDATES {
            cursor = self.scan_keys(cursor, (CANDIDATES - names.len()) as u64, |name, _| {
                if !names.iter().any(|known| known == name) {
                    names.push(name.to_vec());
                }
            })?;
            if cursor == 0 && std::mem::replace(&mut has_wrapped, true) {
                break;
            }
        }
        Ok(self.rng().choice(names))
    }
}
