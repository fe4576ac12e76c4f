//! A software pipeline that makes three passes over each row of a batch, with the passes of different rows in one loop.
//!
//! The first pass waits for memory, the second computes and the third stores, so together they take little longer than
//! the slowest. The scalar work between a row's passes is hidden behind the other rows too.

use std::ops::Range;

use super::Batch;
use crate::backend::cpu::tuned::lanes::Lanes;
use crate::backend::cpu::tuned::matrix::LINE_BYTES;
use crate::backend::cpu::tuned::simd::{Vector, each_vector};

/// The distance in elements from one pass to the next, unless a row is longer. It keeps the rows in L1.
const NEAR_ELEMENTS: usize = 1024;
/// The most rows by which one pass lags behind the one before.
const MAX_LAG: usize = 3;
/// The size of the ring of summaries, which is more than the rows that are in progress at once.
const RING: usize = 2 * HELD_ROWS;
/// The most rows that are between their second pass and the end of their third.
pub(super) const HELD_ROWS: usize = MAX_LAG + 1;

pub(super) trait RowPasses: Copy {
    /// What one pass over a row hands to the next.
    type Summary: Copy + Default;

    /// Makes the passes that are switched on in one loop, each over its own entry of `rows`.
    ///
    /// # Safety
    /// The batch meets the contract of [`run`], and has the row of each pass that is switched on.
    unsafe fn passes<const FIRST: bool, const SECOND: bool, const THIRD: bool>(
        self,
        batch: Batch,
        rows: [usize; 3],
        summaries: &mut Summaries<Self::Summary>,
    );
}

/// The summaries of the rows that are in progress.
pub(super) struct Summaries<T>([T; RING]);

impl<T> Summaries<T> {
    #[inline(always)]
    pub fn of(&mut self, row: usize) -> &mut T {
        &mut self.0[row % RING]
    }
}

/// Where a row's second pass can leave values for its third: the output's row, unless that is to bypass the caches.
#[inline(always)]
pub(super) fn held_row(batch: Batch, row: usize) -> *mut f32 {
    match batch.streaming {
        Some(room) if batch.len > NEAR_ELEMENTS / 2 => room.row_mut(row % 2),
        Some(room) => room.row_mut(row % HELD_ROWS),
        None => batch.output.row_mut(row),
    }
}

/// A row of the output, as the third pass writes it.
pub(super) struct Results {
    start: *mut f32,
    len: usize,
    /// The elements in the row's whole cache lines, if those are written with non-temporal stores.
    streamed: Option<Range<usize>>,
}

impl Results {
    #[inline(always)]
    pub fn new(batch: Batch, row: usize) -> Self {
        let (start, line) = (batch.output.row_mut::<f32>(row), LINE_BYTES / size_of::<f32>());
        let first = ((start.addr() / size_of::<f32>()).wrapping_neg() % line).min(batch.len);
        let streamed = batch.streaming.map(|_| first..first + (batch.len - first) / line * line);
        Self { start, len: batch.len, streamed }
    }

    /// Writes the `count` results from `at` on, which `values` computes. In a streamed row, it writes the vector that
    /// lies `at` past the first whole cache line instead, if there is one.
    ///
    /// # Safety
    /// The row is one of the batch's and has those elements, and `at` is a multiple of `V::LANES`.
    #[inline(always)]
    pub unsafe fn write<V: Vector>(&self, at: usize, count: usize, values: impl Fn(usize, usize) -> V) {
        // SAFETY: the caller guarantees a plain store's elements. A streamed vector is a multiple of `V::LANES` into
        // whole cache lines of the row, so it is aligned, and `run` finishes the streaming.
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

    /// Writes the partial cache lines at both ends of a streamed row, which [`Self::write`] leaves out.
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
                // SAFETY: `new` kept `lines` within `0..len`, so both ends are in the row, and `at + count` is within
                // the end.
                |at, count| unsafe { values(end.start + at, count).write(self.start.add(end.start + at), count) },
            );
        }
    }
}

/// Makes all three passes over every row.
///
/// # Safety
/// The batch's matrices have `lines` rows of `len` F32, and nothing else uses its output or its scratch memory.
#[inline(always)]
pub(super) unsafe fn run<V: Vector, S: RowPasses>(op: S, batch: Batch) {
    let lag = (NEAR_ELEMENTS / batch.len).clamp(1, MAX_LAG).min(batch.lines);
    let mut summaries = Summaries([S::Summary::default(); RING]);
    for iteration in 0..batch.lines + 2 * lag {
        let rows = [iteration, iteration.wrapping_sub(lag), iteration.wrapping_sub(2 * lag)];
        let [first, second, third] = rows.map(|row| row < batch.lines);
        // SAFETY: a pass is switched on only if its row is below `batch.lines`. If the first and the third rows are, so
        // is the second, which lies between them.
        unsafe {
            if first && third {
                op.passes::<true, true, true>(batch, rows, &mut summaries);
                continue;
            }
            if first {
                op.passes::<true, false, false>(batch, rows, &mut summaries);
            }
            if second {
                op.passes::<false, true, false>(batch, rows, &mut summaries);
            }
            if third {
                op.passes::<false, false, true>(batch, rows, &mut summaries);
            }
        }
    }
    if batch.streaming.is_some() {
        V::finish_streaming();
    }
}
