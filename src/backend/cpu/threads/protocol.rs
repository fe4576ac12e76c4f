//! The protocol by which a calling thread lends a borrowed job to workers on other threads.
//!
//! A rayon scope allocates, wakes a thread, and then sleeps until that thread has run, even if the work is long done.
//! A model is hundreds of short ops in a row, so here a worker spins briefly between jobs, and the caller waits only
//! for the workers that joined its job. Each caller has [`Workers`] of its own, so callers share only the pool.
//!
//! 1. The caller stores the job's address, and publishes the job by opening one *slot* for each worker that it wants.
//!    If fewer workers than that are *enlisted* (queued in the pool, or running), it spawns the rest.
//! 2. A worker joins by taking an open slot, which makes it *active*. It runs the job and leaves. A job returns only
//!    when it has no task left to start, so a worker that leaves also closes the remaining slots.
//! 3. The caller runs the job too, closes the slots, and waits until no worker is active: first by spinning, and then
//!    parked on a condition variable, where the last worker to leave wakes it.
//! 4. A worker retires when no job comes while it spins, or when its time slice ends. It enlists again, as a new task
//!    of the pool, if it is still needed. So nothing has to be shut down: the workers of an idle caller all retire.
//!
//! # Memory orderings
//!
//! | Operations | Need | Because |
//! |---|---|---|
//! | opening slots, taking one | release, acquire | the worker reads the job's address and all that the job borrows |
//! | leaving, the caller's wait | release, acquire | the caller reads the job's results, and frees what it borrowed |
//! | the job's address | relaxed | the first pair orders it before its readers, and the second after them |
//! | closing slots, the parked flag | relaxed | they modify the word that workers modify, which has a single order |
//! | opening slots then counting workers; retiring then looking for slots | sequential consistency | see below |
//!
//! In the last row, each side writes one word and then reads the other. With release and acquire alone both could
//! read the old value, and the caller would count on a worker that had gone. Every access to those two words is
//! `SeqCst`, which keeps that argument simple and is no dearer on x86-64 for a load or a read-modify-write.
//!
//! `models.rs` checks this code with loom, which is why it is generic over a [`Runtime`].

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::runtime::{Atomic, Monitor, Runtime};

/// One open slot in [`Shared::state`]. A rayon pool has at most 2¹⁶ threads, so neither count overflows its field.
const OPEN_SLOT: u64 = 1 << 32;
/// Set in [`Shared::state`] once the caller has stopped spinning and needs to be woken.
const CALLER_PARKED: u64 = 1 << 31;

/// A function that several threads call at once, each with its own slot number. The caller's is 0.
pub(super) type SharedJob<'a> = &'a (dyn Fn(usize) + Sync);

/// A calling thread's handle to its workers. It is not `Clone`, so only one job is published at a time.
pub(super) struct Workers<R: Runtime>(Arc<Shared<R>>);

/// The state that a caller shares with its workers.
struct Shared<R: Runtime> {
    caller: R::ThreadId,
    /// The number of workers that are queued in the pool or running.
    enlisted: R::Atomic,
    /// The number of open slots in the high half; [`CALLER_PARKED`] and the number of active workers in the low half.
    state: R::Atomic,
    /// The address of a [`SharedJob`], which is valid for as long as a slot is open or a worker is active.
    job: R::Atomic,
    /// Where the caller parks. Its mutex also holds the payload of a worker's panic.
    monitor: R::Monitor,
}

impl<R: Runtime> Workers<R> {
    pub fn new() -> Self {
        let [enlisted, state, job] = std::array::from_fn(|_| R::Atomic::default());
        Self(Arc::new(Shared { caller: R::thread_id(), enlisted, state, job, monitor: R::Monitor::default() }))
    }

