//! The slot table: on a node of a cluster, each slot's keyspace and key counts in database 0.
//!
//! Slots that are imported or discarded get a new keyspace, as a database does when it is flushed.
//! So both take no time for each key. A slot never returns to a keyspace that it has left, and so the
//! sweeper can delete its rows there without regard to the hot tier.
//!
//! The table also says which slots clients may use. That part is not saved: the cluster decides it.

use std::collections::BTreeSet;
use std::ops::{AddAssign, Range};
use std::sync::Arc;

use thermocline_proto::schema::{self, SlotRun};
use thermocline_proto::slot::{SLOT_COUNT, SlotSet};

use crate::base::header::Header;
use crate::base::row::{Id, RowKey, Stretch};

/// How many keys there are, counting expired ones that nobody has noticed yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyCounts {
    pub keys: u64,
    pub expiring_keys: u64,
}

impl KeyCounts {
    /// The counts of the one key that has `header`.
    pub(crate) fn of(header: Header) -> Self {
        Self { keys: 1, expiring_keys: header.deadline.is_some().into() }
    }

    /// A zero for each slot.
    pub(crate) fn by_slot() -> Vec<Self> {
        vec![Self::default(); SLOT_COUNT.into()]
    }

    #[inline]
    pub(crate) fn plus(self, keys: i64, expiring_keys: i64) -> Self {
        Self {
            keys: self.keys.saturating_add_signed(keys),
            expiring_keys: self.expiring_keys.saturating_add_signed(expiring_keys),
        }
    }
}

impl AddAssign for KeyCounts {
    fn add_assign(&mut self, more: Self) {
        self.keys += more.keys;
        self.expiring_keys += more.expiring_keys;
    }
}

/// Where each slot's keys lie, and who may use them. A long command keeps the one that it began with.
#[derive(Clone)]
pub(crate) struct SlotMap {
    /// The first slot of each run of slots in one keyspace, ascending from 0.
    runs: Vec<(u16, Id)>,
    /// The slots whose keys are visible. The others' neither expire nor are evicted.
    pub served: SlotSet,
    /// The slots whose users must wait. Their keys do not change, except by the applier.
    pub held: SlotSet,
}

impl SlotMap {
    #[inline]
    pub fn keyspace(&self, slot: u16) -> Id {
        self.runs[self.runs.partition_point(|(first, _)| *first <= slot) - 1].1
    }

    /// Whether clients may use a slot now.
    #[inline]
    pub fn is_open(&self, slot: u16) -> bool {
        self.served.contains(slot) && !self.held.contains(slot)
    }

    pub fn keyspaces(&self) -> BTreeSet<Id> {
        self.runs.iter().map(|(_, keyspace)| *keyspace).collect()
    }

    /// Where the keys of `slots` lie, in the order of their positions.
    pub fn stretches(&self, slots: &SlotSet) -> Vec<Stretch> {
        let mut stretches = Vec::new();
        for range in slots.ranges() {
            let mut start = *range.start();
            while start <= *range.end() {
                let next_run = self.runs.partition_point(|(first, _)| *first <= start);
                let run_end = self.runs.get(next_run).map_or(SLOT_COUNT, |(first, _)| *first);
                let end = run_end.min(range.end() + 1);
                stretches.push(Stretch { keyspace: self.keyspace(start), slots: start..end });
                start = end;
            }
        }
        stretches
    }

    /// The same map with `slots` in `keyspace`.
    pub fn rebound(&self, slots: &SlotSet, keyspace: Id) -> Self {
        let keyspace_of = |slot| if slots.contains(slot) { keyspace } else { self.keyspace(slot) };
        let mut runs = Vec::from_iter((0..SLOT_COUNT).map(|slot| (slot, keyspace_of(slot))));
        runs.dedup_by_key(|(_, keyspace)| *keyspace);
        runs.shrink_to_fit();
        Self { runs, ..self.clone() }
    }
}

#[derive(Clone)]
pub(crate) struct SlotTable {
    pub map: Arc<SlotMap>,
    counts: Vec<KeyCounts>,
    /// The sum over the slots that are not served.
    unserved: KeyCounts,
}

