//! Who holds each device of a pool, and whose turn is next.

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::error::error;
use crate::sync::lock;
use crate::{Device, Error, Result};

/// How long nothing may happen on any device before a rayon thread takes its wait for a deadlock.
const STALL: Duration = Duration::from_secs(1);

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
    holders: Vec<Asker>,
    loss: Option<Error>,
}

/// The thread that asked for a seat. It may have passed it on since.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Asker {
    thread: ThreadId,
    /// A rayon thread that waits for nested work runs other jobs meanwhile. If one of those waited for a seat, it
    /// could keep that very seat from coming back.
    in_rayon: bool,
}

impl Asker {
    pub fn this_thread() -> Self {
        Self { thread: thread::current().id(), in_rayon: rayon::current_thread_index().is_some() }
    }

    /// This thread, working for `self`, which waits for it.
    pub fn for_this_thread(self) -> Self {
        Self { thread: thread::current().id(), ..self }
    }
}

impl Seats {
    pub fn new(devices: Vec<Device>) -> Self {
        let seats = devices.iter().map(|_| Seat::default()).collect();
        let state = State { seats, waiting: Vec::new(), requests: 0, moves: 0 };
        Self { devices, state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Waits for a seat that is not among `refused`. It fails if all of the others are lost.
    pub fn take(&self, asker: Asker, refused: &[usize]) -> Result<usize> {
        let mut state = lock(&self.state);
        let request = state.enqueue(refused);
        let mut has_stalled = false;
        let outcome = loop {
            if let Err(fault) = self.expect_a_live_seat(&mut state, refused) {
                break Err(fault);
            }
            if let Some(seat) = state.free_for(request).or_else(|| state.to_share(asker, refused, has_stalled)) {
                state.occupy(seat, asker);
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
    pub fn try_take(&self, asker: Asker) -> Result<Option<usize>> {
        let mut state = lock(&self.state);
        self.expect_a_live_seat(&mut state, &[])?;
        let request = state.enqueue(&[]);
        let seat = state.free_for(request);
        state.waiting.pop();
        Ok(seat.inspect(|&seat| state.occupy(seat, asker)))
    }

    pub fn give_back(&self, seat: usize, asker: Asker) {
        let mut state = lock(&self.state);
        let holders = &mut state.seats[seat].holders;
        if let Some(position) = holders.iter().position(|&holder| holder == asker) {
            holders.swap_remove(position);
        }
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

    fn occupy(&mut self, seat: usize, asker: Asker) {
        self.seats[seat].holders.push(asker);
        self.moves += 1;
    }

    fn live_seats(&self, refused: &[usize]) -> impl Iterator<Item = usize> {
        (0..self.seats.len()).filter(move |seat| self.seats[*seat].loss.is_none() && !refused.contains(seat))
    }

    /// The free seat that this request gets when each earlier one has had its pick.
    fn free_for(&self, request: u64) -> Option<usize> {
        let mut free: Vec<usize> = self.live_seats(&[]).filter(|&seat| self.seats[seat].holders.is_empty()).collect();
        for (number, refused) in &self.waiting {
            let pick = free.iter().position(|seat| !refused.contains(seat)).map(|position| free.remove(position));
            if *number == request {
                return pick;
            }
        }
        None
    }

    /// A seat for a rayon thread to share, where waiting for it might never end.
    fn to_share(&self, asker: Asker, refused: &[usize], has_stalled: bool) -> Option<usize> {
        let may_wait_for_asker = |holder: &Asker| *holder == asker || (has_stalled && holder.in_rayon);
        let seats = self.live_seats(refused).filter(|&seat| self.seats[seat].holders.iter().any(may_wait_for_asker));
        seats.min_by_key(|&seat| self.seats[seat].holders.len()).filter(|_| asker.in_rayon)
    }
}