    /// Calls `job(0)`, and meanwhile `job(slot)` on up to `count` workers. None joins after any call has returned.
    ///
    /// `spawn` queues a new worker in the pool. If a worker's call panics, the panic is resumed here.
    pub fn run(&mut self, count: usize, job: SharedJob, spawn: impl Fn(Worker<R>)) {
        let (shared, count) = (&self.0, count as u64);
        shared.job.store((&raw const job).expose_provenance() as u64, Relaxed);
        let guard = JobGuard(shared);
        shared.state.store(count * OPEN_SLOT, SeqCst);
        for _ in shared.enlisted.load(SeqCst)..count {
            shared.enlisted.fetch_add(1, SeqCst);
            spawn(Worker { shared: shared.clone(), wanted: count });
        }
        job(0);
        drop(guard);

        let panic = shared.monitor.lock().take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

/// Keeps the caller from returning, even by a panic, while a worker borrows its job.
struct JobGuard<'a, R: Runtime>(&'a Shared<R>);

impl<R: Runtime> Drop for JobGuard<'_, R> {
    fn drop(&mut self) {
        let Shared { state, monitor, .. } = self.0;
        // Close the slots, after which the number of active workers can only fall.
        state.fetch_and(OPEN_SLOT - 1, SeqCst);
        if !R::spin_until(|| state.load(SeqCst) == 0) {
            state.fetch_add(CALLER_PARKED, SeqCst);
            monitor.wait_until(|| state.load(SeqCst) == CALLER_PARKED);
        }
    }
}

/// An enlisted worker, which the pool runs as one of its tasks.
pub(super) struct Worker<R: Runtime> {
    shared: Arc<Shared<R>>,
    /// The number of workers that the job which enlisted this one asked for.
    wanted: u64,
}

impl<R: Runtime> Worker<R> {
    /// Joins the caller's jobs until none comes or the time slice ends.
    pub fn run(mut self) {
        let Shared { caller, enlisted, state, .. } = &*self.shared;
        // A caller that is a thread of the pool may pick up its own worker, and must not spin waiting for itself.
        if R::thread_id() == *caller {
            enlisted.fetch_sub(1, SeqCst);
            return;
        }
        let (mut has_time, mut found_job) = (R::start_time_slice(), true);
        while found_job && has_time() {
            found_job = R::spin_until(|| state.load(SeqCst) >= OPEN_SLOT);
            self.try_join();
        }
        enlisted.fetch_sub(1, SeqCst);

        let can_continue = found_job && R::pool_is_idle();
        // The caller may have counted on this worker just before it retired, for a job that wants more workers.
        let seen = state.load(SeqCst);
        let is_awaited = seen >= OPEN_SLOT;
        if is_awaited {
            self.wanted = self.wanted.max(seen / OPEN_SLOT + seen % OPEN_SLOT);
        }
        // Or the caller may have spawned a replacement just after, in which case this worker is one too many.
        let enlist = |count: u64| (count < self.wanted).then_some(count + 1);
        if (can_continue || is_awaited) && enlisted.fetch_update(SeqCst, enlist).is_ok() {
            // Continue as a new task. This thread may have picked the worker up while it waited in a `rayon::join`,
            // which cannot return until the present task does.
            R::respawn(self);
        }
    }

    /// Runs the published job, if it has an open slot.
    fn try_join(&self) {
        let Shared { state, job, monitor, .. } = &*self.shared;
        let take_slot = |state: u64| state.checked_sub(OPEN_SLOT).map(|state| state + 1);
        let Ok(before) = state.fetch_update(SeqCst, take_slot) else {
            return;
        };
        // SAFETY: the caller stored this address before it opened the slot that was just taken. The job stays alive
        // until this worker leaves below, because the caller's `JobGuard` waits for every active worker.
        let job = unsafe { *std::ptr::with_exposed_provenance::<SharedJob>(job.load(Relaxed) as usize) };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job((before / OPEN_SLOT) as usize))) {
            *monitor.lock() = Some(panic);
        }
        let leave_and_close_slots = |state: u64| Some(state % OPEN_SLOT - 1);
        if state.fetch_update(SeqCst, leave_and_close_slots) == Ok(CALLER_PARKED + 1) {
            // The caller holds the mutex from its test of `state` until it sleeps. So once this thread has had the
            // mutex, the caller either is asleep or will see the new state, and the wake-up cannot be lost.
            drop(monitor.lock());
            monitor.notify();
        }
    }
}
