//! Key locks keep others from changing a long command's keys while it runs off the execution lock.
//!
//! A long command's writes stay private until it commits, so short commands go on reading locked
//! keys and only wait to write them. Nobody waits while holding a lock, which rules out deadlock.
//!
//! A *reservation* keeps a key for a blocked client that cannot be served at once. Only sessions of
//! that [`QueuePosition`] or an earlier one may use the key, so the earliest holder never waits for another.

use std::collections::HashMap;
use std::sync::Arc;

use crate::base::row::{RowHasher, RowKey};
use crate::engine::pattern::{Matcher, PatternLocks};
use crate::engine::session::{Intent, QueuePosition};

#[derive(Default)]
struct KeyLock {
    holders: u32,
    /// No other long command may join: the holder writes, or a writer is waiting for its turn.
    is_closed: bool,
    /// Part of a bulk removal is committed, so the key cannot be read either.
    is_hidden: bool,
}

#[derive(Default)]
pub(crate) struct KeyLocks {
    keys: HashMap<RowKey, KeyLock, RowHasher>,
    pub patterns: PatternLocks,
    reservations: HashMap<RowKey, QueuePosition, RowHasher>,
    long_commands: usize,
    /// A command that changes whole databases is waiting for the long ones to end.
    is_draining: bool,
}

impl KeyLocks {
    pub fn admits_long_command(&self) -> bool {
        !self.is_draining
    }

    /// Whether no long command is running and no key is reserved.
    pub fn is_empty(&self) -> bool {
        self.long_commands == 0 && !self.has_reservations()
    }

    pub fn begin_long_command(&mut self) {
        self.long_commands += 1;
    }

    pub fn end_long_command(&mut self, keys: impl Iterator<Item = RowKey>) {
        for key in keys {
            if let Some(lock) = self.keys.get_mut(&key) {
                lock.holders -= 1;
                if lock.holders == 0 {
                    self.keys.remove(&key);
                }
            }
        }
        self.long_commands -= 1;
        if self.long_commands == 0 {
            self.is_draining = false;
            self.keys.shrink_to(64);
        }
    }

    /// Tells whether no long command is running. If one is, no more start until all have ended.
    pub fn drain(&mut self) -> bool {
        self.is_draining = self.long_commands > 0;
        !self.is_draining
    }

    pub fn reserve(&mut self, key: RowKey, position: QueuePosition) {
        self.reservations.insert(key, position);
    }

    pub fn release(&mut self, key: &RowKey) {
        self.reservations.remove(key);
    }

    pub fn has_reservations(&self) -> bool {
        !self.reservations.is_empty()
    }

    #[inline]
    pub fn is_reserved_before(&self, key: &RowKey, position: QueuePosition) -> bool {
        self.has_reservations()
            && self.reservations.get(key).is_some_and(|holder| *holder < position)
    }

    pub fn try_lock(&mut self, key: &RowKey, intent: Intent) -> bool {
        let lock = self.keys.entry(key.clone()).or_default();
        let is_granted = lock.holders == 0 || (intent == Intent::Read && !lock.is_closed);
        lock.holders += u32::from(is_granted);
        lock.is_closed |= intent == Intent::Write;
        is_granted
    }

    /// Fails with a matching key that someone is writing, or waits to write.
    pub fn try_lock_matching(&mut self, matcher: &Arc<Matcher>) -> Result<(), RowKey> {
        match self.keys.iter().find(|(key, lock)| lock.is_closed && matcher.matches(key)) {
            Some((key, _)) => Err(key.clone()),
            None => self.patterns.try_lock(matcher),
        }
    }

    pub fn hide(&mut self, key: &RowKey) {
        if let Some(lock) = self.keys.get_mut(key) {
            lock.is_hidden = true;
        }
    }

    pub fn hides_any(&self) -> bool {
        self.keys.values().any(|lock| lock.is_hidden)
    }

    #[inline]
    pub fn is_locked(&self, key: &RowKey) -> bool {
        self.long_commands > 0 && (self.keys.contains_key(key) || self.patterns.covers(key))
    }

    /// Whether a command under the execution lock may use `key`. Refusing a writer also closes the
    /// key's lock to new long commands, so that the writer is not starved.
    #[inline]
    pub fn allows(&mut self, key: &RowKey, intent: Intent) -> bool {
        if self.long_commands == 0 {
            return true;
        }
        if intent == Intent::Write && !self.patterns.allows_writing(key, &[]) {
            return false;
        }
        let Some(lock) = self.keys.get_mut(key) else { return true };
        lock.is_closed |= intent == Intent::Write;
        intent == Intent::Read && !lock.is_hidden
    }
}
