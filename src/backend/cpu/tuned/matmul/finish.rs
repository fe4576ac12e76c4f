//! The usual epilogues, applied to sums that are still in registers.

use super::tile::RowStart;
use crate::backend::cpu::tuned::math;
use crate::backend::cpu::tuned::matrix::LINE_BYTES;
use crate::backend::cpu::tuned::simd::Vector;

/// `sum + bias + residual`, and then perhaps ReLU. Both are F32 with adjacent columns.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Finish {
    pub(super) bias: Option<*const f32>,
    pub(super) residual: Option<*const f32>,
    pub(super) rectifies: bool,
}

#[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
impl Finish {
    pub const NONE: Self = Self { bias: None, residual: None, rectifies: false };

    /// The same, for the columns from this one on.
    #[inline(always)]
    pub fn from(self, column: usize) -> Self {
        let moved = |row: Option<*const f32>| row.map(|row| row.wrapping_add(column));
        Self { bias: moved(self.bias), residual: moved(self.residual), ..self }
    }

    /// The same, for the rows from this element of the residual on.
    #[inline(always)]
    pub fn below(self, start: isize) -> Self {
        Self { residual: self.residual.map(|residual| residual.wrapping_offset(start)), ..self }
    }

    /// Asks for what [`Self::store`] will touch.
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

    /// # Safety
    /// `row` has whole vectors, but for the last, of which it has `last` elements.
    #[inline(always)]
    pub(super) unsafe fn add_row<V: Vector, const VECTORS: usize>(
        sums: &mut [V; VECTORS],
        row: *const f32,
        last: usize,
    ) {
        for vector in 0..VECTORS {
            let at = row.wrapping_add(vector * V::LANES);
            // SAFETY: the row has these elements.
            sums[vector] =
                sums[vector] + unsafe { if vector + 1 < VECTORS { V::load(at) } else { V::load_first(at, last) } };
        }
    }

    /// # Safety
    /// Each row of the output, the residual and the bias is as for [`Self::add_row`]. Nothing else uses the output's.
    #[inline(always)]
    pub unsafe fn store<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut sums: [[V; VECTORS]; ROWS],
        output: *mut f32,
        rows: &[RowStart; ROWS],
        last: usize,
    ) {
        // SAFETY: the contract is the same.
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
            if self.rectifies {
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
