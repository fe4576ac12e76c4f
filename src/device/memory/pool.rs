//! A device's pool of idle buffers, by size class. It lets a steady loop allocate nothing, and enforces `memory_limit`.

use std::collections::VecDeque;
use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::backend::Memory;
use crate::sync::lock;

/// Every allocation is a multiple of this many bytes.
pub(super) const GRAIN: u64 = 256;
/// Idle memory is bounded by twice the peak use plus this allowance, so that ever-changing shapes cannot hoard memory.
const IDLE_ALLOWANCE: u64 = 64 << 20;
/// More buffers of one size than a model has alive at once, and few enough to scan at each allocation.
const MAX_CHOICES: usize = 32;

#[derive(Clone, Copy, Default)]
pub(in crate::device) struct Usage {
    pub in_use: u64,
    pub idle: u64,
    pub peak: u64,
}

pub(in crate::device) struct Pool {
    pub(super) limit: u64,
    /// A claim chooses among this many of the buffers that were returned last.
    choices: usize,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    usage: Usage,
    /// The idle buffers of each capacity, oldest first, each with the value of `clock` when it was returned.
    idle: FxHashMap<u64, VecDeque<(u64, Memory)>>,
    clock: u64,
}

impl PoolState {
    /// Frees the buffers that have been idle longest, until at most `keep` idle bytes are left.
    fn shrink_idle(&mut self, keep: u64) {
        while self.usage.idle > keep {
            let classes = self.idle.iter_mut().filter(|(_, class)| !class.is_empty());
            let Some((&capacity, class)) = classes.min_by_key(|(_, class)| class.front().map(|&(time, _)| time)) else {
                return;
            };
            class.pop_front();
            if class.is_empty() {
                self.idle.remove(&capacity);
            }
            self.usage.idle -= capacity;
        }
    }
}

pub(super) enum Claim {
    Reused(Memory),
    /// No idle buffer fits. The caller allocates one, and then calls [`Pool::settle`].
    Room,
}

impl Pool {
    /// On the host, a claim takes the buffer that was returned last, which is likeliest to be in a cache. That shuffles
    /// a model's buffers from one run to the next, whereas a GPU's graphs and bind groups are reused only if each op gets
    /// the same buffers again. So there a claim takes the first of several in a fixed order.
    pub fn new(limit: Option<u64>, is_on_host: bool) -> Self {
        let choices = if is_on_host { 1 } else { MAX_CHOICES };
        Self { limit: limit.unwrap_or(u64::MAX), choices, state: Mutex::default() }
    }

    pub fn usage(&self) -> Usage {
        lock(&self.state).usage
    }

    pub fn has_room_for(&self, bytes: u64) -> bool {
        self.usage().in_use.saturating_add(bytes.next_multiple_of(GRAIN)) <= self.limit
    }

    pub fn trim(&self) {
        lock(&self.state).shrink_idle(0);
    }

    /// Frees `capacity` of the memory that has been idle longest, unless an idle buffer has exactly that size.
    pub(super) fn make_way_for(&self, capacity: u64) {
        let mut state = lock(&self.state);
        if state.idle.get(&capacity).is_none_or(VecDeque::is_empty) {
            let keep = state.usage.idle.saturating_sub(capacity);
            state.shrink_idle(keep);
        }
    }

    /// Counts `capacity` as in use and looks for an idle buffer of that size. Returns `None` if the limit would be
    /// exceeded.
    pub(super) fn claim(&self, capacity: u64) -> Option<Claim> {
        let mut state = lock(&self.state);
        let room = self.limit.checked_sub(state.usage.in_use + capacity)?;
        state.usage.in_use += capacity;
        let choose = |class: &mut VecDeque<(u64, Memory)>| {
            let latest = class.iter().enumerate().rev().take(self.choices);
            class.remove(latest.min_by_key(|(_, (_, memory))| memory.id())?.0)
        };
        if let Some((_, memory)) = state.idle.get_mut(&capacity).and_then(choose) {
            state.usage.idle -= capacity;
            state.usage.peak = state.usage.peak.max(state.usage.in_use);
            return Some(Claim::Reused(memory));
        }
        let allowance = 2 * state.usage.peak + IDLE_ALLOWANCE;
        state.shrink_idle(room.min(allowance));
        Some(Claim::Room)
    }

    /// Completes a [`Claim::Room`]. A failed allocation is taken off the count, and does not raise the peak.
    pub(super) fn settle(&self, capacity: u64, allocated: bool) {
        let usage = &mut lock(&self.state).usage;
        match allocated {
            true => usage.peak = usage.peak.max(usage.in_use),
            false => usage.in_use -= capacity,
        }
    }

    /// Counts `capacity` as no longer in use. `memory` is kept for reuse, if it is given.
    pub(super) fn give_back(&self, capacity: u64, memory: Option<Memory>) {
        let mut state = lock(&self.state);
        state.usage.in_use -= capacity;
        let Some(memory) = memory else {
            return;
        };
        state.usage.idle += capacity;
        state.clock += 1;
        let time = state.clock;
        state.idle.entry(capacity).or_default().push_back((time, memory));
    }
}

/// Rounds up to one of eight sizes between consecutive powers of two, so that at most an eighth is wasted.
pub(super) fn size_class(bytes: u64) -> u64 {
    bytes.next_multiple_of((1 << bytes.ilog2() >> 3).max(GRAIN))
}
