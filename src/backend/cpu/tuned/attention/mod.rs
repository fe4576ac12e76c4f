//! Attention with an online softmax, as in FlashAttention: the keys are taken in blocks, and only one block's scores
//! exist at a time. Each query keeps its greatest score so far, the sum of its weights and its weighted sum of values,
//! and rescales both sums when a block raises the greatest score.
//!
//! The query heads that share keys and values make a *group*, and are computed together so that those are read once. A
//! group's *rows* are its heads' first queries, then their second ones, and so on.
//!
//! `tiled` is the kernel for many rows, and `few_rows` the one for decoding. `split_keys` finds work for more threads.

mod few_rows;
mod hidden;
mod operands;
mod split_keys;
mod streaming;
#[cfg(test)]
mod tests;
mod tile;
mod tiled;

use std::ops::Range;

pub(super) use operands::{ByHead, Group, Mask};
use operands::{RowIndex, SoftmaxState};

use super::engine::{Engine, part};
use super::math::polynomial;
use super::matrix::{Target, copy_block};
use super::simd::{MAX_LANES, Vector};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::op::UndefinedRows;

/// The largest head size. It bounds the scratch memory, and the length of a sum that is not blocked.
pub(super) const MAX_HEAD_SIZE: usize = 1024;

/// One attention op. No size is 0, and neither head size exceeds [`MAX_HEAD_SIZE`].
#[derive(Clone, Copy)]
pub(super) struct Attention<'a> {
    pub op: &'static str,
    /// The number of groups in the whole batch.
    pub groups: usize,
    /// The query heads in each group.
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    /// The head size of the queries and the keys.
    pub size: usize,
    pub value_size: usize,
    pub scale: f32,
    /// A factor that is applied to the queries as they are copied, before their product with the keys.
    pub query_scale: f32,
    pub causal: bool,
    pub undefined_rows: UndefinedRows,
    /// As [`crate::op::Attention::skips_hidden_values`]. There is then at most one mask, and `query_scale` is 1.
    pub skips_hidden_values: bool,
    /// Gives a group's matrices. Groups differ only in where those start.
    pub group: &'a (dyn Fn(usize) -> Group + Sync),
    /// Allocates this many bytes, aligned to a cache line, until the op ends.
    pub temporary: &'a (dyn Fn(usize) -> Result<*mut u8> + Sync),
}

/// One group's attention to all of its keys, or to one split of them.
struct GroupTask<'a> {
    attention: &'a Attention<'a>,
    group: Group,
    keys: Range<usize>,
    /// Whether the output is a split's partial result, in the layout of [`split_keys`].
    is_partial: bool,
}

/// A list of tasks, each of which is made on demand from its index.
#[derive(Clone, Copy)]
struct GroupTasks<'a> {
    attention: &'a Attention<'a>,
    count: usize,
    /// The most keys that any task has.
    keys: usize,
    get: &'a (dyn Fn(usize) -> GroupTask<'a> + Sync),
}

impl Attention<'_> {
    /// # Safety
    /// Each group's matrices and masks have the sizes that the fields give, and the groups' outputs are disjoint.
    /// Nothing else uses the outputs or writes the inputs meanwhile.
    pub unsafe fn compute(&self, engine: Engine) -> Result<()> {
        let whole =
            |group| GroupTask { attention: self, group: (self.group)(group), keys: 0..self.keys, is_partial: false };
        // SAFETY: the caller guarantees every group's matrices, and each task takes one group with all of its keys.
        unsafe {
            match split_keys::split_len(self) {
                Some(len) => split_keys::compute(engine, self, len),
                None => {
                    GroupTasks { attention: self, count: self.groups, keys: self.keys, get: &whole }.compute(engine)
                }
            }
        }
    }

    /// The rows of each group.
    fn rows(&self) -> usize {
        self.heads * self.queries
    }

    /// The head and the query of each of these rows of a group.
    #[inline(always)]
    fn places(&self, rows: &Range<usize>) -> impl Iterator<Item = RowIndex> + use<> {
        let (heads, mut next) =
            (self.heads, RowIndex { head: rows.start % self.heads, query: rows.start / self.heads });
        rows.clone().map(move |_| {
            let (place, is_last) = (next, next.head + 1 == heads);
            next = if is_last {
                RowIndex { head: 0, query: place.query + 1 }
            } else {
                RowIndex { head: place.head + 1, ..place }
            };
            place
        })
    }

    /// Multiplies `len` elements of a copy of the queries by [`Self::query_scale`].
    ///
    /// # Safety
    /// `start` has `len` initialised floats, which nothing else uses.
    #[inline(always)]
    unsafe fn scale_queries(&self, start: *mut f32, len: usize) {
        if self.query_scale != 1.0 {
            // SAFETY: the caller guarantees `len` floats at `start` with no other user, so the slice is exclusive.
            unsafe { std::slice::from_raw_parts_mut(start, len) }.iter_mut().for_each(|x| *x *= self.query_scale);
        }
    }

    /// Writes one row of a group's output, from its weighted sum of values and the sum of its weights.
    ///
    /// # Safety
    /// The group's matrices have their sizes, and nothing else uses that row of its output. `weighted` has `value_size`
    /// writable floats, padded to whole vectors.
    #[inline(always)]
    unsafe fn write_row<V: Vector>(&self, isa: Isa, group: &Group, place: RowIndex, mut weighted: *mut f32, sum: f32) {
        let (row, len) = (group.output.row(place), self.value_size);
        let mut unweighted;
        // If a query sees any key, the key with its greatest score has the weight 1, so the sum is at least that. A
        // score of NaN or +inf makes the sum NaN.
        let factor = match self.undefined_rows {
            _ if sum >= 0.5 => sum.recip(),
            UndefinedRows::ZerosIfHidden if !sum.is_nan() => {
                // SAFETY: the output's row has `len` contiguous elements, and zero bits are 0 in every dtype.
                return unsafe { row.start.cast_mut().write_bytes(0, len * row.dtype.size()) };
            }
            UndefinedRows::ZerosIfHidden | UndefinedRows::Nan => f32::NAN,
            UndefinedRows::ZeroWeights => {
                if sum.is_nan() {
                    // SAFETY: the caller guarantees that the group has `keys` values of `value_size`.
                    unweighted = unsafe { self.values_times_zero(isa, group) };
                    weighted = unweighted.as_mut_ptr();
                }
                1.0
            }
        };
        // SAFETY: the caller guarantees the row, and `weighted` is either the caller's padded floats or `unweighted`,
        // which is padded too and still alive.
        unsafe { operands::write_scaled::<V>(isa, row, weighted, len, factor) }
    }

    /// The sum of a group's values with weights of 0, padded to whole vectors. It is NaN where a value is not finite.
    ///
    /// # Safety
    /// The group has `keys` values of `value_size`.
    #[cold]
    unsafe fn values_times_zero(&self, isa: Isa, group: &Group) -> Vec<f32> {
        let mut sums = vec![0.0; self.value_size.next_multiple_of(MAX_LANES)];
        let mut values = sums.clone();
        for key in 0..self.keys {
            // SAFETY: the group has this row of values, and `values` has room for it in whole vectors.
            unsafe { copy_block(isa, group.v.at(key, 0), [1, self.value_size], Target::new(values.as_mut_ptr(), 0)) };
            sums.iter_mut().zip(&values).for_each(|(sum, value)| *sum += 0.0 * value);
        }
        sums
    }

    /// One past the last key that a query sees.
    #[inline(always)]
    fn keys_seen(&self, query: usize) -> usize {
        if self.causal { (query + 1 + self.keys).saturating_sub(self.queries) } else { self.keys }
    }
}

