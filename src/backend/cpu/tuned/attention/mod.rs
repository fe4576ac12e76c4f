//! Attention with an online softmax: the keys go by in blocks, and only one block's scores exist at a time.

mod few_queries;
#[cfg(test)]
mod tests;
mod tiled;

use std::ops::Range;

use super::engine::Engine;
use super::matrix::{Matrix, Target};
use super::simd::Vector;
use crate::Result;

/// It bounds the scratch memory, and the length of an unblocked sum.
pub(super) const MAX_HEAD_SIZE: usize = 1024;

/// One query head's F32 matrices, each with a row for each position.
#[derive(Clone, Copy)]
pub(super) struct Head {
    pub q: Matrix,
    pub k: Matrix,
    pub v: Matrix,
    pub mask: Option<Mask>,
}

/// A row for each query, and a column for each key.
#[derive(Clone, Copy)]
pub(super) enum Mask {
    /// Bytes, of which 0 hides a key, and the steps of the rows and the columns.
    Keep(*const u8, [isize; 2]),
    /// F32, added to the scores.
    Added(Matrix),
}

/// No size is 0, and neither head size is past [`MAX_HEAD_SIZE`].
#[derive(Clone, Copy)]
pub(super) struct Attention<'a> {
    pub op: &'static str,
    /// Over the batch too.
    pub heads: usize,
    /// How many consecutive heads have the same keys and values.
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
    pub value_size: usize,
    pub scale: f32,
    pub causal: bool,
    /// Heads differ only in where their matrices start.
    pub head: &'a (dyn Fn(usize) -> Head + Sync),
    /// A row for each query of each head.
    pub output: Target,
}

impl Attention<'_> {
    /// # Safety
    /// Every matrix has its sizes, and nothing else uses the output or writes the others meanwhile.
    pub unsafe fn compute(&self, engine: Engine) -> Result<()> {
        let Head { k, v, .. } = (self.head)(0);
        // SAFETY: the contract is the same.
        unsafe {
            if self.queries <= few_queries::MAX_QUERIES && k.has_f32_rows() && v.has_f32_rows() {
                few_queries::compute(engine, self)
            } else {
                tiled::compute(engine, self)
            }
        }
    }

    /// One past the last key that a query sees.
    fn keys_seen(&self, query: usize) -> usize {
        if self.causal { (query + 1 + self.keys).saturating_sub(self.queries) } else { self.keys }
    }
}

/// A block of a mask, as F32.
#[derive(Clone, Copy)]
struct MaskBlock {
    values: Matrix,
    is_added: bool,
}

impl Mask {
    /// # Safety
    /// The mask has the block, and `scratch` has room for it.
    #[inline(always)]
    unsafe fn block(self, queries: Range<usize>, keys: Range<usize>, scratch: *mut f32) -> MaskBlock {
        let (start, [query_step, key_step]) = match self {
            Self::Added(matrix) => {
                return MaskBlock { values: matrix.at(queries.start, keys.start), is_added: true };
            }
            Self::Keep(start, steps) => (start, steps),
        };
        let (rows, row_step) = if query_step == 0 { (1, 0) } else { (queries.len(), keys.len()) };
        let widened = Target::new(scratch, row_step);
        for row in 0..rows {
            let first = (queries.start + row) as isize * query_step + keys.start as isize * key_step;
            let (from, to) = (start.wrapping_offset(first), widened.at(row, 0).start);
            for key in 0..keys.len() {
                // SAFETY: the element is in the block.
                unsafe { *to.add(key) = f32::from(*from.offset(key as isize * key_step)) }
            }
        }
        MaskBlock { values: widened.matrix(), is_added: false }
    }
}

impl MaskBlock {
    /// `scores` with the mask's elements from this row and column on. A hidden score is -inf, even if it was NaN.
    #[inline(always)]
    unsafe fn apply<V: Vector>(self, scores: V, row: usize, column: usize, count: usize) -> V {
        // SAFETY: the caller stays within the block.
        let values: V = unsafe { self.values.load::<V, f32>(row, column, count) };
        if self.is_added {
            scores + values
        } else {
            V::select(V::splat(0.0).less_than(values), scores, V::splat(f32::NEG_INFINITY))
        }
    }
}

/// The greatest score before any is seen. It is finite, so that a hidden score's weight is 0 even when all are hidden.
const LEAST_SCORE: f32 = f32::MIN;

/// A query that attends to anything has a weight of 1 in its sum. The others give zeros.
#[inline(always)]
fn normalized<V: Vector>(result: V, sum: V) -> V {
    V::select(sum.less_than(V::splat(0.5)), V::splat(0.0), result / sum)
}
