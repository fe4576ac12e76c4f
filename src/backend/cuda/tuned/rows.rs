//! Reductions, softmax and norms along rows of adjacent elements, with a team of threads for each row.
//!
//! Ops along other axes are left to the shaders, which interleave their teams so that loads still coalesce.

use super::BoundOp;
use super::launch::{KernelLaunch, Words, type_code, words};
use super::lines::{starts_aligned, vector_len};
use super::source::{KernelFile, Specialisation};
use crate::layout::{Layout, Shape, Walk};
use crate::op::{Limits, Norm, Reduce, Reduction, Softmax};
use crate::{DType, Result};

/// The most elements that a thread keeps in registers. A block of [`MAX_TEAM`] threads has 64 registers for each.
const MAX_KEPT: usize = 32;
const MAX_TEAM: usize = 1024;
/// The packs that a team folds in one pass of a reduction.
const CHUNK_PACKS: usize = 2048;
/// The threads that keep a multiprocessor's loads going.
const BUSY_THREADS: usize = 1024;

/// The threads that share each of `lines` lines of `packs` packs. A thread takes `share` packs, or fewer where that
/// would leave multiprocessors idle.
pub(super) fn team_size(bound: &BoundOp, lines: usize, packs: usize, share: usize) -> usize {
    let to_fill = bound.cuda.context.gpu.multiprocessors as usize * BUSY_THREADS / lines;
    // A team of more than a warp needs barriers, which pay only if a thread still has a few packs.
    let worthwhile = packs.min(32).max(packs.div_ceil(4));
    // Eight adjacent packs fill a cache line.
    packs.div_ceil(share).max(to_fill.max(8).min(worthwhile)).next_power_of_two()
}

/// The `Rows` of `rows.cuh`: `count` rows of `len` adjacent elements, with a team of threads for each.
struct Rows {
    count: usize,
    len: usize,
    dtype: DType,
    aligned: bool,
    team_size: usize,
    /// The threads in a block.
    threads: usize,
}

impl Rows {
    fn new(bound: &BoundOp, count: usize, len: usize, dtype: DType, starts: &Walk) -> Self {
        let width = vector_len(dtype);
        let team_size = team_size(bound, count, len.div_ceil(width), bound.tuning.row_share / width).min(MAX_TEAM);
        let threads = bound.tuning.row_threads.max(team_size);
        Self { count, len, dtype, aligned: starts_aligned(starts, 0, width), team_size, threads }
    }

    /// The rows of the op's first input along `axis`, and a launch with the arguments that softmax and the norms both
    /// start with. `is_aligned` says whether the op's other inputs allow vector loads.
    fn along(axis: usize, bound: &BoundOp, kernel: Specialisation, is_aligned: bool) -> (Self, KernelLaunch) {
        let x = &bound.op.inputs[0];
        let starts = Walk::new(&[&x.layout.without(axis)]);
        let rows = Self::new(bound, starts.len(), x.shape()[axis], x.dtype, &starts);
        let launch = rows.launch(kernel, is_aligned).pointer(bound.input_addresses[0]).pointer(bound.output_address);
        let launch = launch.structure(&rows.words()).walk(&starts);
        (rows, launch)
    }

    /// A launch of `kernel` at the sizes for these rows. Without `may_be_whole`, it checks each access's alignment.
    fn launch(&self, kernel: Specialisation, may_be_whole: bool) -> KernelLaunch {
        let width = vector_len(self.dtype);
        let is_whole = may_be_whole && self.aligned && self.len.is_multiple_of(width);
        let share = self.len.div_ceil(width * self.team_size);
        // Only a few counts are compiled, so that rows which keep growing need few kernels.
        let kept = if share == 3 || share == 6 { share } else { share.next_power_of_two() }.min(MAX_KEPT / width);
        let sizes = [self.team_size, is_whole.into(), kept, (share > kept).into()];
        KernelLaunch::new(kernel.with_sizes(&sizes, self.threads, 0))
    }

    fn words(&self) -> Words {
        words(&[], &[self.count, self.len, self.aligned.into()].map(|number| number as isize))
    }

    /// Runs a team for each row. `sweeps` is the number of passes over a row, for the work budget.
    ///
    /// # Safety
    /// `launch` must come from [`Self::launch`]. Its arguments must match its kernel, and describe these rows and room
    /// for their results.
    unsafe fn run(&self, bound: &BoundOp, launch: KernelLaunch, sweeps: u64) -> Result<bool> {
        let work = sweeps * self.count as u64 * self.len as u64 * Limits::ELEMENT_WORK;
        // SAFETY: the caller guarantees the arguments for `self.count` teams, and a team past the last row touches no
        // memory.
        unsafe { launch.run(bound, self.count.div_ceil(self.threads / self.team_size), work)? };
        Ok(true)
    }
}

fn is_adjacent(layout: &Layout, axis: usize) -> bool {
    layout.shape[axis] == 1 || layout.strides[axis] == 1
}

