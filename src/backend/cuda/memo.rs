//! A bounded cache of values that are slow to make. Each is made once, however many threads want it at the same time.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use crate::Result;
use crate::cache::{Cache, MAX_SHADERS};
use crate::sync::lock;

pub(super) struct Memo<K, V>(Cache<K, Arc<Mutex<Option<V>>>>);

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    /// A memo has the capacity of the shader cache. Those that hold GPUs or libraries never come near that.
    pub const fn new() -> Self {
        Self(Cache::new(MAX_SHADERS))
    }

    /// Returns the key's value, or makes it. Only callers with the same key wait for `make`, and a failure is not
    /// cached.
    pub fn get_or_make<Q>(&self, key: &Q, make: impl FnOnce() -> Result<V>) -> Result<V>
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ToOwned<Owned = K> + ?Sized,
    {
        let slot = self.0.get(key).unwrap_or_else(|| self.0.insert(key.to_owned(), Arc::default()));
        let mut slot = lock(&slot);
        match &*slot {
            Some(value) => Ok(value.clone()),
            None => Ok(slot.insert(make()?).clone()),
        }
    }

    pub fn clear(&self) {
        self.0.clear();
    }
}
