//! Reductions, softmax and norms along rows of adjacent elements, with a team of threads for each row.
//!
//! Ops along other axes are left to the shaders, which interleave their teams so that loads still coalesce.

use super::BoundOp;
use super::launch::{KernelLaunch, Words, type_code, words};
use super::lines::{starts_aligned, vector_len};
use super::source::KernelFile;
use crate::layout::{Layout, Shape, Walk};
use crate::op::{Limits, Norm, Reduce, Reduction, Softmax};
use crate::{DType, Result};

/// The 128-bit packs that a thread keeps in registers, which is `KEPT` in `rows.cuh`.
const KEPT: usize = 4;
/// The packs that a thread folds serially in one pass of a reduction. They are few, to stay near pairwise accuracy.
const SERIAL_PACKS: usize = 8;

/// The `Rows` of `rows.cuh`: `count` rows of `len` adjacent elements, with a team of threads for each.
struct Rows {
    count: usize,
    len: usize,
    team_size: usize,
    aligned: bool,
}

impl Rows {
    /// Chooses the smallest team that keeps a whole row in registers, since that takes the fewest shuffles.
    fn new(bound: &BoundOp, count: usize, len: usize, dtype: DType, starts: &Walk) -> Self {
        let packs = len.div_ceil(vector_len(dtype));
        // A team has at least eight lanes if the row is long enough, so that it reads whole cache lines.
        let team_size = packs.div_ceil(KEPT).max(packs.min(8)).next_power_of_two().min(bound.tuning.row_threads);
        Self { count, len, team_size, aligned: starts_aligned(starts, 0, vector_len(dtype)) }
    }

    /// The rows of the op's first input along `axis`. Adds the arguments that softmax and the norms both start with.
    fn along(axis: usize, bound: &BoundOp, launch: KernelLaunch) -> (Self, KernelLaunch) {
        let x = &bound.op.inputs[0];
        let starts = Walk::new(&[&x.layout.without(axis)]);
        let rows = Self::new(bound, starts.len(), x.shape()[axis], x.dtype, &starts);
        let (source, target) = (bound.input_addresses[0], bound.output_address);
        let launch = launch.pointer(source).pointer(target).structure(&rows.words()).walk(&starts);
        (rows, launch)
    }

    fn words(&self) -> Words {
        words(&[], &[self.count, self.len, self.team_size, self.aligned.into()].map(|number| number as isize))
    }

    /// Launches a team for each row. `sweeps` is the number of passes over a row, for the work budget.
    ///
    /// # Safety
    /// The arguments of `launch` must match its kernel, and describe these rows and room for their results.
    unsafe fn launch(&self, bound: &BoundOp, launch: KernelLaunch, sweeps: u64) -> Result<bool> {
        let work = sweeps * self.count as u64 * self.len as u64 * Limits::ELEMENT_WORK;
        // SAFETY: the caller guarantees the arguments for `self.count` teams, and a team past the last row touches no
        // memory.
        unsafe { launch.run(bound, self.count.div_ceil(bound.tuning.row_threads / self.team_size), work)? };
        Ok(true)
    }
}

fn is_adjacent(layout: &Layout, axis: usize) -> bool {
    layout.shape[axis] == 1 || layout.strides[axis] == 1
}

pub(super) fn softmax(bound: &BoundOp, family: &Softmax) -> Result<bool> {
    let (x, axis) = (&bound.op.inputs[0], family.axis);
    let is_last = x.shape()[axis + 1..].iter().all(|&size| size == 1);
    let kernel = KernelFile::Softmax.specialised([x.dtype; 2], 0, bound.tuning);
    let Some(kernel) = kernel.filter(|_| is_last && is_adjacent(&x.layout, axis)) else {
        return Ok(false);
    };
    let (rows, launch) = Rows::along(axis, bound, KernelLaunch::new(kernel));
    let launch = launch.number(family.log.into());
    // SAFETY: the arguments follow `softmax_rows`. The rows are those of the input's view, and the dense output has the
    // same shape and dtype.
    unsafe { rows.launch(bound, launch, 4) }
}

pub(super) fn norm(bound: &BoundOp, family: &Norm) -> Result<bool> {
    let x = &bound.op.inputs[0];
    let axis = x.layout.rank() - 1;
    let kernel = KernelFile::Norm.specialised([x.dtype, bound.op.outputs[0].dtype], 0, bound.tuning);
    let Some(kernel) = kernel.filter(|_| is_adjacent(&x.layout, axis)) else {
        return Ok(false);
    };
    // The `Affine` of `norm_rows.cu`, for the weight or the bias.
    let affine = |input: usize| {
        let layout = bound.op.inputs.get(input).map(|spec| &spec.layout);
        let (start, stride) = layout.map_or((0, 0), |layout| (layout.offset, layout.strides[0]));
        let aligned = stride == 1 && start.is_multiple_of(vector_len(x.dtype));
        words(&[bound.address(layout.map(|_| input))], &[start as isize, stride, aligned.into(), 0])
    };
    let (rows, launch) = Rows::along(axis, bound, KernelLaunch::new(kernel));
    let launch =
        launch.structure(&affine(1)).structure(&affine(2)).number(family.centred.into()).float(family.eps as f32);
    // SAFETY: the arguments follow `norm_rows`. The rows are those of the input's view, the dense output has its shape,
    // and the weight and the bias are each as long as a row, or null.
    unsafe { rows.launch(bound, launch, 4) }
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
    let (lines, chunk_len) = (starts.len(), |dtype| bound.tuning.row_threads * SERIAL_PACKS * vector_len(dtype));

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
        let launch = KernelLaunch::new(kernel)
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
        unsafe { rows.launch(bound, launch, 1)? };
        if chunks == 1 {
            return Ok(true);
        }
        starts = Walk::new(&[&Layout::dense(Shape::from_iter([lines, chunks])).without(1)]);
        (kernel, source, dtype, len) = (later_kernel, target, DType::F32, chunks);
        halves.reverse();
    }
}
