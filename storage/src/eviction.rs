//! The evictor: deletes keys to keep the data within the disk, or the owner's cap on it.
//!
//! A deletion frees nothing until it is compacted. So a *hand* goes round the keys in their order on
//! disk. In each stretch it deletes those that are among the coldest quarter of all keys, compacts
//! just that stretch, and measures the disk again. Keys lie in the order of their hashes, so a few
//! samples tell where that quarter ends.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::time::Duration;

use crate::changes::Cause;
use crate::entry::Header;
use crate::error::{Failure, Result, Stop};
use crate::lock::Locked;
use crate::options::{Eviction, MB, Ranking};
use crate::row::{RowKey, Table, U48_MAX, u48};
use crate::session::{Intent, Session};
use crate::state::State;
use crate::store::Store;
use crate::txn::Txn;
use crate::uses::{Usage, usage_row};

/// One key in this many is evicted as the hand passes, so the data is rewritten about as many times.
const EVICTED_ONE_IN: usize = 4;

const SAMPLE_SPOTS: usize = 64;
const KEYS_PER_SPOT: usize = 32;
const KEYS_PER_PAGE: usize = 1024;

/// Bounds the time between two measurements.
const STRETCH_BYTES_MAX: u64 = 128 * MB as u64;

const RETRY_PAUSE: Duration = Duration::from_millis(5);

/// Where the evictor has got to.
pub struct Hand {
    next: RowKey,
    /// The times that it has reached the last key since it last evicted one.
    idle_turns: u32,
}

/// Keys that follow each other on disk.
struct Page {
    /// Those that the policy may evict, each with a number that is lower for an earlier victim.
    ranked: Vec<(RowKey, f64)>,
    bytes: u64,
    /// The key after them, unless they are the last.
    resume: Option<RowKey>,
}

/// The bytes to free.
fn excess(state: &State) -> u64 {
    match state.disk.data.saturating_sub(state.disk.eviction_start()) {
        excess if excess > 0 && state.disk.is_evictable() => excess.max(state.disk.data_max() / 32),
        _ => 0,
    }
}

impl Store {
    /// Promises to keep calling [`Store::evict`]. From here on, writers at the cap wait for that.
    pub fn start_evicting(&self) -> Hand {
        let mut state = self.state.lock();
        state.can_evict = true;
        self.judge_room(&mut state);
        Hand { next: Table::Keys.prefix(), idle_turns: 0 }
    }

