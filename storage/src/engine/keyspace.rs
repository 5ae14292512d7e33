//! Operations on whole databases.

use std::ops::ControlFlow;

use thermocline_proto::schema::Database;

use crate::base::error::{Result, Stop};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::{PendingWork, RowKey, Value};
use crate::base::units::Millis;
use crate::engine::changes::Cause;
use crate::engine::txn::locked::LockedTxn;
use crate::engine::txn::view::View;
use crate::hot::OnDisk;

/// How many keys a database holds, counting expired ones that nobody has noticed yet.
#[derive(Clone, Copy, Debug)]
pub struct KeyCounts {
    pub keys: u64,
    pub expiring_keys: u64,
}

pub(super) fn live_kind(value: &[u8], now: Millis) -> Option<Kind> {
    let (header, _) = Header::read(value);
    (!header.is_expired(now)).then_some(header.kind)
}

pub fn key_counts(view: &mut View<'_>, db: u32) -> KeyCounts {
    let Database { keys, expiring_keys, .. } =
        view.observe(|state| state.catalog().databases[db as usize]);
    KeyCounts { keys, expiring_keys }
}

/// Empties a database in constant time.
pub fn flush(txn: &mut LockedTxn<'_>, db: u32) -> Result<()> {
    let has_keys = key_counts(txn, db).keys > 0;
    let state = txn.exclusive()?;
    if has_keys {
        let old = state.catalog().databases[db as usize].keyspace;
        let keyspace = state.allocate_ids(1);
        state.set_database(Database { number: db, keyspace, ..Database::default() });
        state.put(&PendingWork::DeadKeyspace.row(old), Value::MARK, OnDisk::No);
    }
    txn.events().record(Cause::Replaced, db, &[]);
    Ok(())
}

/// Exchanges two databases in constant time.
pub fn swap(txn: &mut LockedTxn<'_>, first: u32, second: u32) -> Result<()> {
    let state = txn.exclusive()?;
    let [a, b] = [first, second].map(|db| state.catalog().databases[db as usize]);
    state.set_database(Database { number: first, ..b });
    state.set_database(Database { number: second, ..a });
    txn.events().record(Cause::Replaced, first, &[]);
    txn.events().record(Cause::Replaced, second, &[]);
    Ok(())
}

fn key_prefix(view: &mut View<'_>) -> RowKey {
    RowKey::keyspace(view.keyspace(view.db()))
}

/// One step of `SCAN`. Returns the next cursor, or 0 at the end.
pub fn scan_keys(
    view: &mut View<'_>,
    cursor: u64,
    count: u64,
    mut visit: impl FnMut(&[u8], Kind),
) -> Result<u64> {
    if key_counts(view, view.db()).keys == 0 {
        return Ok(0);
    }
    let prefix = key_prefix(view);
    let now = view.expiry_time();
    view.scan_step(&prefix, cursor, count, |row, value| {
        if let Some(kind) = live_kind(value, now) {
            visit(row.key_name(), kind);
        }
    })
}

/// Visits the name of every key, as the database stood at one moment.
pub fn each_key(view: &mut View<'_>, mut visit: impl FnMut(&[u8])) -> Result<()> {
    let prefix = key_prefix(view);
    let now = view.expiry_time();
    let mut visit = |row: &RowKey, value: &[u8]| {
        if live_kind(value, now).is_some() {
            visit(row.key_name());
        }
    };
    let page = view.scan(&prefix, &prefix, usize::MAX)?;
    if page.resume.is_none() {
        for (row, value) in &page.rows {
            visit(row, value);
        }
    } else if view.is_detached() {
        // Pages would be read at different moments, whereas one scan of the cold tier sees one
        // moment.
        view.store.checkpoint_now();
        let _ = view.store.cold.scan::<()>(&prefix, &prefix, |row, value| {
            visit(&row, value);
            ControlFlow::Continue(())
        })?;
    } else {
        view.scan_all(&prefix, |_, row, value| {
            visit(&row, &value);
            Ok::<_, Stop>(())
        })?;
    }
    Ok(())
}
