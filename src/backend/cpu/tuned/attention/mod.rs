//! Attention with an online softmax: the keys go by in blocks, and only one block's scores exist at a time.
//!
//! The heads that share keys and values are a group, and go together so that those are read once. A group's rows are
//! its heads' first queries, then their second ones, and so on.

mod few_rows;
mod hidden;
mod operands;
mod parts;
mod streaming;
#[cfg(test)]
mod tests;
mod tile;
mod tiled;

use std::ops::Range;

pub(super) use operands::{ByHead, Group, Mask};
use operands::{Place, Totals};

use super::engine::{Engine, part};
use super::math::polynomial;
use super::matrix::{Target, copy_block};
use super::simd::{MAX_LANES, Vector};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::op::UndefinedRows;

/// It bounds the scratch memory, and the length of an unblocked sum.
pub(super) const MAX_HEAD_SIZE: usize = 1024;

/// No size is 0, and neither head size is past [`MAX_HEAD_SIZE`].
#[derive(Clone, Copy)]
pub(super) struct Attention<'a> {
    pub op: &'static str,
    /// Over the batch too.
    pub groups: usize,
    /// In each group.
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
    pub value_size: usize,
    pub scale: f32,
    /// The queries are multiplied by it as they are copied.
    pub query_scale: f32,
    pub causal: bool,
    pub undefined_rows: UndefinedRows,
    /// As [`crate::op::Attention::skips_hidden_values`]. There is then at most one mask, and `query_scale` is 1.
    pub skips_hidden_values: bool,
    /// Groups differ only in where their matrices start.
    pub group: &'a (dyn Fn(usize) -> Group + Sync),
    /// Lends this many bytes, aligned to a cache line, until the op ends.
    pub temporary: &'a (dyn Fn(usize) -> Result<*mut u8> + Sync),
}

/// One group's attention to some of its keys.
struct Job<'a> {
    attention: &'a Attention<'a>,
    group: Group,
    keys: Range<usize>,
    /// Whether the output is a part's, as [`parts`] lays it out.
    is_partial: bool,
}

/// A number of jobs, and the way to each.
#[derive(Clone, Copy)]
struct Jobs<'a> {
    attention: &'a Attention<'a>,
    count: usize,
    /// The most keys of one.
    keys: usize,
    get: &'a (dyn Fn(usize) -> Job<'a> + Sync),
}

impl Attention<'_> {
    /// # Safety
    /// Every matrix has its sizes, and nothing else uses the outputs or writes the others meanwhile.
    pub unsafe fn compute(&self, engine: Engine) -> Result<()> {
        let whole = |group| Job { attention: self, group: (self.group)(group), keys: 0..self.keys, is_partial: false };
        // SAFETY: the contract is the same.
        unsafe {
            match parts::length(self) {
                Some(len) => parts::compute(engine, self, len),
                None => Jobs { attention: self, count: self.groups, keys: self.keys, get: &whole }.compute(engine),
            }
        }
    }

    /// In a group.
    fn rows(&self) -> usize {
        self.heads * self.queries
    }

    /// The head and the query of each of these rows of a group.
    #[inline(always)]
    fn places(&self, rows: &Range<usize>) -> impl Iterator<Item = Place> + use<> {
        let (heads, mut next) = (self.heads, Place { head: rows.start % self.heads, query: rows.start / self.heads });
        rows.clone().map(move |_| {
            let (place, is_last) = (next, next.head + 1 == heads);
            next = if is_last {
                Place { head: 0, query: place.query + 1 }
            } else {
                Place { head: place.head + 1, ..place }
            };
            place
        })
    }

    /// Applies [`Self::query_scale`] to a part of a copy of the queries.
    ///
    /// # Safety
    /// `start` has `len` elements, which nothing else uses.
    #[inline(always)]
    unsafe fn scale_queries(&self, start: *mut f32, len: usize) {
        if self.query_scale != 1.0 {
            // SAFETY: the contract is the same.
            unsafe { std::slice::from_raw_parts_mut(start, len) }.iter_mut().for_each(|x| *x *= self.query_scale);
        }
    }

    /// Writes one row of a group's output, from its weighted sum of the values and the sum of its weights.
    ///
    /// # Safety
    /// The group has that row, which nothing else uses, and `weighted` is padded to whole vectors.
    #[inline(always)]
    unsafe fn write_row<V: Vector>(&self, isa: Isa, group: &Group, place: Place, mut weighted: *const f32, sum: f32) {
        let (row, len) = (group.output.row(place), self.value_size);
        let unweighted;
        // A query that attends to anything has a weight of 1 in its sum. A score of NaN or +inf makes the sum NaN.
        let factor = match self.undefined_rows {
            _ if sum >= 0.5 => sum.recip(),
            UndefinedRows::ZerosIfHidden if !sum.is_nan() => {
                // SAFETY: the row has that many elements, and zero bits are 0 in every format.
                return unsafe { row.start.cast_mut().write_bytes(0, len * row.format.size()) };
            }
            UndefinedRows::ZerosIfHidden | UndefinedRows::Nan => f32::NAN,
            UndefinedRows::ZeroWeights => {
                if sum.is_nan() {
                    // SAFETY: the group's values have their sizes.
                    unweighted = unsafe { self.values_times_zero(isa, group) };
                    weighted = unweighted.as_ptr();
                }
                1.0
            }
        };
        // SAFETY: the contract is the same.
        unsafe { operands::write_scaled::<V>(row, weighted, len, factor) }
    }

    /// The sum of a group's values with weights of 0, padded to whole vectors.
    ///
    /// # Safety
    /// The group's values have their sizes.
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

