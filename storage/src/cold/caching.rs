//! Keeps the block cache for indexes and filters.
//!
//! The hot tier holds the rows that matter, so a cached data block is memory lost, and leaves holes
//! in the heap when it goes. But a read can only cache all of its blocks or none. So reads cache
//! none, and one that has missed an index or a filter is repeated for the cache's sake. RocksDB itself
//! caches those of a new file.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use librocksdb_sys as ffi;

/// A full cache has to drop something for each block, so there only one miss in this many is repeated.
const REPEATED_ONE_IN: u8 = 32;

#[derive(Default)]
pub(super) struct Caching {
    pub is_cache_full: AtomicBool,
}

impl Caching {
    /// Whether the read that this thread has just made should be repeated, with its blocks cached.
    pub fn wants_repeat(&self) -> bool {
        thread_local! {
            static SEEN: Cell<u64> = const { Cell::new(0) };
        }
        let missed = missed_bytes();
        SEEN.replace(missed) != missed
            && (!self.is_cache_full.load(Relaxed) || fastrand::u8(..REPEATED_ONE_IN) == 0)
    }
}

/// The bytes of the indexes and filters that this thread has read from files.
fn missed_bytes() -> u64 {
    let metrics = [ffi::rocksdb_index_block_read_byte, ffi::rocksdb_filter_block_read_byte];
    // SAFETY: the context is this thread's, and is used only until it is destroyed.
    unsafe {
        let context = ffi::rocksdb_perfcontext_create();
        let bytes = metrics.map(|metric| ffi::rocksdb_perfcontext_metric(context, metric as i32));
        ffi::rocksdb_perfcontext_destroy(context);
        bytes.iter().sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::options::Options;
    use crate::base::row::key_row;
    use crate::cold::ColdTier;

    #[test]
    fn reads_cache_missing_indexes_and_filters_but_few_data_blocks() {
        const ROWS: u64 = 3000;
        let directory = tempfile::tempdir().unwrap();
        let open = || ColdTier::open(directory.path(), Options::default().budget()).unwrap();
        let row = |number: u64| key_row(1, 1, &number.to_be_bytes());
        let cold = open();
        let mut batch = cold.batch(0);
        (0..ROWS).for_each(|number| batch.put(&row(number), &[1; 500]));
        batch.commit().and_then(|()| cold.flush()).unwrap();
        cold.compact_table(row(0).table());
        drop(cold);

        let cold = open();
        // One read is enough, even if its thread then ends.
        let missed_by = |rows: u64| {
            let read = || (0..rows).all(|number| cold.get(&row(number)).unwrap().len() == 500);
            std::thread::scope(|threads| {
                threads.spawn(|| read().then(missed_bytes)).join().unwrap()
            })
        };
        assert!(missed_by(1) > Some(0));
        assert_eq!(missed_by(ROWS), Some(0));
        assert!((cold.block_cache_bytes() as u64) < ROWS * 500 / 4);
    }
}
