//! The evictor: deletes keys to keep the data within the disk, or the owner's cap on it.
//!
//! A deletion frees nothing until it is compacted. So a cursor, the *hand*, cycles through the keys
//! in their order on disk. In each stretch of keys the evictor deletes those among the coldest
//! quarter of all keys, and has just that stretch compacted while it goes on to the next. Keys lie in
//! the order of their hashes, so a few samples tell where the coldest quarter ends.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::thread::JoinHandle;

use crate::base::error::{Failure, Result, Stop};
use crate::base::header::Header;
use crate::base::options::{Eviction, Ranking};
use crate::base::row::{RowKey, Stretch, Table, Value};
use crate::base::units::MB;
use crate::cold::usage::{Usage, usage_row};
use crate::engine::changes::Cause;
use crate::engine::driver::run_to_end;
use crate::engine::lock::Locked;
use crate::engine::session::Session;
use crate::engine::state::State;
use crate::engine::store::Store;
use crate::engine::txn::Txn;
use crate::hot::Epoch;
use crate::jobs::compactor::compact_table;
use crate::jobs::sweeper::Sweeper;
use crate::types::value;

/// One key in this many is evicted as the hand passes. So freeing a byte rewrites about this many.
/// More go if the data is further than that above its limit.
const EVICTED_ONE_IN: u64 = 4;

/// Takes its place while writers are slowed, since then speed matters more than the best choice.
const EVICTED_ONE_IN_WHEN_BEHIND: u64 = 2;

const SAMPLE_SPOTS: usize = 64;
const KEYS_PER_SPOT: usize = 32;
const KEYS_PER_PAGE: usize = 1024;
const PAGE_BYTES_MAX: u64 = MB as u64 / 2;

/// The most bytes of keys in one stretch, which bounds the time between measurements of the disk.
const STRETCH_BYTES_MAX: u64 = 128 * MB as u64;

pub struct Evictor {
    store: Arc<Store>,
    sweeper: Arc<Sweeper>,
    /// The key at which the next stretch starts.
    hand: RowKey,
    /// How often the hand has reached the last key since it last evicted one.
    idle_rounds: u32,
    compaction: Option<Compaction>,
}

/// The compaction of the latest stretch, on a thread of its own.
struct Compaction {
    thread: JoinHandle<()>,
    /// About the bytes that it will have freed.
    freed: u64,
}

/// Keys that follow each other on disk.
struct Page {
    /// The rows of those that the policy may evict, each with a number that is lower for an earlier
    /// victim.
    ranked: Vec<((RowKey, Value), f64)>,
    /// The hot tier's epoch before they were read.
    epoch: Epoch,
    bytes: u64,
    /// The key after them, unless they are the last.
    resume: Option<RowKey>,
}

/// The bytes to free, given that `pending` will be freed without further evictions.
///
/// A store that has become a cache is giving up its blob files, so their garbage is as good as freed.
fn excess(state: &State, pending: u64) -> u64 {
    let disk = state.disk();
    let excess = disk.data.saturating_sub(disk.eviction_start() + disk.blob_garbage + pending);
    if excess > 0 && disk.is_evictable() { excess.max(disk.data_max() / 32) } else { 0 }
}

impl Evictor {
    pub(crate) fn new(store: Arc<Store>, sweeper: Arc<Sweeper>) -> Self {
        let evictor =
            Self { store, sweeper, hand: Table::Keys.prefix(), idle_rounds: 0, compaction: None };
        evictor.set_can_evict(true);
        evictor
    }