impl GroupTasks<'_> {
    /// Runs the tasks with the kernel that suits their shape.
    ///
    /// # Safety
    /// The tasks' groups meet the contract of [`Attention::compute`], and no two tasks share a row of output.
    unsafe fn compute(self, engine: Engine) -> Result<()> {
        let Group { k, v, .. } = (self.attention.group)(0);
        // SAFETY: the caller guarantees the tasks, and the condition checks the rows and the strides that `few_rows`
        // needs.
        unsafe {
            if self.attention.rows() <= few_rows::MAX_ROWS && k.column_stride == 1 && v.column_stride == 1 {
                few_rows::compute(engine, self)
            } else {
                tiled::compute(engine, self)
            }
        }
    }
}

impl GroupTask<'_> {
    /// The task's keys in blocks of `size`, up to the last key that this row sees.
    #[inline(always)]
    fn key_blocks(&self, size: usize, row: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let start = self.keys.start;
        let len = self.attention.keys_seen(row / self.attention.heads).min(self.keys.end).saturating_sub(start);
        (0..len.div_ceil(size)).map(move |block| part(block, size, len)).map(move |at| start + at.start..start + at.end)
    }

    /// Finishes one row from its weighted sum of values: writes it to the output, or as a split's partial result.
    ///
    /// # Safety
    /// The group has that row, and nothing else uses its output. `weighted` is scratch memory with `value_size` floats,
    /// padded to whole vectors.
    #[inline(always)]
    unsafe fn finish_row<V: Vector>(&self, isa: Isa, place: RowIndex, weighted: *mut f32, mut state: SoftmaxState) {
        // SAFETY: the caller guarantees the row and `weighted`. A partial task's output is a row of the splits' buffer,
        // as `record` requires.
        unsafe {
            if self.needs_recompute::<V>(weighted, state) {
                state = self.attend_to_seen_keys(isa, place, weighted);
            }
            if self.is_partial {
                split_keys::record(self.group.output.row(place), weighted, self.attention.value_size, state)
            } else {
                self.attention.write_row::<V>(isa, &self.group, place, weighted, state.sum)
            }
        }
    }
}

/// The running maximum before any score is seen. It is finite, so that a hidden key's weight is 0 and not NaN even when
/// every key is hidden.
const LEAST_SCORE: f32 = f32::MIN;

/// `e^(score - greatest)`, or 0 where that is subnormal.
///
/// This takes half the multiplications of `math::exp`, because it skips the exact range reduction. Its relative error
/// therefore grows with the distance from `greatest`, but by then the weight is small beside the greatest score's 1.
/// The polynomial for 2^x comes from `scripts/coefficients`, and is within 10⁻⁷.
#[inline(always)]
fn weight<V: Vector>(score: V, greatest: V) -> V {
    let exponent = (score - greatest) * V::splat(std::f32::consts::LOG2_E);
    let power = exponent.exp2_by(
        #[inline(always)]
        |fraction| polynomial(fraction, [0.0018669516, 0.0090174815, 0.055799514, 0.2401646, 0.693_151_3, 1.0]),
    );
    V::select(exponent.less_than(V::splat(-125.0)), V::splat(0.0), power)
}
