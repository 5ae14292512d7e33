//! Upgrades a cold tier of format 1, which stored long keys as they are. Only those rows are
//! rewritten. The journal holds whole keys in both formats, so it is replayed afterwards as usual.
//!
//! Each row is moved within one batch, and an abbreviated row is recognized by its digest. So an
//! upgrade that a crash has interrupted simply runs again.

use std::ops::ControlFlow;

use rocksdb::ReadOptions;

use super::ColdTier;
use crate::base::directory::Directory;
use crate::base::disk::{free_bytes_at, shared_bytes};
use crate::base::disk_key::{self, ABBREVIATED_LEN};
use crate::base::error::Failure;
use crate::base::progress::Progress;
use crate::base::row::Table;
use crate::base::units::MB;

const BATCH_BYTES: usize = MB;

/// A table is compacted at once if at least one of its bytes in this many was rewritten. Its old
/// files are then a large share of what RocksDB holds in memory.
const COMPACTED_ONE_IN: u64 = 8;

/// The rows of one table that are yet to be rewritten.
struct OldRows {
    table: Table,
    first: Vec<u8>,
    count: u64,
    bytes: u64,
}

/// Brings `directory` to the current format. If it lacks the space for that, it stays as it is.
pub(crate) fn upgrade(directory: &Directory, cold: &ColdTier) -> Result<(), Failure> {
    let tables = find_old_rows(cold)?;
    if !tables.is_empty() {
        check_space(directory, &tables)?;
        directory.begin_upgrade()?;
        rewrite(cold, &tables)?;
        cold.flush()?;
        let _progress = Progress::uncounted("freeing the space of the rewritten rows");
        for OldRows { table, bytes, .. } in tables {
            if bytes * COMPACTED_ONE_IN >= cold.bytes_under(&table.prefix()) {
                cold.compact_table(table);
            }
        }
    }
    directory.end_upgrade()
}

/// Rewrites the rows of a temporary copy of a cold tier.
pub(crate) fn upgrade_shadow(cold: &ColdTier) -> Result<(), Failure> {
    rewrite(cold, &find_old_rows(cold)?)
}

fn find_old_rows(cold: &ColdTier) -> Result<Vec<OldRows>, Failure> {
    let total = Table::ALL.map(|table| cold.estimate_rows(table)).iter().sum();
    let progress = Progress::start("looking for long names to upgrade", "rows", Some(total));
    let mut tables = Vec::new();
    for table in Table::ALL {
        let mut found = None;
        each_stored(cold, table, &[], |key, value| {
            progress.advance(1);
            if is_old(key, value) {
                let none_yet = || OldRows { table, first: key.to_vec(), count: 0, bytes: 0 };
                let rows = found.get_or_insert_with(none_yet);
                rows.count += 1;
                rows.bytes += (key.len() + value.len()) as u64;
            }
            ControlFlow::Continue(())
        })?;
        tables.extend(found);
    }
    Ok(tables)
}

/// A row is written twice, as its tombstone and as its new form. Compacting frees none of the files
/// that a backup shares.
fn check_space(directory: &Directory, tables: &[OldRows]) -> Result<(), Failure> {
    let bytes: u64 = tables.iter().map(|rows| rows.bytes).sum();
    let needed = 2 * bytes + shared_bytes(directory).min(COMPACTED_ONE_IN * bytes);
    let free = free_bytes_at(directory.path())?;
    if needed <= free {
        return Ok(());
    }
    Err(Failure::at(directory.path())(format_args!(
        "upgrading its long names needs {} MB of free disk space, but there are only {} MB",
        needed.div_ceil(MB as u64),
        free / MB as u64
    )))
}

fn rewrite(cold: &ColdTier, tables: &[OldRows]) -> Result<(), Failure> {
    let total = tables.iter().map(|rows| rows.count).sum();
    let progress = Progress::start("upgrading long names", "rows", Some(total));
    for &OldRows { table, ref first, .. } in tables {
        // Each batch has a scan of its own, since a scan keeps the files that compactions replace.
        let mut next = Some(first.clone());
        while let Some(from) = next {
            let mut batch = cold.batch(0);
            next = each_stored(cold, table, &from, |key, value| {
                if batch.size() >= BATCH_BYTES {
                    return ControlFlow::Break(());
                }
                if is_old(key, value) {
                    batch.rows.delete_cf(cold.family(table), key);
                    batch.put(&table.prefix().join(&[key]), value);
                    progress.advance(1);
                }
                ControlFlow::Continue(())
            })?;
            cold.pace();
            cold.await_flush(cold.memtables.get_buffer_size());
            batch.commit()?;
        }
    }
    Ok(())
}

/// Whether a stored row has a long key that is not abbreviated.
fn is_old(key: &[u8], value: &[u8]) -> bool {
    let is_abbreviated = key.len() == ABBREVIATED_LEN
        && disk_key::split_value(key, value)
            .is_some_and(|(rest, _)| disk_key::stored(&disk_key::parts(key, rest).concat()) == key);
    disk_key::is_long(key) && !is_abbreviated
}

/// Visits a table's rows as they are stored. Returns the key at which `visit` broke off, if it did.
fn each_stored(
    cold: &ColdTier,
    table: Table,
    from: &[u8],
    mut visit: impl FnMut(&[u8], &[u8]) -> ControlFlow<()>,
) -> Result<Option<Vec<u8>>, Failure> {
    let mut options = ReadOptions::default();
    options.fill_cache(false);
    let mut rows = cold.db.raw_iterator_cf_opt(cold.family(table), options);
    rows.seek(from);
    while let Some((key, value)) = rows.item() {
        if visit(key, value).is_break() {
            return Ok(Some(key.to_vec()));
        }
        rows.next();
    }
    rows.status().map_err(|error| cold.explain(error))?;
    Ok(None)
}
