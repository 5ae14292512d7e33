//! Locks on every key whose name fits a pattern, for a long command that reads a key for each
//! element of a collection. Locking those one by one would take memory without bound.
//!
//! Such a lock holds back writers of the matching keys, present or not, and nobody else.

use std::sync::Arc;

use crate::base::row::{Id, RowKey};

/// The names that consist of `prefix`, anything, and `suffix`.
#[derive(Clone, Copy)]
pub struct KeyPattern<'a> {
    pub prefix: &'a [u8],
    pub suffix: &'a [u8],
}

pub(crate) struct Matcher {
    keyspace: Id,
    prefix: Box<[u8]>,
    suffix: Box<[u8]>,
}

impl Matcher {
    pub fn new(keyspace: Id, pattern: KeyPattern<'_>) -> Arc<Self> {
        Arc::new(Self { keyspace, prefix: pattern.prefix.into(), suffix: pattern.suffix.into() })
    }

    pub fn is(&self, keyspace: Id, pattern: KeyPattern<'_>) -> bool {
        (self.keyspace, &*self.prefix, &*self.suffix) == (keyspace, pattern.prefix, pattern.suffix)
    }

    pub fn matches(&self, key: &RowKey) -> bool {
        let rest = key.key_name().strip_prefix(&*self.prefix);
        key.owner() == self.keyspace && rest.is_some_and(|rest| rest.ends_with(&self.suffix))
    }
}

struct PatternLock {
    matcher: Arc<Matcher>,
    /// The first key for which a writer waits on this lock. No new pattern lock may cover that key,
    /// or the writer could wait forever.
    wanted: Option<RowKey>,
}

#[derive(Default)]
pub(crate) struct PatternLocks(Vec<PatternLock>);

impl PatternLocks {
    /// Takes the lock, unless a writer is waiting for a matching key. That key is then the error.
    pub fn try_lock(&mut self, matcher: &Arc<Matcher>) -> Result<(), RowKey> {
        let mut wanted = self.0.iter().filter_map(|lock| lock.wanted.as_ref());
        if let Some(key) = wanted.find(|key| matcher.matches(key)) {
            return Err(key.clone());
        }
        self.0.push(PatternLock { matcher: matcher.clone(), wanted: None });
        Ok(())
    }

    pub fn release(&mut self, own: &[Arc<Matcher>]) {
        self.0.retain(|lock| !lock.is_among(own));
    }

    #[inline]
    pub fn covers(&self, key: &RowKey) -> bool {
        self.0.iter().any(|lock| lock.matcher.matches(key))
    }

    /// Whether the holder of the locks `own` may write `key`. If not, the key is noted as wanted,
    /// so that new pattern locks cannot starve the writer.
    #[inline]
    pub fn allows_writing(&mut self, key: &RowKey, own: &[Arc<Matcher>]) -> bool {
        let mut is_allowed = true;
        for lock in self.0.iter_mut().filter(|it| it.matcher.matches(key) && !it.is_among(own)) {
            lock.wanted.get_or_insert_with(|| key.clone());
            is_allowed = false;
        }
        is_allowed
    }
}

impl PatternLock {
    fn is_among(&self, matchers: &[Arc<Matcher>]) -> bool {
        matchers.iter().any(|matcher| Arc::ptr_eq(matcher, &self.matcher))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::{Result, Stop};
    use crate::engine::session::{Intent, Session};
    use crate::engine::txn::Txn;
    use crate::engine::txn::locked::LockedTxn;
    use crate::testing::TestStore;
    use crate::types::StringValue;

    const WEIGHTS: KeyPattern<'_> = KeyPattern { prefix: b"w:", suffix: b":n" };

    fn set(txn: &mut Txn<'_>, key: &[u8]) -> Result<()> {
        let entry = txn.open(key)?;
        StringValue::set(txn, entry, b"1", None).map(drop)
    }

    #[test]
    fn a_pattern_lock_holds_back_only_other_writers_of_matching_keys() {
        let store = TestStore::with(|_| {});
        let detached = |body: &dyn Fn(&mut Txn<'_>) -> Result<()>| {
            store.run_detached(&mut Session::default(), Intent::Write, body).map(drop)
        };
        let waits = |result| matches!(result, Err(Stop::Wait));
        store.write(|txn| set(txn, b"w:1:n"));
        let holder = |txn: &mut Txn<'_>| {
            txn.lock_matching(WEIGHTS)?;
            assert!(txn.peek(WEIGHTS, b"1")?.exists() && !txn.peek(WEIGHTS, b"2")?.exists());
            assert!(store.write(|txn| Ok(txn.open(b"w:1:n")?.exists())));
            store.write(|txn| set(txn, b"w:1:other"));
            detached(&|txn| txn.lock_matching(WEIGHTS))?;
            let inline = |txn: &mut LockedTxn<'_>| set(txn, b"w:1:n");
            assert!(waits(store.lock().run(&mut Session::default(), Intent::Write, inline)));
            assert!(waits(detached(&|txn| set(txn, b"w:2:n"))));
            assert!(waits(detached(&|txn| txn.lock_matching(WEIGHTS))), "a writer is next");
            set(txn, b"w:own:n")
        };
        detached(&holder).unwrap();
        let writer = |txn: &mut Txn<'_>| {
            set(txn, b"w:2:n")?;
            assert!(waits(detached(&|txn| txn.lock_matching(WEIGHTS))));
            Ok(())
        };
        detached(&writer).unwrap();
    }
}
