//! Shared holds of the execution lock, in which any number of threads read at once.
//!
//! No write commits during a shared hold, so its transactions all take their place in the one order
//! between the same two writes. They change nothing but marks and counters. One that needs more,
//! such as a load or the deletion of an expired key, stops and runs again in an exclusive hold.

use std::time::Duration;

use parking_lot::RwLockReadGuard;
use thermocline_proto::slot::key_slot;

use crate::base::row::{Identity, RowKey};
use crate::base::units::{Millis, clock};
use crate::engine::driver::{Retry, TaskError};
use crate::engine::lock::WORK_PER_HOLD;
use crate::engine::session::Session;
use crate::engine::state::State;
use crate::engine::store::Store;
use crate::engine::txn::Txn;
use crate::engine::txn::view::Scratch;

/// Looking for a waiting writer takes a cache line from the other readers, so it is done only after
/// this much work.
const WORK_PER_POLL: usize = 32;

/// A look at the data, under a hold of either kind.
#[derive(Clone, Copy)]
pub struct Glance<'a> {
    pub(crate) store: &'a Store,
    pub(crate) state: &'a State,
}

impl Glance<'_> {
    #[inline]
    pub(crate) fn key_row(self, db: u32, name: &[u8]) -> RowKey {
        self.state.catalog().key_row(self.store.seed, db, name)
    }

    /// The hash of a key's row.
    #[inline]
    pub(crate) fn key_hash(self, db: u32, name: &[u8]) -> u64 {
        let catalog = self.state.catalog();
        let keyspace = match catalog.slots_of(db) {
            None => catalog.databases[db as usize].keyspace,
            Some(slots) => slots.map.keyspace(key_slot(name)),
        };
        Identity::of_key(keyspace, name).hash_word()
    }
}

/// A shared hold of the execution lock.
pub struct Shared<'a> {
    store: &'a Store,
    state: RwLockReadGuard<'a, State>,
    now: Millis,
    work: usize,
    next_poll: usize,
    hits: u64,
    scratch: Scratch,
}

impl Store {
    #[inline]
    pub fn try_share_for(&self, patience: Duration) -> Option<Shared<'_>> {
        let state = self.state.try_read_for(patience)?;
        let scratch = Scratch::default();
        Some(Shared {
            store: self,
            state,
            now: clock(),
            work: 0,
            next_poll: WORK_PER_POLL,
            hits: 0,
            scratch,
        })
    }
}

impl Shared<'_> {
    /// Runs the first try of a transaction. If that asks for a retry of any kind, the next try needs
    /// an exclusive hold, and [`Session::is_retrying`] says so.
    #[inline]
    pub fn run<T, E: TaskError>(
        &mut self,
        session: &mut Session,
        body: impl FnOnce(&mut Txn<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        debug_assert!(!session.is_retrying());
        session.begin_try();
        let mut txn = Txn::sharing(self.store, &self.state, &mut self.scratch, session, self.now);
        let result = body(&mut txn);
        self.work += 1 + txn.work_done();
        let hits = txn.hits();
        match &result {
            Ok(_) => self.hits += session.true_hits(hits),
            Err(error) => session.skips_inline_try = error.retry() == Some(Retry::Detach),
        }
        debug_assert!(self.scratch.is_empty(), "a read has nothing to announce or to propagate");
        result
    }

    /// Whether the hold should end, since it has done much work or a writer is waiting.
    #[inline]
    pub fn is_overdue(&mut self) -> bool {
        if self.work < self.next_poll {
            return false;
        }
        self.next_poll = self.work + WORK_PER_POLL;
        // The lock admits no new reader while a writer is waiting.
        self.work > WORK_PER_HOLD || self.store.state.try_read().is_none()
    }

    #[inline]
    pub fn glance(&self) -> Glance<'_> {
        Glance { store: self.store, state: &self.state }
    }
}

impl Drop for Shared<'_> {
    fn drop(&mut self) {
        self.state.count_shared_hits(self.hits);
        if self.state.options().tracks_uses() && self.state.needs_checkpoint() {
            self.store.alarms.checkpointer.ring();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::Stop;
    use crate::testing::TestStore;
    use crate::types::StringValue;

    fn set(txn: &mut Txn<'_>, name: &[u8], deadline: Option<Millis>) -> Result<(), Stop> {
        let entry = txn.open(name)?;
        StringValue::set(txn, entry, b"value", deadline).map(drop)
    }

    #[test]
    fn readers_share_the_lock_and_give_way_to_a_writer() {
        let store = TestStore::with(|_| {});
        store.write(|txn| set(txn, b"k", None));
        let exists = |txn: &mut Txn<'_>| Ok::<_, Stop>(txn.open(b"k")?.exists());
        // A background job may ask for the lock between the two, and then the second must wait.
        let mut first = loop {
            let first = store.try_share_for(Duration::MAX).unwrap();
            if store.try_share_for(Duration::ZERO).is_some() {
                break first;
            }
        };
        std::thread::scope(|threads| {
            let writer = threads.spawn(|| store.write(|txn| txn.open(b"k")?.delete(txn)));
            while !first.is_overdue() {
                assert!(first.run(&mut Session::default(), exists).unwrap());
                std::thread::sleep(Duration::from_millis(2));
            }
            assert!(first.work < WORK_PER_HOLD, "the writer has gone unnoticed");
            drop(first);
            assert!(writer.join().unwrap());
        });
    }

    #[test]
    fn a_write_a_miss_and_an_expired_key_each_need_an_exclusive_hold() {
        let store = TestStore::with(|_| {});
        store.write(|txn| set(txn, b"cold", None));
        store.checkpoint_now();
        while !store.lock().state.drop_clean(usize::MAX) {}
        store.write(|txn| set(txn, b"hot", None));
        store.write(|txn| set(txn, b"expired", Some(1)));
        type Body = fn(&mut Txn<'_>) -> Result<(), Stop>;
        let bodies: [Body; 3] = [
            |txn| set(txn, b"hot", None),
            |txn| txn.open(b"cold").map(drop),
            |txn| txn.open(b"expired").map(drop),
        ];
        for body in bodies {
            let mut session = Session::default();
            let outcome = store.try_share_for(Duration::MAX).unwrap().run(&mut session, body);
            assert!(outcome.is_err_and(|stop| stop.retry().is_some()) && session.is_retrying());
        }
    }
}
