//! The cache of bind groups, by pipeline and buffers.

use std::ops::Range;
use std::sync::{Arc, Weak};

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::binder::MAX_BINDINGS;

/// A full cache evicts one in this many of its groups. It does not pick the least recently used, because in a loop over
/// more groups than fit, those are the next to be needed.
const EVICTED_ONE_IN: usize = 8;

#[derive(PartialEq, Eq, Hash)]
pub(super) struct GroupKey {
    pub pipeline: u64,
    pub ranges: ArrayVec<BoundRange, MAX_BINDINGS>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct BoundRange {
    pub storage: u64,
    pub bytes: Range<u64>,
}

pub(super) struct GroupCache<G> {
    capacity: usize,
    groups: FxHashMap<Arc<GroupKey>, G>,
    /// The keys that name each buffer, so that freeing one does not search the whole cache. Some have been evicted.
    users: FxHashMap<u64, Vec<Weak<GroupKey>>>,
    evictions: usize,
}

impl<G> GroupCache<G> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, groups: FxHashMap::default(), users: FxHashMap::default(), evictions: 0 }
    }

    pub fn get(&self, key: &GroupKey) -> Option<&G> {
        self.groups.get(key)
    }

    pub fn insert(&mut self, key: GroupKey, group: G) {
        if self.groups.len() >= self.capacity {
            // Each eviction starts at another entry, so that no unused group stays for good.
            self.evictions += 1;
            let mut position = self.evictions;
            self.groups.retain(|_, _| {
                position += 1;
                !position.is_multiple_of(EVICTED_ONE_IN)
            });
        }
        let key = Arc::new(key);
        for range in &key.ranges {
            let users = self.users.entry(range.storage).or_default();
            // Evicted keys are dropped before the list would grow.
            if users.len() == users.capacity() {
                users.retain(|user| user.strong_count() > 0);
            }
            users.push(Arc::downgrade(&key));
        }
        self.groups.insert(key, group);
    }

    pub fn evict_users_of(&mut self, storage: u64) {
        for key in self.users.remove(&storage).iter().flatten().filter_map(Weak::upgrade) {
            self.groups.remove(&*key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(storages: [u64; 2]) -> GroupKey {
        GroupKey {
            pipeline: 0,
            ranges: storages.map(|storage| BoundRange { storage, bytes: 0..16 }).into_iter().collect(),
        }
    }

    #[test]
    fn a_loop_over_a_few_more_groups_than_fit_still_finds_most_of_them() {
        let (mut cache, mut found) = (GroupCache::new(1000), 0);
        for storage in (0..10).flat_map(|_| 1..=1100) {
            match cache.get(&key([0, storage])) {
                Some(&group) => found += usize::from(group == storage),
                None => cache.insert(key([0, storage]), storage),
            }
            assert!(cache.groups.len() <= 1000);
        }
        assert!(found > 5000, "{found}");
    }

    #[test]
    fn freeing_a_buffer_evicts_its_groups_and_leaves_no_growing_trace() {
        let mut cache = GroupCache::new(1000);
        cache.insert(key([0, 1]), ());
        for storage in 2..500 {
            cache.insert(key([0, storage]), ());
            cache.evict_users_of(storage);
        }
        assert!(cache.get(&key([0, 1])).is_some());
        assert_eq!((cache.groups.len(), cache.users.len()), (1, 2));
        assert!(cache.users[&0].len() <= 4);
    }
}
