//! A group's matrices, and moving their rows to and from F32.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::matrix::{Format, Matrix, Target, copy_block};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector};

/// Each matrix has a row for each position.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Group {
    pub q: ByHead,
    pub k: Matrix,
    pub v: Matrix,
    /// Of two masks, the one that is applied first.
    pub earlier_mask: Option<Mask>,
    pub mask: Option<Mask>,
    /// It is written, and has adjacent columns.
    pub output: ByHead,
}

/// The first head's matrix, and the step to the next one's.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct ByHead(pub Matrix, pub isize);

/// A row for each query, and a column for each key.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) enum Mask {
    /// Bytes, of which 0 hides a key, the steps of the heads, the rows and the columns, and a hidden key's score.
    Keep(*const u8, [isize; 3], f32),
    /// Floats, added to the scores.
    Added(ByHead),
}

/// Which of a group's rows.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub head: usize,
    pub query: usize,
}

/// One row's softmax so far: its greatest score, and the sum of its weights beside that one's.
#[derive(Clone, Copy)]
pub(super) struct Totals {
    pub greatest: f32,
    pub sum: f32,
}

impl ByHead {
    #[inline(always)]
    pub(super) fn row(self, place: Place) -> Matrix {
        self.0.offset(place.head as isize * self.1).at(place.query, 0)
    }
}

impl Mask {
    /// The steps of the heads and of the queries.
    pub(super) fn row_steps(self) -> [isize; 2] {
        match self {
            Self::Keep(_, [head_step, query_step, _], _) => [head_step, query_step],
            Self::Added(ByHead(matrix, head_step)) => [head_step, matrix.row_step],
        }
    }

    /// Writes a part of one row as what to add to the scores, for [`Self::apply`].
    ///
    /// # Safety
    /// The mask has that part, and `to` has room for it in whole vectors.
    #[inline(always)]
    pub(super) unsafe fn widen(self, isa: Isa, place: Place, keys: &Range<usize>, to: *mut f32) {
        let (start, [head_step, query_step, key_step]) = match self {
            Self::Keep(start, steps, _) => (start, steps),
            Self::Added(added) => {
                // SAFETY: the contract is the same.
                return unsafe {
                    copy_block(isa, added.row(place).at(0, keys.start), [1, keys.len()], Target::new(to, 0))
                };
            }
        };
        let first = place.head as isize * head_step + place.query as isize * query_step;
        let from = start.wrapping_offset(first + keys.start as isize * key_step);
        let widen = |step: isize| {
            for key in 0..keys.len() {
                // SAFETY: both have the element.
                unsafe { *to.add(key) = if *from.offset(key as isize * step) == 0 { f32::NEG_INFINITY } else { 0.0 } }
            }
        };
        // A constant step lets the loop be vectorised.
        if key_step == 1 { widen(1) } else { widen(key_step) }
    }

    /// A score that a Bool hides is replaced, even if it was NaN.
    #[inline(always)]
    pub(super) fn apply<V: Vector>(self, scores: V, widened: V) -> V {
        match self {
            Self::Keep(.., fill) => V::select(widened.less_than(V::splat(0.0)), V::splat(fill), scores),
            Self::Added(_) => scores + widened,
        }
    }
}

/// Writes `weighted * factor` to a row of the output.
///
/// # Safety
/// Both have `len` elements, `weighted` in whole vectors, and nothing else uses the row.
#[inline(always)]
pub(super) unsafe fn write_scaled<V: Vector>(row: Matrix, weighted: *const f32, len: usize, factor: f32) {
    let factor = V::splat(factor);
    each_vector::<V>(
        len,
        #[inline(always)]
        |column, count| {
            // SAFETY: both have these elements, and no vector is longer than `lanes`.
            unsafe {
                let values = V::load(weighted.add(column)) * factor;
                if row.format == Format::F32 {
                    return values.store_first(row.start.cast::<f32>().cast_mut().add(column), count);
                }
                let mut lanes = [0.0; MAX_LANES];
                values.store(lanes.as_mut_ptr());
                write_halves(row.offset(column as isize), &lanes[..count]);
            }
        },
    );
}

/// # Safety
/// The row is of a half format, has room for the values, and has no other user.
#[inline(never)]
unsafe fn write_halves(row: Matrix, values: &[f32]) {
    let to = row.start.cast_mut();
    // SAFETY: the contract is the same.
    unsafe {
        match row.format {
            Format::F16 => {
                std::slice::from_raw_parts_mut(to.cast::<f16>(), values.len()).convert_from_f32_slice(values)
            }
            _ => std::slice::from_raw_parts_mut(to.cast::<bf16>(), values.len()).convert_from_f32_slice(values),
        }
    }
}
