//! Reductions along any axes, as a tree.
//!
//! A *line* is the elements behind one result. Lines are cut into leaves, which a kernel takes to a state for each
//! line, and states merge pairwise. The cuts depend on the shape alone, so the threads do not change a result.

mod folds;
mod kernels;
mod search;

use std::ops::Range;

use super::block::{Grid, move_block};
use super::engine::{Engine, Workload, even_size, part};
use super::simd::MAX_LANES;
use super::view::{View, take_block_axis, walk_in_memory_order};
use crate::layout::{Layout, Walk};
use crate::{DType, Result};
pub(super) use kernels::Kernels;
use kernels::{Leaf, States};

/// The most lines that are worked on together. Side by side, they are a page of each row.
const MAX_WIDTH: usize = 1024;
/// The most rows in a leaf of lines that lie side by side: 8 groups, merged one after another.
const LEAF_ROWS: usize = 64;
/// The elements of a leaf that is staged, so that it stays in L1.
const STAGED_ELEMENTS: usize = 4096;
/// With fewer units than this, long lines are cut into parts for the threads.
const ENOUGH_UNITS: usize = 32;
/// The least elements of such a part.
const PART_ELEMENTS: usize = 1 << 15;

pub(super) struct Reduce<'a> {
    pub op: &'static str,
    pub kernels: Kernels,
    /// It is viewed along the axes that are kept.
    pub x: View<'a>,
    /// The axes that are reduced. Its offset is ignored.
    pub along: Layout,
    /// What each result is divided by.
    pub divisor: Option<f64>,
    /// It is contiguous, with an element for each of `x`.
    pub output: View<'a>,
}

/// How the work is cut.
struct Plan<'a> {
    engine: Engine<'a>,
    reduce: &'a Reduce<'a>,
    /// Over the other kept axes, in `x` and in the output.
    outer: Walk,
    /// The kept axis whose lines are worked on together, and how many of them.
    lines: usize,
    line_steps: [isize; 2],
    width: usize,
    /// Over the other reduced axes.
    runs: Walk,
    /// The reduced axis that leaves are cut from.
    run_len: usize,
    step: isize,
    leaf_len: usize,
    leaves_in_a_run: usize,
    /// Whether the kernel's vectors hold neighbouring lines.
    across: bool,
    is_staged: bool,
}

impl Reduce<'_> {
    /// `temporary` gives that many bytes until the op ends.
    ///
    /// # Safety
    /// Every sum of positions in `x` and `along` is an element. Nothing else uses the output or writes `x` meanwhile.
    pub unsafe fn compute(&self, engine: Engine, temporary: &dyn Fn(usize) -> Result<*mut u8>) -> Result<()> {
        let plan = Plan::new(engine, self);
        let (units, leaves) =
            (plan.outer.len() * plan.lines.div_ceil(plan.width), plan.runs.len() * plan.leaves_in_a_run);
        let unit_elements = plan.width * self.along.len();
        let least_part = PART_ELEMENTS.max(if plan.across { 4 * LEAF_ROWS * plan.width } else { 0 });
        let parts = (ENOUGH_UNITS / units).min(unit_elements / least_part).clamp(1, leaves);
        let leaves_of =
            |parts_taken: Range<usize>| parts_taken.start * leaves / parts..parts_taken.end * leaves / parts;

        let staged = if plan.is_staged { plan.floats(plan.width * plan.leaf_len) } else { 0 };
        let load = Workload {
            op: self.op,
            units: units * parts,
            unit_cost: (unit_elements / parts).saturating_mul(self.kernels.cost * if plan.is_staged { 2 } else { 1 }),
            scratch: staged + (leaves.ilog2() as usize + 2) * plan.states_len(),
        };
        let kept = if parts > 1 {
            temporary(units * parts * plan.states_len() * size_of::<f32>())?
        } else {
            std::ptr::null_mut()
        };
        let kept = Grid::dense(kept, DType::F32, plan.states_len());
        // SAFETY: each unit has its own results and each part its own states; the scratch has a state for each level.
        unsafe {
            engine.spread(load, &|tasks, scratch| {
                let stack = scratch.add(staged);
                for task in tasks.flatten() {
                    let (unit, taken) = (task / parts, task % parts);
                    let (elements, output, lines) = plan.unit(unit);
                    let states = plan.states(if parts > 1 { kept.row(task) } else { stack });
                    let tree = Tree { plan: &plan, elements, lines, staged: scratch };
                    tree.fold(leaves_of(taken..taken + 1), states, stack.add(plan.states_len()));
                    if parts == 1 {
                        plan.deliver(states, lines, output);
                    }
                }
            })?;
            for unit in (0..units).filter(|_| parts > 1) {
                let (_, output, lines) = plan.unit(unit);
                let states = |taken: usize| plan.states(kept.row(unit * parts + taken));
                for span in (0..=parts.ilog2()).map(|level| 1 << level) {
                    for middle in (span..parts).step_by(2 * span) {
                        let halves = [middle - span..middle, middle..parts.min(middle + span)];
                        let counts = halves.map(|half| plan.count(leaves_of(half)));
                        (self.kernels.merge)([states(middle - span), states(middle)], lines, counts);
                    }
                }
                plan.deliver(states(0), lines, output);
            }
        }
        Ok(())
    }
}

