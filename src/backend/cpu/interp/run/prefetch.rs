//! Prefetches, during one batch, the memory that the next batch will probably access.
//!
//! A native loop overlaps its loads with its arithmetic. Here one instruction loads a whole batch and the next few
//! touch only the cache, so without prefetching an elementwise chain takes the sum of the two times. Each access to
//! adjacent words (a *run*) queues the words that follow it, and the lane loops that come next each prefetch a share.

use arrayvec::ArrayVec;

use crate::backend::cpu::interp::lane_op::{CHUNK, Prefetch};

/// The most loops that share the prefetching of one run. The value is an estimate.
const MAX_SHARES: usize = 4;

#[derive(Default)]
pub(super) struct Prefetcher {
    queue: ArrayVec<Prefetch, 16>,
    /// The numbers of runs and of loops in this batch so far.
    runs: usize,
    loops: usize,
    /// The base-2 logarithm of the number of loops that share each run.
    log_shares: u32,
}

impl Prefetcher {
    /// Assumes that the new batch will have as many loops for each run as the last one had.
    pub fn start_batch(&mut self) {
        self.log_shares = (self.loops / self.runs.max(1)).clamp(1, MAX_SHARES).ilog2();
        (self.runs, self.loops) = (0, 0);
    }

    /// This batch touches `len` words from `first`, so the next will probably touch those after them.
    pub fn expect_after(&mut self, first: *const u32, len: usize) {
        self.runs += 1;
        if self.queue.remaining_capacity() < MAX_SHARES {
            self.queue.clear();
        }
        let (share_len, stride) = (len >> self.log_shares, CHUNK >> self.log_shares);
        for share in (0..1 << self.log_shares).rev() {
            self.queue.push(Prefetch { first: first.wrapping_add(len + share * share_len), stride });
        }
    }

    /// What the next loop should prefetch. If the queue is empty that is `cached`, an address in the cache already, so
    /// that loops need no branch.
    #[inline(always)]
    pub fn next(&mut self, cached: *const u32) -> Prefetch {
        self.loops += 1;
        self.queue.pop().unwrap_or(Prefetch { first: cached, stride: 0 })
    }
}
