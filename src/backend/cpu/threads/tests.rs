//! Tests of [`Threads`] on real rayon pools. The protocol's interleavings are covered in `models.rs`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::runtime::TIME_SLICE;
use super::*;

/// Waits for `condition`, and returns whether it came true. The deadline only turns a hang into a failure.
fn eventually(condition: impl Fn() -> bool) -> bool {
    let started = Instant::now();
    while !condition() && started.elapsed() < Duration::from_secs(60) {
        thread::yield_now();
    }
    condition()
}

/// Shares a job that every thread of the pool must join, and in which each worker then calls `on_worker`.
fn share_with_all(threads: &Threads, on_worker: impl Fn() + Sync) {
    let (caller, joined) = (thread::current().id(), AtomicUsize::new(0));
    threads.share(threads.count(), |_| {
        joined.fetch_add(1, SeqCst);
        assert!(eventually(|| joined.load(SeqCst) == threads.count()), "a worker never joined");
        if thread::current().id() != caller {
            on_worker();
        }
    });
}

fn pool_of_two() -> (Arc<rayon::ThreadPool>, Threads) {
    let pool = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap());
    (pool.clone(), Threads::Pool(pool))
}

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
fn every_thread_of_the_pool_joins_job_after_job() {
    let threads = Threads::with_count(3).unwrap();
    (0..300).for_each(|_| share_with_all(&threads, || ()));
}

#[test]
fn no_more_threads_work_at_once_than_were_asked_for() {
    let threads = Threads::with_count(3).unwrap();
    let (working, most) = (AtomicUsize::new(0), AtomicUsize::new(0));
    for _ in 0..100 {
        threads.share(64, |_| {
            most.fetch_max(working.fetch_add(1, SeqCst) + 1, SeqCst);
            thread::sleep(Duration::from_micros(200));
            working.fetch_sub(1, SeqCst);
        });
    }
    assert!((2..=3).contains(&most.into_inner()));
}

#[test]
fn a_worker_runs_the_pools_other_tasks_when_its_time_slice_ends() {
    let ((pool, threads), ran) = (pool_of_two(), Arc::new(AtomicBool::new(false)));
    // The caller takes one thread of the pool, so only the worker's thread can run the other task.
    pool.install(|| {
        share_with_all(&threads, || {
            let ran = ran.clone();
            rayon::spawn(move || ran.store(true, SeqCst));
            thread::sleep(TIME_SLICE);
        });
        share_with_all(&threads, || assert!(ran.load(SeqCst), "the worker joined another job first"));
    });
}

#[test]
fn a_worker_lets_its_thread_return_from_a_join_when_its_time_slice_ends() {
    thread_local!(static IS_IN_JOIN: Cell<bool> = const { Cell::new(false) });
    let (pool, threads) = pool_of_two();
    let (is_stolen, jobs_in_join) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        // One thread of the pool waits in a join for the other, so only the first is free to pick up the worker.
        scope.spawn(|| {
            pool.install(|| {
                IS_IN_JOIN.set(true);
                let second_half = || {
                    is_stolen.store(true, SeqCst);
                    assert!(eventually(|| jobs_in_join.load(SeqCst) > 0));
                };
                rayon::join(|| assert!(eventually(|| is_stolen.load(SeqCst))), second_half);
                IS_IN_JOIN.set(false);
            });
        });
        assert!(eventually(|| is_stolen.load(SeqCst)));
        for _ in 0..6 {
            share_with_all(&threads, || {
                if IS_IN_JOIN.get() && jobs_in_join.fetch_add(1, SeqCst) == 0 {
                    // The other thread can run this task only after it has finished its half of the join.
                    let (done, wait) = std::sync::mpsc::channel();
                    rayon::spawn(move || done.send(()).unwrap());
                    wait.recv().unwrap();
                }
                thread::sleep(TIME_SLICE);
            });
        }
    });
    // Each job uses up a time slice. A second one may run while the first worker yields to the pool.
    assert!((1..=2).contains(&jobs_in_join.into_inner()));
}

#[test]
fn each_task_runs_once_inside_a_parallel_iterator_and_another_job() {
    (0..500).into_par_iter().for_each(|count| {
        Threads::Current.share(4, |tasks| {
            tasks.for_each(|_| assert_each_task_runs_once(&Threads::Current, count));
        });
    });
}

#[test]
fn the_caller_does_everything_while_the_pool_is_busy() {
    let ((pool, threads), busy) = (pool_of_two(), Arc::new(AtomicUsize::new(0)));
    let count = busy.clone();
    pool.spawn_broadcast(move |_| {
        count.fetch_add(1, SeqCst);
        eventually(|| count.load(SeqCst) == 0);
        count.store(0, SeqCst);
    });
    assert!(eventually(|| busy.load(SeqCst) == 2));
    assert_each_task_runs_once(&threads, 100);
    assert_eq!(busy.swap(0, SeqCst), 2, "the caller waited for the pool");
}

/// The test runs itself in a child process whose threads ask for an impossibly large stack. That rules out emulators.
#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn work_stays_on_the_caller_if_the_global_pool_cannot_start() {
    let impossible = (1_u64 << 60).to_string();
    if std::env::var("RUST_MIN_STACK").is_ok_and(|size| size == impossible) {
        assert_eq!(Threads::Current.count(), 1);
        return assert_each_task_runs_once(&Threads::Current, 100);
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    crate::tests::rerun(child.arg("--test-threads=1").env("RUST_MIN_STACK", impossible)).unwrap();
}

#[test]
fn a_panic_on_another_thread_reaches_the_caller() {
    let threads = Threads::with_count(2).unwrap();
    let outcome = catch_unwind(AssertUnwindSafe(|| share_with_all(&threads, || panic!("on a worker"))));
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"on a worker"));
    assert_each_task_runs_once(&threads, 100);
}
