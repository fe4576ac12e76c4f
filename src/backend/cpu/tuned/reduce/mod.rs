//! Reductions along any axes, as a tree.
//!
//! A *line* is the elements that are reduced to one result. Lines are cut into *leaves*. A kernel reduces a leaf to a
//! state for each of its lines, and the states are merged pairwise. With few lines, each is also cut into *splits* of
//! several leaves for the threads. All cuts depend on the shape alone, so the number of threads does not change a
//! result.

mod arg_extremum;
mod folds;
mod kernels;

use std::ops::Range;

use super::block::move_block;
use super::engine::{Engine, Workload, even_size, part};
use super::matrix::Matrix;
use super::simd::MAX_LANES;
use super::view::{View, take_block_axis, walk_in_memory_order};
use crate::layout::{Layout, Walk};
use crate::{DType, Result};
pub(super) use kernels::ReduceKernels;
use kernels::{Leaf, States};

/// The most lines in a unit of work. When they lie side by side, they cover a 4 KiB page of each row.
const MAX_WIDTH: usize = 1024;
/// The most rows in a leaf of lines that lie side by side. They are 8 groups of 8, which are merged serially.
const LEAF_ROWS: usize = 64;
/// The elements of a leaf that is staged in scratch memory, so that it stays in L1.
const STAGED_ELEMENTS: usize = 4096;
/// With fewer units of work than this, long lines are split among the threads.
const ENOUGH_UNITS: usize = 32;
/// The fewest elements of such a split.
const SPLIT_ELEMENTS: usize = 1 << 15;

pub(super) struct Reduce<'a> {
    pub op: &'static str,
    pub kernels: ReduceKernels,
    /// The input, viewed along the axes that are kept.
    pub x: View<'a>,
    /// The input's layout along the axes that are reduced. Its offset is ignored.
    pub along: Layout,
    /// What each result is divided by.
    pub divisor: Option<f64>,
    /// The output, which is contiguous and has an element for each of `x`.
    pub output: View<'a>,
}

/// How a reduction is cut into units of work and leaves.
struct ReducePlan<'a> {
    engine: Engine<'a>,
    reduce: &'a Reduce<'a>,
    /// The walk over the kept axes other than that of `lines`, in `x` and in the output.
    outer: Walk,
    /// The size of the kept axis whose lines are reduced together.
    lines: usize,
    /// That axis's strides in `x` and in the output.
    line_strides: [isize; 2],
    /// The lines in a unit of work.
    width: usize,
    /// The walk over the reduced axes other than that of `run_len`. Each of its positions starts a *run* along that
    /// axis.
    runs: Walk,
    /// The size of the reduced axis that leaves are cut from, and below it that axis's stride.
    run_len: usize,
    stride: isize,
    leaf_len: usize,
    leaves_in_a_run: usize,
    /// Whether the kernel has a line in each lane. Otherwise its vectors run along a line.
    across: bool,
    /// Whether each leaf is first copied to scratch memory, to change its dtype or its layout.
    is_staged: bool,
}

