//! Keeps memory busy while lanes compute, by fetching during one batch what the next will touch.
//!
//! A native loop overlaps its loads with its arithmetic. Here one instruction loads a whole batch and the next few
//! touch only the cache, so without this a chain takes the sum of the two times.

use arrayvec::ArrayVec;

use crate::backend::cpu::interp::lane_op::{Ahead, CHUNK};

/// A run is shared among at most this many loops.
const MAX_SHARES: usize = 4;

#[derive(Default)]
pub(super) struct Prefetcher {
    queue: ArrayVec<Ahead, 16>,
    /// The runs and the loops of the batch so far.
    runs: usize,
    loops: usize,
    /// Among how many loops a run is shared, as a power of two.
    spread: u32,
}

impl Prefetcher {
    /// Takes the last batch as the pattern of the next.
    pub fn start_batch(&mut self) {
        self.spread = (self.loops / self.runs.max(1)).clamp(1, MAX_SHARES).ilog2();
        (self.runs, self.loops) = (0, 0);
    }

    /// This batch touches `len` words from `first`, so the next will probably touch those after them.
    pub fn expect_after(&mut self, first: *const u32, len: usize) {
        self.runs += 1;
        if self.queue.remaining_capacity() < MAX_SHARES {
            self.queue.clear();
        }
        for share in (0..1 << self.spread).rev() {
            self.queue.push(Ahead {
                first: first.wrapping_add(len + share * (len >> self.spread)),
                step: CHUNK >> self.spread,
            });
        }
    }

    /// What the next loop should fetch. With nothing to fetch it stays on `cached`.
    #[inline(always)]
    pub fn next(&mut self, cached: *const u32) -> Ahead {
        self.loops += 1;
        self.queue.pop().unwrap_or(Ahead { first: cached, step: 0 })
    }
}
