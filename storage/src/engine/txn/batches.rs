//! Reading many rows of one open key, a few at a time.

use std::collections::VecDeque;

use super::view::{Access, PREFETCH_MAX, Reads, View};
use crate::base::error::{Result, Stop};
use crate::base::row::{RowKey, Value, one_batch};
use crate::hot::{BATCH_LEN, CommandId};

/// The values of a batch of rows, as far as they have been found.
pub(super) type Found = [Option<Value>; BATCH_LEN];

/// How a run of rows lies on disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Placement {
    Scattered,
    /// They ascend, with no others between them.
    Neighbours,
}

/// Visits each of `rows` with its value, which is empty if it is absent. The first cold one has the
/// rest loaded with it. `visit` must not write any of them.
#[inline]
pub(crate) fn read_each<'a, R: Reads<'a>, E: From<Stop>>(
    txn: &mut R,
    rows: &[RowKey],
    placement: Placement,
    mut visit: impl FnMut(&mut R, &RowKey, Value) -> Result<(), E>,
) -> Result<(), E> {
    let mut is_prefetched = false;
    let mut found = Found::default();
    // Some of the rows that are yet to be visited, in their order.
    let mut read = VecDeque::<(RowKey, Value)>::new();
    for (start, batch) in (0..).step_by(BATCH_LEN).zip(rows.chunks(BATCH_LEN)) {
        if read.get(batch.len() - 1).map(|(row, _)| row) != batch.last() {
            txn.view().find_hot(batch, &mut found)?;
        }
        for ((at, row), hot) in (start..).zip(batch).zip(&mut found) {
            if hot.is_none() && !std::mem::replace(&mut is_prefetched, true) {
                read = txn.view().read_ahead(&rows[at..], placement)?.into();
            }
            let cold = read.pop_front_if(|(next, _)| next == row).map(|(_, value)| value);
            let value = match cold.or(hot.take()) {
                Some(value) => value,
                None => txn.view().get(row)?.unwrap_or_default(),
            };
            visit(txn, row, value)?;
        }
    }
    Ok(())
}

impl View<'_> {
    /// Prefetches `rows`. A long command gets neighbours back instead, since keeping each for a moment
    /// would cost as much as reading it.
    fn read_ahead(
        &mut self,
        rows: &[RowKey],
        placement: Placement,
    ) -> Result<Vec<(RowKey, Value)>> {
        let rows = rows.iter().cloned();
        match &mut self.access {
            Access::Detached(workspace) if placement == Placement::Neighbours => {
                Ok(workspace.read_ahead(self.store, one_batch(rows).take(PREFETCH_MAX), true)?)
            }
            _ => self.prefetch_rows(rows, placement).map(|()| Vec::new()),
        }
    }

    /// Finds those of `rows` that take no more than a look at the hot tier.
    fn find_hot(&mut self, rows: &[RowKey], found: &mut Found) -> Result<()> {
        self.expect_work(rows.len() as u64)?;
        let hot = match &self.access {
            Access::Locked(hold) => hold.state.hot(),
            Access::Shared(state, _) => state.hot(),
            Access::Detached(workspace) => {
                workspace.find_hot(self.store, self.session, rows, found);
                return Ok(());
            }
        };
        let user = if self.session.no_touch { CommandId::NONE } else { self.session.command };
        self.session.observe(hot.get_all(rows, user, found));
        let hits = found.iter().flatten().count() as u64;
        self.hits += hits;
        self.spend(hits)
    }
}
