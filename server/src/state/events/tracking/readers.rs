//! Who may have cached each key. As in Redis, a name stands for its key in every database.

use foldhash::fast::RandomState;
use lru::LruCache;
use smallvec::SmallVec;

/// Client ids, in order. Those of clients that have stopped tracking are removed lazily.
pub type Ids = SmallVec<[u64; 2]>;

/// The bytes that a key takes besides its name: a list node, a table slot and allocator rounding.
const KEY_OVERHEAD: usize = 112;

/// More keys than this are freed on another thread, since the lock is held.
const FREED_IN_PLACE_MAX: usize = 4096;

pub struct Readers {
    keys: LruCache<Box<[u8]>, Ids, RandomState>,
    bytes: usize,
    id_count: usize,
}

impl Default for Readers {
    fn default() -> Self {
        let keys = LruCache::unbounded_with_hasher(RandomState::default());
        Self { keys, bytes: 0, id_count: 0 }
    }
}

fn weight(key: &[u8], ids: &Ids) -> usize {
    KEY_OVERHEAD + key.len() + ids.capacity() * size_of::<u64>()
}

impl Readers {
    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    pub fn id_count(&self) -> usize {
        self.id_count
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn add(&mut self, key: &[u8], id: u64, is_tracking: impl Fn(u64) -> bool) {
        let Some(ids) = self.keys.get_mut(key) else {
            let ids = Ids::from_slice(&[id]);
            self.bytes += weight(key, &ids);
            self.id_count += 1;
            self.keys.put(key.into(), ids);
            return;
        };
        if ids.binary_search(&id).is_ok() {
            return;
        }
        self.bytes -= weight(key, ids);
        self.id_count -= ids.len();
        // Without this pruning, a key that is never written would collect every client's id.
        if ids.len() == ids.capacity() {
            ids.retain(|id| is_tracking(*id));
            ids.reserve(ids.len() / 2);
        }
        ids.insert(ids.partition_point(|other| *other < id), id);
        self.bytes += weight(key, ids);
        self.id_count += ids.len();
    }

    pub fn remove(&mut self, key: &[u8]) -> Ids {
        let Some(ids) = self.keys.pop(key) else { return Ids::new() };
        self.discount(key, &ids);
        ids
    }

    /// Removes the key that has gone unread for longest.
    pub fn remove_oldest(&mut self) -> Option<(Box<[u8]>, Ids)> {
        let (key, ids) = self.keys.pop_lru()?;
        self.discount(&key, &ids);
        Some((key, ids))
    }

    fn discount(&mut self, key: &[u8], ids: &Ids) {
        self.bytes -= weight(key, ids);
        self.id_count -= ids.len();
    }

    pub fn clear(&mut self) {
        let old = std::mem::take(self);
        if old.key_count() > FREED_IN_PLACE_MAX {
            // If the thread cannot start, dropping its closure frees the keys here.
            let _ = std::thread::Builder::new().name("untracker".into()).spawn(|| drop(old));
        }
    }
}
