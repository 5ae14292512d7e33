//! The rows that a detached transaction has written, in memory and beyond it.
//!
//! Rows of collections that the running command created are *private*: nobody else knows their ids,
//! so they spill straight to their places in the cold tier. All other rows go to a [`Spill`]. Either
//! way a row of pending work makes them garbage unless the commit deletes it.
//!
//! Each nested command writes to a *layer* of its own, which is dropped if the command fails, and
//! otherwise joins the layer below.

use std::collections::BTreeMap;
use std::ops::Range;

use indexmap::IndexMap;

use super::scan::Page;
use super::spill::Spill;
use super::spill_batch::SpillBatch;
use crate::base::error::Failure;
use crate::base::row::{Id, PendingWork, RowHasher, RowKey, Table, Value};
use crate::base::units::KB;
use crate::cold::{ColdSnapshot, mark_dead};
use crate::engine::state::State;
use crate::engine::store::Store;
use crate::hot::{BATCH_LEN, OnDisk};

/// Bounds the pause of a commit, which applies the rows in memory in one hold of the lock: three times
/// this many at most.
const ROWS_MAX: usize = 16 * KB;

/// Smaller spills would cost much time, and save little memory.
const SHARED_BUDGET_MIN: usize = 256 * KB;

pub(super) fn weight(row: &RowKey, value: &Value) -> usize {
    128 + row.heap_size() + value.heap_size()
}

#[derive(Default)]
struct Rows {
    map: BTreeMap<RowKey, Value>,
    bytes: usize,
}

impl Rows {
    fn insert(&mut self, row: RowKey, value: Value) {
        let key_weight = weight(&row, &Value::ABSENT);
        self.bytes += key_weight + value.heap_size();
        if let Some(old) = self.map.insert(row, value) {
            self.bytes -= key_weight + old.heap_size();
        }
    }

    fn absorb(&mut self, newer: Self) {
        if self.map.is_empty() {
            *self = newer;
            return;
        }
        for (row, value) in newer.map {
            self.insert(row, value);
        }
    }
}

/// Like [`Rows`], but in no order, since a command seldom scans what it is building.
#[derive(Default)]
struct PrivateRows {
    map: IndexMap<RowKey, Value, RowHasher>,
    bytes: usize,
}

impl PrivateRows {
    #[inline]
    fn insert(&mut self, row: RowKey, value: Value) {
        let key_weight = weight(&row, &Value::ABSENT);
        self.bytes += key_weight + value.heap_size();
        if let Some(old) = self.map.insert(row, value) {
            self.bytes -= key_weight + old.heap_size();
        }
    }
}

#[derive(Default)]
struct Layer {
    rows: Rows,
    /// The spill without this layer's rows, once some of them have joined it.
    spill_before: Option<ColdSnapshot>,
    /// How many collections were under construction when the layer began.
    constructions_before: usize,
}

pub(super) struct Writes {
    /// The transaction's own layer, and then one for each nested command that is running.
    layers: Vec<Layer>,
    private: PrivateRows,
    /// The running command's new collections, each with whether it has spilled.
    new_ids: BTreeMap<Id, bool>,
    /// The collections that have private rows in the cold tier.
    constructions: Vec<Id>,
    spill: Option<Spill>,
    /// The bytes of all the rows that were added to the spill.
    spilled_bytes: u64,
    budget: usize,
}

/// Allocates the id of a collection that goes to the cold tier before its transaction commits.
pub(super) fn begin_construction(store: &Store) -> Result<Id, Failure> {
    let id = store.lock().state.allocate_ids(1);
    let mut batch = store.cold.batch(0);
    batch.put(&PendingWork::Construction.row(id), &Value::MARK);
    batch.commit().map(|()| id)
}

/// Comes before `bytes` spill to the cold tier.
pub(super) fn make_room(store: &Store, bytes: usize) -> Result<(), Failure> {
    store.check_space(bytes as u64)?;
    store.cold.pace();
    store.make_way_for(2 * bytes);
    Ok(())
}

impl Writes {
    pub fn new(budget: usize) -> Self {
        Self {
            layers: vec![Layer::default()],
            private: PrivateRows::default(),
            new_ids: BTreeMap::new(),
            constructions: Vec::new(),
            spill: None,
            spilled_bytes: 0,
            budget,
        }
    }

    /// Leaves the command its part of the budget, as the latest of `writers` that run at once. Eight
    /// then take less than three whole budgets together.
    pub fn share_budget(&mut self, writers: usize) {
        self.budget = (self.budget / writers).max(self.budget.min(SHARED_BUDGET_MIN));
    }

