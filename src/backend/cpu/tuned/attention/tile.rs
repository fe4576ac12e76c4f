//! The microkernel of tiled attention: one panel of queries against one block of keys, with a query in each lane.
//!
//! It computes the transposed products, `K × Qᵀ` and then `Vᵀ × weights`. That has three gains: the keys and values are
//! left operands, which are read in place; the weights come out already packed; and the softmax never has to reduce
//! across lanes.

use std::hint::black_box;

use super::operands::Mask;
use super::weight;
use crate::backend::cpu::tuned::matrix::{LINE_BYTES, Matrix};
use crate::backend::cpu::tuned::simd::Vector;

/// The vectors in a panel's row. A register tile has 8 such rows with 32 registers, and 4 with 16. Both divide the
/// usual head sizes, and a panel of 64 rows is at most 12 KiB, which stays in L1 beside the scores.
pub(super) const PANEL_VECTORS: usize = 3;
/// The most rows of a tile. The panels of the scores and the results are padded to it.
pub(super) const TILE_ROWS: usize = 8;

/// One pass of masking over a block's scores.
#[derive(Clone, Copy, Default)]
pub(super) struct Masking {
    /// A mask and its values as floats. They are a panel like the scores, or one float for each key if the flag is set.
    pub mask: Option<(Mask, *const f32, bool)>,
    /// For causal attention, a panel's row that holds how many of the block's keys each query sees.
    pub seen: Option<*const f32>,
}

/// The update of one panel of queries by one block of keys. A row of each panel has [`PANEL_VECTORS`] vectors, of which
/// the first `vectors` are in use.
pub(super) struct PanelUpdate<'a> {
    pub vectors: usize,
    pub keys: usize,
    pub size: usize,
    pub value_size: usize,
    pub scale: f32,
    /// The block's keys, as contiguous F32 rows.
    pub k: Matrix,
    /// The block's values, as contiguous F32 rows that are padded to a multiple of [`TILE_ROWS`].
    pub v: Matrix,
    /// The passes of masking, in the order in which they are applied.
    pub maskings: [Masking; 2],
    /// The transposed queries: a row for each of `size`.
    pub q: *const f32,
    /// A row for each key: the scores, and then their weights.
    pub scores: *mut f32,
    /// A row for the greatest scores so far, and one for the sums of the weights.
    pub state: *mut f32,
    /// The transposed weighted sums: a row for each of `value_size`.
    pub results: *mut f32,
    /// Rows that will soon be copied, and the bytes of each. They are prefetched while the weights are computed.
    pub upcoming: (&'a [*const u8], usize),
}

