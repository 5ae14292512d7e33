//! Merges the small files that flushes leave in a large table. See [`ColdTier::merge_newest_files`].
//!
//! [`ColdTier::merge_newest_files`]: crate::cold::ColdTier::merge_newest_files

use std::sync::Arc;
use std::time::Duration;

use crate::base::row::Table;
use crate::engine::store::Store;

const TICK: Duration = Duration::from_secs(60);

pub(crate) fn run(store: Arc<Store>) {
    while store.alarms.merger.wait(TICK) && store.damage().is_none() {
        let budget = store.state().budget();
        for table in Table::ALL {
            match store.cold.merge_newest_files(table, budget) {
                Ok(true) => store.alarms.merger.ring(),
                Ok(false) => {}
                Err(_) if store.alarms.merger.is_closed() => return,
                Err(failure) => tracing::warn!("cannot merge table files: {failure}"),
            }
        }
    }
}
