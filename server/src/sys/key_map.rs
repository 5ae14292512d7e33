//! A map from a database and a key's name.

use foldhash::HashMap;

pub struct KeyMap<T>(HashMap<u32, HashMap<Box<[u8]>, T>>);

impl<T> Default for KeyMap<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> KeyMap<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.values().map(HashMap::len).sum()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values().flat_map(HashMap::values)
    }

    pub fn get_mut(&mut self, db: u32, key: &[u8]) -> Option<&mut T> {
        self.0.get_mut(&db)?.get_mut(key)
    }

    pub fn get_or_default(&mut self, db: u32, key: &[u8]) -> &mut T
    where
        T: Default,
    {
        self.0.entry(db).or_default().entry(key.into()).or_default()
    }

    pub fn remove(&mut self, db: u32, key: &[u8]) {
        if self.0.get_mut(&db).is_some_and(|keys| keys.remove(key).is_some() && keys.is_empty()) {
            self.0.remove(&db);
        }
    }

    pub fn names(&self, db: u32) -> Vec<Box<[u8]>> {
        self.0.get(&db).into_iter().flat_map(HashMap::keys).cloned().collect()
    }
}
