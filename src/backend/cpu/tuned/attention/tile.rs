//! The arithmetic on one panel of queries and one block of keys, with a query in each lane.
//!
//! It computes the transposes, `K × Qᵀ` and then `Vᵀ × weights`. So the keys and values are left operands, which
//! are read in place, the weights come out already packed, and the softmax never has to look across lanes.

use std::hint::black_box;

use super::operands::Mask;
use super::weight;
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::backend::cpu::tuned::simd::Vector;

/// The vectors in a panel's row. With 32 registers a tile has 8 rows of them, and with 16 it has 4. Both divide the
/// usual head sizes, and a panel of 64 such rows is 12 KiB at most, which stays in L1 beside the scores.
pub(super) const PANEL_VECTORS: usize = 3;
/// The most rows of a tile. The panels of the scores and the results are padded to it.
pub(super) const TILE_ROWS: usize = 8;

const LINE_BYTES: usize = 64;

/// What hides keys of the block, or changes their scores.
#[derive(Clone, Copy, Default)]
pub(super) struct Masking {
    /// The mask, widened: a panel like the scores, or with `true` one number for each key.
    pub mask: Option<(Mask, *const f32, bool)>,
    /// A panel's row, with how many of the block's keys each query sees.
    pub seen: Option<*const f32>,
}

/// Each panel has [`PANEL_VECTORS`] in a row, of which `vectors` are in use.
pub(super) struct Step<'a> {
    pub vectors: usize,
    pub keys: usize,
    pub size: usize,
    pub value_size: usize,
    pub scale: f32,
    /// F32 rows.
    pub k: Matrix,
    /// F32 rows, which are padded to [`TILE_ROWS`].
    pub v: Matrix,
    /// They are applied in turn.
    pub maskings: [Masking; 2],
    pub q: *const f32,
    /// A row for each key: the scores, and then their weights.
    pub scores: *mut f32,
    /// A row for the greatest scores so far, and one for the sums of the weights.
    pub totals: *mut f32,
    pub results: *mut f32,
    /// Rows that will soon be copied, and the bytes of each. They are prefetched between the weights.
    pub upcoming: (&'a [*const u8], usize),
}

