//! The queue for a pool's devices. Each device is a slot, which has at most one holder, and waiters are served in order.
//!
//! A wait fails with `Deadlock` if every slot that could end it is held by a thread that is itself inside `lease` or
//! `map`. A rayon job's wait also fails once its whole pool has stopped working, as [`Probe`] finds out. Any other
//! holder is waited for, however long it takes, since a slow thread cannot be told from a blocked one.
//!
//! `map` keeps a slot on one thread, so the holder of such a slot is certain and the error is immediate. A `Lease` is
//! `Send`, and Rust runs no code when a value moves, so its holder is inferred: see [`Slots::holder`].

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::starvation::Probe;
use super::thread_id;
use crate::error::error;
use crate::sync::lock;
use crate::{Device, Error, Result};

/// A wait has stalled once no slot has changed hands and nothing has been launched for this long. It was chosen by
/// reasoning: far longer than a thread takes to receive a lease and use it, and short enough for a person to wait for.
const STALL: Duration = Duration::from_secs(10);
/// How often a waiter looks for launches and lost devices, which do not signal the condition variable.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A slot's number is the index of its device in `devices`.
pub(super) struct Slots {
    pub devices: Vec<Device>,
    /// For each slot, the thread that took it or dereferenced its lease last.
    last_users: Vec<AtomicU64>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    slots: Vec<Slot>,
    callers: Vec<Caller>,
    /// Oldest first.
    waiting: Vec<Waiter>,
    /// A logical clock, which orders the starts of requests, waits and holds.
    clock: u64,
    /// How many times a slot has been taken or released.
    transfers: u64,
    /// Whether a lease has ever been dropped on another thread than the one that took it.
    leases_change_threads: bool,
}

#[derive(Default)]
struct Slot {
    hold: Option<Hold>,
    /// The error that retired the slot's device.
    loss: Option<Error>,
}

#[derive(Clone, Copy)]
struct Hold {
    start: u64,
    taker: u64,
    method: Method,
}

/// The method of `Replicas` that asks for a slot.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// The lease may move to any thread.
    Lease,
    /// The thread that takes the slot also releases it.
    Map,
}

/// The thread that made a [`Request`]. Until the request ends, that thread cannot drop the leases that it had before.
struct Caller {
    start: u64,
    thread: u64,
    /// Once this is set, each later wait of the request fails with it at once.
    deadlock: Option<Error>,
}

struct Waiter {
    start: u64,
    /// The slots that the waiter does not want, because its item has already failed on them.
    refused: Vec<usize>,
    /// The waiting thread's index in its rayon pool, if it is a rayon worker.
    worker: Option<usize>,
}

/// One call of `lease` or `map`, from its start to its return. The threads of a `map` share one request.
pub(super) struct Request<'a> {
    slots: &'a Slots,
    start: u64,
    method: Method,
}