impl PanelUpdate<'_> {
    /// Adds the block's keys to the softmax's state and to the results.
    ///
    /// # Safety
    /// The matrices, the masks and the panels have the sizes that the fields give, and `keys` is at least 1. The rows
    /// of `scores` and `results` are padded to a multiple of [`TILE_ROWS`], and nothing else uses the panels.
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self) {
        // SAFETY: the caller guarantees the operands, and no arm uses more vectors than a panel's row has.
        unsafe {
            match self.vectors {
                1 => self.with_vectors::<V, 1>(),
                2 => self.with_vectors::<V, 2>(),
                _ => self.with_vectors::<V, PANEL_VECTORS>(),
            }
        }
    }

    /// # Safety
    /// The contract of [`Self::run`] holds, and `N` is at most [`PANEL_VECTORS`].
    #[inline(always)]
    unsafe fn with_vectors<V: Vector, const N: usize>(&self) {
        V::enabled(
            #[inline(always)]
            // SAFETY: the caller guarantees the operands, and both tile heights divide the `TILE_ROWS` that they are
            // padded to.
            || unsafe {
                if const { V::TILE_VECTORS > 2 } {
                    self.compute::<V, TILE_ROWS, N>()
                } else {
                    self.compute::<V, 4, N>()
                }
            },
        )
    }

    /// Computes the scores, masks them, turns them into weights, and adds the weighted values to the rescaled results.
    ///
    /// # Safety
    /// The contract of [`Self::with_vectors`] holds, and `ROWS` divides [`TILE_ROWS`].
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn compute<V: Vector, const ROWS: usize, const N: usize>(&self) {
        let Self { keys, size, value_size, k, v, q, scores, state, results, .. } = *self;
        // SAFETY: the rows of `k` are clamped to the block. A last tile that runs past `keys` or `value_size` stays in
        // the padding of `scores`, `v` and `results`.
        unsafe {
            let before = load_row::<V, N>(state, 0);
            let (mut greatest, scale) = (before, V::splat(self.scale));
            for first in (0..keys).step_by(ROWS) {
                // Past the end of the block, the last key is repeated. `black_box` keeps the optimiser from deriving
                // each row's address from the one before, in a chain of dependent additions.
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
            let mut rescales = before;
            for vector in 0..N {
                rescales[vector] = weight(before[vector], greatest[vector]);
                greatest[vector].store(at::<V>(state, 0, vector));
                let sum = at::<V>(state, 1, vector);
                V::load(sum).mul_add(rescales[vector], sums[vector]).store(sum);
            }

            for first in (0..value_size).step_by(ROWS) {
                let columns = std::array::from_fn(|column| v.row::<f32>(0).wrapping_add(first + column));
                let fresh = multiply::<V, ROWS, N>(columns, v.row_stride, scores, keys);
                for row in 0..ROWS {
                    for vector in 0..N {
                        let result = at::<V>(results, first + row, vector);
                        V::load(result).mul_add(rescales[vector], fresh[row][vector]).store(result);
                    }
                }
            }
        }
    }

    /// Masks the scores in place, and returns the greatest of them and of `greatest`.
    ///
    /// # Safety
    /// The contract of [`Self::with_vectors`] holds, and `masking` is one of `self.maskings`.
    #[inline(always)]
    unsafe fn mask<V: Vector, const N: usize>(&self, masking: Masking, mut greatest: [V; N]) -> [V; N] {
        let Self { keys, scores, .. } = *self;
        let mut position = V::splat(0.0);
        for key in 0..keys {
            for (vector, greatest) in greatest.iter_mut().enumerate() {
                // SAFETY: `key` is below `keys`, so the scores and the mask have its row or its float, and `seen` is
                // one row.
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

/// The address of one vector of a panel.
#[inline(always)]
fn at<V: Vector>(panel: *const f32, row: usize, vector: usize) -> *mut f32 {
    panel.cast_mut().wrapping_add(row.wrapping_mul(PANEL_VECTORS * V::LANES)).wrapping_add(vector * V::LANES)
}

/// # Safety
/// The panel has this row, and `N` is at most [`PANEL_VECTORS`].
#[inline(always)]
unsafe fn load_row<V: Vector, const N: usize>(panel: *const f32, row: usize) -> [V; N] {
    let mut vectors = [V::splat(0.0); N];
    for (vector, values) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller guarantees the row, and `vector` is below `N`.
        *values = unsafe { V::load(at::<V>(panel, row, vector)) };
    }
    vectors
}

/// Multiplies `ROWS` lines, whose elements are `stride` apart, by the first `depth` rows of a panel.
///
/// # Safety
/// Each line has `depth` readable elements, the panel has `depth` rows, and `N` is at most [`PANEL_VECTORS`].
#[inline(always)]
unsafe fn multiply<V: Vector, const ROWS: usize, const N: usize>(
    lines: [*const f32; ROWS],
    stride: isize,
    panel: *const f32,
    depth: usize,
) -> [[V; N]; ROWS] {
    let (mut sums, mut offset) = ([[V::splat(0.0); N]; ROWS], 0_isize);
    for inner in 0..depth {
        // SAFETY: `inner` is below `depth`, and `offset` is `inner` strides along each line.
        unsafe {
            let right = load_row::<V, N>(panel, inner);
            for row in 0..ROWS {
                let factor = V::splat(*lines[row].wrapping_offset(offset));
                for vector in 0..N {
                    sums[row][vector] = factor.mul_add(right[vector], sums[row][vector]);
                }
            }
        }
        offset = offset.wrapping_add(stride);
    }
    sums
}
