//! The two matrix products of the few-rows kernel, which read each key and value once, in place.
//!
//! A KV cache is seldom still in the CPU's caches, so each product prefetches what the next one will read.

use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::matrix::{Matrix, Target, with_float};
use crate::backend::cpu::tuned::simd::{Float, Vector, with_vector};

/// The rows of a register tile. With [`WIDTH`], it takes 12 sums and 4 operands, which is all of AVX2's registers.
const HEIGHT: usize = 3;
/// The columns of a register tile: keys in the first product, and vectors of a value in the second.
const WIDTH: usize = 4;
/// How many keys ahead of those in use to prefetch.
const AHEAD: usize = 16;

/// A block of keys and their values, which have one format and contiguous rows.
#[derive(Clone, Copy)]
pub(super) struct KeyBlock {
    pub k: Matrix,
    pub v: Matrix,
    pub keys: usize,
    pub size: usize,
    pub value_size: usize,
}

/// Calls a method of [`KeyBlock`] for each tile of up to [`HEIGHT`] rows, with the tile's height as a constant.
macro_rules! by_height {
    ($rows:expr, $isa:expr, $dtype:expr, |$row:ident| $block:ident.$method:ident $arguments:tt) => {
        with_float!($dtype, T => with_vector!($isa, V => for $row in (0..$rows).step_by(HEIGHT) {
            match $rows - $row {
                1 => $block.$method::<V, T, 1> $arguments,
                2 => $block.$method::<V, T, 2> $arguments,
                _ => $block.$method::<V, T, HEIGHT> $arguments,
            }
        }))
    };
}

impl KeyBlock {
    /// `scores = q × kᵀ`.
    ///
    /// # Safety
    /// The block has its sizes. `q` has `rows` rows of `size` floats, and `scores` has `rows` writable rows of `keys`.
    /// The rows of both are padded to whole vectors, with zeros in those of `q`.
    pub unsafe fn score(self, isa: Isa, rows: usize, q: Target, scores: Target) {
        // SAFETY: `by_height` passes tiles that lie within the `rows` rows, and picks `T` from the keys' dtype.
        unsafe { by_height!(rows, isa, self.k.dtype, |row| self.dots(q.at(row, 0), scores.at(row, 0))) }
    }

    /// `results = results * rescales + weights × v`, with a factor in `rescales` for each row.
    ///
    /// # Safety
    /// The block has its sizes. For each factor, `weights` has a row of `keys` floats, and `results` has a writable row
    /// of `value_size`, padded to whole vectors.
    pub unsafe fn add_values(self, isa: Isa, weights: Target, rescales: &[f32], results: Target) {
        // SAFETY: `by_height` passes tiles that lie within the rows of `rescales`, and picks `T` from the values'
        // dtype.
        unsafe {
            by_height!(rescales.len(), isa, self.v.dtype, |row| self.sums(
                weights.at(row, 0),
                &rescales[row..],
                results.at(row, 0)
            ))
        }
    }

    /// # Safety
    /// The contract of [`Self::score`] holds for `ROWS` rows, and `T` is the keys' element type.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn dots<V: Vector, T: Float, const ROWS: usize>(self, q: Target, scores: Target) {
        let whole = self.size - self.size % V::LANES;
        for first in (0..self.keys).step_by(WIDTH) {
            // Past the end of the block, the last key is repeated. Those scores land in the padding.
            let keys: [usize; WIDTH] = std::array::from_fn(|key| (first + key).min(self.keys - 1));
            let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
            // SAFETY: `keys` are clamped to the block, and the columns stay below `size`. A row of `scores` is padded
            // to whole vectors, which is a multiple of `WIDTH`.
            unsafe {
                // The partial vector goes first, so that no sum is live in a register across the call that may pad it.
                if whole < self.size {
                    self.add_dots::<V, T, ROWS>(q, keys, whole, self.size - whole, &mut sums);
                }
                for column in (0..whole).step_by(V::LANES) {
                    self.add_dots::<V, T, ROWS>(q, keys, column, V::LANES, &mut sums);
                }
                for row in 0..ROWS {
                    for key in 0..WIDTH {
                        *scores.at(row, first + key).start = sums[row][key].sum();
                    }
                }
            }
        }
    }

    /// Adds the products of `count` columns to the sums of a tile.
    ///
    /// # Safety
    /// The block has `keys`, of type `T`, with `count` elements from `column`. `q` has a whole vector there in `ROWS`
    /// rows.
    #[inline(always)]
    unsafe fn add_dots<V: Vector, T: Float, const ROWS: usize>(
        self,
        q: Target,
        keys: [usize; WIDTH],
        column: usize,
        count: usize,
        sums: &mut [[V; WIDTH]; ROWS],
    ) {
        for (index, key) in keys.into_iter().enumerate() {
            let from = self.k.row::<T>(key).wrapping_add(column);
            V::prefetch(from.wrapping_offset(self.k.row_stride.wrapping_mul(AHEAD as isize)).cast());
            V::prefetch(self.v.row::<T>(key).wrapping_add(column).cast());
            // SAFETY: the caller guarantees `count` elements of each key at `column`, and a whole vector of each row of
            // `q`.
            unsafe {
                let elements: V = T::load_first(from, count);
                for (row, sums) in sums.iter_mut().enumerate() {
                    sums[index] = V::load(q.at(row, column).start).mul_add(elements, sums[index]);
                }
            }
        }
    }

    /// # Safety
    /// The contract of [`Self::add_values`] holds for `ROWS` rows, and `T` is the values' element type.
    #[inline(always)]
    unsafe fn sums<V: Vector, T: Float, const ROWS: usize>(self, weights: Target, rescales: &[f32], results: Target) {
        let grouped = self.value_size - self.value_size % (WIDTH * V::LANES);
        // SAFETY: the first loop takes whole groups of vectors below `grouped`, and the second stops at `value_size`.
        unsafe {
            for column in (0..grouped).step_by(WIDTH * V::LANES) {
                self.sum_columns::<V, T, ROWS, WIDTH>(weights, rescales, results, column, V::LANES);
            }
            for column in (grouped..self.value_size).step_by(V::LANES) {
                self.sum_columns::<V, T, ROWS, 1>(
                    weights,
                    rescales,
                    results,
                    column,
                    V::LANES.min(self.value_size - column),
                );
            }
        }
    }

    /// Computes `N` vectors of `count` columns each, from `column` on.
    ///
    /// # Safety
    /// The contract of [`Self::sums`] holds, and the values have those columns.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn sum_columns<V: Vector, T: Float, const ROWS: usize, const N: usize>(
        self,
        weights: Target,
        rescales: &[f32],
        results: Target,
        column: usize,
        count: usize,
    ) {
        let mut sums = [[V::splat(0.0); N]; ROWS];
        // SAFETY: the caller guarantees these columns of every value, a weight for each row and key, and whole vectors
        // in the padded rows of `results`.
        unsafe {
            for key in 0..self.keys {
                for vector in 0..N {
                    let column = column + vector * V::LANES;
                    V::prefetch(self.k.row::<T>(self.keys + key).wrapping_add(column).cast());
                    let elements: V = T::load_first(self.v.row::<T>(key).wrapping_add(column), count);
                    for row in 0..ROWS {
                        sums[row][vector] = V::splat(*weights.at(row, key).start).mul_add(elements, sums[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..N {
                    let at = results.at(row, column + vector * V::LANES).start;
                    V::load(at).mul_add(V::splat(rescales[row]), sums[row][vector]).store(at);
                }
            }
        }
    }
}
