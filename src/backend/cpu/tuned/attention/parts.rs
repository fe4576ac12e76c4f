//! Work for every thread where the queries are too few, as in decoding: the keys are cut into parts, each with a
//! softmax of its own, and those are merged. The cut depends on the sizes alone, since it sets the order of the sums.

use super::operands::{ByHead, Group, Totals};
use super::{Attention, Job, Jobs, LEAST_SCORE};
use crate::Result;
use crate::backend::cpu::tuned::engine::{Engine, part};
use crate::backend::cpu::tuned::matrix::{Matrix, Target};
use crate::backend::cpu::tuned::simd::{MAX_LANES, with_vector};

/// With more rows in a group, it is they that are shared out.
const MAX_ROWS: usize = 48;
/// About as many as the threads that memory can feed.
const ENOUGH_JOBS: usize = 16;
/// A shorter part would not pay for its merging.
const MIN_KEYS: usize = 96;

/// The keys of a part, if they should be cut.
pub(super) fn length(attention: &Attention) -> Option<usize> {
    let parts = ENOUGH_JOBS.div_ceil(attention.groups).min(attention.keys / MIN_KEYS);
    (parts > 1 && attention.rows() <= MAX_ROWS).then(|| attention.keys.div_ceil(parts).next_multiple_of(MAX_LANES))
}

/// # Safety
/// As for [`Attention::compute`].
pub(super) unsafe fn compute(engine: Engine, attention: &Attention, keys: usize) -> Result<()> {
    let (parts, rows, len) = (attention.keys.div_ceil(keys), attention.rows(), attention.value_size);
    let (count, width) = (attention.groups * parts, (len + 2).next_multiple_of(MAX_LANES));
    // For each job and each of its rows, the weighted sum of the values and then the totals.
    let floats = count * rows * width;
    let partials = Target::new((attention.temporary)(floats * size_of::<f32>())?.cast(), width);
    let job = |job: usize| {
        let first = Matrix { row_step: (attention.heads * width) as isize, ..partials.at(job * rows, 0).matrix() };
        let group = Group { output: ByHead(first, width as isize), ..(attention.group)(job / parts) };
        Job { attention, group, keys: part(job % parts, keys, attention.keys), is_partial: true }
    };
    // SAFETY: each job has rows of its own in the buffer.
    unsafe { Jobs { attention, count, keys, get: &job }.compute(engine)? };

    // SAFETY: the temporary is that long, and the jobs are done with it.
    let buffer = unsafe { std::slice::from_raw_parts_mut(partials.start, floats) };
    with_vector!(engine.isa, V => for group in 0..attention.groups {
        let operands = (attention.group)(group);
        for (row, place) in attention.places(&(0..rows)).enumerate() {
            let of_row = &mut buffer[(group * parts * rows + row) * width..];
            let sum = merge(of_row, parts, rows * width, len);
            // SAFETY: the group has this row, and the buffer's rows are padded.
            unsafe { attention.write_row::<V>(engine.isa, &operands, place, of_row.as_ptr(), sum) }
        }
    });
    Ok(())
}

/// # Safety
/// `row` is one of the buffer's, which nothing else uses, and `weighted` has `len` elements.
pub(super) unsafe fn record(row: Matrix, weighted: *const f32, len: usize, totals: Totals) {
    let to = row.start.cast::<f32>().cast_mut();
    // SAFETY: the buffer's rows have room for the totals.
    unsafe {
        to.copy_from_nonoverlapping(weighted, len);
        to.add(len).cast::<[f32; 2]>().write([totals.greatest, totals.sum]);
    }
}

/// Adds up one row's parts, which are `step` apart, in the place of the first. It gives the sum of the weights.
#[inline(always)]
fn merge(partials: &mut [f32], parts: usize, step: usize, len: usize) -> f32 {
    let greatest = (0..parts).map(|part| partials[part * step + len]).fold(LEAST_SCORE, f32::max);
    let (merged, later) = partials.split_at_mut(step);
    let fade = (merged[len] - greatest).exp();
    merged[..len + 2].iter_mut().for_each(|total| *total *= fade);
    for part in later.chunks(step).take(parts - 1) {
        let fade = (part[len] - greatest).exp();
        merged[..len + 2].iter_mut().zip(part).for_each(|(total, value)| *total += fade * value);
    }
    merged[len + 1]
}
