//! The driver of ops that compute each line of their output from the same line of their input: softmax, the norms,
//! `cumsum` and `resize`. A *line* is the elements along the op's axis at one position of the other axes.
//!
//! The lines are cut into batches for the threads. A kernel works either *along* lines that are contiguous, or *across*
//! lines that lie side by side, with a line in each lane. A batch with another dtype or layout is staged in scratch
//! memory.

pub(super) mod norm;
mod pipeline;
pub(super) mod resample;
pub(super) mod scan;
pub(super) mod softmax;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use super::block::move_block;
use super::engine::{CACHED_BYTES, Engine, MAX_SCRATCH, Workload, even_size, part};
use super::matrix::Matrix;
use super::simd::MAX_LANES;
use super::view::{View, take_block_axis, walk_in_memory_order};
use crate::{DType, Result};

/// The elements of a batch that is staged in scratch memory, so that it stays in L1.
const STAGED_ELEMENTS: usize = 2048;
/// The elements of a batch that is read in place.
const BATCH_ELEMENTS: usize = 1 << 16;
/// The most lines in a batch. When they lie side by side, they cover a 4 KiB page of each row.
const MAX_WIDTH: usize = 1024;
/// The lengths of line for which non-temporal stores pay. Shorter lines are mostly partial cache lines, and longer ones
/// leave L2 between passes.
const STREAMED_LENS: RangeInclusive<usize> = 128..=1 << 16;

/// An input and an output that have one shape, except perhaps along `axis`.
pub(super) struct Lines<'a> {
    pub engine: Engine<'a>,
    pub op: &'static str,
    pub x: View<'a>,
    pub output: View<'a>,
    pub axis: usize,
}

/// A batch of lines, in the dtype that they are computed in. Both matrices have contiguous rows.
#[derive(Clone, Copy)]
struct Batch {
    input: Matrix,
    output: Matrix,
    lines: usize,
    /// The length of the input's lines.
    len: usize,
    /// [`LineKernels::scratch`] floats for each line, with the number of lines rounded up to whole vectors.
    scratch: *mut f32,
    /// If the results are written with non-temporal stores, room for [`pipeline::HELD_ROWS`] lines that are in
    /// progress.
    streaming: Option<Matrix>,
}

type BatchKernel<'a> = &'a (dyn Fn(Batch) + Sync);

/// An op's kernels, of which it has at least one.
struct LineKernels<'a> {
    dtype: DType,
    /// The kernel for a batch whose rows are its lines.
    along: Option<BatchKernel<'a>>,
    /// The kernel for a batch whose columns are its lines.
    across: Option<BatchKernel<'a>>,
    /// The cost of an element, as the number of multiply-adds that take as long.
    cost: usize,
    /// The floats of scratch memory that a kernel needs for each line.
    scratch: usize,
}

