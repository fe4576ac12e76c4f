//! Reductions, softmax and norms along adjacent elements. Other axes go to the shaders, which interleave their teams.

use super::Job;
use super::call::{Call, Words, type_code, words};
use super::lines::{starts_aligned, wide};
use super::source::File;
use crate::layout::{Layout, Shape, Walk};
use crate::op::{Limits, Norm, Reduce, Reduction, Softmax};
use crate::{DType, Result};

/// These two are those of `rows.cuh`.
const THREADS: usize = 256;
const KEPT: usize = 4;
/// The packs that a thread folds in sequence in a pass of a reduction. Few enough to keep pairwise accuracy.
const SERIAL_PACKS: usize = 8;

/// `count` rows of `len` adjacent elements, a team of threads for each.
struct Rows {
    count: usize,
    len: usize,
    team_size: usize,
    aligned: bool,
}

impl Rows {
    /// The teams are the smallest that keep a whole row in registers, which takes the fewest shuffles.
    fn new(count: usize, len: usize, dtype: DType, starts: &Walk) -> Self {
        let packs = len.div_ceil(wide(dtype));
        // Eight lanes read a whole cache line.
        let team_size = packs.div_ceil(KEPT).max(packs.min(8)).next_power_of_two().min(THREADS);
        Self { count, len, team_size, aligned: starts_aligned(starts, 0, wide(dtype)) }
    }

    /// The rows of the job's first input, with the arguments that softmax and the norms both start with.
    fn along(axis: usize, job: &Job, call: Call) -> (Self, Call) {
        let x = &job.op.inputs[0];
        let starts = Walk::new(&[&x.layout.without(axis)]);
        let rows = Self::new(starts.len(), x.shape()[axis], x.dtype, &starts);
        let call = call.pointer(job.inputs[0]).pointer(job.output).structure(&rows.words()).walk(&starts);
        (rows, call)
    }

    fn words(&self) -> Words {
        words(&[], &[self.count, self.len, self.team_size, self.aligned.into()].map(|number| number as isize))
    }

    /// # Safety
    /// As for [`Call::launch`].
    unsafe fn launch(&self, job: &Job, call: Call, sweeps: u64) -> Result<bool> {
        let work = sweeps * self.count as u64 * self.len as u64 * Limits::ELEMENT_WORK;
        // SAFETY: the caller's promise.
        unsafe { call.launch(job.cuda, self.count.div_ceil(THREADS / self.team_size), work)? };
        Ok(true)
    }
}

fn is_adjacent(layout: &Layout, axis: usize) -> bool {
    layout.shape[axis] == 1 || layout.strides[axis] == 1
}

pub(super) fn softmax(job: &Job, family: &Softmax) -> Result<bool> {
    let (x, axis) = (&job.op.inputs[0], family.axis);
    let is_last = x.shape()[axis + 1..].iter().all(|&size| size == 1);
    let kernel = File::Softmax.specialised([x.dtype; 2], 0);
    let Some(kernel) = kernel.filter(|_| is_last && is_adjacent(&x.layout, axis)) else {
        return Ok(false);
    };
    let (rows, call) = Rows::along(axis, job, Call::new(kernel));
    let call = call.number(family.log.into());
    // SAFETY: the arguments describe the op's operands.
    unsafe { rows.launch(job, call, 4) }
}

pub(super) fn norm(job: &Job, family: &Norm) -> Result<bool> {
    let x = &job.op.inputs[0];
    let axis = x.layout.rank() - 1;
    let kernel = File::Norm.specialised([x.dtype, job.op.outputs[0].dtype], 0);
    let Some(kernel) = kernel.filter(|_| is_adjacent(&x.layout, axis)) else {
        return Ok(false);
    };
    let affine = |input: usize| {
        let layout = job.op.inputs.get(input).map(|spec| &spec.layout);
        let (start, step) = layout.map_or((0, 0), |layout| (layout.offset, layout.strides[0]));
        let aligned = step == 1 && start.is_multiple_of(wide(x.dtype));
        words(&[job.inputs[input]], &[start as isize, step, aligned.into(), 0])
    };
    let (rows, call) = Rows::along(axis, job, Call::new(kernel));
    let call = call.structure(&affine(1)).structure(&affine(2)).number(family.centred.into()).float(family.eps as f32);
    // SAFETY: the arguments describe the op's operands.
    unsafe { rows.launch(job, call, 4) }
}

pub(super) fn reduce(job: &Job, family: &Reduce) -> Result<bool> {
    let x = &job.op.inputs[0];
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
    let kernels = [x.dtype, DType::F32].map(|dtype| File::Reduce.specialised([dtype; 2], fold));
    let ([Some(mut kernel), Some(later_kernel)], &[(total_len, [1, ..])]) = (kernels, &along.axes[..]) else {
        return Ok(false);
    };
    let mut starts = Walk::new(&[&x.layout.select(axes.filter(|&axis| !family.axes.contains(axis)))]);
    let (lines, chunk_len) = (starts.len(), |dtype| THREADS * SERIAL_PACKS * wide(dtype));

    // Passes write to the two halves of the scratch memory in turn.
    let half = (lines * total_len.div_ceil(chunk_len(x.dtype))).next_multiple_of(4);
    let mut loan = None;
    if total_len > chunk_len(x.dtype) {
        loan = job.cuda.tuned.scratch.borrow(job.cuda, 2 * half)?;
        if loan.is_none() {
            return Ok(false);
        }
    }
    let mut halves = [0, 4 * half as u64].map(|offset| loan.as_ref().map_or(0, |loan| loan.address + offset));
    let (mut source, mut dtype, mut len) = (job.inputs[0], x.dtype, total_len);
    loop {
        let chunks = len.div_ceil(chunk_len(dtype));
        let (target, target_dtype) = if chunks == 1 { (job.output, x.dtype) } else { (halves[0], DType::F32) };
        let divides = chunks == 1 && family.reduction == Reduction::Mean;
        let rows = Rows::new(lines * chunks, len.min(chunk_len(dtype)), dtype, &starts);
        let call = Call::new(kernel)
            .pointer(source)
            .pointer(target)
            .number(type_code(Some(target_dtype)) as usize)
            .structure(&rows.words())
            .walk(&starts)
            .number(len)
            .float(if divides { total_len as f32 } else { 1.0 });
        // SAFETY: the source is the input or the pass before's results, and a half holds the first pass's.
        unsafe { rows.launch(job, call, 1)? };
        if chunks == 1 {
            return Ok(true);
        }
        starts = Walk::new(&[&Layout::dense(Shape::from_iter([lines, chunks])).without(1)]);
        (kernel, source, dtype, len) = (later_kernel, target, DType::F32, chunks);
        halves.reverse();
    }
}