impl Slots {
    pub fn new(devices: Vec<Device>) -> Self {
        let state = State { slots: devices.iter().map(|_| Slot::default()).collect(), ..State::default() };
        let last_users = devices.iter().map(|_| AtomicU64::default()).collect();
        Self { devices, last_users, state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn start_request(&self, method: Method) -> Request<'_> {
        let mut state = lock(&self.state);
        let start = state.tick();
        state.callers.push(Caller { start, thread: thread_id::current(), deadlock: None });
        Request { slots: self, start, method }
    }

    /// Takes a slot that is free and that no waiter is due to get, if there is one.
    pub fn try_take(&self) -> Result<Option<usize>> {
        let mut state = lock(&self.state);
        self.expect_a_live_slot(&mut state, &[])?;
        let waiter = state.enqueue(&[]);
        let slot = state.free_for(waiter);
        state.waiting.pop();
        Ok(slot.inspect(|&slot| self.occupy(&mut state, slot, Method::Lease)))
    }

    /// Records that the calling thread has used the slot's lease, and so may own it now.
    pub fn note_use(&self, slot: usize) {
        self.last_users[slot].store(thread_id::current(), Ordering::Relaxed);
    }

    pub fn release(&self, slot: usize) {
        let mut state = lock(&self.state);
        let hold = state.slots[slot].hold.take();
        state.leases_change_threads |= hold.is_some_and(|hold| hold.taker != thread_id::current());
        state.transfers += 1;
        self.changed.notify_all();
    }

    fn occupy(&self, state: &mut State, slot: usize, method: Method) {
        state.slots[slot].hold = Some(Hold { start: state.tick(), taker: thread_id::current(), method });
        state.transfers += 1;
        self.note_use(slot);
    }

    /// The thread that has to release a slot, if that is known.
    ///
    /// A lease is attributed to the thread that used it last, or to its taker if that thread has ended. This is wrong for
    /// a lease that has moved to a thread which has not used it yet. So no lease is attributed before the wait has
    /// stalled, and none at all in a program that is known to move its leases.
    fn holder(&self, state: &State, slot: usize, has_stalled: bool) -> Option<u64> {
        let hold = state.slots[slot].hold?;
        if hold.method == Method::Map {
            return Some(hold.taker);
        }
        let user = self.last_users[slot].load(Ordering::Relaxed);
        (has_stalled && !state.leases_change_threads)
            .then(|| if thread_id::is_running(user) { user } else { hold.taker })
    }

    /// Retires the devices that have been lost, and fails if no slot is left but the `refused` ones.
    fn expect_a_live_slot(&self, state: &mut State, refused: &[usize]) -> Result<()> {
        for (slot, device) in state.slots.iter_mut().zip(&self.devices).filter(|(slot, _)| slot.loss.is_none()) {
            slot.loss = device.check_alive().err().inspect(|loss| log::warn!("the pool retires {device}: {loss}"));
        }
        if state.live_slots(refused).next().is_some() {
            return Ok(());
        }
        let cause = state.slots.iter().find_map(|slot| slot.loss.as_ref()).map(Error::to_string).unwrap_or_default();
        Err(error!(DeviceLost, "the pool has no device left, so make a new one: {cause}"))
    }

    /// A count that grows whenever a slot changes hands or one of the devices launches something.
    fn progress(&self, state: &State) -> u64 {
        state.transfers + self.devices.iter().map(|device| device.stats().launches).sum::<u64>()
    }
}

impl Request<'_> {
    /// Waits for a slot that is not among `refused`. It fails if all the other slots are lost, or on a deadlock.
    pub fn take(&self, refused: &[usize]) -> Result<usize> {
        let mut state = lock(&self.slots.state);
        let waiter = state.enqueue(refused);
        let (mut progress, mut last_change, mut has_warned) = (0, Instant::now(), false);
        let (mut probe, mut last_work) = (None::<Probe>, Instant::now());
        let outcome = loop {
            let latest = self.slots.progress(&state);
            if latest != progress {
                (progress, last_change, last_work) = (latest, Instant::now(), Instant::now());
            }
            // A short wait sends no probe. One that a busy worker has not answered stays out, so that they do not pile up.
            if last_change.elapsed() >= POLL_INTERVAL {
                let is_waiting = |worker| state.waiting.iter().any(|waiter| waiter.worker == Some(worker));
                match probe.as_ref().is_none_or(|probe| probe.is_answered(is_waiting)) {
                    true => probe = Probe::send(),
                    false => last_work = Instant::now(),
                }
            }
            let has_stalled = last_change.elapsed() >= STALL;
            let is_starved = probe.is_some() && last_work.elapsed() >= STALL;
            if let Some(outcome) =
                self.try_to_end_wait(&mut state, waiter, refused, has_stalled, is_starved).transpose()
            {
                break outcome;
            }
            if has_stalled && !std::mem::replace(&mut has_warned, true) {
                log::warn!(
                    "no copy has been used or freed for {STALL:?}; this wait is endless if the holders wait for it"
                );
            }
            (state, _) = self.slots.changed.wait_timeout(state, POLL_INTERVAL).unwrap_or_else(PoisonError::into_inner);
        };
        state.waiting.retain(|other| other.start != waiter);
        // A waiter that leaves the queue can change which free slot each later waiter is due.
        self.slots.changed.notify_all();
        outcome
    }

