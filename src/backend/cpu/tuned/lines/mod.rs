//! Ops that make each line along an axis from the same line of their input, a batch of lines at a time.

pub(super) mod norm;
mod pipeline;
pub(super) mod resample;
pub(super) mod scan;
pub(super) mod softmax;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use super::block::{Grid, move_block};
use super::engine::{CACHED_BYTES, Engine, Workload, even_size, part};
use super::simd::MAX_LANES;
use super::view::{View, take_block_axis, walk_in_memory_order};
use crate::{DType, Result};

/// The elements of a batch that is staged, so that it stays in L1.
const STAGED_ELEMENTS: usize = 2048;
/// The elements of a batch that is read in place.
const BATCH_ELEMENTS: usize = 1 << 16;
/// The most lines in a batch. Side by side, they are a page of each row.
const MAX_WIDTH: usize = 1024;
/// A thread keeps its scratch memory, so lines that would need more floats than this are left to the shader.
const MAX_SCRATCH: usize = 1 << 20;
/// The lines that are worth streaming: shorter ones are mostly ends, and longer ones leave L2 between sweeps.
const STREAMED_LENS: RangeInclusive<usize> = 128..=1 << 16;

/// An input and an output of one shape but for `axis`.
///
/// For every unsafe function that takes it: nothing else uses the output or writes the input meanwhile.
pub(super) struct Lines<'a> {
    pub engine: Engine<'a>,
    pub op: &'static str,
    pub x: View<'a>,
    pub output: View<'a>,
    pub axis: usize,
}

/// Some lines, in the dtype that they are computed in. Both grids have adjacent columns.
#[derive(Clone, Copy)]
struct Batch {
    input: Grid,
    output: Grid,
    lines: usize,
    /// The length of the input's lines.
    len: usize,
    /// [`Sweeps::scratch`] floats for each line, and for enough more to make whole vectors.
    scratch: *mut f32,
    /// If the results should go around the caches: room for [`pipeline::HELD_ROWS`] lines that are under way.
    streaming: Option<Grid>,
}

type Kernel<'a> = &'a (dyn Fn(Batch) + Sync);

/// An op's kernels. It has at least one.
struct Sweeps<'a> {
    dtype: DType,
    /// For a batch whose rows are its lines.
    along: Option<Kernel<'a>>,
    /// For a batch whose columns are its lines.
    across: Option<Kernel<'a>>,
    /// The multiply-adds that take as long as an element.
    cost: usize,
    scratch: usize,
}

impl Lines<'_> {
    /// Stages what the kernels cannot use in place, or declines if that takes too much memory.
    unsafe fn sweep(&self, sweeps: Sweeps) -> Option<Result<()>> {
        let (views, axis, dtype) = ([self.x, self.output], self.axis, sweeps.dtype);
        let lens = views.map(|view| view.layout.shape[axis]);
        let steps = [0, 1].map(|side| if lens[side] == 1 { 1 } else { views[side].layout.strides[axis] });
        let (others, len) = (views.map(|view| view.layout.without(axis)), lens[0].max(lens[1]));
        // Neighbouring lines are those of the output, unless its own lines are adjacent.
        let leader = usize::from(steps[1] != 1);
        let mut outer = walk_in_memory_order([&others[leader], &others[0], &others[1]]);
        let (lines, [_, input_step, output_step, _]) = take_block_axis(&mut outer, len.max(32));
        let line_steps = [input_step, output_step];

        let is_long_to_stage = lines * len > MAX_SCRATCH / 4;
        let suits_across = steps[1] != 1 && (lines > 4 || is_long_to_stage) || len < MAX_LANES && lines > len;
        let across = sweeps.across.filter(|_| suits_across || sweeps.along.is_none());
        let (kernel, across) = (across.or(sweeps.along)?, across.is_some());
        let is_adjacent = |side: usize| if across { line_steps[side] == 1 || lines == 1 } else { steps[side] == 1 };
        let is_staged = [0, 1].map(|side| views[side].dtype != dtype || !is_adjacent(side));
        let is_transposed = across || !is_adjacent(0) || !is_adjacent(1);
        let most = match (is_staged, is_transposed) {
            // Lines too long to stay in cache between sweeps are at least read in long runs.
            ([false, false], true) if len > 256 => MAX_WIDTH,
            ([false, false], true) => BATCH_ELEMENTS / 2 / len,
            ([false, false], false) => BATCH_ELEMENTS / len,
            (_, true) => (STAGED_ELEMENTS / len).max(MAX_LANES).min(MAX_SCRATCH / 8 / len),
            (_, false) => STAGED_ELEMENTS / len,
        };
        // No result depends on the batches, so they can be cut to suit the threads.
        let threads = self.engine.threads_for((outer.len() * lines * len).saturating_mul(sweeps.cost));
        let most = most.min(lines.div_ceil(threads.div_ceil(outer.len()))).clamp(1, MAX_WIDTH);
        let width = even_size(lines, most, if is_transposed && most >= MAX_LANES { MAX_LANES } else { 1 }).min(lines);
        let strips = lines.div_ceil(width);

        let floats = |side: usize| (width * lens[side] * dtype.size() / 4).next_multiple_of(MAX_LANES);
        let staged = [0, 1].map(|side| if is_staged[side] { floats(side) } else { 0 });
        let is_past_caches = (outer.len() * lines * len).saturating_mul(2 * dtype.size()) > CACHED_BYTES;
        let streams = is_past_caches && !across && !is_staged[1] && STREAMED_LENS.contains(&len);
        let held_len = if streams { len.next_multiple_of(MAX_LANES) } else { 0 };
        let held = pipeline::HELD_ROWS * held_len;
        let scratch = staged[0] + staged[1] + held + sweeps.scratch * width.next_multiple_of(MAX_LANES);
        let unit_cost = (width * (len + MAX_LANES)).saturating_mul(sweeps.cost);
        let load = Workload { op: self.op, units: outer.len() * strips, unit_cost, scratch };
        (scratch <= MAX_SCRATCH).then(|| {
            self.engine.spread(load, &|units, scratch| {
                for unit in units.flatten() {
                    let (at, strip) = (outer.locate(unit / strips), part(unit % strips, width, lines));
                    let [(x, input, input_size), (result, output, output_size)] = [0, 1].map(|side| {
                        let grid = views[side].grid(at[1 + side], [line_steps[side], steps[side]]).at(strip.start, 0);
                        let (grid, size) = match across {
                            true => (grid.transposed(), [lens[side], strip.len()]),
                            false => (grid, [strip.len(), lens[side]]),
                        };
                        let room = Grid::dense(scratch.wrapping_add(side * staged[0]), dtype, size[1]);
                        (grid, if is_staged[side] { room } else { grid }, size)
                    });
                    let scratch = scratch.wrapping_add(staged[0] + staged[1]);
                    let streaming = streams.then(|| Grid::dense(scratch, DType::F32, held_len));
                    let scratch = scratch.wrapping_add(held);
                    // SAFETY: the lines lie within the views, no other unit has them, and they fit the scratch.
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