impl Reduce<'_> {
    /// `temporary` allocates that many bytes, aligned to a cache line, until the op ends.
    ///
    /// # Safety
    /// Each position of `x` plus each position of `along` is an element of the input, and the kernels are for its
    /// dtype. Nothing else uses the output or writes `x` meanwhile.
    pub unsafe fn compute(&self, engine: Engine, temporary: &dyn Fn(usize) -> Result<*mut u8>) -> Result<()> {
        let plan = ReducePlan::new(engine, self);
        let (units, leaves) =
            (plan.outer.len() * plan.lines.div_ceil(plan.width), plan.runs.len() * plan.leaves_in_a_run);
        let unit_elements = plan.width * self.along.len();
        let least_split = SPLIT_ELEMENTS.max(if plan.across { 4 * LEAF_ROWS * plan.width } else { 0 });
        let splits = (ENOUGH_UNITS / units).min(unit_elements / least_split).clamp(1, leaves);
        let leaves_of = |taken: Range<usize>| taken.start * leaves / splits..taken.end * leaves / splits;

        let staged = if plan.is_staged { plan.floats(plan.width * plan.leaf_len) } else { 0 };
        let load = Workload {
            op: self.op,
            units: units * splits,
            unit_cost: (unit_elements / splits).saturating_mul(self.kernels.cost * if plan.is_staged { 2 } else { 1 }),
            scratch: staged + (leaves.ilog2() as usize + 2) * plan.states_len(),
        };
        let kept = if splits > 1 {
            temporary(units * splits * plan.states_len() * size_of::<f32>())?
        } else {
            std::ptr::null_mut()
        };
        let kept = Matrix::row_major(kept, DType::F32, plan.states_len());
        // SAFETY: each unit has its own results, and each split its own row of `kept`, which is merged only after all
        // threads have finished. The scratch holds a staged leaf, and then states for each level of the tree.
        unsafe {
            engine.spread(load, &|tasks, scratch| {
                let stack = scratch.add(staged);
                for task in tasks.flatten() {
                    let (unit, taken) = (task / splits, task % splits);
                    let (elements, output, lines) = plan.unit(unit);
                    let states = plan.states(if splits > 1 { kept.row_mut(task) } else { stack });
                    let tree = Tree { plan: &plan, elements, lines, staged: scratch };
                    tree.fold(leaves_of(taken..taken + 1), states, stack.add(plan.states_len()));
                    if splits == 1 {
                        plan.write_results(states, lines, output);
                    }
                }
            })?;
            for unit in (0..units).filter(|_| splits > 1) {
                let (_, output, lines) = plan.unit(unit);
                let states = |taken: usize| plan.states(kept.row_mut(unit * splits + taken));
                for span in (0..=splits.ilog2()).map(|level| 1 << level) {
                    for middle in (span..splits).step_by(2 * span) {
                        let halves = [middle - span..middle, middle..splits.min(middle + span)];
                        let counts = halves.map(|half| plan.count(leaves_of(half)));
                        (self.kernels.merge)([states(middle - span), states(middle)], lines, counts);
                    }
                }
                plan.write_results(states(0), lines, output);
            }
        }
        Ok(())
    }
}

impl<'a> ReducePlan<'a> {
    fn new(engine: Engine<'a>, reduce: &'a Reduce<'a>) -> Self {
        let (x, kernels) = (reduce.x, &reduce.kernels);
        let results = Layout { offset: reduce.output.layout.offset, ..Layout::dense(x.layout.shape.clone()) };
        let mut outer = walk_in_memory_order([x.layout, &results]);
        let mut runs = walk_in_memory_order([&reduce.along]);
        runs.origin[0] = 0;
        let (lines, [line_stride, output_stride, ..]) =
            take_block_axis(&mut outer, runs.axes.last().map_or(1, |axis| axis.0).max(32));
        let (run_len, [stride, ..]) = take_block_axis(&mut runs, lines.max(32));

        // A few lines side by side would leave most lanes empty, so they are transposed and reduced along. Short
        // contiguous lines are transposed the other way for the same reason.
        let is_side_by_side = line_stride != 0 && line_stride.unsigned_abs() < stride.unsigned_abs();
        let across = is_side_by_side && lines > 4 || run_len < MAX_LANES && lines > run_len;
        let is_staged = x.dtype != kernels.dtype || if across { line_stride != 1 } else { stride != 1 && run_len > 1 };
        let (width, leaf_len) = match (across, is_staged) {
            (true, false) => (even_size(lines, MAX_WIDTH, MAX_LANES), LEAF_ROWS),
            (true, true) => {
                let width = even_size(lines, STAGED_ELEMENTS / run_len.clamp(4, 16), MAX_LANES);
                (width, (STAGED_ELEMENTS / width).next_multiple_of(8).min(LEAF_ROWS))
            }
            (false, _) if is_side_by_side => (lines, kernels.leaf_len.min(STAGED_ELEMENTS / lines)),
            (false, false) => ((2 * SPLIT_ELEMENTS / run_len).clamp(1, MAX_WIDTH), kernels.leaf_len),
            (false, true) => ((STAGED_ELEMENTS / run_len).clamp(1, MAX_WIDTH), kernels.leaf_len.min(STAGED_ELEMENTS)),
        };
        let (width, leaf_len) = (width.min(lines), leaf_len.min(run_len));
        let (line_strides, leaves_in_a_run) = ([line_stride, output_stride], run_len.div_ceil(leaf_len));
        Self {
            engine,
            reduce,
            outer,
            lines,
            line_strides,
            width,
            runs,
            run_len,
            stride,
            leaf_len,
            leaves_in_a_run,
            across,
            is_staged,
        }
    }

    /// The floats that hold this many elements, in whole cache lines.
    fn floats(&self, elements: usize) -> usize {
        (elements * self.reduce.kernels.dtype.size() / 4).next_multiple_of(MAX_LANES)
    }

