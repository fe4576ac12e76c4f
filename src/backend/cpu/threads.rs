//! Spreading independent tasks over rayon's threads.

mod crew;

use std::cell::Cell;
use std::error::Error as _;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use arrayvec::ArrayVec;

use crate::Result;
use crate::error::error;

/// Past this many threads, several start in one range of tasks.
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
    /// At least one thread.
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
    /// A thread starts on a range of consecutive tasks of its own, and then helps with the others'.
    /// The caller works too, and never waits for a thread that has not started.
    pub fn share(&self, count: usize, worker: impl Fn(&Tasks) + Sync) {
        self.share_dyn(count, &worker);
    }

    fn share_dyn(&self, count: usize, worker: &(dyn Fn(&Tasks) + Sync)) {
        let threads = if count > 1 { self.count().min(count) } else { 1 };
        let parts = threads.min(MAX_RANGES);
        let start = |part: usize| count / parts * part + (count % parts).min(part);
        let mut ranges = ArrayVec::<_, MAX_RANGES>::new();
        ranges.extend((0..parts).map(|part| Range { next: AtomicUsize::new(start(part)), end: start(part + 1) }));
        let work = |seat: usize| worker(&Tasks { ranges: &ranges, first: seat, emptied: Cell::new(0) });
        match self {
            _ if threads == 1 => work(0),
            Self::Pool(pool) => crew::run(Some(pool), threads - 1, &work),
            _ => crew::run(None, threads - 1, &work),
        }
    }
}

/// Rayon panics when it cannot start its global pool on first use, so start it here, where that is an error.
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

/// Consecutive task numbers, on cache lines of their own.
#[repr(align(128))]
struct Range {
    next: AtomicUsize,
    end: usize,
}

/// One thread's way to the task numbers that no thread has taken yet.
pub(crate) struct Tasks<'a> {
    ranges: &'a [Range],
    first: usize,
    emptied: Cell<usize>,
}

impl Iterator for &Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.emptied.get() < self.ranges.len() {
            let range = &self.ranges[(self.first + self.emptied.get()) % self.ranges.len()];
            let task = range.next.fetch_add(1, Ordering::Relaxed);
            if task < range.end {
                return Some(task);
            }
            self.emptied.set(self.emptied.get() + 1);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Barrier;

    use rayon::prelude::*;

    use super::*;

    fn assert_each_task_runs_once(threads: &Threads, count: usize) {
        let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
        threads.share(count, |tasks| {
            for task in tasks {
                runs[task].fetch_add(1, Ordering::Relaxed);
            }
        });
        assert!(runs.into_iter().all(|runs| runs.into_inner() == 1));
    }

    #[test]
    fn each_task_runs_once() {
        let pool = Threads::with_count(MAX_RANGES + 3).unwrap();
        for threads in [Threads::Caller, Threads::Current, pool] {
            for count in 0..200 {
                assert_each_task_runs_once(&threads, count);
            }
        }
    }

    #[test]
    fn every_thread_of_the_pool_joins_in_time_after_time() {
        let threads = Threads::with_count(3).unwrap();
        let all_here = Barrier::new(3);
        for _ in 0..300 {
            threads.share(3, |_| {
                all_here.wait();
            });
        }
    }

    #[test]
    fn no_more_threads_work_at_once_than_were_asked_for() {
        let threads = Threads::with_count(3).unwrap();
        let (working, most) = (AtomicUsize::new(0), AtomicUsize::new(0));
        for _ in 0..100 {
            threads.share(64, |_| {
                most.fetch_max(working.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
                std::thread::sleep(std::time::Duration::from_micros(200));
                working.fetch_sub(1, Ordering::SeqCst);
            });
        }
        assert!((2..=3).contains(&most.into_inner()));
    }

    #[test]
    fn a_steady_loop_leaves_the_pools_other_jobs_their_turn() {
        let pool = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap());
        let (threads, ran) = (Threads::Pool(pool.clone()), Arc::new(AtomicUsize::new(0)));
        // The loop takes one thread of the pool, and its helper the other.
        pool.install(|| {
            let both_here = Barrier::new(2);
            threads.share(2, |_| _ = both_here.wait());
            let job_ran = ran.clone();
            pool.spawn(move || job_ran.store(1, Ordering::SeqCst));
            while ran.load(Ordering::SeqCst) == 0 {
                assert_each_task_runs_once(&threads, 8);
            }
        });
    }

    #[test]
    fn a_steady_loop_does_not_keep_a_thread_from_ending_its_join() {
        let pool = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap());
        let threads = Threads::Pool(pool.clone());
        let (halves_apart, helper_hired, both_here) = (Barrier::new(3), Barrier::new(2), Barrier::new(2));
        std::thread::scope(|scope| {
            let first = || _ = halves_apart.wait();
            let second = || {
                halves_apart.wait();
                helper_hired.wait();
            };
            let pool = &pool;
            let app = scope.spawn(move || pool.join(first, second));
            halves_apart.wait();
            // Only the thread that waits for the second half is free to help.
            threads.share(2, |_| _ = both_here.wait());
            helper_hired.wait();
            while !app.is_finished() {
                threads.share(2, |_| _ = both_here.wait());
            }
        });
    }

    #[test]
    fn sharing_inside_a_parallel_iterator_or_another_share_ends() {
        (0..500).into_par_iter().for_each(|count| {
            Threads::Current.share(4, |tasks| {
                tasks.for_each(|_| assert_each_task_runs_once(&Threads::Current, count));
            });
        });
    }

    #[test]
    fn the_caller_does_everything_while_the_pool_is_busy() {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(2);
        let pool = Arc::new(builder.build().unwrap());
        let gate = Arc::new(Barrier::new(3));
        let held = gate.clone();
        pool.spawn_broadcast(move |_| {
            held.wait();
            held.wait();
        });
        gate.wait();
        assert_each_task_runs_once(&Threads::Pool(pool), 100);
        gate.wait();
    }

    /// It starts itself again, as a process in which no stack can be had. An emulator cannot.
    #[test]
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    fn work_stays_on_the_caller_if_the_global_pool_cannot_start() {
        let impossible = (1_u64 << 60).to_string();
        if std::env::var("RUST_MIN_STACK").is_ok_and(|size| size == impossible) {
            assert_eq!(Threads::Current.count(), 1);
            return assert_each_task_runs_once(&Threads::Current, 100);
        }
        let child = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["if_the_global_pool_cannot_start", "--test-threads=1"])
            .env("RUST_MIN_STACK", impossible)
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&child.stdout);
        assert!(report.contains("ok. 1 passed"), "{child:?}");
    }

    #[test]
    fn a_panic_on_another_thread_reaches_the_caller() {
        let threads = Threads::with_count(2).unwrap();
        let (caller, both_here) = (std::thread::current().id(), Barrier::new(2));
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            threads.share(2, |_| {
                both_here.wait();
                assert_eq!(std::thread::current().id(), caller);
            });
        }));
        assert!(outcome.is_err());
        assert_each_task_runs_once(&threads, 100);
    }
}
