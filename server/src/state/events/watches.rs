//! Which keys clients `WATCH`.
//!
//! A watch records whether its key existed, and the key's deadline. Any write to the key ends the
//! watch, so the record stays true, and neither `FLUSHDB` nor `EXEC` has to read the key.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use parking_lot::Mutex;
use thermocline_storage::{Change, Entry, Locked, Millis, Session, keyspace};

use crate::state::clients::Client;
use crate::state::limits::name_weight;
use crate::sys::key_map::KeyMap;

/// One client's watches.
#[derive(Default)]
pub struct Watched {
    keys: Vec<(u32, Box<[u8]>)>,
    weight: usize,
    first_deadline: Option<Millis>,
    is_touched: Arc<AtomicBool>,
}

impl Watched {
    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// Each key with its database.
    pub fn keys(&self) -> impl Iterator<Item = (u32, &[u8])> {
        self.keys.iter().map(|(db, key)| (*db, &**key))
    }

    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Makes the next `EXEC` run nothing.
    pub fn spoil(&self) {
        self.is_touched.store(true, Relaxed);
    }

    pub fn has_changed(&self, now: Millis) -> bool {
        self.is_touched.load(Relaxed) || self.first_deadline.is_some_and(|deadline| deadline < now)
    }
}

/// What a watch records of its key.
#[derive(Clone, Copy)]
pub struct Sighting {
    exists: bool,
    deadline: Option<Millis>,
}

impl Sighting {
    pub fn of(entry: &Entry) -> Self {
        Self { exists: entry.exists(), deadline: entry.deadline() }
    }
}

struct Watch {
    key_existed: bool,
    is_touched: Arc<AtomicBool>,
}

#[derive(Default)]
pub struct Watches {
    /// For each key, its watches by client id.
    keys: Mutex<KeyMap<HashMap<u64, Watch>>>,
    /// Only ever set under the execution lock.
    has_any: AtomicBool,
}

impl Watches {
    pub fn key_count(&self) -> usize {
        self.keys.lock().len()
    }

    pub fn watch(&self, client: &mut Client, (db, key): (u32, &[u8]), sighting: Sighting) {
        let (id, watched) = (client.id(), client.watched.get_or_insert_default());
        let mut keys = self.keys.lock();
        keys.get_or_default(db, key).entry(id).or_insert_with(|| {
            watched.keys.push((db, key.into()));
            watched.weight += name_weight(key);
            watched.first_deadline =
                watched.first_deadline.into_iter().chain(sighting.deadline).min();
            Watch { key_existed: sighting.exists, is_touched: watched.is_touched.clone() }
        });
        self.has_any.store(true, Relaxed);
    }

    pub fn unwatch(&self, client: &mut Client) {
        let Some(watched) = client.watched.take() else { return };
        let mut keys = self.keys.lock();
        for (db, key) in watched.keys {
            if let Some(watches) = keys.get_mut(db, &key) {
                watches.remove(&client.id());
                if watches.is_empty() {
                    keys.remove(db, &key);
                }
            }
        }
        self.has_any.store(!keys.is_empty(), Relaxed);
    }

    /// Ends the watches on what the latest transaction changed.
    #[inline]
    pub fn touch(&self, locked: &mut Locked<'_>) {
        if self.has_any.load(Relaxed) && !locked.changes().is_empty() {
            self.touch_changed(locked);
        }
    }

    /// Ends the watches on the keys of database 0 that have left with their slot.
    pub fn touch_matching(&self, has_left: impl Fn(&[u8]) -> bool) {
        let keys = &mut *self.keys.lock();
        for key in keys.names(0).iter().filter(|key| has_left(key)) {
            end_watches(keys, 0, key, true);
        }
    }

    fn touch_changed(&self, locked: &mut Locked<'_>) {
        let (keys, mut replaced) = (&mut *self.keys.lock(), Vec::new());
        for change in locked.changes().iter() {
            match change {
                Change::Written { db, key } => end_watches(keys, db, key, true),
                Change::Expired { db, key } | Change::FieldsExpired { db, key, .. } => {
                    end_watches(keys, db, key, false)
                }
                Change::Replaced { db } => replaced.push(db),
                Change::Signalled { .. } => {}
            }
        }
        for db in replaced {
            for key in keys.names(db) {
                end_watches(keys, db, &key, false);
                if keys.get_mut(db, &key).is_some() && may_exist(locked, db, &key) {
                    end_watches(keys, db, &key, true);
                }
            }
        }
        self.has_any.store(!keys.is_empty(), Relaxed);
    }
}

/// Marks a key's watches as touched. If `is_written` is false, the key has only lost data, so the
/// watches of clients that found it absent are kept.
fn end_watches(keys: &mut KeyMap<HashMap<u64, Watch>>, db: u32, key: &[u8], is_written: bool) {
    let Some(watches) = keys.get_mut(db, key) else { return };
    let ended = watches.extract_if(|_, watch| is_written || watch.key_existed);
    for (_, watch) in ended {
        watch.is_touched.store(true, Relaxed);
    }
    if watches.is_empty() {
        keys.remove(db, key);
    }
}

/// Whether the key may exist. After `SWAPDB` this may read the disk under the lock; after `FLUSHDB`
/// or `FLUSHALL` it need not.
fn may_exist(locked: &mut Locked<'_>, db: u32, key: &[u8]) -> bool {
    let mut exists = false;
    // This is a dry run, so that a key found expired is left for a transaction that announces it.
    locked.dry_run(&mut Session::default(), |txn| {
        txn.run_alone();
        exists = keyspace::key_counts(txn, db).keys > 0
            && txn.open_in(db, key).as_ref().map_or(true, Entry::exists);
    });
    exists
}
