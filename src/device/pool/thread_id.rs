//! Numbers for threads. Unlike a `std::thread::ThreadId`, such a number fits an atomic, and tells whether its thread
//! has ended.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::sync::lock;

static RUNNING: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// Keeps a new number in [`RUNNING`] until it is dropped.
struct Registration(u64);

impl Registration {
    fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        lock(&RUNNING).insert(id);
        Self(id)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&RUNNING).remove(&self.0);
    }
}

/// The calling thread's number. A thread that is destroying its thread-locals gets a new one, which counts as ended.
pub(super) fn current() -> u64 {
    thread_local!(static THREAD: Registration = Registration::new());
    THREAD.try_with(|thread| thread.0).unwrap_or_else(|_| Registration::new().0)
}

pub(super) fn is_running(id: u64) -> bool {
    lock(&RUNNING).contains(&id)
}
