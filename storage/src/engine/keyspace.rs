//! Operations on whole databases.

use thermocline_proto::schema::Database;

use crate::base::error::{Result, Stop};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::{PendingWork, RowKey, Value};
use crate::base::units::Millis;
use crate::engine::changes::Cause;
use crate::engine::txn::Txn;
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
    let Database { keys, expiring_keys, .. } = view.database(db);
    KeyCounts { keys, expiring_keys }
}

/// Empties a database in constant time, and returns how many keys it had.
pub fn flush(txn: &mut Txn<'_>, db: u32) -> Result<u64> {
    txn.lock_all()?;
    let old = txn.database(db);
    if old.keys > 0 {
        let keyspace = txn.allocate_id();
        txn.set_database(Database { number: db, keyspace, ..Database::default() });
        txn.put(&PendingWork::DeadKeyspace.row(old.keyspace), Value::MARK, OnDisk::No)?;
    }
    txn.events().record(Cause::Replaced, db, &[]);
    Ok(old.keys)
}

/// Exchanges two databases in constant time.
pub fn swap(txn: &mut Txn<'_>, first: u32, second: u32) -> Result<()> {
    txn.lock_all()?;
    let [a, b] = [first, second].map(|db| txn.database(db));
    txn.set_database(Database { number: first, ..b });
    txn.set_database(Database { number: second, ..a });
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

/// Visits the name of every key. A long writer needs [`View::lock_matching`] for those that matter.
pub fn each_key(view: &mut View<'_>, mut visit: impl FnMut(&[u8])) -> Result<()> {
    let prefix = key_prefix(view);
    let now = view.expiry_time();
    view.scan_all(&prefix, |_, row, value| {
        if live_kind(&value, now).is_some() {
            visit(row.key_name());
        }
        Ok::<_, Stop>(())
    })
}
