//! Rayon jobs that stay a moment after one piece of work, in case their thread has another.
//!
//! A rayon scope wakes a worker, allocates, and then sleeps until that worker has run, even if the work is
//! long done. A model is hundreds of short ops in a row, so here a helper spins briefly between them,
//! and the caller waits only for the helpers that took a seat.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use rayon::{ThreadPool, Yield};

use crate::sync::lock;

/// How long a thread spins before it sleeps: several times the cost of waking it.
const SPIN: Duration = Duration::from_micros(250);
/// How long it spins before it starts to offer its core to any thread that waits for one.
const SPIN_ALONE: Duration = Duration::from_micros(4);
/// How often a helper gives its thread back to rayon, so that the pool's other jobs get their turn.
const STAY: Duration = Duration::from_millis(5);

/// One free seat in [`Crew::seats`]. Rayon has fewer threads than this.
const FREE_SEAT: u64 = 1 << 32;
/// Set in [`Crew::seats`] while the owner waits to be woken.
const OWNER_SLEEPS: u64 = 1 << 31;

type Work<'a> = &'a (dyn Fn(usize) + Sync);

/// The helpers of one calling thread in one pool.
struct Crew {
    owner: ThreadId,
    /// The pool's address, or 0 for the owner's current one.
    pool: usize,
    /// Helpers that are queued or running.
    hired: AtomicUsize,
    /// The free seats in the high half, and the helpers at work in the low half.
    seats: AtomicU64,
    /// A [`Work`], which lives for as long as a seat is free or taken.
    work: AtomicPtr<()>,
    /// A helper's panic. The owner also sleeps on this lock.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    all_left: Condvar,
}

thread_local! {
    /// Empty while in use, so that nested work gets a crew of its own.
    static IDLE_CREW: Cell<Option<Arc<Crew>>> = const { Cell::new(None) };
    /// Whether this thread is a helper that is running one of the pool's other jobs.
    static IS_YIELDING: Cell<bool> = const { Cell::new(false) };
}

/// Calls `work(0)`, and meanwhile `work(seat)` on up to `helpers` threads, until any of the calls returns.
pub(super) fn run(pool: Option<&ThreadPool>, helpers: usize, work: Work) {
    let address = pool.map_or(0, |pool| std::ptr::from_ref(pool).addr());
    let idle = IDLE_CREW.try_with(Cell::take).ok().flatten();
    let crew = idle.filter(|crew| crew.pool == address).unwrap_or_else(|| Arc::new(Crew::new(address)));

    crew.work.store((&raw const work).cast_mut().cast(), SeqCst);
    let shift = Shift(&crew);
    crew.seats.store(helpers as u64 * FREE_SEAT, SeqCst);
    for _ in crew.hired.load(SeqCst)..helpers {
        crew.hired.fetch_add(1, SeqCst);
        let crew = crew.clone();
        match pool {
            Some(pool) => pool.spawn(move || crew.serve(helpers)),
            None => rayon::spawn(move || crew.serve(helpers)),
        }
    }
    work(0);
    drop(shift);

    if let Some(panic) = lock(&crew.panic).take() {
        resume_unwind(panic);
    }
    // A thread that is exiting has nowhere to keep its crew.
    let _ = IDLE_CREW.try_with(|idle| idle.set(Some(crew)));
}

/// Keeps the owner from leaving, even by a panic, while a helper borrows its work.
struct Shift<'a>(&'a Crew);

impl Drop for Shift<'_> {
    fn drop(&mut self) {
        let crew = self.0;
        crew.seats.fetch_and(FREE_SEAT - 1, SeqCst);
        if !spin_until(|| crew.seats.load(SeqCst) == 0) {
            crew.seats.fetch_or(OWNER_SLEEPS, SeqCst);
            drop(crew.all_left.wait_while(lock(&crew.panic), |_| crew.seats.load(SeqCst) != OWNER_SLEEPS));
        }
    }
}

impl Crew {
    fn new(pool: usize) -> Self {
        Self {
            owner: thread::current().id(),
            pool,
            hired: AtomicUsize::new(0),
            seats: AtomicU64::new(0),
            work: AtomicPtr::default(),
            panic: Mutex::new(None),
            all_left: Condvar::new(),
        }
    }

    /// One stay of a helper, which was hired as one of `wanted`.
    fn serve(self: Arc<Self>, wanted: usize) {
        // An owner that is a pool thread may come upon its own job, and must not wait for itself.
        if thread::current().id() == self.owner {
            self.hired.fetch_sub(1, SeqCst);
            return;
        }
        let has_seat = || self.seats.load(SeqCst) >= FREE_SEAT;
        let (arrived, mut is_busy) = (Instant::now(), true);
        while is_busy && arrived.elapsed() < STAY {
            is_busy = spin_until(has_seat);
            self.help();
        }
        self.hired.fetch_sub(1, SeqCst);
        // The owner may have counted on this helper just before it resigned, or have hired another just after.
        let sign_on = |hired: usize| (hired < wanted).then_some(hired + 1);
        let is_needed = is_busy && pool_is_idle() || has_seat();
        if is_needed && self.hired.fetch_update(SeqCst, SeqCst, sign_on).is_ok() {
            // A new job, since this thread may have taken this one while it waited in a `join` that is done by now.
            rayon::spawn(move || self.serve(wanted));
        }
    }

    /// Works, if a seat is free.
    fn help(&self) {
        let sit = |seats: u64| seats.checked_sub(FREE_SEAT).map(|seats| seats + 1);
        let Ok(seats) = self.seats.fetch_update(SeqCst, SeqCst, sit) else {
            return;
        };
        // SAFETY: the owner stored the work before it freed a seat, and its `Shift` waits until this one is left.
        let work = unsafe { *self.work.load(SeqCst).cast::<Work>() };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work((seats / FREE_SEAT) as usize))) {
            *lock(&self.panic) = Some(panic);
        }
        // No task is left, so the free seats go too.
        let leave = |seats: u64| Some(seats % FREE_SEAT - 1);
        if self.seats.fetch_update(SeqCst, SeqCst, leave) == Ok(OWNER_SLEEPS + 1) {
            // With the lock taken once, the owner has either seen the count or is asleep.
            drop(lock(&self.panic));
            self.all_left.notify_one();
        }
    }
}

/// Whether the pool has no other job for this thread. If it has one, that is run now.
fn pool_is_idle() -> bool {
    // That job may be another helper, and those must not pile up on the stack.
    if IS_YIELDING.replace(true) {
        return false;
    }
    let outcome = rayon::yield_now();
    IS_YIELDING.set(false);
    outcome == Some(Yield::Idle)
}

/// Whether the condition came true within [`SPIN`].
fn spin_until(condition: impl Fn() -> bool) -> bool {
    let mut started = None;
    loop {
        for _ in 0..64 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        match started.get_or_insert_with(Instant::now).elapsed() {
            spun if spun > SPIN => return condition(),
            spun if spun > SPIN_ALONE => thread::yield_now(),
            _ => {}
        }
    }
}
