//! Estimates the mean time to live in each database, from samples of its keys.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::base::error::Failure;
use crate::base::header::Header;
use crate::base::row::{Id, RowKey, Table, Value, expiring_key};
use crate::base::units::{Millis, clock};
use crate::engine::keyspace;
use crate::engine::store::Store;
use crate::engine::txn::view::View;

const KEYS_PER_SAMPLE: usize = 512;

/// A sample with this many deadlines replaces the estimate. A smaller one only moves it.
const TRUSTED_DEADLINES: u64 = 32;

/// An expiry index up to this length is read whole, to find keys that are too rare to meet by chance.
const SHORT_INDEX_MAX: usize = 1024;

/// The latest estimates, in milliseconds, by keyspace.
#[derive(Default)]
pub struct AverageTtls(Mutex<HashMap<Id, u64>>);

impl AverageTtls {
    /// As in Redis, this is 0 until a key with a deadline has been sampled.
    pub fn of(&self, txn: &mut View<'_>, db: u32) -> u64 {
        if keyspace::key_counts(txn, db).expiring_keys == 0 {
            return 0;
        }
        let keyspace = txn.keyspace(db);
        self.0.lock().get(&keyspace).copied().unwrap_or(0)
    }

    /// Samples each database that has deadlines. Blocks on the disk, but not under the lock.
    pub fn refresh(&self, store: &Store) -> Result<(), Failure> {
        let mut databases = store.state().catalog().all_served();
        databases.retain(|database| database.expiring_keys > 0);
        let (previous, mut estimates) = (self.0.lock().clone(), HashMap::new());
        for database in databases {
            let mut deadlines = sample_keys(store, database.number)?;
            if deadlines.is_empty() {
                deadlines = sample_index(store, database.number)?;
            }
            let now = clock();
            deadlines.retain(|deadline| *deadline > now);
            let mut estimate = previous.get(&database.keyspace).copied();
            if !deadlines.is_empty() {
                let count = deadlines.len() as f64;
                let mean = deadlines.iter().map(|it| (it - now) as f64).sum::<f64>() / count;
                let trust = (count / database.expiring_keys.min(TRUSTED_DEADLINES) as f64).min(1.0);
                let old = estimate.map_or(mean, |old| old as f64);
                estimate = Some((old + (mean - old) * trust) as u64);
            }
            estimates.extend(estimate.map(|estimate| (database.keyspace, estimate)));
        }
        *self.0.lock() = estimates;
        Ok(())
    }
}

/// The deadlines of some neighbouring keys. Keys lie in the order of their hashes, so those are a
/// random sample.
fn sample_keys(store: &Store, db: u32) -> Result<Vec<Millis>, Failure> {
    let mut stretches = store.state().catalog().served_stretches(db);
    stretches.retain(|(_, counts)| counts.expiring_keys > 0);
    let Some((stretch, counts)) = fastrand::choice(stretches) else { return Ok(Vec::new()) };
    let read = |position| {
        let (mut page, _) =
            store.scan(&stretch.prefix(), &stretch.row_at(position), KEYS_PER_SAMPLE)?;
        page.rows.split_off(&stretch.rows().end);
        Ok::<_, Failure>(page.rows)
    };
    let first = stretch.positions().start;
    let is_small = counts.keys <= KEYS_PER_SAMPLE as u64;
    let mut rows = read(if is_small { first } else { fastrand::u64(stretch.positions()) })?;
    if rows.is_empty() {
        rows = read(first)?;
    }
    deadlines_of(store, rows)
}

fn deadlines_of(
    store: &Store,
    rows: impl IntoIterator<Item = (RowKey, Value)>,
) -> Result<Vec<Millis>, Failure> {
    let mut deadlines = Vec::new();
    for (row, stored) in rows {
        deadlines.extend(Header::read(&store.plain(&row, stored)?).0.deadline);
    }
    Ok(deadlines)
}

/// The deadlines of some keys in a short index. The start of a longer one would be a biased sample.
fn sample_index(store: &Store, db: u32) -> Result<Vec<Millis>, Failure> {
    let index = Table::Expiry.prefix();
    let (page, _) = store.scan(&index, &index, SHORT_INDEX_MAX)?;
    let mut deadlines = Vec::new();
    if page.resume.is_some() {
        return Ok(deadlines);
    }
    let keys = page.rows.keys().map(|row| expiring_key(store.seed, row));
    let keys = keys.filter(|key| store.look().catalog().served_database_of(key) == Some(db));
    for key in fastrand::choose_multiple(keys, TRUSTED_DEADLINES as usize) {
        // The index also lists a hash for the deadlines of its fields, so the key's own row decides.
        let (mut found, _) = store.scan(&key, &key, 1)?;
        deadlines.extend(deadlines_of(store, found.rows.remove_entry(&key))?);
    }
    Ok(deadlines)
}
