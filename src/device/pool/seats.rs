//! Who holds each device of a pool, and whose turn is next.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::error::error;
use crate::sync::lock;
use crate::{Device, Error, Result};

/// How long nothing may happen on any device before a rayon thread takes its wait for a deadlock.
const STALL: Duration = Duration::from_secs(2);

/// Gives out devices, first come first served. A seat's number is its device's place in the list.
pub(super) struct Seats {
    pub devices: Vec<Device>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    seats: Vec<Seat>,
    /// Oldest first: each waiter's number, and the seats that it does not want.
    waiting: Vec<(u64, Vec<usize>)>,
    /// Requests so far.
    requests: u64,
    /// Seats taken and given back so far.
    moves: u64,
}

#[derive(Default)]
struct Seat {
    holders: usize,
    loss: Option<Error>,
}

/// Whether this thread may share a seat to end a stall.
///
/// Rayon runs any job on any of its threads, also on top of one that waits. So a job that waits for a seat can keep
/// that seat's holder, or work that the holder waits for, from ever running.
pub(super) fn in_rayon() -> bool {
    rayon::current_thread_index().is_some()
}

impl Seats {
    pub fn new(devices: Vec<Device>) -> Self {
        let seats = devices.iter().map(|_| Seat::default()).collect();
        let state = State { seats, waiting: Vec::new(), requests: 0, moves: 0 };
        Self { devices, state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Waits for a seat that is not among `refused`. It fails if all of the others are lost.
    pub fn take(&self, may_share: bool, refused: &[usize]) -> Result<usize> {
        let mut state = lock(&self.state);
        let request = state.enqueue(refused);
        let mut has_stalled = false;
        let outcome = loop {
            if let Err(fault) = self.expect_a_live_seat(&mut state, refused) {
                break Err(fault);
            }
            let shared = || {
                log::warn!(
                    "a rayon thread shares a lease, to end a likely deadlock; do no parallel work while holding one"
                );
                state.least_held(refused)
            };
            if let Some(seat) = state.free_for(request).or_else(|| (may_share && has_stalled).then(shared).flatten()) {
                state.occupy(seat);
                break Ok(seat);
            }
            let before = self.progress(&state);
            let waited;
            (state, waited) = self.changed.wait_timeout(state, STALL).unwrap_or_else(PoisonError::into_inner);
            has_stalled = waited.timed_out() && self.progress(&state) == before;
        };
        state.waiting.retain(|(number, _)| *number != request);
        // Which seat is whose depends on who else waits.
        self.changed.notify_all();
        outcome
    }

    /// A seat that is free, and that nobody waits for.
    pub fn try_take(&self) -> Result<Option<usize>> {
        let mut state = lock(&self.state);
        self.expect_a_live_seat(&mut state, &[])?;
        let request = state.enqueue(&[]);
        let seat = state.free_for(request);
        state.waiting.pop();
        Ok(seat.inspect(|&seat| state.occupy(seat)))
    }

    pub fn give_back(&self, seat: usize) {
        let mut state = lock(&self.state);
        state.seats[seat].holders -= 1;
        state.moves += 1;
        self.changed.notify_all();
    }

    /// Retires the devices that have been lost, and fails if that leaves none but the `refused`.
    fn expect_a_live_seat(&self, state: &mut State, refused: &[usize]) -> Result<()> {
        for (seat, device) in state.seats.iter_mut().zip(&self.devices).filter(|(seat, _)| seat.loss.is_none()) {
            seat.loss = device.check_alive().err().inspect(|loss| log::warn!("the pool retires {device}: {loss}"));
        }
        if state.live_seats(refused).next().is_some() {
            return Ok(());
        }
        let cause = state.seats.iter().find_map(|seat| seat.loss.as_ref()).map(Error::to_string).unwrap_or_default();
        Err(error!(DeviceLost, "the pool has no device left, so make a new one: {cause}"))
    }

    /// A number that grows while anything happens.
    fn progress(&self, state: &State) -> u64 {
        state.moves + self.devices.iter().map(|device| device.stats().launches).sum::<u64>()
    }
}

impl State {
    fn enqueue(&mut self, refused: &[usize]) -> u64 {
        self.requests += 1;
        self.waiting.push((self.requests, refused.to_vec()));
        self.requests
    }

    fn occupy(&mut self, seat: usize) {
        self.seats[seat].holders += 1;
        self.moves += 1;
    }

    fn live_seats(&self, refused: &[usize]) -> impl Iterator<Item = usize> {
        (0..self.seats.len()).filter(move |seat| self.seats[*seat].loss.is_none() && !refused.contains(seat))
    }

    /// The free seat that this request gets when each earlier one has had its pick.
    fn free_for(&self, request: u64) -> Option<usize> {
        let mut free: Vec<usize> = self.live_seats(&[]).filter(|&seat| self.seats[seat].holders == 0).collect();
        for (number, refused) in &self.waiting {
            let pick = free.iter().position(|seat| !refused.contains(seat)).map(|position| free.remove(position));
            if *number == request {
                return pick;
            }
        }
        None
    }

    fn least_held(&self, refused: &[usize]) -> Option<usize> {
        self.live_seats(refused).min_by_key(|&seat| self.seats[seat].holders)
    }
}
