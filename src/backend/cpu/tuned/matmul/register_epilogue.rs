//! The commonest epilogues, applied to F32 sums that are still in registers, which saves a pass over the output.

use super::float::tile::RowStart;
use crate::backend::cpu::tuned::math;
use crate::backend::cpu::tuned::matrix::LINE_BYTES;
use crate::backend::cpu::tuned::simd::Vector;

/// `sum + bias + residual`, and then perhaps ReLU. The bias is one row and the residual a matrix, both F32 with
/// adjacent columns. [`super::Epilogue::in_registers`] makes one only where that order of operations is the right one.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct RegisterEpilogue {
    pub(super) bias: Option<*const f32>,
    pub(super) residual: Option<*const f32>,
    pub(super) relu: bool,
}

#[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
impl RegisterEpilogue {
    pub const NONE: Self = Self { bias: None, residual: None, relu: false };

    /// The epilogue of the columns from this one on.
    #[inline(always)]
    pub fn at_column(self, column: usize) -> Self {
        let moved = |row: Option<*const f32>| row.map(|row| row.wrapping_add(column));
        Self { bias: moved(self.bias), residual: moved(self.residual), ..self }
    }

    /// The epilogue with its residual moved on by this many elements.
    #[inline(always)]
    pub fn offset_residual(self, elements: isize) -> Self {
        Self { residual: self.residual.map(|residual| residual.wrapping_offset(elements)), ..self }
    }

    /// Prefetches the tile of the output and of the residual that [`Self::store`] will touch.
    #[inline(always)]
    pub fn prefetch<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        output: *mut f32,
        rows: &[RowStart; ROWS],
    ) {
        let line = LINE_BYTES / size_of::<f32>();
        for row in rows {
            for at in 0..(VECTORS * V::LANES).div_ceil(line) {
                V::prefetch(output.wrapping_offset(row.output).wrapping_add(at * line).cast());
            }
        }
        let Some(residual) = self.residual else { return };
        for row in rows {
            for at in 0..(VECTORS * V::LANES).div_ceil(line) {
                V::prefetch(residual.wrapping_offset(row.residual).wrapping_add(at * line).cast());
            }
        }
    }

    /// Adds a row in memory to a row of sums.
    ///
    /// # Safety
    /// `row` has `VECTORS - 1` whole vectors, and then `last` more elements.
    #[inline(always)]
    pub(super) unsafe fn add_row<V: Vector, const VECTORS: usize>(
        sums: &mut [V; VECTORS],
        row: *const f32,
        last: usize,
    ) {
        for vector in 0..VECTORS {
            let at = row.wrapping_add(vector * V::LANES);
            // SAFETY: every vector but the last is whole, and of that one only `last` elements are read.
            sums[vector] =
                sums[vector] + unsafe { if vector + 1 < VECTORS { V::load(at) } else { V::load_first(at, last) } };
        }
    }

    /// Applies the epilogue to a tile of sums, and stores it.
    ///
    /// # Safety
    /// The bias, and each of these rows of the output and the residual, has `VECTORS - 1` whole vectors and then `last`
    /// more elements. No other thread uses those of the output.
    #[inline(always)]
    pub unsafe fn store<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut sums: [[V; VECTORS]; ROWS],
        output: *mut f32,
        rows: &[RowStart; ROWS],
        last: usize,
    ) {
        // SAFETY: each load and store of a last vector is limited to `last` elements, and the others are whole.
        unsafe {
            if let Some(bias) = self.bias {
                for row in 0..ROWS {
                    Self::add_row(&mut sums[row], bias, last);
                }
            }
            if let Some(residual) = self.residual {
                for row in 0..ROWS {
                    Self::add_row(&mut sums[row], residual.wrapping_offset(rows[row].residual), last);
                }
            }
            if self.relu {
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        sums[row][vector] = math::relu(sums[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let (sum, at) =
                        (sums[row][vector], output.wrapping_offset(rows[row].output).wrapping_add(vector * V::LANES));
                    if vector + 1 < VECTORS { sum.store(at) } else { sum.store_first(at, last) }
                }
            }
        }
    }
}
