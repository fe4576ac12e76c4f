//! Models of the [worker protocol](super::protocol), which loom runs under each interleaving and each value that a
//! load may return, up to a bound on preemptions. `WGTENSOR_TEST_FULL=1` raises the bound.
//!
//! A lost wake-up or a lost worker shows as a deadlock, and a missing ordering as a data race on a [`Results`] cell.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::{Condvar, Mutex, mpsc};
use loom::thread;

use super::protocol::{Worker, Workers};
use super::runtime::{Atomic, Monitor, Panic, Runtime, impl_primitives};

impl_primitives!();

/// A runtime in which a time slice lasts for `POLLS` polls. With 1 the pool is idle, so that workers enlist again.
struct Loom<const POLLS: usize>;

impl<const POLLS: usize> Runtime for Loom<POLLS> {
    type Atomic = AtomicU64;
    type Monitor = (Mutex<Option<Panic>>, Condvar);
    type ThreadId = thread::ThreadId;

    fn thread_id() -> thread::ThreadId {
        thread::current().id()
    }

    /// One poll covers both outcomes of a spin, since loom tries it at each point of the other threads' progress.
    fn spin_until(condition: impl Fn() -> bool) -> bool {
        condition()
    }

    fn start_time_slice() -> impl FnMut() -> bool {
        let mut polls = 0..POLLS;
        move || polls.next().is_some()
    }

    fn pool_is_idle() -> bool {
        POLLS == 1
    }

    /// Loom allows few threads, so the worker continues on this one, as it usually does in rayon.
    fn respawn(worker: Worker<Self>) {
        worker.run();
    }
}

fn check(preemptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions + usize::from(crate::tests::is_full_run()));
    builder.check(model);
}

/// Loom reports a deadlock unless every thread ends, so each model also checks that idle workers shut down.
fn spawn<const POLLS: usize>(worker: Worker<Loom<POLLS>>) {
    thread::spawn(|| worker.run());
}

/// The memory that a job borrows: for each slot, the number of times that it ran.
struct Results([UnsafeCell<usize>; 3]);

// SAFETY: loom runs one thread at a time, and panics before an access to a cell that would be a data race.
unsafe impl Sync for Results {}

impl Results {
    fn add(&self, slot: usize, amount: usize) -> usize {
        // SAFETY: `with_mut` has checked that no other thread's access is concurrent with this one.
        self.0[slot].with_mut(|runs| unsafe {
            *runs += amount;
            *runs
        })
    }
}

/// Runs a job with `count` open slots, in which no thread returns until `quorum` threads have joined.
fn run_job<R: Runtime>(workers: &mut Workers<R>, count: usize, quorum: usize, spawn: impl Fn(Worker<R>)) {
    let results = Results(Default::default());
    let (joined, changed) = (Mutex::new(0), Condvar::new());
    let job = |slot: usize| {
        // This access precedes the mutex, and the next follows it, so only the protocol orders them with the caller's.
        results.add(slot, 0);
        if quorum > 1 {
            let mut joined = joined.lock().unwrap();
            *joined += 1;
            changed.notify_all();
            while *joined < quorum {
                joined = changed.wait(joined).unwrap();
            }
        }
        results.add(slot, 1);
    };
    workers.run(count, &job, spawn);
    let runs = [0, 1, 2].map(|slot| results.add(slot, 0));
    assert!(runs[0] == 1 && runs.iter().sum::<usize>() >= quorum, "{runs:?}");
    assert!((1..3).all(|slot| runs[slot] <= usize::from(slot <= count)), "{runs:?}");
}

/// Runs jobs one after another, each given as its number of slots and its quorum, and then drops the handle.
fn run_jobs<const POLLS: usize>(jobs: &[(usize, usize)]) {
    let mut workers = Workers::<Loom<POLLS>>::new();
    for &(count, quorum) in jobs {
        run_job(&mut workers, count, quorum, spawn);
    }
}

#[test]
fn a_worker_uses_a_job_only_between_its_publication_and_the_callers_return() {
    check(4, || run_jobs::<1>(&[(1, 1), (1, 1)]));
    check(4, || run_jobs::<2>(&[(1, 1), (1, 1)]));
}

#[test]
fn two_workers_take_different_slots_and_the_last_to_leave_wakes_the_caller() {
    check(3, || run_jobs::<1>(&[(2, 1)]));
    check(2, || run_jobs::<1>(&[(2, 3)]));
}

#[test]
fn a_worker_that_retires_as_a_job_is_published_is_not_lost() {
    check(4, || run_jobs::<1>(&[(1, 1), (1, 2)]));
    check(3, || run_jobs::<2>(&[(1, 2), (1, 2)]));
}

#[test]
fn a_job_gets_all_its_workers_after_a_smaller_job() {
    check(2, || run_jobs::<2>(&[(1, 1), (2, 3)]));
}

#[test]
fn two_callers_share_the_one_thread_of_a_pool() {
    check(2, || {
        let (queue, tasks) = mpsc::channel::<Worker<Loom<1>>>();
        for queue in [queue.clone(), queue] {
            thread::spawn(move || run_job(&mut Workers::new(), 1, 2, |worker| queue.send(worker).unwrap()));
        }
        (0..2).for_each(|_| tasks.recv().unwrap().run());
    });
}

#[test]
fn a_caller_that_picks_up_its_own_worker_gets_another_for_its_next_job() {
    check(3, || {
        let mut workers = Workers::<Loom<1>>::new();
        run_job(&mut workers, 1, 1, Worker::run);
        run_job(&mut workers, 1, 2, spawn);
    });
}

#[test]
fn a_panic_of_either_thread_reaches_the_caller_after_the_worker_has_left() {
    fn panic_in<const SLOT: usize>() {
        let results = Results(Default::default());
        let job = |slot: usize| {
            if results.add(slot, 1) == 1 && slot == SLOT {
                resume_unwind(Box::new(()));
            }
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| Workers::<Loom<1>>::new().run(1, &job, spawn)));
        assert_eq!(outcome.is_err(), [0, 1].map(|slot| results.add(slot, 0))[SLOT] == 1);
    }
    check(4, panic_in::<0>);
    check(4, panic_in::<1>);
}
