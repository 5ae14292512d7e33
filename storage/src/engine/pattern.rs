//! Patterns by which a long writer locks keys that it does not open one by one: those that `SORT`
//! reads for each element, and those that a script lists or counts.
//!
//! Such a lock holds back writers of the matching keys, present or not, and nobody else.

use crate::base::row::{Id, RowKey, U48_MAX};

/// Stands for the keyspaces of a database that has a slot table. It matches every id below itself,
/// which leaves out the one through which function libraries are locked.
pub(crate) const EVERY_KEYSPACE: Id = U48_MAX - 1;

/// The names that consist of `prefix`, anything, and `suffix`.
#[derive(Clone, Copy)]
pub struct KeyPattern<'a> {
    pub prefix: &'a [u8],
    pub suffix: &'a [u8],
}

impl<'a> KeyPattern<'a> {
    pub const ANY: Self = Self { prefix: &[], suffix: &[] };

    /// A pattern that has at least the names which match `glob`.
    pub fn around(glob: &'a [u8]) -> Self {
        let literal = glob.split(|byte| b"*?[\\".contains(byte)).next();
        Self { prefix: literal.unwrap_or_default(), suffix: &[] }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Matcher {
    keyspace: Id,
    prefix: Box<[u8]>,
    suffix: Box<[u8]>,
}

impl Matcher {
    pub fn new(keyspace: Id, pattern: KeyPattern<'_>) -> Self {
        Self { keyspace, prefix: pattern.prefix.into(), suffix: pattern.suffix.into() }
    }

    /// Makes it match every key of its keyspace.
    pub fn widen(&mut self) {
        *self = Self::new(self.keyspace, KeyPattern::ANY);
    }

    pub fn matches(&self, key: &RowKey) -> bool {
        let rest = key.key_name().strip_prefix(&*self.prefix);
        let is_in_keyspace = match self.keyspace {
            EVERY_KEYSPACE => key.owner() < EVERY_KEYSPACE,
            keyspace => key.owner() == keyspace,
        };
        is_in_keyspace && rest.is_some_and(|rest| rest.ends_with(&self.suffix))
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
            assert!(
                txn.peek(WEIGHTS, b"1", None)?.exists() && !txn.peek(WEIGHTS, b"2", None)?.exists()
            );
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
        // The writers that waited have gone, so their claims lapse.
        (0..10).for_each(|_| store.review_claims());
        let writer = |txn: &mut Txn<'_>| {
            set(txn, b"w:2:n")?;
            assert!(waits(detached(&|txn| txn.lock_matching(WEIGHTS))));
            Ok(())
        };
        detached(&writer).unwrap();
    }
}