    fn top(&mut self) -> &mut Layer {
        self.layers.last_mut().expect("the transaction's own layer is never removed")
    }

    pub fn note_new_id(&mut self, id: Id) {
        self.new_ids.insert(id, false);
    }

    /// Whether a private row's collection has spilled, or `None` for any other row.
    fn has_spilled(&self, row: &RowKey) -> Option<bool> {
        (row.table() == Table::Elements).then(|| self.new_ids.get(&row.owner()).copied()).flatten()
    }

    /// Whether the row, or the prefix, belongs to a collection that the running command has created.
    pub fn is_private(&self, row: &RowKey) -> bool {
        self.has_spilled(row).is_some()
    }

    /// The row's value, if the writes in memory decide it.
    pub fn in_memory(&self, row: &RowKey) -> Option<Value> {
        match self.has_spilled(row) {
            Some(false) => Some(self.private.map.get(row).cloned().unwrap_or_default()),
            Some(true) => self.private.map.get(row).cloned(),
            None => self.layers.iter().rev().find_map(|layer| layer.rows.map.get(row)).cloned(),
        }
    }

    /// The row's value, if it is in the spill. The writes in memory come first.
    pub fn on_disk(&self, store: &Store, row: &RowKey) -> Result<Option<Value>, Failure> {
        match self.spill {
            Some(spill) if !self.is_private(row) => spill.get(&store.cold, row),
            _ => Ok(None),
        }
    }

    /// Lays the writes over a page of the rows under `prefix`, from `from` on.
    pub fn overlay(
        &self,
        store: &Store,
        page: &mut Page,
        (prefix, from): (&RowKey, &RowKey),
        most: usize,
    ) -> Result<(), Failure> {
        if let Some(spill) = self.spill {
            spill.overlay(&store.cold, page, (prefix, from), most)?;
        }
        for layer in &self.layers {
            page.overlay(prefix, layer.rows.map.range(from..), most);
        }
        if self.is_private(prefix) {
            let rows = self.private.map.iter();
            let mut rows =
                Vec::from_iter(rows.filter(|(row, _)| row.starts_with(prefix) && *row >= from));
            rows.sort_unstable_by_key(|(row, _)| *row);
            page.overlay(prefix, rows.into_iter(), most);
        }
        Ok(())
    }

    #[inline]
    pub fn put(&mut self, row: &RowKey, value: Value) {
        if self.is_private(row) {
            self.private.insert(row.clone(), value);
        } else {
            self.top().rows.insert(row.clone(), value);
        }
    }

    /// Does nothing and returns `None` unless the running command has the row in memory.
    pub fn splice(&mut self, row: &RowKey, range: Range<usize>, inserted: &[u8]) -> Option<Value> {
        let (value, bytes) = if self.is_private(row) {
            (self.private.map.get_mut(row)?, &mut self.private.bytes)
        } else {
            let rows = &mut self.top().rows;
            (rows.map.get_mut(row)?, &mut rows.bytes)
        };
        *bytes -= value.heap_size();
        value.splice(range, inserted);
        *bytes += value.heap_size();
        Some(value.clone())
    }

    pub fn spill(&self) -> Option<Spill> {
        self.spill
    }

    pub fn spilled_bytes(&self) -> u64 {
        self.spilled_bytes
    }

    pub fn has_shared_rows(&self) -> bool {
        self.spill.is_some() || self.layers.iter().any(|layer| !layer.rows.map.is_empty())
    }

    pub fn shared_bytes(&self) -> usize {
        self.layers.iter().map(|layer| layer.rows.bytes).sum()
    }

    fn shared_len(&self) -> usize {
        self.layers.iter().map(|layer| layer.rows.map.len()).sum()
    }

    /// Whether the rows in memory that are not private take more than so many budgets.
    pub fn shared_exceed(&self, budgets: usize) -> bool {
        self.shared_bytes() > budgets * self.budget || self.shared_len() > budgets * ROWS_MAX
    }

    pub fn private_exceed(&self) -> bool {
        let len = self.private.map.len();
        self.private.bytes > self.budget
            || (len > ROWS_MAX && len + self.shared_len() > 3 * ROWS_MAX)
    }

    /// Moves the private rows to the cold tier. A staged load has marked their ids already.
    pub fn spill_private(&mut self, store: &Store, is_staged: bool) -> Result<(), Failure> {
        make_room(store, self.private.bytes)?;
        if !is_staged {
            store.state().note_cold_elements();
        }
        let mut batch = SpillBatch::new(store, self.private.bytes, is_staged);
        let mut rows = Vec::from_iter(std::mem::take(&mut self.private).map);
        // Rows mostly come in long ascending runs, which this sort only has to merge.
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        for (row, value) in rows {
            if self.new_ids.insert(row.owner(), true) == Some(false) && !is_staged {
                batch.mark(row.owner());
                self.constructions.push(row.owner());
            }
            batch.put(&row, &value)?;
        }
        batch.commit()
    }

