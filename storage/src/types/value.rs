//! Operations on a key of any type.

use std::io::{BufRead, Write};
use std::ops::Range;

use thermocline_proto::rdb::{self, ValueWriter, Version};

use super::json::Json;
use super::stream::Stream;
use super::{Bloom, Hash, List, Set, SortedSet, StringValue};
use crate::base::error::{Failure, Result, Stop};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::Id;
use crate::base::units::Millis;
use crate::engine::entry::{Entry, ExpiringElements, copy_by_scanning};
use crate::engine::keyspace::key_counts;
use crate::engine::session::Intent;
use crate::engine::slots;
use crate::engine::txn::Txn;
use crate::engine::txn::locked::LockedTxn;
use crate::engine::txn::view::View;
use crate::types::data_type::{Copied, DataType, Guess, LikelyRow};
use crate::types::digest::Digest;
use crate::types::rdb::Transfer;
use crate::types::verify::{Parts, Stored, require};

/// Evaluates `$body` with `$T` standing for the [`DataType`] of `$kind`.
macro_rules! with_type {
    ($kind:expr, $T:ident => $body:expr) => {
        match $kind {
            Kind::String => {
                type $T = StringValue;
                $body
            }
            Kind::Hash => {
                type $T = Hash;
                $body
            }
            Kind::SortedSet => {
                type $T = SortedSet;
                $body
            }
            Kind::List => {
                type $T = List;
                $body
            }
            Kind::Set => {
                type $T = Set;
                $body
            }
            Kind::Json => {
                type $T = Json;
                $body
            }
            Kind::Bloom => {
                type $T = Bloom;
                $body
            }
            Kind::Stream => {
                type $T = Stream;
                $body
            }
        }
    };
}

/// Gives a key that exists a deadline. Each new one rewrites the key's row, so a long string moves
/// out of that.
pub fn set_deadline(txn: &mut Txn<'_>, mut entry: Entry, deadline: Millis) -> Result<Entry> {
    if entry.kind() == Some(Kind::String) {
        return StringValue::of(entry)?.set_deadline(txn, deadline);
    }
    entry.set_deadline(txn, Some(deadline))?;
    Ok(entry)
}

/// Copies a key that exists, with its deadline, to another, replacing that.
pub fn copy(txn: &mut Txn<'_>, source: &Entry, target: &mut Entry) -> Result<()> {
    let kind = source.kind().expect("the source exists");
    source.copy_to(txn, target, |txn, id, to| {
        match with_type!(kind, T => T::copy_parts(txn, source, to)?) {
            Copied::All => Ok(()),
            Copied::Nothing => copy_by_scanning(txn, id, to),
        }
    })
}

/// Estimates the bytes of a key's rows before compression, with the same result on every tier.
/// Reads up to `samples` evenly spaced elements of each structure that the value has.
pub fn estimate_size(view: &mut View<'_>, entry: &Entry, samples: u64) -> Result<u64> {
    let parts = match entry.kind().filter(|_| entry.is_sub_keyed()) {
        Some(kind) => with_type!(kind, T => T::estimate_parts(view, entry, samples)?),
        None => 0,
    };
    Ok(entry.row_size() + parts)
}

/// Estimates the bytes of a served slot's keys, as [`estimate_size`] counts them, from a sample.
pub fn estimate_slot_size(view: &mut View<'_>, slot: u16) -> Result<u64> {
    const SAMPLED_KEYS_MAX: u64 = 64;
    const SAMPLED_ELEMENTS: u64 = 2;
    let keys = slots::counts(view, slot).keys;
    let (mut sampled, mut bytes) = (0, 0);
    slots::each_stored(view, slot, keys.min(SAMPLED_KEYS_MAX), |view, entry| {
        // Its rows may be halfway through a bulk removal.
        view.admit(entry.row(), Intent::Read)?;
        sampled += 1;
        bytes += estimate_size(view, &entry, SAMPLED_ELEMENTS)?;
        Ok(())
    })?;
    Ok((bytes as f64 * keys as f64 / f64::from(sampled.max(1))) as u64)
}

/// The digest of one value. That of an absent key is zero.
pub fn digest(view: &mut View<'_>, entry: &Entry) -> Result<Digest> {
    extend_digest(view, entry, Digest::default())
}