impl Step<'_> {
    /// Takes the block into the totals and the results.
    ///
    /// # Safety
    /// The matrices and the panels have their sizes.
    #[inline(always)]
    pub unsafe fn take<V: Vector>(&self) {
        // SAFETY: the contract is the same.
        unsafe {
            match self.vectors {
                1 => self.with_vectors::<V, 1>(),
                2 => self.with_vectors::<V, 2>(),
                _ => self.with_vectors::<V, PANEL_VECTORS>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn with_vectors<V: Vector, const N: usize>(&self) {
        V::enabled(
            #[inline(always)]
            // SAFETY: the contract is that of `take`.
            || unsafe {
                if const { V::TILE_VECTORS > 2 } {
                    self.compute::<V, TILE_ROWS, N>()
                } else {
                    self.compute::<V, 4, N>()
                }
            },
        )
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn compute<V: Vector, const ROWS: usize, const N: usize>(&self) {
        let Self { keys, size, value_size, k, v, q, scores, totals, results, .. } = *self;
        // SAFETY: the tiles lie within the matrices and the padded panels.
        unsafe {
            let before = load_row::<V, N>(totals, 0);
            let (mut greatest, scale) = (before, V::splat(self.scale));
            for first in (0..keys).step_by(ROWS) {
                // Past the edge, the last key is taken again. The rows are hidden from the optimiser, which would
                // otherwise derive each from the last, in a chain of additions.
                let rows = black_box(std::array::from_fn(|row| k.row::<f32>((first + row).min(keys - 1))));
                let products = multiply::<V, ROWS, N>(rows, 1, q, size);
                for row in 0..ROWS {
                    for vector in 0..N {
                        let score = products[row][vector] * scale;
                        score.store(at::<V>(scores, first + row, vector));
                        greatest[vector] = greatest[vector].at_least(score);
                    }
                }
            }
            for &masking in &self.maskings {
                if masking.mask.is_some() || masking.seen.is_some() {
                    greatest = self.mask::<V, N>(masking, before);
                }
            }

            let mut sums = [V::splat(0.0); N];
            let (upcoming, upcoming_bytes) = self.upcoming;
            for key in 0..keys {
                if let Some(row) = upcoming.get(key) {
                    for line in 0..upcoming_bytes.div_ceil(LINE_BYTES) {
                        V::prefetch(row.wrapping_add(line * LINE_BYTES));
                    }
                }
                for vector in 0..N {
                    let score = at::<V>(scores, key, vector);
                    let weight = weight(V::load(score), greatest[vector]);
                    weight.store(score);
                    sums[vector] = sums[vector] + weight;
                }
            }
            let mut fades = before;
            for vector in 0..N {
                fades[vector] = weight(before[vector], greatest[vector]);
                greatest[vector].store(at::<V>(totals, 0, vector));
                let sum = at::<V>(totals, 1, vector);
                V::load(sum).mul_add(fades[vector], sums[vector]).store(sum);
            }

            for first in (0..value_size).step_by(ROWS) {
                let columns = std::array::from_fn(|column| v.row::<f32>(0).wrapping_add(first + column));
                let fresh = multiply::<V, ROWS, N>(columns, v.row_step, scores, keys);
                for row in 0..ROWS {
                    for vector in 0..N {
                        let result = at::<V>(results, first + row, vector);
                        V::load(result).mul_add(fades[vector], fresh[row][vector]).store(result);
                    }
                }
            }
        }
    }

    /// Masks the scores, and gives the greatest of them and `greatest`.
    #[inline(always)]
    unsafe fn mask<V: Vector, const N: usize>(&self, masking: Masking, mut greatest: [V; N]) -> [V; N] {
        let Self { keys, scores, .. } = *self;
        let mut position = V::splat(0.0);
        for key in 0..keys {
            for (vector, greatest) in greatest.iter_mut().enumerate() {
                // SAFETY: the panels have these rows, and the mask has these keys.
                unsafe {
                    let mut score = V::load(at::<V>(scores, key, vector));
                    score = match masking.mask {
                        Some((mask, by_key, true)) => mask.apply(score, V::splat(*by_key.add(key))),
                        Some((mask, panel, false)) => mask.apply(score, V::load(at::<V>(panel, key, vector))),
                        None => score,
                    };
                    if let Some(seen) = masking.seen {
                        let is_seen = position.less_than(V::load(at::<V>(seen, 0, vector)));
                        score = V::select(is_seen, score, V::splat(f32::NEG_INFINITY));
                    }
                    score.store(at::<V>(scores, key, vector));
                    *greatest = greatest.at_least(score);
                }
            }
            position = position + V::splat(1.0);
        }
        greatest
    }
}

#[inline(always)]
fn at<V: Vector>(panel: *const f32, row: usize, vector: usize) -> *mut f32 {
    panel.cast_mut().wrapping_add(row.wrapping_mul(PANEL_VECTORS * V::LANES)).wrapping_add(vector * V::LANES)
}

#[inline(always)]
unsafe fn load_row<V: Vector, const N: usize>(panel: *const f32, row: usize) -> [V; N] {
    let mut vectors = [V::splat(0.0); N];
    for (vector, values) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller has that row.
        *values = unsafe { V::load(at::<V>(panel, row, vector)) };
    }
    vectors
}

/// The product of some lines, whose elements are `step` apart, with `depth` rows of a panel.
#[inline(always)]
unsafe fn multiply<V: Vector, const ROWS: usize, const N: usize>(
    lines: [*const f32; ROWS],
    step: isize,
    panel: *const f32,
    depth: usize,
) -> [[V; N]; ROWS] {
    let (mut sums, mut offset) = ([[V::splat(0.0); N]; ROWS], 0_isize);
    for inner in 0..depth {
        // SAFETY: the caller has `depth` of both.
        unsafe {
            let right = load_row::<V, N>(panel, inner);
            for row in 0..ROWS {
                let factor = V::splat(*lines[row].wrapping_offset(offset));
                for vector in 0..N {
                    sums[row][vector] = factor.mul_add(right[vector], sums[row][vector]);
                }
            }
        }
        offset = offset.wrapping_add(step);
    }
    sums
}