impl Jobs<'_> {
    /// # Safety
    /// As for [`Attention::compute`].
    unsafe fn compute(self, engine: Engine) -> Result<()> {
        let Group { k, v, .. } = (self.attention.group)(0);
        // SAFETY: the contract is the same.
        unsafe {
            if self.attention.rows() <= few_rows::MAX_ROWS && k.column_step == 1 && v.column_step == 1 {
                few_rows::compute(engine, self)
            } else {
                tiled::compute(engine, self)
            }
        }
    }
}

impl Job<'_> {
    /// Its keys in blocks, up to the last that this row sees.
    #[inline(always)]
    fn key_blocks(&self, size: usize, row: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let start = self.keys.start;
        let len = self.attention.keys_seen(row / self.attention.heads).min(self.keys.end).saturating_sub(start);
        (0..len.div_ceil(size)).map(move |block| part(block, size, len)).map(move |at| start + at.start..start + at.end)
    }

    /// Writes one row's weighted sum of values.
    ///
    /// # Safety
    /// The group has that row, which nothing else uses, and `weighted` is scratch that is padded to whole vectors.
    #[inline(always)]
    unsafe fn deliver<V: Vector>(&self, isa: Isa, place: Place, weighted: *mut f32, mut totals: Totals) {
        // SAFETY: the contract is the same.
        unsafe {
            if self.may_be_spoiled::<V>(weighted, totals) {
                totals = self.attend_to_seen_keys(isa, place, weighted);
            }
            if self.is_partial {
                parts::record(self.group.output.row(place), weighted, self.attention.value_size, totals)
            } else {
                self.attention.write_row::<V>(isa, &self.group, place, weighted, totals.sum)
            }
        }
    }
}

/// The greatest score before any is seen. It is finite, so that a hidden score's weight is 0 even when all are hidden.
const LEAST_SCORE: f32 = f32::MIN;

/// `e^(score - greatest)`, or 0 where that is subnormal.
///
/// It takes half the multiplications of `math::exp`, whose relative error is as small far from 0 as near it. This
/// one's grows with the distance, but by then the weight is small beside the greatest score's 1.
#[inline(always)]
fn weight<V: Vector>(score: V, greatest: V) -> V {
    let exponent = (score - greatest) * V::splat(std::f32::consts::LOG2_E);
    let power = exponent.exp2_by(
        #[inline(always)]
        |fraction| polynomial(fraction, [0.0018669516, 0.0090174815, 0.055799514, 0.2401646, 0.693_151_3, 1.0]),
    );
    V::select(exponent.less_than(V::splat(-125.0)), V::splat(0.0), power)
}