    /// Works through one stretch if the data is near the cap, blocking on the disk but not under the
    /// lock. `committed` sees the lock after each transaction, and tells whether another may follow.
    /// Only one thread may call this.
    pub fn evict(
        &self,
        hand: &mut Hand,
        mut committed: impl FnMut(&mut Locked<'_>) -> bool,
    ) -> Result<(), Failure> {
        let state = self.state.lock();
        let policy = state.options.eviction;
        let (is_due, weights) = (excess(&state) > 0, policy.map(|policy| weights(&state, policy)));
        drop(state);
        let has_victims = weights.is_some_and(|weights| !weights.is_empty());
        let outcome = match policy {
            Some(policy) if is_due && has_victims => self.make_room(policy, hand, &mut committed),
            _ => {
                hand.idle_turns = 0;
                Ok(())
            }
        };
        let mut state = self.state.lock();
        state.can_evict = outcome.is_ok() && (has_victims || !is_due) && hand.idle_turns < 2;
        self.judge_room(&mut state);
        outcome
    }

    fn make_room(
        &self,
        policy: Eviction,
        hand: &mut Hand,
        committed: &mut impl FnMut(&mut Locked<'_>) -> bool,
    ) -> Result<(), Failure> {
        self.collect_garbage()?;
        let mut owed = excess(&self.state.lock());
        if owed == 0 {
            return Ok(());
        }
        let threshold = self.sample_threshold(policy)?;
        let (keys, start) = (Table::Keys.prefix(), hand.next.clone());
        let (mut from, mut passed, mut has_evicted) = (Some(start.clone()), 0, false);
        while let Some(next) = from.as_ref().filter(|_| owed > 0 && passed < STRETCH_BYTES_MAX) {
            let mut page = self.rank_page(policy, &keys, next, KEYS_PER_PAGE)?;
            page.ranked.retain(|(_, rank)| *rank <= threshold);
            let owed_before = owed;
            let spared = self.evict_keys(policy, &page.ranked, &mut owed, committed)?;
            has_evicted |= owed < owed_before;
            (from, passed) = (spared.or(page.resume), passed + page.bytes);
        }
        hand.idle_turns = if has_evicted { 0 } else { hand.idle_turns + u32::from(from.is_none()) };
        if has_evicted {
            self.cut_now();
            self.cold.flush()?;
            self.cold.compact_stretch(&start, from.as_ref());
        }
        hand.next = from.unwrap_or(keys);
        self.gauge()
    }

    /// No key is evicted for the sake of much data that is deleted already.
    fn collect_garbage(&self) -> Result<(), Failure> {
        self.cut_now();
        self.sweep()?;
        let worth_compacting = self.state.lock().disk.data_max() / 8;
        for table in Table::ALL {
            if self.cold.freed_bytes(table) > worth_compacting {
                self.cold.flush()?;
                self.tidy(table);
            }
        }
        self.gauge()
    }

    /// The highest rank that is to be evicted.
    fn sample_threshold(&self, policy: Eviction) -> Result<f64, Failure> {
        let weights = weights(&self.state.lock(), policy);
        let total: u64 = weights.iter().map(|(_, keys)| keys).sum();
        let mut ranks = Vec::new();
        for (keyspace, keys) in weights {
            for _ in 0..(keys * SAMPLE_SPOTS as u64).div_ceil(total) {
                let spot = keyspace.join(&[&u48(fastrand::u64(..=U48_MAX))]);
                let mut page = self.rank_page(policy, &keyspace, &spot, KEYS_PER_SPOT)?;
                if page.bytes == 0 {
                    page = self.rank_page(policy, &keyspace, &keyspace, KEYS_PER_SPOT)?;
                }
                ranks.extend(page.ranked.into_iter().map(|(_, rank)| rank));
            }
        }
        ranks.sort_unstable_by(f64::total_cmp);
        Ok(ranks.get(ranks.len() / EVICTED_ONE_IN).copied().unwrap_or(f64::INFINITY))
    }

    /// Up to `most` keys of the cold tier under `prefix`, from `from` on.
    fn rank_page(
        &self,
        policy: Eviction,
        prefix: &RowKey,
        from: &RowKey,
        most: usize,
    ) -> Result<Page, Failure> {
        let (mut keys, mut bytes) = (Vec::new(), 0);
        let end = self.cold.scan(prefix, from, |key, value| {
            if keys.len() == most {
                return ControlFlow::Break(key);
            }
            bytes += (key.len() + value.len()) as u64;
            keys.push((key, Header::read(value).0.deadline));
            ControlFlow::Continue(())
        })?;
        keys.retain(|(_, deadline)| deadline.is_some() || !policy.needs_deadline);
        let mut uses = HashMap::new();
        if let (Some((first, _)), Some((last, _))) = (keys.first(), keys.last()) {
            let last = usage_row(last);
            let _ = self.cold.scan(&Table::Uses.prefix(), &usage_row(first), |row, value| {
                let is_last = row >= last;
                uses.insert(row, Usage::read(value));
                if is_last { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
        }
        let ranked = keys.into_iter().map(|(key, deadline)| {
            let usage = uses.get(&usage_row(&key)).copied().unwrap_or_default();
            let rank = match policy.ranking {
                Ranking::LastUse | Ranking::LastWrite => usage.last as f64,
                Ranking::Frequency => usage.heat,
                Ranking::Deadline => deadline.unwrap_or_default() as f64,
                Ranking::Chance => fastrand::f64(),
            };
            (key, rank)
        });
        Ok(Page { ranked: ranked.collect(), bytes, resume: end.break_value() })
    }

    /// Evicts `keys` in one transaction until nothing is `owed`. Returns the first that it spared.
    fn evict_keys(
        &self,
        policy: Eviction,
        keys: &[(RowKey, f64)],
        owed: &mut u64,
        committed: &mut impl FnMut(&mut Locked<'_>) -> bool,
    ) -> Result<Option<RowKey>, Failure> {
        let mut session = Session { no_touch: true, is_evictor: true, ..Session::default() };
        while !keys.is_empty() && !self.gauger.is_closed() {
            let evict_all = |txn: &mut Txn<'_>| {
                let is_due = |it: &State| it.options.eviction == Some(policy) && excess(it) > 0;
                let mut left = if txn.observe(is_due) { *owed } else { 0 };
                let mut keys = keys.iter().map(|(key, _)| key);
                while left > 0
                    && let Some(key) = keys.next()
                {
                    left = left.saturating_sub(evict_key(txn, policy, key)?);
                }
                Ok((left, keys.next().cloned()))
            };
            match self.run_detached(&mut session, Intent::Write, evict_all) {
                Ok(((left, spared), mut locked)) => {
                    *owed = if committed(&mut locked) { left } else { 0 };
                    return Ok(spared);
                }
                Err(Stop::Failed(failure)) => return Err(failure),
                Err(_) => std::thread::sleep(RETRY_PAUSE),
            }
        }
        Ok(None)
    }
}

/// The keyspaces that have keys which the policy may evict, and how many.
fn weights(state: &State, policy: Eviction) -> Vec<(RowKey, u64)> {
    let counts = state.catalog.databases.iter().map(|database| {
        let keys = if policy.needs_deadline { database.expiring_keys } else { database.keys };
        (database.keyspace, keys)
    });
    counts.filter(|(_, keys)| *keys > 0).map(|(id, keys)| (RowKey::keyspace(id), keys)).collect()
}

/// Returns about the bytes that the key took, or 0 if it stays. It may have changed since its page
/// was read.
fn evict_key(txn: &mut Txn<'_>, policy: Eviction, key: &RowKey) -> Result<u64> {
    let (db, is_recent) = txn.observe(|state| {
        let is_recent = policy.ranking != Ranking::Frequency && state.uses.contains(key);
        (state.catalog.number_of(key.owner()), is_recent)
    });
    let Some(db) = db.filter(|_| !is_recent && !txn.is_following()) else { return Ok(0) };
    let mut entry = match txn.open_row(db, key.clone()) {
        // A long command has it.
        Err(Stop::Wait) => return Ok(0),
        entry => entry?,
    };
    if !entry.exists() || (policy.needs_deadline && entry.deadline().is_none()) {
        return Ok(0);
    }
    let bytes = entry.estimate_size(txn, 4)?;
    txn.record(Cause::Evicted, db, key.key_name());
    txn.propagate(db, &[b"DEL", key.key_name()]);
    txn.expired().evicted_keys += 1;
    entry.unrecorded(|entry| entry.delete(txn).map(drop))?;
    Ok(bytes)
}
