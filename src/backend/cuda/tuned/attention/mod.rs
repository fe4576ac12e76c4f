//! Fused attention: runs the kernel that [`choice`] picks, and merges the partial results if it splits the keys.

mod choice;
#[cfg(test)]
mod tests;

use arrayvec::ArrayVec;

#[cfg(test)]
pub(in crate::backend::cuda) use self::choice::all_kernels;
use self::choice::{Card, Choice, Problem, Tile};
pub(super) use self::choice::{HEADS, SIZES};
use super::launch::{KernelLaunch, words};
use super::source::{KernelFile, Specialisation};
use super::tiles::divisor;
use super::{BoundOp, trial};
use crate::backend::cuda::Cuda;
use crate::layout::Shape;
use crate::op::tuning::{CudaTuning, MatrixUnits};
use crate::op::{Attention, Kind, Limits, Op, Spec};
use crate::{DType, Result};

/// A block sums over a whole split. More keys than this in one are left to the shader, whose workgroups stay short.
const MAX_SPLIT_LEN: usize = 1 << 18;
/// With a causal mask, the blocks of up to this many matrices are ordered together, the longest first. More would end more
/// evenly, but would share less of the keys in the L2 cache.
const MAX_SECTION: usize = 32;

pub(super) fn run(bound: &BoundOp, family: &Attention) -> Result<bool> {
    let (problem, mut card) = (Problem::new(bound.op, family), Card::of(bound.cuda, bound.tuning));
    let choice = loop {
        let Some(choice) = problem.choose(&card, bound.tuning) else { return Ok(false) };
        let needs_trial = uses_matrix_units(&choice.kernel) && bound.workspace.dry_run().is_none();
        if !needs_trial || passes_trial(bound.cuda, bound.tuning, &problem, &choice)? {
            break choice;
        }
        card.units = if choice.kernel.file == KernelFile::AttentionWgmma { MatrixUnits::Mma } else { MatrixUnits::Off };
    };
    // The scratch memory grows in steps, so that a decoding loop gets the same buffer for many tokens.
    let floats = problem.matrices * problem.rows * choice.splits.next_power_of_two() * choice.partial_len();
    let scratch = if choice.splits > 1 { bound.scratch(floats)? } else { None };
    let choice = if scratch.is_some() { choice } else { choice.unsplit(&problem) };
    if choice.split_len > MAX_SPLIT_LEN {
        return Ok(false);
    }
    // SAFETY: the choice is for this op, and if it has several splits, the scratch memory has room for each one's rows.
    unsafe { launch(bound, family, &problem, &choice, scratch.map_or(0, |scratch| scratch.address))? };
    Ok(true)
}

pub(in crate::backend::cuda) fn uses_matrix_units(kernel: &Specialisation) -> bool {
    matches!(kernel.file, KernelFile::AttentionMma | KernelFile::AttentionWgmma)
}

/// Runs the trial of one kernel for F16 on the matrix units. Gives `None` if the GPU has no such kernel.
pub(super) fn try_matrix_units(cuda: &Cuda) -> Result<Option<bool>> {
    let (tuning, problem) = (&CudaTuning::DEFAULT, Problem::plain(DType::F16, 32, [1, 64, 64]));
    let choice = problem.choose(&Card::of(cuda, tuning), tuning).filter(|choice| uses_matrix_units(&choice.kernel));
    choice.map(|choice| passes_trial(cuda, tuning, &problem, &choice)).transpose()
}

/// The trial has one block, whose rows and keys end within a tile, and masks of the kinds that the kernel is made for.
fn passes_trial(cuda: &Cuda, tuning: &CudaTuning, problem: &Problem, choice: &Choice) -> Result<bool> {
    let small_op = || {
        let (queries, keys, head) = (choice.tile.rows - 3, 2 * choice.tile.keys + 6, choice.head);
        let matrix = |dtype, lines, len| Spec::dense(dtype, Shape::from_iter([1, 1, lines, len]));
        let (q, k) = (matrix(problem.dtype, queries, head), matrix(problem.dtype, keys, head));
        let masks = problem.keeps.then_some(DType::Bool).into_iter().chain(problem.added);
        let masks =
            Vec::from_iter(masks.map(|dtype| matrix(dtype, if problem.has_mask_rows { queries } else { 1 }, keys)));
        Attention::new(true, 4.0 / (head as f64).sqrt()).into_op([&q, &k, &k], &Vec::from_iter(&masks))
    };
    trial::passes(cuda, tuning, choice.kernel, small_op, |small| {
        let Op { kind: Kind::Attention(family), .. } = small.op else { return Ok(()) };
        let problem = Problem::new(small.op, family);
        // SAFETY: the small op has the dtypes and the masks that the kernel is made for, and dense lines of its size.
        // Its even number of keys makes the masks whole pairs.
        unsafe { launch(small, family, &problem, &choice.unsplit(&problem), 0) }
    })
}

