//! Reading many rows of one open key, a few at a time.

use super::view::{Access, Reads, View};
use crate::base::error::{Result, Stop};
use crate::base::row::{RowKey, Value};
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
    for (start, batch) in (0..).step_by(BATCH_LEN).zip(rows.chunks(BATCH_LEN)) {
        txn.view().find_hot(batch, &mut found)?;
        for ((at, row), value) in (start..).zip(batch).zip(&mut found) {
            let value = match value.take() {
                Some(value) => value,
                None => {
                    if !std::mem::replace(&mut is_prefetched, true) {
                        txn.view().prefetch_rows(rows[at..].iter().cloned(), placement)?;
                    }
                    txn.view().get(row)?.unwrap_or_default()
                }
            };
            visit(txn, row, value)?;
        }
    }
    Ok(())
}

impl View<'_> {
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
