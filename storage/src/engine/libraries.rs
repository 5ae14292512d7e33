//! The sources of function libraries. They belong to no database, so a flush leaves them alone.
//!
//! ```text
//! Elements  collection 0 | name   source
//! Elements  collection 0          version (8)
//! ```

use crate::base::error::{Result, Stop};
use crate::base::row::{Id, RowKey, Slice, U48_MAX, Value, key_row, read_u64};
use crate::engine::pattern::{KeyPattern, Matcher};
use crate::engine::session::Intent;
use crate::engine::txn::Txn;
use crate::engine::txn::locked::LockedTxn;
use crate::engine::txn::view::View;
use crate::hot::OnDisk;

/// The collection id of the libraries' rows. It is below every id that is ever allocated.
pub(crate) const LIBRARIES: Id = 0;

/// Long commands lock the libraries through two keys of this keyspace, which no database has.
const LOCKS: Id = U48_MAX;
const SOURCES: &[u8] = b"sources";
const INTERPRETER: &[u8] = b"interpreter";

/// Keeps others from changing the libraries for the rest of the transaction.
pub fn keep_sources(view: &mut View<'_>) -> Result<()> {
    view.lock_pattern(|_| Matcher::new(LOCKS, KeyPattern { prefix: SOURCES, suffix: &[] }))
}

/// Stops while a long command keeps the libraries from changing. Call it before [`set`].
pub fn admit_editor(txn: &mut LockedTxn<'_>) -> Result<()> {
    txn.admit(&key_row(0, LOCKS, SOURCES), Intent::Write)
}

/// Keeps others from using the interpreter that holds the libraries' variables, for the rest of the
/// transaction.
#[inline]
pub fn lock_interpreter(txn: &mut Txn<'_>) -> Result<()> {
    if !txn.may_meet_locks() {
        return Ok(());
    }
    txn.expect_to_lock()?;
    let intent = if txn.is_detached() { Intent::Read } else { Intent::Write };
    txn.admit(&key_row(0, LOCKS, INTERPRETER), intent)
}

/// A number that differs whenever the libraries do, even across a rollback.
pub fn version(view: &mut View<'_>) -> Result<u64> {
    Ok(view.get(&RowKey::collection(LIBRARIES))?.map_or(0, |version| read_u64(&version)))
}

/// Every name with its source. The transaction runs alone from here on.
pub fn all(txn: &mut LockedTxn<'_>) -> Result<Vec<(Vec<u8>, Slice)>> {
    txn.run_alone();
    scan(txn)
}

pub(super) fn scan(view: &mut View<'_>) -> Result<Vec<(Vec<u8>, Slice)>> {
    let prefix = RowKey::collection(LIBRARIES);
    let mut libraries = Vec::new();
    view.scan_all(&prefix, |_, row, source| {
        if row != prefix {
            libraries.push((row[prefix.len()..].to_vec(), source.into()));
        }
        Ok::<_, Stop>(())
    })?;
    Ok(libraries)
}

/// Saves or deletes a library, and returns the new version.
pub fn set(txn: &mut Txn<'_>, name: &[u8], source: Option<&[u8]>) -> Result<u64> {
    assert!(!name.is_empty(), "the empty name is the version's");
    let prefix = RowKey::collection(LIBRARIES);
    // This is not the transaction's own randomness, which a retry would repeat.
    let version = fastrand::u64(1..);
    txn.put(&prefix.join(&[name]), source.map_or(Value::ABSENT, Value::from), OnDisk::Unknown)?;
    txn.put(&prefix, Value::from_parts(&[&version.to_be_bytes()]), OnDisk::Unknown)?;
    Ok(version)
}
