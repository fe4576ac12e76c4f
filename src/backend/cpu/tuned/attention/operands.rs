//! The matrices and masks of one group of heads, and the conversion of their rows to and from F32.

use std::ops::Range;

use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::block::move_block;
use crate::backend::cpu::tuned::matrix::{Matrix, Target, copy_block};
use crate::backend::cpu::tuned::simd::{Vector, each_vector};

/// The operands of the query heads that share keys and values. Each matrix has a row for each query or key.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Group {
    pub q: ByHead,
    pub k: Matrix,
    pub v: Matrix,
    /// Of two masks, the one that is applied first.
    pub earlier_mask: Option<Mask>,
    pub mask: Option<Mask>,
    /// The output, whose rows are contiguous.
    pub output: ByHead,
}

/// A matrix for each head: the first head's, and the stride from one head's to the next.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct ByHead(pub Matrix, pub isize);

/// A mask, which has a row for each query and a column for each key.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Mask {
    pub values: ByHead,
    /// For a Bool mask, where 0 hides a key, the score that a hidden key gets. A float mask has none, and is added to
    /// the scores.
    pub fill: Option<f32>,
}

/// The head and the query of one of a group's rows.
#[derive(Clone, Copy)]
pub(super) struct RowIndex {
    pub head: usize,
    pub query: usize,
}

/// One row's online softmax so far: its greatest score, and the sum of `e^(score - greatest)`.
#[derive(Clone, Copy)]
pub(super) struct SoftmaxState {
    pub greatest: f32,
    pub sum: f32,
}

impl ByHead {
    #[inline(always)]
    pub(super) fn row(self, place: RowIndex) -> Matrix {
        self.0.offset(place.head as isize * self.1).at(place.query, 0)
    }
}

impl Mask {
    /// Writes one row's mask for `keys` as floats, for [`Self::apply`]. A Bool becomes 0, or -inf if it hides its key.
    ///
    /// # Safety
    /// The mask has that row and those keys, and `to` has room for a float for each key, padded to whole vectors.
    #[inline(always)]
    pub(super) unsafe fn widen(self, isa: Isa, place: RowIndex, keys: &Range<usize>, to: *mut f32) {
        let row = self.values.row(place).at(0, keys.start);
        if self.fill.is_none() {
            // SAFETY: the caller guarantees that the mask has these keys in this row, and that `to` has padded room.
            return unsafe { copy_block(isa, row, [1, keys.len()], Target::new(to, 0)) };
        }
        let (from, key_stride) = (row.start, row.column_stride);
        let widen = |stride: isize| {
            for key in 0..keys.len() {
                // SAFETY: `key` is below `keys.len()`, for which the caller guarantees a byte of the mask and a float
                // of `to`.
                unsafe { *to.add(key) = if *from.offset(key as isize * stride) == 0 { f32::NEG_INFINITY } else { 0.0 } }
            }
        };
        // A constant stride lets the compiler vectorise the loop.
        if key_stride == 1 { widen(1) } else { widen(key_stride) }
    }

    /// Applies the floats of [`Self::widen`] to scores. A score that a Bool mask hides is replaced, even if it was NaN.
    #[inline(always)]
    pub(super) fn apply<V: Vector>(self, scores: V, widened: V) -> V {
        match self.fill {
            Some(fill) => V::select(widened.less_than(V::splat(0.0)), V::splat(fill), scores),
            None => scores + widened,
        }
    }
}

/// Writes `weighted * factor` to a row of the output. For a half dtype, it scales `weighted` in place and then casts.
///
/// # Safety
/// `row` has `len` contiguous elements, and `weighted` has `len` floats, padded to whole vectors. Nothing else uses
/// either.
#[inline(always)]
pub(super) unsafe fn write_scaled<V: Vector>(isa: Isa, row: Matrix, weighted: *mut f32, len: usize, factor: f32) {
    let (output, factor) = (row.start.cast_mut(), V::splat(factor));
    let scaled = if row.dtype == DType::F32 { output.cast() } else { weighted };
    each_vector::<V>(
        len,
        #[inline(always)]
        // SAFETY: `weighted` is padded, so it has a whole vector at `column`, and `scaled` has `count` floats there.
        |column, count| unsafe { (V::load(weighted.add(column)) * factor).store_first(scaled.add(column), count) },
    );
    if row.dtype != DType::F32 {
        // SAFETY: both rows have `len` elements of these dtypes, and scratch memory does not overlap the output.
        unsafe { move_block(isa, Matrix::row_major(scaled, DType::F32, len), row, [1, len]) }
    }
}
