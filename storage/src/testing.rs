//! A store in a temporary directory, for unit tests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::error::Result;
use crate::base::options::{Fsync, Options};
use crate::base::row::PendingWork;
use crate::engine::driver;
use crate::engine::session::Session;
use crate::engine::txn::Txn;
use crate::engine::txn::locked::LockedTxn;
use crate::lifecycle::Storage;

pub(crate) struct TestStore {
    storage: Storage,
    directory: Arc<tempfile::TempDir>,
}

impl TestStore {
    pub fn with(tune: impl FnOnce(&mut Options)) -> Self {
        let mut options = Options { fsync: Fsync::Never, ..Options::default() };
        tune(&mut options);
        Self::open(Arc::new(tempfile::tempdir().unwrap()), options)
    }

    fn open(directory: Arc<tempfile::TempDir>, options: Options) -> Self {
        Self { storage: Storage::open(directory.path(), 16, options).unwrap(), directory }
    }

    pub fn reopen(self) -> Self {
        let directory = self.directory.clone();
        let options = Options::clone(self.state().options());
        drop(self);
        Self::open(directory, options)
    }

    /// Returns once the cold tier holds no dead keyspace, slot or collection.
    pub fn wait_for_sweeper(&self) {
        let start = Instant::now();
        for work in [PendingWork::DeadKeyspace, PendingWork::DeadSlots, PendingWork::DeadCollection]
        {
            while !self.cold.rows(&work.prefix(), &work.prefix(), 1).unwrap().is_empty() {
                assert!(start.elapsed().as_secs() < 60, "the sweeper is stuck");
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    /// Runs `body` until it gets through.
    pub fn write<T>(&self, body: impl FnMut(&mut Txn<'_>) -> Result<T>) -> T {
        driver::run_to_end(self, Session::default(), body, |_| {}).unwrap()
    }

    /// The same for a `body` that is never detached.
    pub fn write_locked<T>(&self, mut body: impl FnMut(&mut LockedTxn<'_>) -> Result<T>) -> T {
        self.write(|txn| body(txn.locked().unwrap()))
    }
}

impl std::ops::Deref for TestStore {
    type Target = Storage;

    fn deref(&self) -> &Storage {
        &self.storage
    }
}

impl Drop for TestStore {
    fn drop(&mut self) {
        self.close().unwrap();
    }
}
