//! Who holds each device of a pool, and whose turn is next. A slot never has two holders.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use super::stall::{PATIENCE, Stall, TICK};
use crate::error::error;
use crate::sync::lock;
use crate::{Device, Error, Result};

/// Gives out devices, first come first served. A slot's number is its device's place in the list.
pub(super) struct Slots {
    pub devices: Vec<Device>,
    /// For each slot, the thread that took or used it last. A lease is `Send`, so that is only a guess at who has it.
    users: Vec<AtomicU64>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    slots: Vec<Slot>,
    callers: Vec<Caller>,
    /// Oldest first.
    waiting: Vec<Waiter>,
    /// Numbers the calls, the waits and the leases, in the order of their starts.
    clock: u64,
    /// Slots taken and given back so far.
    moves: u64,
}

#[derive(Default)]
struct Slot {
    hold: Option<Hold>,
    loss: Option<Error>,
}

#[derive(Clone, Copy)]
struct Hold {
    start: u64,
    /// The thread that `map` lends the slot to. A lease from `lease` may move to any thread, and has none.
    pinned_to: Option<u64>,
}

/// A thread in `lease` or `map`. Until that call returns, the thread cannot drop the leases that it had before.
struct Caller {
    start: u64,
    thread: u64,
    /// Once it is set, each wait of the call fails at once.
    deadlock: Option<Error>,
}

struct Waiter {
    start: u64,
    /// The slots that it does not want.
    refused: Vec<usize>,
    rayon_index: Option<usize>,
}

/// One call of `lease` or `map`, from its start to its return. The threads of a `map` share it.
pub(super) struct Call<'a> {
    slots: &'a Slots,
    start: u64,
    pins: bool,
}

/// A number for the calling thread. Unlike a `ThreadId`, it fits an atomic.
fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: u64 = NEXT.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|&number| number)
}

impl Slots {
    pub fn new(devices: Vec<Device>) -> Self {
        let state = State { slots: devices.iter().map(|_| Slot::default()).collect(), ..State::default() };
        let users = devices.iter().map(|_| AtomicU64::default()).collect();
        Self { devices, users, state: Mutex::new(state), changed: Condvar::new() }
    }

    /// `pins` says that each slot that the call takes is given back by the thread that took it.
    pub fn start_call(&self, pins: bool) -> Call<'_> {
        let mut state = lock(&self.state);
        let start = state.tick();
        state.callers.push(Caller { start, thread: this_thread(), deadlock: None });
        Call { slots: self, start, pins }
    }

    /// A slot that is free, and that nobody waits for.
    pub fn try_take(&self) -> Result<Option<usize>> {
        let mut state = lock(&self.state);
        self.expect_a_live_slot(&mut state, &[])?;
        let waiter = state.enqueue(&[]);
        let slot = state.free_for(waiter);
        state.waiting.pop();
        Ok(slot.inspect(|&slot| self.occupy(&mut state, slot, false)))
    }

    /// Notes that the calling thread seems to have the slot's lease.
    pub fn note_use(&self, slot: usize) {
        self.users[slot].store(this_thread(), Ordering::Relaxed);
    }

    pub fn give_back(&self, slot: usize) {
        let mut state = lock(&self.state);
        state.slots[slot].hold = None;
        state.moves += 1;
        self.changed.notify_all();
    }

    fn occupy(&self, state: &mut State, slot: usize, pins: bool) {
        state.slots[slot].hold = Some(Hold { start: state.tick(), pinned_to: pins.then(this_thread) });
        state.moves += 1;
        self.note_use(slot);
    }

    /// Retires the devices that have been lost, and fails if that leaves none but the `refused`.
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

    /// A number that grows while anything happens.
    fn progress(&self, state: &State) -> u64 {
        state.moves + self.devices.iter().map(|device| device.stats().launches).sum::<u64>()
    }
}