pub(super) fn softmax(bound: &BoundOp, family: &Softmax) -> Result<bool> {
    let (x, axis) = (&bound.op.inputs[0], family.axis);
    let is_last = x.shape()[axis + 1..].iter().all(|&size| size == 1);
    let kernel = KernelFile::Softmax.specialised([x.dtype; 2], family.log.into(), bound.tuning);
    let Some(kernel) = kernel.filter(|_| is_last && is_adjacent(&x.layout, axis)) else {
        return Ok(false);
    };
    let (rows, launch) = Rows::along(axis, bound, kernel, true);
    // SAFETY: the arguments follow `softmax_rows`. The rows are those of the input's view, and the dense output has the
    // same shape and dtype.
    unsafe { rows.run(bound, launch, 4) }
}

pub(super) fn norm(bound: &BoundOp, family: &Norm) -> Result<bool> {
    let x = &bound.op.inputs[0];
    let axis = x.layout.rank() - 1;
    let form = 2 * (bound.op.inputs.len() - 1) + usize::from(family.centred);
    let kernel = KernelFile::Norm.specialised([x.dtype, bound.op.outputs[0].dtype], form, bound.tuning);
    let Some(kernel) = kernel.filter(|_| is_adjacent(&x.layout, axis)) else {
        return Ok(false);
    };
    let is_aligned = |layout: &Layout| layout.strides[0] == 1 && layout.offset.is_multiple_of(vector_len(x.dtype));
    // The `Affine` of `norm_rows.cu`, for the weight or the bias.
    let affine = |input: usize| {
        let layout = bound.op.inputs.get(input).map(|spec| &spec.layout);
        let (start, stride) = layout.map_or((0, 0), |layout| (layout.offset, layout.strides[0]));
        let aligned = layout.is_some_and(is_aligned);
        words(&[bound.address(layout.map(|_| input))], &[start as isize, stride, aligned.into(), 0])
    };
    let (rows, launch) = Rows::along(axis, bound, kernel, bound.op.inputs[1..].iter().all(|it| is_aligned(&it.layout)));
    let launch = launch.structure(&affine(1)).structure(&affine(2)).float(family.eps as f32);
    // SAFETY: the arguments follow `norm_rows`. The rows are those of the input's view, the dense output has its shape,
    // and the weight and the bias are each as long as a row, or null.
    unsafe { rows.run(bound, launch, 4) }
}

pub(super) fn reduce(bound: &BoundOp, family: &Reduce) -> Result<bool> {
    let x = &bound.op.inputs[0];
    // The value of `FOLD` in `reduce_rows.cu`.
    let fold = match family.reduction {
        Reduction::Sum | Reduction::Mean => 0,
        Reduction::Prod => 1,
        Reduction::Min => 2,
        Reduction::Max => 3,
        _ => return Ok(false),
    };
    let axes = 0..x.layout.rank();
    let mut reduced: Shape = axes.clone().filter(|&axis| family.axes.contains(axis)).collect();
    reduced.sort_by_key(|&axis| std::cmp::Reverse(x.layout.strides[axis]));
    let along = Walk::new(&[&x.layout.select(reduced)]);
    let kernels = [x.dtype, DType::F32].map(|dtype| KernelFile::Reduce.specialised([dtype; 2], fold, bound.tuning));
    let ([Some(mut kernel), Some(later_kernel)], &[(total_len, [1, ..])]) = (kernels, &along.axes[..]) else {
        return Ok(false);
    };
    let mut starts = Walk::new(&[&x.layout.select(axes.filter(|&axis| !family.axes.contains(axis)))]);
    let (lines, chunk_len) = (starts.len(), |dtype| CHUNK_PACKS * vector_len(dtype));

    // Each pass reduces every chunk of a line to one value, until one is left. The passes before the last write to the
    // two halves of the scratch memory in turn.
    let half = (lines * total_len.div_ceil(chunk_len(x.dtype))).next_multiple_of(4);
    let mut scratch = None;
    if total_len > chunk_len(x.dtype) {
        scratch = bound.scratch(2 * half)?;
        if scratch.is_none() {
            return Ok(false);
        }
    }
    let mut halves = [0, 4 * half as u64].map(|offset| scratch.as_ref().map_or(0, |scratch| scratch.address + offset));
    let (mut source, mut dtype, mut len) = (bound.input_addresses[0], x.dtype, total_len);
    loop {
        let chunks = len.div_ceil(chunk_len(dtype));
        let (target, target_dtype) =
            if chunks == 1 { (bound.output_address, x.dtype) } else { (halves[0], DType::F32) };
        let divides = chunks == 1 && family.reduction == Reduction::Mean;
        let rows = Rows::new(bound, lines * chunks, len.min(chunk_len(dtype)), dtype, &starts);
        let launch = rows
            .launch(kernel, len.is_multiple_of(vector_len(dtype)))
            .pointer(source)
            .pointer(target)
            .number(type_code(Some(target_dtype)) as usize)
            .structure(&rows.words())
            .walk(&starts)
            .number(len)
            .float(if divides { total_len as f32 } else { 1.0 });
        // SAFETY: the arguments follow `reduce_rows`. The source is the input's view or the previous pass's results.
        // The target is the output, or a half of the scratch memory, which holds the results of the first and largest
        // pass.
        unsafe { rows.run(bound, launch, 1)? };
        if chunks == 1 {
            return Ok(true);
        }
        starts = Walk::new(&[&Layout::dense(Shape::from_iter([lines, chunks])).without(1)]);
        (kernel, source, dtype, len) = (later_kernel, target, DType::F32, chunks);
        halves.reverse();
    }
}
