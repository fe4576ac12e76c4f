//! Locking that never panics, and threads for slow calls into a driver.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

/// Each thread that compiles holds a compiler's working set, and perhaps a result in the GPU's memory.
const MAX_THREADS: usize = 16;

/// Locks a mutex and ignores poisoning, since none of our locks guards state that a panic could leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `work` for each job in turn, on several threads. A driver compiles on the thread that calls it.
pub(crate) fn in_parallel<J: Sync, T: Send>(jobs: &[J], work: impl Fn(&J) -> T + Sync) -> Vec<T> {
    let (next, done) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let worker = || {
        let positions = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for position in positions.take_while(|&position| position < jobs.len()) {
            let result = work(&jobs[position]);
            lock(&done).push((position, result));
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(jobs.len());
    thread::scope(|scope| {
        // If a thread does not start, the others do its share.
        (1..threads).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, worker)));
        worker();
    });
    let mut done = std::mem::take(&mut *lock(&done));
    done.sort_by_key(|&(position, _)| position);
    done.into_iter().map(|(_, result)| result).collect()
}
