//! Operations on whole databases.

use thermocline_proto::schema::Database;

use crate::base::error::{Result, Stop};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::{PendingWork, RowKey, Value};
use crate::base::units::Millis;
use crate::engine::changes::Cause;
use crate::engine::slot_table::KeyCounts;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::hot::OnDisk;

pub(super) fn live_kind(value: &[u8], now: Millis) -> Option<Kind> {
    let (header, _) = Header::read(value);
    (!header.is_expired(now)).then_some(header.kind)
}

pub fn key_counts(view: &mut View<'_>, db: u32) -> KeyCounts {
    let Database { keys, expiring_keys, .. } = view.database(db);
    KeyCounts { keys, expiring_keys }
}

/// Empties a database in constant time, and returns how many keys it had. The slots that are not
/// served are emptied too, since a replica may not yet know which those are.
pub fn flush(txn: &mut Txn<'_>, db: u32) -> Result<u64> {
    txn.admit_all_slots(db)?;
    txn.lock_all()?;
    let old = txn.database(db);
    let of_slots = txn.slot_map(db).map(|slots| slots.keyspaces());
    if old.keys > 0 || of_slots.is_some() {
        let keyspace = txn.allocate_id();
        txn.set_database(Database { number: db, keyspace, ..Database::default() });
        for dead in of_slots.unwrap_or([old.keyspace].into()) {
            txn.put(&PendingWork::DeadKeyspace.row(dead), Value::MARK, OnDisk::No)?;
        }
    }
    txn.events().record(Cause::Replaced, db, &[]);
    Ok(old.keys)
}

/// Whether a database has a slot table, and so cannot be swapped.
pub fn has_slots(view: &View<'_>, db: u32) -> bool {
    view.slot_map(db).is_some()
}

/// Exchanges two databases in constant time.
pub fn swap(txn: &mut Txn<'_>, first: u32, second: u32) -> Result<()> {
    assert!(!has_slots(txn, first) && !has_slots(txn, second));
    txn.lock_all()?;
    let [a, b] = [first, second].map(|db| txn.database(db));
    txn.set_database(Database { number: first, ..b });
    txn.set_database(Database { number: second, ..a });
    txn.events().record(Cause::Replaced, first, &[]);
    txn.events().record(Cause::Replaced, second, &[]);
    Ok(())
}

/// One step of `SCAN`, which visits the keys whose name `is_wanted`. Returns the next cursor, or 0 at
/// the end.
pub fn scan_keys(
    view: &mut View<'_>,
    cursor: u64,
    count: u64,
    is_wanted: impl Fn(&[u8]) -> bool,
    mut visit: impl FnMut(&[u8], Kind),
) -> Result<u64> {
    scan_key_rows(view, cursor, count, is_wanted, |row, _, kind| visit(row.key_name(), kind))
}

/// Like [`scan_keys`], with each key's row and its value.
pub(crate) fn scan_key_rows(
    view: &mut View<'_>,
    cursor: u64,
    count: u64,
    is_wanted: impl Fn(&[u8]) -> bool,
    mut visit: impl FnMut(&RowKey, &Value, Kind),
) -> Result<u64> {
    if key_counts(view, view.db()).keys == 0 {
        return Ok(0);
    }
    let now = view.expiry_time();
    let stretches = view.stretches(view.db());
    let mut stretches = stretches.iter().skip_while(|stretch| stretch.positions().end <= cursor);
    let Some(stretch) = stretches.next() else { return Ok(0) };
    let positions = stretch.positions();
    let start = cursor.max(positions.start);
    let store = view.store;
    let next = view.scan_step(&stretch.prefix(), start, count, |row, stored| {
        if row.position() < positions.end && is_wanted(row.key_name()) {
            let value = store.plain(row, stored)?;
            if let Some(kind) = live_kind(&value, now) {
                visit(row, &value, kind);
            }
        }
        Ok(())
    })?;
    if next != 0 && next < positions.end {
        return Ok(next);
    }
    Ok(stretches.next().map_or(0, |stretch| stretch.positions().start))
}

/// Visits every key whose name `is_wanted`. A long writer needs [`View::lock_matching`] for those.
pub fn each_key(
    view: &mut View<'_>,
    is_wanted: impl Fn(&[u8]) -> bool,
    mut visit: impl FnMut(&[u8]),
) -> Result<()> {
    let stretches = view.stretches(view.db());
    let now = view.expiry_time();
    view.scan_names(&stretches, is_wanted, |_, row, value| {
        if live_kind(&value, now).is_some() {
            visit(row.key_name());
        }
        Ok::<_, Stop>(())
    })
}
