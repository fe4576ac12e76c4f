//! A bounded map for things that are slow to make, such as shaders. A full one evicts its least recently used entry.

use std::borrow::Borrow;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::sync::lock;

/// The capacity of each cache of compiled shaders. One model needs at most a few hundred, and a model that needed more
/// than the capacity would recompile some in every run. A shader takes from 64 KB on the CPU to 570 KB on lavapipe.
pub(crate) const MAX_SHADERS: usize = 1024;

/// A hash that stands for `value` within this process.
pub(crate) fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// Entries are dropped with the lock released, since dropping one may call a driver.
pub(crate) struct Cache<K, V> {
    capacity: usize,
    state: Mutex<State<K, V>>,
}

struct State<K, V> {
    /// Each value, with what `uses` was when the value was last used.
    entries: FxHashMap<K, (V, u64)>,
    uses: u64,
}

impl<K: Eq + Hash, V: Clone> Cache<K, V> {
    pub const fn new(capacity: usize) -> Self {
        let entries = FxHashMap::with_hasher(BuildHasherDefault::new());
        Self { capacity, state: Mutex::new(State { entries, uses: 0 }) }
    }

    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let State { entries, uses } = &mut *lock(&self.state);
        let (value, latest_use) = entries.get_mut(key)?;
        *uses += 1;
        *latest_use = *uses;
        Some(value.clone())
    }

    /// Stores `value`, unless another thread has stored one for `key` meanwhile. Returns the value that is in the
    /// cache.
    pub fn insert(&self, key: K, value: V) -> V {
        let mut state = lock(&self.state);
        if let Some((earlier, _)) = state.entries.get(&key) {
            return earlier.clone();
        }
        let evicted = if state.entries.len() >= self.capacity { state.evict() } else { None };
        state.uses += 1;
        let entry = (value.clone(), state.uses);
        state.entries.insert(key, entry);
        drop(state);
        drop(evicted);
        value
    }

    pub fn clear(&self) {
        let entries = std::mem::take(&mut lock(&self.state).entries);
        drop(entries);
    }
}

impl<K, V> State<K, V> {
    /// Finds the oldest entry by a scan. With no list to maintain, a hit is as cheap as in a plain map, and the scan
    /// costs far less than the compilation that causes it.
    fn evict(&mut self) -> Option<V> {
        let oldest = self.entries.values().map(|&(_, latest_use)| latest_use).min()?;
        self.entries.extract_if(|_, (_, latest_use)| *latest_use == oldest).next().map(|(_, (value, _))| value)
    }
}

#[cfg(test)]
mod tests {
    use super::Cache;

    #[test]
    fn a_full_cache_evicts_the_entry_that_was_used_longest_ago() {
        let cache = Cache::new(2);
        assert_eq!([cache.insert('a', 1), cache.insert('b', 2), cache.insert('b', 9)], [1, 2, 2]);
        assert_eq!(cache.get(&'a'), Some(1));
        cache.insert('c', 3);
        assert_eq!(['a', 'b', 'c'].map(|key| cache.get(&key)), [Some(1), None, Some(3)]);
        cache.clear();
        assert_eq!(cache.get(&'a'), None);
    }
}
