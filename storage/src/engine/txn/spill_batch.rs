//! The door through which a long command's rows reach the cold tier before it commits.
//!
//! Recovery needs none of them in the journal, since they are flushed before the commit. An archive
//! has only the journal, so on an archived server they go there too, as ordinary effects that the hot
//! tier never sees. They follow the write to the cold tier, which so holds them by the time that a
//! checkpoint has passed them.

use std::time::Duration;

use thermocline_proto::schema::EffectRef;

use crate::base::error::Failure;
use crate::base::row::{Id, PendingWork, RowKey, Table, Value};
use crate::base::units::KB;
use crate::cold::Batch;
use crate::engine::lock::Locked;
use crate::engine::store::Store;

/// What one hold of the lock hands to the journal.
const STEP_BYTES: usize = 256 * KB;

const POLL: Duration = Duration::from_millis(5);

pub(super) struct SpillBatch<'a> {
    store: &'a Store,
    batch: Batch<'a>,
    is_journaled: bool,
    effects: Vec<u8>,
    /// The collection whose mark `effects` has most recently.
    marked: Option<Id>,
}

impl<'a> SpillBatch<'a> {
    /// A staged load is never journaled: the archive takes a new base copy after it.
    pub fn new(store: &'a Store, capacity: usize, is_staged: bool) -> Self {
        let is_journaled = store.journal.is_archived() && !is_staged;
        let batch = store.cold.batch(if is_journaled { 0 } else { capacity });
        Self { store, batch, is_journaled, effects: Vec::new(), marked: None }
    }

    /// Marks a collection as under construction. This comes before its first row.
    pub fn mark(&mut self, id: Id) {
        self.batch.put(&PendingWork::Construction.row(id), &Value::MARK);
    }

    /// Adds a row of a collection that is under construction.
    pub fn put(&mut self, row: &RowKey, value: &[u8]) -> Result<(), Failure> {
        self.batch.put(row, value);
        if !self.is_journaled {
            return Ok(());
        }
        debug_assert_eq!(row.table(), Table::Elements);
        // Each step repeats the mark. A replay may begin at any step, onto a cold tier in which the
        // collection has since been abandoned and swept.
        if self.marked.replace(row.owner()) != Some(row.owner()) {
            let mark = PendingWork::Construction.row(row.owner());
            EffectRef::Put { row: &mark, value: &Value::MARK }.append_to(&mut self.effects);
        }
        EffectRef::Put { row, value }.append_to(&mut self.effects);
        if self.effects.len() >= STEP_BYTES {
            std::mem::replace(self, Self::new(self.store, 0, false)).commit()?;
        }
        Ok(())
    }

    pub fn commit(self) -> Result<(), Failure> {
        let Self { store, batch, effects, .. } = self;
        batch.commit()?;
        if effects.is_empty() {
            return Ok(());
        }
        let mut state = store.state();
        while state.is_write_stalled() {
            state.refuse_endless_stall()?;
            store.unblocked.wait_for(&mut state, POLL);
        }
        let mut locked = Locked::new(store, state);
        locked.state.journal_spilled(&effects);
        let position = locked.queue_log();
        drop(locked);
        store.journal.write(position);
        Ok(())
    }
}