impl Call<'_> {
    /// Waits for a slot that is not among `refused`. It fails if all of the others are lost, or will never be free.
    pub fn take(&self, refused: &[usize]) -> Result<usize> {
        let mut state = lock(&self.slots.state);
        let waiter = state.enqueue(refused);
        let mut stall = Stall::default();
        let outcome = loop {
            if let Some(outcome) = self.try_to_end_wait(&mut state, waiter, refused, &mut stall).transpose() {
                break outcome;
            }
            (state, _) = self.slots.changed.wait_timeout(state, TICK).unwrap_or_else(PoisonError::into_inner);
        };
        state.waiting.retain(|other| other.start != waiter);
        // Which slot is whose depends on who else waits.
        self.slots.changed.notify_all();
        outcome
    }

    fn try_to_end_wait(
        &self,
        state: &mut State,
        waiter: u64,
        refused: &[usize],
        stall: &mut Stall,
    ) -> Result<Option<usize>> {
        self.own_entry(state).and_then(|caller| caller.deadlock.clone()).map_or(Ok(()), Err)?;
        self.slots.expect_a_live_slot(state, refused)?;
        if let Some(slot) = state.free_for(waiter) {
            self.slots.occupy(state, slot, self.pins);
            return Ok(Some(slot));
        }
        let Some(deadlock) = self.find_deadlock(state, refused, stall) else {
            return Ok(None);
        };
        // The copies that this item refuses may still serve the other items of its `map`.
        if let Some(caller) = self.own_entry(state).filter(|_| refused.is_empty()) {
            caller.deadlock = Some(deadlock.clone());
        }
        Err(deadlock)
    }

    fn own_entry<'s>(&self, state: &'s mut State) -> Option<&'s mut Caller> {
        state.callers.iter_mut().find(|caller| caller.start == self.start)
    }

    fn find_deadlock(&self, state: &State, refused: &[usize], stall: &mut Stall) -> Option<Error> {
        let op = if self.pins { "map" } else { "lease" };
        let waiting_workers: Vec<usize> = state.waiting.iter().filter_map(|waiter| waiter.rayon_index).collect();
        stall.observe(self.slots.progress(state), &waiting_workers);
        // Who has a pinned slot is certain. A lease may be on its way to another thread, which gets time to use it.
        let user = |slot: usize| stall.has_lasted().then(|| self.slots.users[slot].load(Ordering::Relaxed));
        let holder = |slot: usize, hold: Hold| hold.pinned_to.or_else(|| user(slot));
        if state.waits_for_itself(self.start, refused, holder) {
            let problem = error!(Deadlock, "{op}: every copy is held by a thread that is itself waiting for a copy");
            return Some(problem.with_fix("drop a lease before asking for another, also in parallel work under it"));
        }
        stall.has_starved_rayon().then(|| {
            error!(
                Deadlock,
                "{op}: no copy has been used or freed for {PATIENCE:?}, and each thread of this rayon pool is idle or \
                 waits for a copy, so the holders seem to wait for these threads"
            )
            .with_fix("start no parallel work that needs a lease while holding one, or lease from a plain thread")
        })
    }
}

impl Drop for Call<'_> {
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
        self.waiting.push(Waiter { start, refused: refused.to_vec(), rayon_index: rayon::current_thread_index() });
        start
    }

    fn live_slots(&self, refused: &[usize]) -> impl Iterator<Item = usize> {
        (0..self.slots.len()).filter(move |slot| self.slots[*slot].loss.is_none() && !refused.contains(slot))
    }

    /// The free slot that this waiter gets when each earlier one has had its pick.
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

    /// Whether the call that started at `call` keeps a slot from being given back, and no slot can reach it: it keeps
    /// all that it wants, or other calls keep the rest. `holder` gives a slot's thread, where that is known.
    fn waits_for_itself(&self, call: u64, refused: &[usize], holder: impl Fn(usize, Hold) -> Option<u64>) -> bool {
        // A call that has failed is about to return. Of nested calls, the innermost is the one that waits.
        let keeper = |slot: usize| {
            let hold = self.slots[slot].hold?;
            let thread = holder(slot, hold)?;
            let keeps = |caller: &&Caller| caller.thread == thread && caller.start > hold.start;
            self.callers.iter().rfind(keeps).filter(|caller| caller.deadlock.is_none()).map(|caller| caller.start)
        };
        let is_own = |slot| keeper(slot) == Some(call);
        self.live_slots(refused).all(is_own)
            || self.live_slots(&[]).any(is_own) && self.live_slots(&[]).all(|slot| keeper(slot).is_some())
    }
}
