//! Picks a random key: close to uniformly, as in Redis.
//!
//! Keys lie in the order of their cluster slots, and within a slot in the order of their hashes.
//! Hash tags can put any share of them in one slot. So a pick first chooses a slot by how many keys
//! it holds, and then a position in it. Those counts come from a *survey* that goes round the slots,
//! a page for each pick, and faster while it meets surprises. A slot table has them exactly.

use std::num::NonZeroUsize;
use std::ops::Range;

use lru::LruCache;
use parking_lot::Mutex;
use thermocline_proto::slot::SLOT_COUNT;

use crate::base::error::Result;
use crate::base::row::{Id, RowKey, Stretch, U48_MAX, u48};
use crate::engine::keyspace::{has_slots, key_counts, live_kind};
use crate::engine::txn::view::View;

const SLOTS: usize = SLOT_COUNT as usize;
const POSITIONS_PER_SLOT: u64 = (U48_MAX + 1) / SLOTS as u64;

/// Choosing among this many neighbours evens out the gaps between positions.
const CANDIDATES: usize = 16;

const SURVEY_PAGE_LEN: usize = 32;
const SURVEY_PAGES_MAX: usize = 32;

/// The keyspaces whose surveys are kept, at 64 KB each.
const SURVEYS_MAX: NonZeroUsize = NonZeroUsize::new(16).expect("it is not zero");

pub(crate) struct Surveys(Mutex<LruCache<Id, Survey>>);

struct Survey {
    /// About how many keys each slot holds.
    counts: Box<[f32]>,
    total: f64,
    next_slot: usize,
}

impl Default for Surveys {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(SURVEYS_MAX)))
    }
}

impl Surveys {
    /// A new survey starts from the guess that the `keys` are spread evenly.
    fn with<T>(&self, keyspace: Id, keys: u64, work: impl FnOnce(&mut Survey) -> T) -> T {
        work(self.0.lock().get_or_insert_mut(keyspace, || Survey {
            counts: vec![keys as f32 / SLOTS as f32; SLOTS].into(),
            total: keys as f64,
            next_slot: 0,
        }))
    }
}

impl Survey {
    /// Takes new counts for the slots from `first` on, and tells whether they are a surprise.
    fn update(&mut self, first: usize, counts: &[f32]) -> bool {
        let (mut found, mut error) = (0.0, 0.0);
        for (old, new) in self.counts[first..].iter_mut().zip(counts) {
            found += new;
            error += (new - *old).abs();
            self.total += f64::from(new - *old);
            *old = *new;
        }
        self.next_slot = (first + counts.len()) % SLOTS;
        error > found / 3.0
    }

    /// Whether the counts add up to about `keys`.
    fn explains(&self, keys: u64) -> bool {
        (2.0 / 3.0..=1.5).contains(&(self.total / keys as f64))
    }

    /// The slot that holds the key at `fraction` of all.
    fn slot_at(&self, fraction: f64) -> usize {
        let mut left = fraction * self.total;
        let is_reached = |count: &f32| {
            left -= f64::from(*count);
            left < 0.0
        };
        self.counts.iter().position(is_reached).unwrap_or((fraction * SLOTS as f64) as usize)
    }
}

/// A key of the selected database, unless that has none.
pub fn random_key(view: &mut View<'_>) -> Result<Option<Vec<u8>>> {
    let keys = key_counts(view, view.db()).keys;
    if keys == 0 {
        return Ok(None);
    }
    let slot = choose_slot(view, keys)?;
    let mut stretches = view.stretches(view.db());
    // The other stretches are there in case the slot turns out to be empty.
    if let Some(stretch) = stretches.iter().find(|stretch| stretch.slots.contains(&slot)) {
        stretches.insert(0, Stretch { keyspace: stretch.keyspace, slots: slot..slot + 1 });
    }
    for stretch in stretches {
        let (prefix, positions) = (stretch.prefix(), stretch.positions());
        let start = view.rng().u64(positions.clone());
        let mut candidates = Vec::new();
        gather(view, &prefix, start..positions.end, &mut candidates)?;
        gather(view, &prefix, positions.start..start, &mut candidates)?;
        if let Some(row) = view.rng().choice(candidates) {
            return Ok(Some(row.key_name().to_vec()));
        }
    }
    Ok(None)
}

/// Chooses a slot of the selected database, which has `keys`, by how many of them it holds.
fn choose_slot(view: &mut View<'_>, keys: u64) -> Result<u16> {
    let fraction = view.rng().f64();
    if has_slots(view, view.db()) {
        let slot = view.observe(|state| state.catalog().slots.as_ref()?.slot_at(fraction));
        return Ok(slot.unwrap_or(0));
    }
    let keyspace = view.keyspace(view.db());
    let prefix = RowKey::keyspace(keyspace);
    let surveys = &view.store.surveys;
    for _ in 0..SURVEY_PAGES_MAX {
        let first = surveys.with(keyspace, keys, |survey| survey.next_slot);
        let counts = count_slots(view, &prefix, first)?;
        if surveys.with(keyspace, keys, |it| !it.update(first, &counts) && it.explains(keys)) {
            break;
        }
    }
    Ok(surveys.with(keyspace, keys, |survey| survey.slot_at(fraction)) as u16)
}

/// Reads one page, and returns the numbers of keys in one or more slots from `first` on.
fn count_slots(view: &mut View<'_>, prefix: &RowKey, first: usize) -> Result<Vec<f32>> {
    let start = first as u64 * POSITIONS_PER_SLOT;
    let page = view.scan(prefix, &prefix.join(&[&u48(start)]), SURVEY_PAGE_LEN)?;
    let end = page.resume.as_ref().map_or(U48_MAX + 1, RowKey::position);
    let whole_slots = ((end - start) / POSITIONS_PER_SLOT) as usize;
    if whole_slots == 0 {
        // Hashes are spread evenly, so the start of a slot tells how full all of it is.
        let share = (end - start + 1) as f32 / POSITIONS_PER_SLOT as f32;
        return Ok(vec![page.rows.len() as f32 / share]);
    }
    let mut counts = vec![0.0; whole_slots];
    for row in page.rows.keys() {
        if let Some(count) = counts.get_mut(usize::from(row.slot()) - first) {
            *count += 1.0;
        }
    }
    Ok(counts)
}

/// Adds the first live keys within `positions`, until there are enough `candidates`.
fn gather(
    view: &mut View<'_>,
    prefix: &RowKey,
    positions: Range<u64>,
    candidates: &mut Vec<RowKey>,
) -> Result<()> {
    let now = view.expiry_time();
    let is_within = |row: &RowKey| row.position() < positions.end;
    let mut from = Some(prefix.join(&[&u48(positions.start)]));
    while let Some(start) = from.filter(|row| is_within(row) && candidates.len() < CANDIDATES) {
        let page = view.scan(prefix, &start, CANDIDATES)?;
        for (row, stored) in page.rows {
            if is_within(&row)
                && candidates.len() < CANDIDATES
                && live_kind(&view.store.plain(&row, stored)?, now).is_some()
            {
                candidates.push(row);
            }
        }
        from = page.resume;
    }
    Ok(())
}
