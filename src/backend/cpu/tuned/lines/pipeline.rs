//! Three sweeps over each row of a batch, with those of different rows in one loop.
//!
//! The first sweep waits for memory, the second computes and the third stores, so together they take little longer
//! than the slowest. The scalar work between a row's sweeps hides behind the other rows too.

use std::ops::Range;

use super::Batch;
use crate::backend::cpu::tuned::lanes::Lanes;
use crate::backend::cpu::tuned::matrix::LINE_BYTES;
use crate::backend::cpu::tuned::simd::{Vector, each_vector};

/// The elements from one sweep to the next, unless a row is longer, so that they stay in L1.
const NEAR_ELEMENTS: usize = 1024;
/// The most rows from one sweep to the next.
const MAX_LAG: usize = 3;
/// More than the rows that are under way at once.
const RING: usize = 2 * HELD_ROWS;
/// The most rows that are between their second sweep and the end of their third.
pub(super) const HELD_ROWS: usize = MAX_LAG + 1;

pub(super) trait Stages: Copy {
    /// What a row's sweeps hand on.
    type Summary: Copy + Default;

    /// Makes the sweeps that are switched on, each over its own row.
    unsafe fn sweep<const FIRST: bool, const SECOND: bool, const THIRD: bool>(
        self,
        batch: Batch,
        rows: [usize; 3],
        summaries: &mut Summaries<Self::Summary>,
    );
}

/// Of the rows that are under way.
pub(super) struct Summaries<T>([T; RING]);

impl<T> Summaries<T> {
    #[inline(always)]
    pub fn of(&mut self, row: usize) -> &mut T {
        &mut self.0[row % RING]
    }
}

/// Where a row's second sweep can leave values for its third.
#[inline(always)]
pub(super) fn held_row(batch: Batch, row: usize) -> *mut f32 {
    match batch.streaming {
        Some(room) if batch.len > NEAR_ELEMENTS / 2 => room.row(row % 2),
        Some(room) => room.row(row % HELD_ROWS),
        None => batch.output.row(row),
    }
}

/// The closure itself. Only as an argument can one be marked `#[inline(always)]`.
#[inline(always)]
pub(super) fn inlined<V, F: Fn(usize, usize) -> V>(values: F) -> F {
    values
}

/// A row of the output, as the third sweep writes it.
pub(super) struct Results {
    start: *mut f32,
    len: usize,
    /// Its whole cache lines, if they go around the caches.
    streamed: Option<Range<usize>>,
}

impl Results {
    #[inline(always)]
    pub fn new(batch: Batch, row: usize) -> Self {
        let (start, line) = (batch.output.row::<f32>(row), LINE_BYTES / size_of::<f32>());
        let first = ((start.addr() / size_of::<f32>()).wrapping_neg() % line).min(batch.len);
        let streamed = batch.streaming.map(|_| first..first + (batch.len - first) / line * line);
        Self { start, len: batch.len, streamed }
    }

    /// Writes the `count` results from `at` on, or else a streamed vector that is up to a cache line further.
    ///
    /// # Safety
    /// The row has those elements, and `at` is a multiple of the vector's lanes.
    #[inline(always)]
    pub unsafe fn write<V: Vector>(&self, at: usize, count: usize, values: impl Fn(usize, usize) -> V) {
        // SAFETY: a streamed vector is aligned and within the row, and `run` finishes the streaming.
        unsafe {
            match &self.streamed {
                None => values(at, count).write(self.start.add(at), count),
                Some(lines) if at.wrapping_add(lines.start) < lines.end => {
                    let at = at.wrapping_add(lines.start);
                    values(at, V::LANES).store_streaming(self.start.add(at));
                }
                Some(_) => {}
            }
        }
    }

    /// Writes what [`Self::write`] leaves of a streamed row.
    ///
    /// # Safety
    /// The row is one of the batch's.
    #[inline(always)]
    pub unsafe fn write_ends<V: Vector>(&self, values: impl Fn(usize, usize) -> V) {
        let Some(lines) = &self.streamed else { return };
        for end in [0..lines.start, lines.end..self.len] {
            each_vector::<V>(
                end.len(),
                #[inline(always)]
                // SAFETY: both ends are within the row.
                |at, count| unsafe { values(end.start + at, count).write(self.start.add(end.start + at), count) },
            );
        }
    }
}

/// # Safety
/// The batch's rows are its lines.
#[inline(always)]
pub(super) unsafe fn run<V: Vector, S: Stages>(stages: S, batch: Batch) {
    let lag = (NEAR_ELEMENTS / batch.len).clamp(1, MAX_LAG).min(batch.lines);
    let mut summaries = Summaries([S::Summary::default(); RING]);
    for step in 0..batch.lines + 2 * lag {
        let rows = [step, step.wrapping_sub(lag), step.wrapping_sub(2 * lag)];
        let [first, second, third] = rows.map(|row| row < batch.lines);
        // SAFETY: only rows of the batch are swept.
        unsafe {
            if first && third {
                stages.sweep::<true, true, true>(batch, rows, &mut summaries);
                continue;
            }
            if first {
                stages.sweep::<true, false, false>(batch, rows, &mut summaries);
            }
            if second {
                stages.sweep::<false, true, false>(batch, rows, &mut summaries);
            }
            if third {
                stages.sweep::<false, false, true>(batch, rows, &mut summaries);
            }
        }
    }
    if batch.streaming.is_some() {
        V::finish_streaming();
    }
}
