//! Locking that never panics.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock of ours guards state that a panic elsewhere could leave half changed, so poison is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