/// # Safety
/// The kernel must be specialised for the op's dtypes, masks, alignment and head size. If there are several splits,
/// `partials` must be the address of room for a partial result of each row and split, and otherwise it must be 0.
unsafe fn launch(bound: &BoundOp, family: &Attention, problem: &Problem, choice: &Choice, partials: u64) -> Result<()> {
    let (&Problem { matrices, rows, .. }, &Choice { tile, splits, split_len, head, .. }) = (problem, choice);
    let tiles = rows.div_ceil(tile.rows);
    let is_uneven = family.causal && tiles > 1;
    let section = (1..=MAX_SECTION).rfind(|&count| is_uneven && matrices.is_multiple_of(count)).unwrap_or(1);
    let with_digits = |digits| argument(bound, family, partials, digits, split_len);

    let blocks = matrices * tiles * splits;
    // The matrix units do at least four multiply-adds in the time of one.
    let element_work = tile.rows as u64 / if uses_matrix_units(&choice.kernel) { 4 } else { 1 };
    let work = blocks as u64 * (2 * split_len * head) as u64 * element_work.max(Limits::ELEMENT_WORK);
    let launch = KernelLaunch::new(choice.kernel).structure(&with_digits([splits, section, tiles]));
    // SAFETY: each kernel's one argument is this struct. It reads only within the views of q, k, v and the masks, and
    // each block writes its own rows of the output, or of the partial results, for which the caller guarantees the room.
    unsafe { launch.run(bound, blocks, work)? };
    let Some(merge) = Tile::merge(problem, head, bound.tuning).filter(|_| splits > 1) else { return Ok(()) };
    let launch = KernelLaunch::new(merge).structure(&with_digits([1, 1, rows])).number(splits);
    let work = (matrices * rows * splits * head) as u64 * Limits::ELEMENT_WORK;
    // SAFETY: each block reads the partial results of one row, which the launch above wrote, and writes that row.
    unsafe { launch.run(bound, matrices * rows, work) }
}

/// The `Attention` of `attention.cuh`. `digits` are its `splits`, `section` and `tiles`.
fn argument(
    bound: &BoundOp,
    family: &Attention,
    partials: u64,
    digits: [usize; 3],
    split_len: usize,
) -> ArrayVec<u32, 72> {
    let (inputs, output) = (&bound.op.inputs, &bound.op.outputs[0].layout);
    let [keep, added] = Attention::masks(bound.op).map(|input| bound.address(input));
    let [q, k, v] = [0, 1, 2].map(|input| bound.input_addresses[input]);
    let mut argument = ArrayVec::from_iter(words(&[q, k, v, bound.output_address, partials, keep, added], &[]));
    for Spec { layout, .. } in [&inputs[0], &inputs[1], &inputs[2], inputs.get(3).unwrap_or(&inputs[0])] {
        argument.push(layout.offset as u32);
        // The stride of an axis of size 1 is arbitrary, and could misalign the addresses of a tile's padding.
        argument.extend(layout.axes().map(|(size, stride)| if size == 1 { 0 } else { stride as u32 }));
    }
    let [_, key_heads, group, queries, size] = std::array::from_fn(|axis| inputs[0].shape()[axis]);
    let [batch_stride, head_stride, query_stride] = std::array::from_fn(|axis| output.strides[axis]);
    argument.extend(words(&[], &[0, batch_stride, head_stride * group as isize, head_stride, query_stride, 1]));
    argument.extend(digits.into_iter().chain([key_heads, group]).flat_map(divisor).map(|word| word as u32));
    let (keys, value_size) = (inputs[2].shape()[3], inputs[2].shape()[4]);
    let sizes = [group * queries, queries, keys, size, value_size, split_len];
    let options = [family.causal.into(), Attention::last_mask_shift(bound.op), family.undefined_rows as usize];
    argument.extend(sizes.into_iter().chain(options).map(|number| number as u32));
    argument.extend([family.scale, family.query_scale, family.fill].map(|number| (number as f32).to_bits()));
    argument
}