impl Lines<'_> {
    /// Runs a kernel on every batch of lines, or declines if that needs too much scratch memory.
    ///
    /// # Safety
    /// The views' dtypes can be moved to and from the kernels' dtype. Nothing else uses the output or writes the input
    /// meanwhile.
    unsafe fn run_batches(&self, kernels: LineKernels) -> Option<Result<()>> {
        let (views, axis, dtype) = ([self.x, self.output], self.axis, kernels.dtype);
        let lens = views.map(|view| view.layout.shape[axis]);
        let strides = [0, 1].map(|side| if lens[side] == 1 { 1 } else { views[side].layout.strides[axis] });
        let (others, len) = (views.map(|view| view.layout.without(axis)), lens[0].max(lens[1]));
        // A batch takes lines that are neighbours in the output, or in the input if the output's lines are contiguous.
        let leader = usize::from(strides[1] != 1);
        let mut outer = walk_in_memory_order([&others[leader], &others[0], &others[1]]);
        let (lines, [_, input_stride, output_stride, _]) = take_block_axis(&mut outer, len.max(32));
        let line_strides = [input_stride, output_stride];

        let is_long_to_stage = lines * len > MAX_SCRATCH / 4;
        let suits_across = strides[1] != 1 && (lines > 4 || is_long_to_stage) || len < MAX_LANES && lines > len;
        let across = kernels.across.filter(|_| suits_across || kernels.along.is_none());
        let (kernel, across) = (across.or(kernels.along)?, across.is_some());
        let is_adjacent = |side: usize| if across { line_strides[side] == 1 || lines == 1 } else { strides[side] == 1 };
        let is_staged = [0, 1].map(|side| views[side].dtype != dtype || !is_adjacent(side));
        let is_transposed = across || !is_adjacent(0) || !is_adjacent(1);
        let most = match (is_staged, is_transposed) {
            // Lines this long leave the cache between passes anyway, so a wide batch at least reads long runs.
            ([false, false], true) if len > 256 => MAX_WIDTH,
            ([false, false], true) => BATCH_ELEMENTS / 2 / len,
            ([false, false], false) => BATCH_ELEMENTS / len,
            (_, true) => (STAGED_ELEMENTS / len).max(MAX_LANES).min(MAX_SCRATCH / 8 / len),
            (_, false) => STAGED_ELEMENTS / len,
        };
        // No result depends on the batches, so they can be cut to suit the threads.
        let threads = self.engine.threads_for((outer.len() * lines * len).saturating_mul(kernels.cost));
        let most = most.min(lines.div_ceil(threads.div_ceil(outer.len()))).clamp(1, MAX_WIDTH);
        let width = even_size(lines, most, if is_transposed && most >= MAX_LANES { MAX_LANES } else { 1 }).min(lines);
        let strips = lines.div_ceil(width);

        let floats = |side: usize| (width * lens[side] * dtype.size() / 4).next_multiple_of(MAX_LANES);
        let staged = [0, 1].map(|side| if is_staged[side] { floats(side) } else { 0 });
        let is_past_caches = (outer.len() * lines * len).saturating_mul(2 * dtype.size()) > CACHED_BYTES;
        let streams = is_past_caches && !across && !is_staged[1] && STREAMED_LENS.contains(&len);
        let held_len = if streams { len.next_multiple_of(MAX_LANES) } else { 0 };
        let held = pipeline::HELD_ROWS * held_len;
        let scratch = staged[0] + staged[1] + held + kernels.scratch * width.next_multiple_of(MAX_LANES);
        let unit_cost = (width * (len + MAX_LANES)).saturating_mul(kernels.cost);
        let load = Workload { op: self.op, units: outer.len() * strips, unit_cost, scratch };
        (scratch <= MAX_SCRATCH).then(|| {
            self.engine.spread(load, &|units, scratch| {
                for unit in units.flatten() {
                    let (at, strip) = (outer.locate(unit / strips), part(unit % strips, width, lines));
                    let [(x, input, input_size), (result, output, output_size)] = [0, 1].map(|side| {
                        let matrix =
                            views[side].matrix(at[1 + side], [line_strides[side], strides[side]]).at(strip.start, 0);
                        let (matrix, size) = match across {
                            true => (matrix.transposed(), [lens[side], strip.len()]),
                            false => (matrix, [strip.len(), lens[side]]),
                        };
                        let room = Matrix::row_major(scratch.wrapping_add(side * staged[0]), dtype, size[1]);
                        (matrix, if is_staged[side] { room } else { matrix }, size)
                    });
                    let scratch = scratch.wrapping_add(staged[0] + staged[1]);
                    let streaming = streams.then(|| Matrix::row_major(scratch, DType::F32, held_len));
                    let scratch = scratch.wrapping_add(held);
                    // SAFETY: `strip` and `at` select lines within both views, which no other unit has. The scratch
                    // starts with `staged` floats for each side that is staged.
                    unsafe {
                        if is_staged[0] {
                            move_block(self.engine.isa, x, input, input_size);
                        }
                        kernel(Batch { input, output, lines: strip.len(), len: lens[0], scratch, streaming });
                        if is_staged[1] {
                            move_block(self.engine.isa, output, result, output_size);
                        }
                    }
                }
            })
        })
    }
}
