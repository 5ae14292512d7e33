//! What keys take on each tier, and bringing a whole key into the hot one.
//!
//! All of this takes the execution lock by itself, so it needs a detached transaction that has not
//! written. An inline one is stopped.

use std::collections::HashMap;

use crate::base::error::{Result, Stop};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::{Identity, Table};
use crate::engine::entry::Entry;
use crate::engine::keyspace::scan_key_rows;
use crate::engine::preload::Preload;
use crate::engine::txn::view::View;
use crate::hot::row_weight;
use crate::types::value;

/// The keys that are in memory together, however long their names are.
const KEYS_PER_STEP: u64 = 128;
const SAMPLES: u64 = 8;

const ROWS_PER_HOLD: usize = 4096;
const HOLDS_PER_STEP: usize = 16;

/// A cursor from here up is in the dirty rows. Those below are [`crate::hot::HotTier::list`]'s.
const DIRTY_ROWS: u64 = 1 << u32::BITS;

pub struct Footprint<'a> {
    pub name: &'a [u8],
    pub kind: Kind,
    /// About the bytes of its rows as they are stored, before RocksDB compresses their blocks.
    pub disk_bytes: u64,
    /// The bytes of the key's own row in the hot tier.
    pub hot_bytes: usize,
    /// The id under which [`hot_collections`] gives the bytes of its other rows, if it has any.
    pub collection: Option<u64>,
}

fn expect_detached(view: &View<'_>) -> Result<()> {
    assert!(!view.is_nested(), "a transaction may have written, or hold the lock");
    if view.is_detached() { Ok(()) } else { Err(Stop::Detach) }
}

/// Like a step of `SCAN` over about `count` keys. It leaves the hot tier and its statistics alone.
pub fn of_keys(
    view: &mut View<'_>,
    mut cursor: u64,
    count: u64,
    mut visit: impl FnMut(Footprint<'_>),
) -> Result<u64> {
    expect_detached(view)?;
    let (store, db) = (view.store, view.db());
    let mut compressor = store.cold.compressor();
    for _ in 0..count.div_ceil(KEYS_PER_STEP) {
        let mut rows = Vec::new();
        cursor = scan_key_rows(
            view,
            cursor,
            count.min(KEYS_PER_STEP),
            |_| true,
            |row, value, _| {
                rows.push((row.clone(), value.clone()));
            },
        )?;
        let state = store.look();
        let hot_bytes = Vec::from_iter(rows.iter().map(|(row, _)| state.hot().bytes_of(row)));
        drop(state);
        for ((row, value), hot_bytes) in rows.iter().zip(hot_bytes) {
            let (header, _) = Header::read(value);
            let disk_bytes = if header.id.is_some() {
                value::estimate_size(view, &Entry::stored(db, row.clone(), value.clone()), SAMPLES)?
            } else {
                (row.len() + compressor.stored_form(Table::Keys, value).len()) as u64
            };
            let (name, kind) = (row.key_name(), header.kind);
            visit(Footprint { name, kind, disk_bytes, hot_bytes, collection: header.id });
        }
        if cursor == 0 {
            break;
        }
    }
    view.forget_disk_reads();
    Ok(cursor)
}

/// One step of a walk through the hot tier. Returns the next cursor, or 0 at the end, and the bytes
/// that it has met of each collection.
pub fn hot_collections(view: &View<'_>, mut cursor: u64) -> Result<(u64, HashMap<u64, usize>)> {
    expect_detached(view)?;
    let mut sums = HashMap::new();
    let mut add = |identity: Identity<'_>, bytes: usize| {
        if identity.table() == Table::Elements {
            *sums.entry(identity.owner()).or_default() += bytes;
        }
    };
    for _ in 0..HOLDS_PER_STEP {
        let state = view.store.look();
        if let Some(index) = cursor.checked_sub(DIRTY_ROWS) {
            let rows = state.hot().list_dirty(index as usize).take(ROWS_PER_HOLD);
            if rows.map(|(identity, bytes)| add(identity, bytes)).count() < ROWS_PER_HOLD {
                return Ok((0, sums));
            }
            cursor += ROWS_PER_HOLD as u64;
        } else {
            let next = state.hot().list(cursor as u32, ROWS_PER_HOLD, |listed| {
                let (identity, stored) = listed.row();
                add(identity, row_weight(identity, stored.len()));
            });
            cursor = next.map_or(DIRTY_ROWS, u64::from);
        }
    }
    Ok((cursor, sums))
}

/// Reads all rows of a key that exists into the hot tier, and tells whether they fit. If they are
/// clearly too large, none is read.
pub fn preload(view: &mut View<'_>, entry: &Entry) -> Result<bool> {
    expect_detached(view)?;
    let bytes = value::estimate_size(view, entry, SAMPLES)?;
    view.forget_disk_reads();
    let mut preload = Preload::new(view.store);
    if bytes > preload.room() as u64 {
        return Ok(false);
    }
    preload.rows(vec![entry.row().clone()]);
    Ok(entry.id().map_or(Ok(true), |id| preload.collection(id, 0))?)
}
