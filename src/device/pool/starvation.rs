//! Finds out whether a rayon pool has stopped working because its jobs wait for a copy.
//!
//! Rayon runs any job on any of its threads. So when a lease's holder waits in `join`, `install` or a parallel
//! iterator, a job that it waits for may be the very one that waits for its lease.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A job for each thread of the current rayon pool. A thread runs it only when its own queue is empty, so a thread that
/// stays inside one long job does not. One that is idle, waits in rayon, or runs many short jobs does.
pub(super) struct Probe {
    answers: Arc<[AtomicBool]>,
}

impl Probe {
    /// Sends the jobs, if the calling thread is a rayon worker.
    pub fn send() -> Option<Self> {
        rayon::current_thread_index()?;
        let answers: Arc<[AtomicBool]> = (0..rayon::current_num_threads()).map(|_| AtomicBool::new(false)).collect();
        let shared = Arc::clone(&answers);
        rayon::spawn_broadcast(move |worker| shared[worker.index()].store(true, Ordering::Relaxed));
        Some(Self { answers })
    }

    /// Whether every worker has run its job, but for those that cannot because they wait for a copy.
    pub fn is_answered(&self, is_waiting: impl Fn(usize) -> bool) -> bool {
        self.answers.iter().enumerate().all(|(worker, answer)| answer.load(Ordering::Relaxed) || is_waiting(worker))
    }
}
