//! Split-K over the keys, as in Flash-Decoding, which gives every thread work when there are few queries.
//!
//! Each split of the keys gets a softmax of its own, and the partial results are then merged. The splits depend only on
//! the sizes and never on the number of threads, because they set the order of the sums.

use super::operands::{ByHead, Group, SoftmaxState};
use super::{Attention, GroupTask, GroupTasks, LEAST_SCORE};
use crate::Result;
use crate::backend::cpu::tuned::engine::{Engine, part};
use crate::backend::cpu::tuned::matrix::{Matrix, Target};
use crate::backend::cpu::tuned::simd::{MAX_LANES, with_vector};

/// With more rows in a group than this, the rows are shared among the threads instead.
const MAX_ROWS: usize = 48;
/// The number of tasks to aim for, which is about as many threads as the memory bandwidth can feed.
const ENOUGH_TASKS: usize = 16;
/// The fewest keys of a split. A shorter split would not repay the cost of merging it.
const MIN_KEYS: usize = 96;

/// The keys in each split, if the keys should be split at all.
pub(super) fn split_len(attention: &Attention) -> Option<usize> {
    let splits = ENOUGH_TASKS.div_ceil(attention.groups).min(attention.keys / MIN_KEYS);
    (splits > 1 && attention.rows() <= MAX_ROWS).then(|| attention.keys.div_ceil(splits).next_multiple_of(MAX_LANES))
}

/// # Safety
/// `attention` meets the contract of [`Attention::compute`].
pub(super) unsafe fn compute(engine: Engine, attention: &Attention, split_len: usize) -> Result<()> {
    let (splits, rows, len) = (attention.keys.div_ceil(split_len), attention.rows(), attention.value_size);
    let (count, width) = (attention.groups * splits, (len + 2).next_multiple_of(MAX_LANES));
    // For each task and each of its rows, the buffer holds the weighted sum of values and then the softmax's state.
    let floats = count * rows * width;
    let partials = Target::new((attention.temporary)(floats * size_of::<f32>())?.cast(), width);
    let task = |task: usize| {
        let first = Matrix { row_stride: (attention.heads * width) as isize, ..partials.at(task * rows, 0).matrix() };
        let group = Group { output: ByHead(first, width as isize), ..(attention.group)(task / splits) };
        GroupTask { attention, group, keys: part(task % splits, split_len, attention.keys), is_partial: true }
    };
    // SAFETY: the caller guarantees the groups' inputs, and each task writes its own `rows` rows of the new buffer.
    unsafe { GroupTasks { attention, count, keys: split_len, get: &task }.compute(engine)? };

    // SAFETY: the temporary has `floats` floats, and the tasks that wrote it have all finished.
    let buffer = unsafe { std::slice::from_raw_parts_mut(partials.start, floats) };
    with_vector!(engine.isa, V => for group in 0..attention.groups {
        let operands = (attention.group)(group);
        for (row, place) in attention.places(&(0..rows)).enumerate() {
            let of_row = &mut buffer[(group * splits * rows + row) * width..];
            let sum = merge(of_row, splits, rows * width, len);
            // SAFETY: `place` is a row of the group, which only this thread writes now, and `of_row` starts a buffer
            // row of `width`, which is whole vectors.
            unsafe { attention.write_row::<V>(engine.isa, &operands, place, of_row.as_mut_ptr(), sum) }
        }
    });
    Ok(())
}

/// Stores one row's partial result for [`merge`].
///
/// # Safety
/// `row` is a row of the splits' buffer that nothing else uses, and `weighted` has `len` floats, the size of a value.
pub(super) unsafe fn record(row: Matrix, weighted: *const f32, len: usize, state: SoftmaxState) {
    let to = row.start.cast::<f32>().cast_mut();
    // SAFETY: a row of the buffer has at least `len + 2` floats, and does not overlap the scratch that `weighted` is
    // in.
    unsafe {
        to.copy_from_nonoverlapping(weighted, len);
        to.add(len).cast::<[f32; 2]>().write([state.greatest, state.sum]);
    }
}

/// Merges one row's partial results, which are `stride` apart, into the first. Each is rescaled from its own maximum to
/// the overall one. Returns the sum of the weights.
#[inline(always)]
fn merge(partials: &mut [f32], splits: usize, stride: usize, len: usize) -> f32 {
    let greatest = (0..splits).map(|split| partials[split * stride + len]).fold(LEAST_SCORE, f32::max);
    let (merged, later) = partials.split_at_mut(stride);
    let rescale = (merged[len] - greatest).exp();
    merged[..len + 2].iter_mut().for_each(|total| *total *= rescale);
    for split in later.chunks(stride).take(splits - 1) {
        let rescale = (split[len] - greatest).exp();
        merged[..len + 2].iter_mut().zip(split).for_each(|(total, value)| *total += rescale * value);
    }
    merged[len + 1]
}