    /// The floats that hold the states of a unit.
    fn states_len(&self) -> usize {
        2 * self.floats(self.width)
    }

    fn states(&self, start: *mut f32) -> States {
        States([start.cast(), start.wrapping_add(self.floats(self.width)).cast()])
    }

    /// Gives a unit's first run, with a row for each line; its results, as one row; and its number of lines.
    fn unit(&self, unit: usize) -> (Matrix, Matrix, usize) {
        let strips = self.lines.div_ceil(self.width);
        let (at, strip) = (self.outer.locate(unit / strips), part(unit % strips, self.width, self.lines));
        let elements = self.reduce.x.matrix(at[0], [self.line_strides[0], self.stride]).at(strip.start, 0);
        (elements, self.reduce.output.matrix(at[1], [0, self.line_strides[1]]).at(0, strip.start), strip.len())
    }

    /// The elements that a line has in these leaves.
    fn count(&self, leaves: Range<usize>) -> f64 {
        let before =
            |leaf: usize| leaf / self.leaves_in_a_run * self.run_len + leaf % self.leaves_in_a_run * self.leaf_len;
        (before(leaves.end) - before(leaves.start)) as f64
    }

    /// Turns the final states of some lines into their results, and writes those to the output.
    ///
    /// # Safety
    /// `states` holds a state for each of `lines`, and `output` has a row of that many elements, which nothing else
    /// uses.
    unsafe fn write_results(&self, states: States, lines: usize, output: Matrix) {
        let kernels = &self.reduce.kernels;
        // SAFETY: the caller guarantees a state and an output element for each line, and `finish` leaves the results in
        // the first array of `states`.
        unsafe {
            (kernels.finish)(states, lines, self.reduce.divisor);
            move_block(self.engine.isa, Matrix::row_major(states.0[0], kernels.results, lines), output, [1, lines]);
        }
    }
}

/// The tree that reduces one unit's lines, on one thread.
struct Tree<'a> {
    plan: &'a ReducePlan<'a>,
    elements: Matrix,
    lines: usize,
    /// Room for a leaf, if leaves are staged.
    staged: *mut f32,
}

impl Tree<'_> {
    /// Reduces a range of leaves into `states`, by halving it. The recursion is at most 31 deep.
    ///
    /// # Safety
    /// The range is not empty and is within the lines' leaves. `states` has room for the unit's states, and `spare` for
    /// those of each level below.
    unsafe fn fold(&self, leaves: Range<usize>, states: States, spare: *mut f32) {
        let plan = self.plan;
        // SAFETY: both halves are non-empty ranges of the caller's leaves. The later half keeps its states in the first
        // level of `spare`, and passes on the rest.
        unsafe {
            if leaves.len() == 1 {
                return self.fold_leaf(leaves.start, states);
            }
            let (middle, later) = (leaves.start.midpoint(leaves.end), plan.states(spare));
            let halves = [leaves.start..middle, middle..leaves.end];
            self.fold(halves[0].clone(), states, spare);
            self.fold(halves[1].clone(), later, spare.wrapping_add(plan.states_len()));
            (plan.reduce.kernels.merge)([states, later], self.lines, halves.map(|half| plan.count(half)));
        }
    }

    /// # Safety
    /// `index` is one of the lines' leaves, and `states` has room for the unit's states.
    unsafe fn fold_leaf(&self, index: usize, states: States) {
        let (plan, kernels) = (self.plan, &self.plan.reduce.kernels);
        let positions = part(index % plan.leaves_in_a_run, plan.leaf_len, plan.run_len);
        let run = plan.runs.locate(index / plan.leaves_in_a_run)[0] as isize;
        let (mut elements, mut size) =
            (self.elements.offset(run).at(0, positions.start), [self.lines, positions.len()]);
        if plan.across {
            (elements, size) = (elements.transposed(), [size[1], size[0]]);
        }
        // SAFETY: `positions` are within one run of `x`, and `staged` holds `width` by `leaf_len` elements. The plan
        // stages each leaf that lacks the kernel's dtype or contiguous rows.
        unsafe {
            if plan.is_staged {
                let staged = Matrix::row_major(self.staged, kernels.dtype, size[1]);
                move_block(plan.engine.isa, elements, staged, size);
                elements = staged;
            }
            let leaf = Leaf { elements, lines: self.lines, len: positions.len(), first: positions.start };
            (if plan.across { kernels.across } else { kernels.along })(leaf, states);
        }
    }
}