    /// Returns the slot that the waiter now gets, or `None` if it has to go on waiting.
    fn try_to_end_wait(
        &self,
        state: &mut State,
        waiter: u64,
        refused: &[usize],
        has_stalled: bool,
        is_starved: bool,
    ) -> Result<Option<usize>> {
        self.caller(state).and_then(|caller| caller.deadlock.clone()).map_or(Ok(()), Err)?;
        self.slots.expect_a_live_slot(state, refused)?;
        if let Some(slot) = state.free_for(waiter) {
            self.slots.occupy(state, slot, self.method);
            return Ok(Some(slot));
        }
        let cause = match self.is_deadlocked(state, refused, has_stalled) {
            true => "every copy is held by a thread that is itself waiting for a copy",
            false if is_starved => {
                "no copy has been used for ten seconds, and its holder seems to wait for this rayon job"
            }
            false => return Ok(None),
        };
        let op = if self.method == Method::Map { "map" } else { "lease" };
        let deadlock = error!(Deadlock, "{op}: {cause}")
            .with_fix("drop a lease before asking for another, also in parallel work under it");
        // If this item refuses some slots, those may still serve the other items of its `map`.
        if let Some(caller) = self.caller(state).filter(|_| refused.is_empty()) {
            caller.deadlock = Some(deadlock.clone());
        }
        Err(deadlock)
    }

    fn caller<'s>(&self, state: &'s mut State) -> Option<&'s mut Caller> {
        state.callers.iter_mut().find(|caller| caller.start == self.start)
    }

    /// Whether no slot can reach this request, and failing it would let one be released.
    ///
    /// A request blocks the slots that its thread held when it began. This request is deadlocked if it blocks all the
    /// slots that it wants, or if it blocks some slot and other requests block the rest.
    fn is_deadlocked(&self, state: &State, refused: &[usize], has_stalled: bool) -> bool {
        let blocker = |slot: usize| {
            let (hold, thread) = (state.slots[slot].hold?, self.slots.holder(state, slot, has_stalled)?);
            // Of one thread's nested requests, the innermost is the one that waits. A failed one is about to return.
            let innermost = state.callers.iter().rfind(|caller| caller.thread == thread && caller.start > hold.start);
            innermost.filter(|caller| caller.deadlock.is_none()).map(|caller| caller.start)
        };
        let is_own = |slot| blocker(slot) == Some(self.start);
        state.live_slots(refused).all(is_own)
            || state.live_slots(&[]).any(is_own) && state.live_slots(&[]).all(|slot| blocker(slot).is_some())
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        lock(&self.slots.state).callers.retain(|caller| caller.start != self.start);
    }
}

impl State {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn enqueue(&mut self, refused: &[usize]) -> u64 {
        let start = self.tick();
        self.waiting.push(Waiter { start, refused: refused.to_vec(), worker: rayon::current_thread_index() });
        start
    }

    fn live_slots(&self, refused: &[usize]) -> impl Iterator<Item = usize> {
        (0..self.slots.len()).filter(move |slot| self.slots[*slot].loss.is_none() && !refused.contains(slot))
    }

    /// The free slot that is left for this waiter once each earlier waiter has taken the first that it accepts.
    fn free_for(&self, waiter: u64) -> Option<usize> {
        let mut free: Vec<usize> = self.live_slots(&[]).filter(|&slot| self.slots[slot].hold.is_none()).collect();
        for Waiter { start, refused, .. } in &self.waiting {
            let pick = free.iter().position(|slot| !refused.contains(slot)).map(|position| free.remove(position));
            if *start == waiter {
                return pick;
            }
        }
        None
    }
}
