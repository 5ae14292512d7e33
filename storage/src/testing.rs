//! Drives a store as the server does, for unit tests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::row::Chore;
use crate::{Fsync, Intent, Options, Result, Session, Stop, Store, Txn};

pub(crate) struct TestStore {
    store: Arc<Store>,
    directory: Arc<tempfile::TempDir>,
}

impl TestStore {
    pub fn with(tune: impl FnOnce(&mut Options)) -> Self {
        let mut options = Options { fsync: Fsync::Never, ..Options::default() };
        tune(&mut options);
        Self::open(Arc::new(tempfile::tempdir().unwrap()), options)
    }

    fn open(directory: Arc<tempfile::TempDir>, options: Options) -> Self {
        Self { store: Store::open(directory.path(), 16, options).unwrap(), directory }
    }

    pub fn reopen(self) -> Self {
        let (directory, options) = (self.directory.clone(), self.lock().state.options.clone());
        drop(self);
        Self::open(directory, Options::clone(&options))
    }

    pub fn shared(&self) -> &Arc<Store> {
        &self.store
    }

    /// Returns once the cold tier holds no dead keyspace or collection.
    pub fn wait_for_sweeper(&self) {
        let start = Instant::now();
        for prefix in [Chore::DeadKeyspace, Chore::DeadCollection].map(Chore::prefix) {
            while !self.cold.rows(&prefix, &prefix, 1).unwrap().is_empty() {
                assert!(start.elapsed().as_secs() < 60, "the sweeper is stuck");
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    /// Runs `body` until it gets through.
    pub fn write<T>(&self, mut body: impl FnMut(&mut Txn<'_>) -> Result<T>) -> T {
        let mut session = Session::default();
        loop {
            let mut misses = session.take_misses();
            self.load(&mut misses);
            let mut locked = self.lock();
            locked.fill(misses);
            let mut result = locked.run(&mut session, Intent::Write, &mut body);
            drop(locked);
            if let Err(Stop::Detach) = result {
                result = self.run_detached(&mut session, Intent::Write, &mut body).map(|it| it.0);
            }
            match result {
                Err(Stop::Miss) => {}
                Err(Stop::Wait) => self.cut_now(),
                result => return result.unwrap(),
            }
        }
    }
}

impl std::ops::Deref for TestStore {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

impl Drop for TestStore {
    fn drop(&mut self) {
        self.close().unwrap();
    }
}