impl<'a> Plan<'a> {
    fn new(engine: Engine<'a>, reduce: &'a Reduce<'a>) -> Self {
        let (x, kernels) = (reduce.x, &reduce.kernels);
        let results = Layout { offset: reduce.output.layout.offset, ..Layout::dense(x.layout.shape.clone()) };
        let mut outer = walk_in_memory_order([x.layout, &results]);
        let mut runs = walk_in_memory_order([&reduce.along]);
        runs.origin[0] = 0;
        let (lines, [line_step, output_step, ..]) =
            take_block_axis(&mut outer, runs.axes.last().map_or(1, |axis| axis.0).max(32));
        let (run_len, [step, ..]) = take_block_axis(&mut runs, lines.max(32));

        // A few channels are better transposed than left in the corner of a vector, and so are short lines.
        let is_side_by_side = line_step != 0 && line_step.unsigned_abs() < step.unsigned_abs();
        let across = is_side_by_side && lines > 4 || run_len < MAX_LANES && lines > run_len;
        let is_staged = x.dtype != kernels.dtype || if across { line_step != 1 } else { step != 1 && run_len > 1 };
        let (width, leaf_len) = match (across, is_staged) {
            (true, false) => (even_size(lines, MAX_WIDTH, MAX_LANES), LEAF_ROWS),
            (true, true) => {
                let width = even_size(lines, STAGED_ELEMENTS / run_len.clamp(4, 16), MAX_LANES);
                (width, (STAGED_ELEMENTS / width).next_multiple_of(8).min(LEAF_ROWS))
            }
            (false, _) if is_side_by_side => (lines, kernels.leaf_len.min(STAGED_ELEMENTS / lines)),
            (false, false) => ((2 * PART_ELEMENTS / run_len).clamp(1, MAX_WIDTH), kernels.leaf_len),
            (false, true) => ((STAGED_ELEMENTS / run_len).clamp(1, MAX_WIDTH), kernels.leaf_len.min(STAGED_ELEMENTS)),
        };
        let (width, leaf_len) = (width.min(lines), leaf_len.min(run_len));
        let (line_steps, leaves_in_a_run) = ([line_step, output_step], run_len.div_ceil(leaf_len));
        Self {
            engine,
            reduce,
            outer,
            lines,
            line_steps,
            width,
            runs,
            run_len,
            step,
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

    /// A unit's first run, with a row for each line; its results, as a row; and the number of its lines.
    fn unit(&self, unit: usize) -> (Grid, Grid, usize) {
        let strips = self.lines.div_ceil(self.width);
        let (at, strip) = (self.outer.locate(unit / strips), part(unit % strips, self.width, self.lines));
        let elements = self.reduce.x.grid(at[0], [self.line_steps[0], self.step]).at(strip.start, 0);
        (elements, self.reduce.output.grid(at[1], [0, self.line_steps[1]]).at(0, strip.start), strip.len())
    }

    /// The elements that a line has in these leaves.
    fn count(&self, leaves: Range<usize>) -> f64 {
        let before =
            |leaf: usize| leaf / self.leaves_in_a_run * self.run_len + leaf % self.leaves_in_a_run * self.leaf_len;
        (before(leaves.end) - before(leaves.start)) as f64
    }

    unsafe fn deliver(&self, states: States, lines: usize, output: Grid) {
        let kernels = &self.reduce.kernels;
        // SAFETY: there is a state and an element of the output for each line.
        unsafe {
            (kernels.finish)(states, lines, self.reduce.divisor);
            move_block(self.engine.isa, Grid::dense(states.0[0], kernels.results, lines), output, [1, lines]);
        }
    }
}

/// One unit's lines, on one thread.
struct Tree<'a> {
    plan: &'a Plan<'a>,
    elements: Grid,
    lines: usize,
    /// Room for a leaf, if they are staged.
    staged: *mut f32,
}

impl Tree<'_> {
    /// `spare` has room for the states of each level below. There are at most 31.
    unsafe fn fold(&self, leaves: Range<usize>, states: States, spare: *mut f32) {
        let plan = self.plan;
        // SAFETY: the contract is the same.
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

    unsafe fn fold_leaf(&self, index: usize, states: States) {
        let (plan, kernels) = (self.plan, &self.plan.reduce.kernels);
        let positions = part(index % plan.leaves_in_a_run, plan.leaf_len, plan.run_len);
        let run = plan.runs.locate(index / plan.leaves_in_a_run)[0] as isize;
        let start = self.elements.start.wrapping_offset(run * self.elements.dtype.size() as isize);
        let (mut elements, mut size) =
            (Grid { start, ..self.elements }.at(0, positions.start), [self.lines, positions.len()]);
        if plan.across {
            (elements, size) = (elements.transposed(), [size[1], size[0]]);
        }
        // SAFETY: the leaf lies within `x`, and fits the room for it.
        unsafe {
            if plan.is_staged {
                let staged = Grid::dense(self.staged, kernels.dtype, size[1]);
                move_block(plan.engine.isa, elements, staged, size);
                elements = staged;
            }
            let leaf = Leaf { elements, lines: self.lines, len: positions.len(), first: positions.start };
            (if plan.across { kernels.across } else { kernels.along })(leaf, states);
        }
    }
}
