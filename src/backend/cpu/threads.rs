//! Runs the independent tasks of one op on several threads of a rayon pool.
//!
//! [`Threads::share`] numbers the tasks and cuts them into one range for each thread. A thread works through its own
//! range first, so that it streams through memory, and then steals from the others. [`protocol`] gets the job to the
//! other threads without the cost of a rayon scope.

#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
mod models;
mod protocol;
mod runtime;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::error::Error as _;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use arrayvec::ArrayVec;

use crate::Result;
use crate::error::error;
use protocol::{SharedJob, Workers};
use runtime::Rayon;

/// The most ranges that tasks are cut into, so that the ranges fit on the stack. Further threads share a range.
const MAX_RANGES: usize = 64;

/// The threads that a CPU device computes on.
#[derive(Clone)]
pub(crate) enum Threads {
    /// The rayon pool that the caller is in, or else the global one.
    Current,
    /// Only the calling thread.
    Caller,
    Pool(Arc<rayon::ThreadPool>),
}

impl Threads {
    /// Starts a pool of `count` threads, or uses only the calling thread if `count` is 0 or 1.
    pub fn with_count(count: usize) -> Result<Self> {
        if count <= 1 {
            return Ok(Self::Caller);
        }
        let builder =
            rayon::ThreadPoolBuilder::new().num_threads(count).thread_name(|index| format!("wgtensor-{index}"));
        let pool = builder.build().map_err(|cause| {
            error!(DeviceUnavailable, "cpu: cannot start {count} threads: {cause}; ask for fewer").caused_by(cause)
        })?;
        Ok(Self::Pool(Arc::new(pool)))
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Current if has_current_pool() => rayon::current_num_threads(),
            Self::Current | Self::Caller => 1,
            Self::Pool(pool) => pool.current_num_threads(),
        }
    }

    /// Runs `worker` on as many threads as `count` tasks can use. Each takes task numbers until none is left.
    ///
    /// The caller runs `worker` too, and never waits for a thread that has not started. So `worker` may be called only
    /// once, and one call must not wait for another.
    pub fn share(&self, count: usize, worker: impl Fn(&Tasks) + Sync) {
        self.share_dyn(count, &worker);
    }

    /// The body of [`Self::share`], which is not generic so that it is compiled once.
    fn share_dyn(&self, count: usize, worker: &(dyn Fn(&Tasks) + Sync)) {
        let threads = if count > 1 { self.count().min(count) } else { 1 };
        let range_count = threads.min(MAX_RANGES);
        let start = |range: usize| count / range_count * range + (count % range_count).min(range);
        let mut ranges = ArrayVec::<_, MAX_RANGES>::new();
        ranges.extend((0..range_count).map(|at| TaskRange { next: AtomicUsize::new(start(at)), end: start(at + 1) }));
        let job = |slot: usize| worker(&Tasks { ranges: &ranges, first: slot, emptied: Cell::new(0) });
        match self {
            _ if threads == 1 => job(0),
            Self::Pool(pool) => run_on_workers(Some(pool), threads - 1, &job),
            _ => run_on_workers(None, threads - 1, &job),
        }
    }
}

/// Runs `job` on this thread and on up to `count` workers in `pool`, or in the current pool if that is `None`.
fn run_on_workers(pool: Option<&rayon::ThreadPool>, count: usize, job: SharedJob) {
    thread_local! {
        /// The workers of this thread's last job, with their pool's address. They are taken out while a job runs, so
        /// that a nested job gets workers of its own.
        static LAST_WORKERS: Cell<Option<(usize, Workers<Rayon>)>> = const { Cell::new(None) };
    }
    let address = pool.map_or(0, |pool| std::ptr::from_ref(pool).addr());
    let last = LAST_WORKERS.try_with(Cell::take).ok().flatten().filter(|last| last.0 == address);
    let mut workers = last.map_or_else(Workers::new, |last| last.1);
    workers.run(count, job, |worker| match pool {
        Some(pool) => pool.spawn(|| worker.run()),
        None => rayon::spawn(|| worker.run()),
    });
    // This fails only on a thread that is exiting, which has no next job to keep the workers for.
    let _ = LAST_WORKERS.try_with(|last| last.set(Some((address, workers))));
}

/// Whether this thread is in a rayon pool, or the global pool runs. Rayon panics if it cannot start the global pool on
/// first use, so the pool is started here, where a failure can be handled.
fn has_current_pool() -> bool {
    static GLOBAL_POOL_RUNS: LazyLock<bool> = LazyLock::new(|| {
        // Only a failure to start threads has a source; the other error says that the pool exists.
        let failure = rayon::ThreadPoolBuilder::new().build_global().err();
        let failure = failure.filter(|failure| failure.source().is_some());
        if let Some(failure) = &failure {
            log::warn!("cpu: cannot start threads, so work stays on the calling one: {failure}");
        }
        failure.is_none()
    });
    rayon::current_thread_index().is_some() || *GLOBAL_POOL_RUNS
}

/// Consecutive task numbers. The alignment keeps the counters of two threads off one pair of cache lines.
#[repr(align(128))]
struct TaskRange {
    next: AtomicUsize,
    end: usize,
}

/// One thread's iterator over the task numbers that no thread has taken yet.
pub(crate) struct Tasks<'a> {
    ranges: &'a [TaskRange],
    /// The range that this thread starts in.
    first: usize,
    /// How many ranges, from `first` on, this thread has found empty.
    emptied: Cell<usize>,
}

impl Iterator for &Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.emptied.get() < self.ranges.len() {
            let range = &self.ranges[(self.first + self.emptied.get()) % self.ranges.len()];
            // Relaxed is enough: the counter only hands out distinct numbers, and the protocol orders the tasks' data.
            let task = range.next.fetch_add(1, Ordering::Relaxed);
            if task < range.end {
                return Some(task);
            }
            self.emptied.set(self.emptied.get() + 1);
        }
        None
    }
}