    /// Moves the rows of every layer to the spill.
    pub fn spill_shared(&mut self, store: &Store) -> Result<(), Failure> {
        make_room(store, self.shared_bytes())?;
        let spill = match self.spill {
            Some(spill) => spill,
            None => *self.spill.insert(Spill(begin_construction(store)?)),
        };
        for (depth, layer) in self.layers.iter_mut().enumerate() {
            if depth > 0 && layer.spill_before.is_none() {
                layer.spill_before = Some(ColdSnapshot::take(store.cold.clone()));
            }
            let sizes = layer.rows.map.iter().map(|(row, value)| (row.len() + value.len()) as u64);
            self.spilled_bytes += sizes.sum::<u64>();
            spill.write(store, std::mem::take(&mut layer.rows).map)?;
        }
        Ok(())
    }

    /// Treats the running command's new collections like any others, since a later command's writes
    /// to them may have to be taken back.
    fn share_private(&mut self) {
        self.new_ids.clear();
        if !self.private.map.is_empty() {
            let PrivateRows { map, bytes } = std::mem::take(&mut self.private);
            self.top().rows.absorb(Rows { map: map.into_iter().collect(), bytes });
        }
    }

    pub fn begin_layer(&mut self) {
        self.share_private();
        let constructions_before = self.constructions.len();
        self.layers.push(Layer { constructions_before, ..Layer::default() });
    }

    pub fn keep_layer(&mut self) {
        self.share_private();
        let layer = self.layers.pop().unwrap_or_default();
        self.top().rows.absorb(layer.rows);
    }

    /// Takes back the top layer. Tells whether that has changed rows in the cold tier.
    pub fn drop_layer(&mut self, store: &Store) -> Result<bool, Failure> {
        self.new_ids.clear();
        self.private = PrivateRows::default();
        let layer = self.layers.pop().unwrap_or_default();
        mark_dead(&store.cold, self.constructions.drain(layer.constructions_before..))?;
        let (Some(spill), Some(earlier)) = (self.spill, layer.spill_before) else {
            return Ok(false);
        };
        spill.restore(store, &earlier).map(|()| true)
    }

    /// Ends the transaction of one staged key, and returns the key's row if it has one. The key's
    /// other rows wait for the next spill.
    pub fn take_staged_key(&mut self) -> Option<(RowKey, Value)> {
        let mut key = None;
        for (row, value) in std::mem::take(&mut self.top().rows).map {
            match row.table() {
                Table::Keys => key = value.present().map(|value| (row, value)),
                Table::Expiry | Table::Uses => {}
                Table::Elements | Table::PendingWork => self.private.insert(row, value),
            }
        }
        self.new_ids.clear();
        key
    }

    /// The collections in the cold tier that are garbage unless the transaction commits.
    pub fn constructions(&self) -> impl Iterator<Item = Id> {
        self.constructions.iter().copied().chain(self.spill.map(|spill| spill.0))
    }

    /// Spills the rest of whatever has begun to spill.
    pub fn finish_spilling(&mut self, store: &Store) -> Result<(), Failure> {
        if self.new_ids.values().any(|has_spilled| *has_spilled) {
            self.spill_private(store, false)?;
        }
        if self.spill.is_some() {
            self.share_private();
            self.spill_shared(store)?;
        }
        Ok(())
    }

    /// Applies the rows in memory, and marks a spill as committed. Its rows are yet to be applied.
    pub fn commit(&mut self, state: &mut State) {
        assert_eq!(self.layers.len(), 1, "every nested command has ended");
        for id in self.constructions() {
            state.put(&PendingWork::Construction.row(id), Value::ABSENT, OnDisk::Unknown);
        }
        if let Some(Spill(id)) = self.spill {
            state.put(&PendingWork::Commit.row(id), Value::MARK, OnDisk::No);
        }
        self.constructions.clear();
        self.new_ids.clear();
        let mut private = std::mem::take(&mut self.private).map.into_iter();
        while private.len() > 0 {
            state.hot().expect_writes(private.as_slice().keys().take(BATCH_LEN));
            for (row, value) in private.by_ref().take(BATCH_LEN) {
                state.put_new(&row, value, None);
            }
        }
        for (row, value) in std::mem::take(&mut self.top().rows).map {
            state.put(&row, value, OnDisk::Unknown);
        }
    }
}