fn extend_digest(view: &mut View<'_>, entry: &Entry, mut digest: Digest) -> Result<Digest> {
    let Some(kind) = entry.kind() else { return Ok(digest) };
    with_type!(kind, T => {
        digest.append(&T::REDIS_NUMBER.to_be_bytes());
        T::add_to_digest(view, entry.clone(), &mut digest)?;
    });
    if entry.deadline().is_some() {
        digest.include(b"!!expire!!");
    }
    Ok(digest)
}

/// The digest of every key that has not expired. The transaction runs alone from here on.
pub fn digest_all(txn: &mut LockedTxn<'_>) -> Result<Digest> {
    let mut all = Digest::default();
    txn.run_alone();
    txn.set_no_touch(true);
    for db in 0..txn.database_count() {
        if key_counts(txn, db).keys == 0 {
            continue;
        }
        let stretches = txn.stretches(db);
        let mut is_first = true;
        txn.scan_stretches(&stretches, |view, row, value| {
            view.admit(&row, Intent::Read)?;
            let entry = view.entry_of(db, row, Some(value), false)?;
            if entry.exists() {
                if std::mem::take(&mut is_first) {
                    all.append(&db.to_be_bytes());
                }
                let mut key = Digest::default();
                key.append(entry.name());
                all.include_digest(extend_digest(view, &entry, key)?);
            }
            Ok::<_, Stop>(())
        })?;
    }
    Ok(all)
}

/// The oldest version of RDB that holds all of the value.
pub fn rdb_version(view: &mut View<'_>, entry: &Entry) -> Result<Version> {
    let Some(kind) = entry.kind() else { return Ok(Version::OLDEST) };
    with_type!(kind, T => T::oldest_rdb_version(view, entry))
}

/// Writes the value as RDB, without what has expired in it, or nothing if the key is absent. Memory
/// holds only a few elements, however large the value is.
pub fn save(view: &mut View<'_>, entry: &Entry, out: ValueWriter<'_, impl Write>) -> Transfer {
    let Some(kind) = entry.kind() else { return Ok(()) };
    with_type!(kind, T => T::save_rdb(view, entry.clone(), out))
}

/// Replaces whatever the key holds with an RDB's value. An empty collection leaves it absent.
/// Deadlines that have passed are stored like any other, so the key must be opened again before it
/// is read.
///
/// After an error the transaction must fail, and a retry needs `value` from its start.
pub fn load(
    txn: &mut Txn<'_>,
    entry: &mut Entry,
    value: rdb::Value<'_, impl BufRead>,
    deadline: Option<Millis>,
) -> Transfer {
    let kind = match value.kind() {
        rdb::Kind::String => Kind::String,
        rdb::Kind::Hash => Kind::Hash,
        rdb::Kind::SortedSet => Kind::SortedSet,
        rdb::Kind::List => Kind::List,
        rdb::Kind::Set => Kind::Set,
        rdb::Kind::Stream => Kind::Stream,
        rdb::Kind::Bloom => Kind::Bloom,
        rdb::Kind::Json => Kind::Json,
    };
    with_type!(kind, T => T::load_rdb(txn, entry, value, deadline))?;
    debug_assert!(entry.kind().is_none_or(|loaded| loaded == kind));
    Ok(())
}

pub(crate) fn expiring_elements(kind: Kind) -> Option<ExpiringElements> {
    with_type!(kind, T => T::EXPIRING_ELEMENTS)
}

pub(crate) fn resume_removal(
    txn: &mut Txn<'_>,
    entry: Entry,
    tree: &[u8],
    ranks: Range<u64>,
) -> Result<()> {
    // The key may have expired since the removal was interrupted.
    let Some(kind) = entry.kind() else { return Ok(()) };
    with_type!(kind, T => <T as DataType>::resume_removal(txn, entry, tree, ranks))
}

#[inline]
pub(crate) fn likely_row(
    kind: Kind,
    seed: u64,
    id: Id,
    body: &[u8],
    guess: Guess<'_>,
) -> LikelyRow {
    with_type!(kind, T => T::likely_row(seed, id, body, guess))
}

/// Verifies a value against the rows under its id.
pub(crate) fn verify(parts: &Parts<'_>, stored: Stored<'_>) -> Result<(), Failure> {
    let Header { kind, element_deadline, .. } = stored.header;
    let may_have_one = expiring_elements(kind).is_some();
    require!(may_have_one || element_deadline.is_none(), "only hash fields can expire");
    with_type!(kind, T => T::verify(parts, stored))?;
    parts.expect_all_visited()
}