    /// Works through one stretch if the data is near its limit, blocking. `committed` is called after
    /// each transaction, in the same hold of the lock, and tells whether another may follow.
    pub fn evict(
        &mut self,
        mut committed: impl FnMut(&mut Locked<'_>) -> bool,
    ) -> Result<(), Failure> {
        let state = self.store.state();
        let policy = state.options().eviction;
        let is_due = excess(&state, 0) > 0;
        let has_victims = policy.is_some_and(|policy| !weights(&state, policy).is_empty());
        drop(state);
        let outcome = match policy {
            Some(policy) if is_due && has_victims => self.evict_stretch(policy, &mut committed),
            _ => {
                self.idle_rounds = 0;
                Ok(())
            }
        };
        self.set_can_evict(outcome.is_ok() && (has_victims || !is_due) && self.idle_rounds < 2);
        outcome
    }

    /// Says whether writers at the limit should wait for the evictor, or be refused.
    fn set_can_evict(&self, can_evict: bool) {
        let mut state = self.store.state();
        state.set_can_evict(can_evict);
        self.store.review_space(&mut state);
    }

    fn evict_stretch(
        &mut self,
        policy: Eviction,
        committed: &mut impl FnMut(&mut Locked<'_>) -> bool,
    ) -> Result<(), Failure> {
        // This comes before the disk is measured, so what a compaction frees is never missed.
        self.compaction.take_if(|it| it.thread.is_finished());
        let pending = self.compaction.as_ref().map_or(0, |it| it.freed);
        self.collect_garbage()?;
        let mut owed = excess(&self.store.state(), pending);
        if owed == 0 {
            return self.await_compaction();
        }
        let owed_at_first = owed;
        let threshold = self.sample_threshold(policy, owed)?;
        let (keys, start) = (Table::Keys.prefix(), self.hand.clone());
        let (mut from, mut passed, mut has_evicted) = (Some(start.clone()), 0, false);
        while let Some(next) = from.as_ref().filter(|_| owed > 0 && passed < STRETCH_BYTES_MAX) {
            let mut page = self.rank_page(policy, &keys, next, KEYS_PER_PAGE)?;
            page.ranked.retain(|(_, rank)| *rank <= threshold);
            let victims = page.ranked.into_iter().map(|(row, _)| row).collect();
            let owed_before = owed;
            let spared = self.evict_keys(policy, victims, page.epoch, &mut owed, committed)?;
            has_evicted |= owed < owed_before;
            (from, passed) = (spared.or(page.resume), passed + page.bytes);
        }
        self.idle_rounds =
            if has_evicted { 0 } else { self.idle_rounds + u32::from(from.is_none()) };
        self.hand = from.clone().unwrap_or(keys);
        if !has_evicted {
            return self.await_compaction();
        }
        self.store.checkpoint_now();
        self.store.cold.flush()?;
        self.store.outlast_readers();
        self.await_compaction()?;
        let (cold, freed) = (self.store.cold.clone(), owed_at_first - owed);
        cold.note_reclaimed(Table::Keys, freed);
        let compact = move || cold.compact_stretch(&start, from.as_ref());
        let thread = std::thread::Builder::new().name("evictor".into()).spawn(compact);
        self.compaction = Some(Compaction { thread: thread.map_err(Failure::new)?, freed });
        Ok(())
    }

    fn await_compaction(&mut self) -> Result<(), Failure> {
        if let Some(compaction) = self.compaction.take() {
            // A panic has ended the process already.
            let _ = compaction.thread.join();
        }
        self.store.measure_disk()
    }

    /// Frees the space of data that is already deleted, so that no live key is evicted in its
    /// place.
    fn collect_garbage(&self) -> Result<(), Failure> {
        self.store.checkpoint_now();
        self.sweeper.sweep()?;
        let worth_compacting = self.store.state().disk().data_max() / 8;
        for table in Table::ALL {
            if self.store.cold.freed_bytes(table) > worth_compacting {
                self.store.cold.flush()?;
                self.store.outlast_readers();
                compact_table(&self.store, table);
            }
        }
        self.store.measure_disk()
    }

    /// The highest rank that is to be evicted, if `owed` bytes are to go.
    fn sample_threshold(&self, policy: Eviction, owed: u64) -> Result<f64, Failure> {
        let weights = weights(&self.store.state(), policy);
        let total: u64 = weights.iter().map(|(_, keys)| keys).sum();
        let mut ranks = Vec::new();
        for (stretch, keys) in weights {
            let (keyspace, first) = (stretch.prefix(), stretch.rows().start);
            for _ in 0..(keys * SAMPLE_SPOTS as u64).div_ceil(total) {
                let spot = stretch.row_at(fastrand::u64(stretch.positions()));
                let mut page = self.rank_page(policy, &keyspace, &spot, KEYS_PER_SPOT)?;
                if page.bytes == 0 {
                    page = self.rank_page(policy, &keyspace, &first, KEYS_PER_SPOT)?;
                }
                ranks.extend(page.ranked.into_iter().map(|(_, rank)| rank));
            }
        }
        ranks.sort_unstable_by(f64::total_cmp);
        let disk = self.store.disk();
        let one_in =
            if disk.data > disk.data_max() { EVICTED_ONE_IN_WHEN_BEHIND } else { EVICTED_ONE_IN };
        let data = disk.data.saturating_sub(disk.blob_garbage).max(1);
        let evicted = ranks.len() as u64 * owed.max(data / one_in) / data;
        Ok(ranks.get(evicted as usize).copied().unwrap_or(f64::INFINITY))
    }

    /// Up to `most` keys of the cold tier under `prefix`, from `from` on.
    fn rank_page(
        &self,
        policy: Eviction,
        prefix: &RowKey,
        from: &RowKey,
        most: usize,
    ) -> Result<Page, Failure> {
        let epoch = self.store.state().hot().epoch();
        let (mut keys, mut bytes) = (Vec::new(), 0);
        let end = self.store.cold.scan(prefix, from, |key, value| {
            if keys.len() == most || bytes >= PAGE_BYTES_MAX {
                return ControlFlow::Break(key);
            }
            bytes += (key.len() + value.len()) as u64;
            keys.push((key, Value::from(value)));
            ControlFlow::Continue(())
        })?;
        let deadline = |value: &[u8]| Header::read(value).0.deadline;
        keys.retain(|(_, value)| deadline(value).is_some() || !policy.needs_deadline);
        let mut uses = HashMap::new();
        if let (Some((first, _)), Some((last, _))) = (keys.first(), keys.last()) {
            let last = usage_row(last);
            let _ =
                self.store.cold.scan(&Table::Uses.prefix(), &usage_row(first), |row, value| {
                    let is_last = row >= last;
                    uses.insert(row, Usage::read(value));
                    if is_last { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                })?;
        }
        let ranked = keys.into_iter().map(|(key, value)| {
            let usage = uses.get(&usage_row(&key)).copied().unwrap_or_default();
            let rank = match policy.ranking {
                Ranking::LastUse | Ranking::LastWrite => usage.last as f64,
                Ranking::Frequency => usage.heat,
                Ranking::Deadline => deadline(&value).unwrap_or_default() as f64,
                Ranking::Chance => fastrand::f64(),
            };
            ((key, value), rank)
        });
        Ok(Page { ranked: ranked.collect(), epoch, bytes, resume: end.break_value() })
    }

    /// Evicts the keys of `rows`, which were read at `epoch`, in one transaction until `owed` bytes
    /// are freed. Returns the first key not reached.
    fn evict_keys(
        &self,
        policy: Eviction,
        rows: Vec<(RowKey, Value)>,
        epoch: Epoch,
        owed: &mut u64,
        committed: &mut impl FnMut(&mut Locked<'_>) -> bool,
    ) -> Result<Option<RowKey>, Failure> {
        if rows.is_empty() || self.store.is_closing() {
            return Ok(None);
        }
        let keys = Vec::from_iter(rows.iter().map(|(key, _)| key.clone()));
        let has_collections = rows.iter().any(|(_, value)| Header::read(value).0.id.is_some());
        let evict_all = |txn: &mut Txn<'_>| {
            // Sizing a collection reads cold rows one by one. Other keys go faster under the lock,
            // which a long command would have to take several times for each.
            if has_collections && txn.is_inline() {
                return Err(Stop::Detach);
            }
            txn.prefetch(keys.iter().cloned())?;
            let is_due =
                |state: &State| state.options().eviction == Some(policy) && excess(state, 0) > 0;
            let mut left = if txn.observe(is_due) && !self.store.is_paused() { *owed } else { 0 };
            let mut keys = keys.iter();
            while left > 0
                && let Some(key) = keys.next()
            {
                left = left.saturating_sub(evict_key(txn, policy, key)?);
            }
            Ok((left, keys.next().cloned()))
        };
        let mut may_go_on = false;
        let committed = |locked: &mut Locked<'_>| {
            // Evictions do not count against the writers' ration.
            self.store.spend_ration(-(locked.state.unqueued_len() as i64));
            may_go_on = committed(locked);
        };
        let session = Session::for_evictor().with_scanned(rows, epoch);
        match run_to_end(&self.store, session, evict_all, committed) {
            Ok((left, spared)) => {
                *owed = if may_go_on { left } else { 0 };
                Ok(spared)
            }
            Err(Stop::Failed(failure)) => Err(failure),
            Err(stop) => unreachable!("an eviction cannot end with {stop:?}"),
        }
    }
}

/// The stretches that have keys which the policy may evict, and how many.
fn weights(state: &State, policy: Eviction) -> Vec<(Stretch, u64)> {
    let databases = state.catalog().databases.iter().filter(|database| database.keys > 0);
    let stretches = databases.flat_map(|it| state.catalog().served_stretches(it.number));
    let counts = stretches.map(|(stretch, counts)| {
        (stretch, if policy.needs_deadline { counts.expiring_keys } else { counts.keys })
    });
    counts.filter(|(_, keys)| *keys > 0).collect()
}

/// Evicts a key, unless it has been used or changed since its page was read so that it should stay.
/// Returns about the bytes that it took, or 0 if it stays.
fn evict_key(txn: &mut Txn<'_>, policy: Eviction, key: &RowKey) -> Result<u64> {
    let (db, is_recent) = txn.observe(|state| {
        let is_recent = policy.ranking != Ranking::Frequency && state.is_used_since_checkpoint(key);
        (state.catalog().served_database_of(key), is_recent)
    });
    let Some(db) = db.filter(|_| !is_recent && txn.can_write(key)) else { return Ok(0) };
    let mut entry = match txn.open_row(db, key.clone()) {
        // A long command has locked the key, or its slot is being handed over, so it is skipped.
        Err(Stop::Wait | Stop::ForeignSlot) => return Ok(0),
        entry => entry?,
    };
    if !entry.exists() || (policy.needs_deadline && entry.deadline().is_none()) {
        return Ok(0);
    }
    let bytes = value::estimate_size(txn, &entry, 4)?;
    txn.events().record(Cause::Evicted, db, key.key_name());
    txn.replication().send_in(db, &[b"DEL", key.key_name()]);
    txn.expired().evicted_keys += 1;
    entry.unrecorded(|entry| entry.delete(txn).map(drop))?;
    Ok(bytes)
}