impl SlotTable {
    pub fn new(map: SlotMap, counts: Vec<KeyCounts>) -> Self {
        let mut unserved = KeyCounts::default();
        for slot in SlotSet::all().difference(&map.served).iter() {
            unserved += counts[usize::from(slot)];
        }
        Self { map: Arc::new(map), counts, unserved }
    }

    /// A table with every slot served, from one keyspace.
    pub fn of_one(keyspace: Id, counts: Vec<KeyCounts>) -> Self {
        let (served, held) = (SlotSet::all(), SlotSet::default());
        Self::new(SlotMap { runs: vec![(0, keyspace)], served, held }, counts)
    }

    /// The table that `stored` describes, if any, with every slot served.
    pub fn from_stored(stored: &schema::Slots) -> Option<Self> {
        let runs = Vec::from_iter(stored.runs.iter().map(|run| (run.first as u16, run.keyspace)));
        if runs.is_empty() {
            return None;
        }
        let number = |numbers: &[u64], slot| numbers.get(slot).copied().unwrap_or(0);
        let counts = (0..SLOT_COUNT.into()).map(|slot| KeyCounts {
            keys: number(&stored.keys, slot),
            expiring_keys: number(&stored.expiring_keys, slot),
        });
        let map = SlotMap { runs, served: SlotSet::all(), held: SlotSet::default() };
        Some(Self::new(map, counts.collect()))
    }

    pub fn stored(&self) -> schema::Slots {
        let numbers = |number: fn(&KeyCounts) -> u64| {
            let len = self.counts.iter().rposition(|it| number(it) > 0).map_or(0, |last| last + 1);
            self.counts[..len].iter().map(number).collect()
        };
        let runs = self.map.runs.iter();
        schema::Slots {
            runs: runs
                .map(|&(first, keyspace)| SlotRun { first: first.into(), keyspace })
                .collect(),
            keys: numbers(|counts| counts.keys),
            expiring_keys: numbers(|counts| counts.expiring_keys),
        }
    }

    pub fn with_access(&self, served: SlotSet, held: SlotSet) -> Self {
        Self::new(SlotMap { runs: self.map.runs.clone(), served, held }, self.counts.clone())
    }

    /// The same table with `slots` in `keyspace`, where each holds what `counts_of` says.
    pub fn rebound(
        &self,
        slots: &SlotSet,
        keyspace: Id,
        counts_of: impl Fn(u16) -> KeyCounts,
    ) -> Self {
        let mut counts = self.counts.clone();
        for slot in slots.iter() {
            counts[usize::from(slot)] = counts_of(slot);
        }
        Self::new(self.map.rebound(slots, keyspace), counts)
    }

    /// Whether a key's row is the live one of its name, rather than garbage or staged.
    pub fn has(&self, key: &RowKey) -> bool {
        self.map.keyspace(key.slot()) == key.owner()
    }

    #[inline]
    pub fn counts(&self, slot: u16) -> KeyCounts {
        self.counts[usize::from(slot)]
    }

    pub fn sum(&self, slots: Range<u16>) -> KeyCounts {
        let mut sum = KeyCounts::default();
        for slot in slots {
            sum += self.counts(slot);
        }
        sum
    }

    pub fn unserved(&self) -> KeyCounts {
        self.unserved
    }

    /// Returns what was there before.
    #[inline]
    pub fn set_counts(&mut self, slot: u16, new: KeyCounts) -> KeyCounts {
        let old = std::mem::replace(&mut self.counts[usize::from(slot)], new);
        if !self.map.served.contains(slot) {
            self.unserved += new;
            self.unserved.keys -= old.keys;
            self.unserved.expiring_keys -= old.expiring_keys;
        }
        old
    }

    /// The served slot that holds the key at `fraction` of all, if there is any key.
    pub fn slot_at(&self, fraction: f64) -> Option<u16> {
        let keys = self.sum(0..SLOT_COUNT).keys - self.unserved.keys;
        let mut left = (fraction * keys as f64) as i64;
        self.map.served.iter().find(|slot| {
            left -= self.counts(*slot).keys as i64;
            left < 0
        })
    }
}
