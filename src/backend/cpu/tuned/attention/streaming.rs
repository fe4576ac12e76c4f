//! The two products of a few rows with keys and values that are read once, where they lie.
//!
//! A cache of keys and values has seldom stayed in the CPU's, so each product prefetches what the next will read.

use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::matrix::{Format, Matrix, Target, with_float};
use crate::backend::cpu::tuned::simd::{Float, Vector, with_vector};

/// With [`WIDTH`], 12 sums and 4 operands: all of AVX2's registers.
const HEIGHT: usize = 3;
/// The keys, or the vectors of a value, that go together.
const WIDTH: usize = 4;
/// How many keys ahead of those in use to prefetch.
const AHEAD: usize = 16;

/// A block of keys and their values, of one format and with adjacent columns.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub k: Matrix,
    pub v: Matrix,
    pub keys: usize,
    pub size: usize,
    pub value_size: usize,
}

macro_rules! by_height {
    ($rows:expr, $isa:expr, $format:expr, |$row:ident| $block:ident.$method:ident $arguments:tt) => {
        with_float!($format, T => with_vector!($isa, V => for $row in (0..$rows).step_by(HEIGHT) {
            match $rows - $row {
                1 => $block.$method::<V, T, 1> $arguments,
                2 => $block.$method::<V, T, 2> $arguments,
                _ => $block.$method::<V, T, HEIGHT> $arguments,
            }
        }))
    };
}

impl Block {
    /// `scores = q × kᵀ`.
    ///
    /// # Safety
    /// The matrices have their sizes, and the rows of `q` and of `scores` are padded to whole vectors.
    pub unsafe fn score(self, isa: Isa, rows: usize, q: Target, scores: Target) {
        // SAFETY: the contract is the same.
        unsafe { by_height!(rows, isa, self.k.format, |row| self.dots(q.at(row, 0), scores.at(row, 0))) }
    }

    /// `results = results * fades + weights × v`, with a fade for each row.
    ///
    /// # Safety
    /// The matrices have their sizes, and the rows of `results` are padded to whole vectors.
    pub unsafe fn add_values(self, isa: Isa, weights: Target, fades: &[f32], results: Target) {
        // SAFETY: the contract is the same.
        unsafe {
            by_height!(fades.len(), isa, self.v.format, |row| self.sums(
                weights.at(row, 0),
                &fades[row..],
                results.at(row, 0)
            ))
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn dots<V: Vector, T: Float, const ROWS: usize>(self, q: Target, scores: Target) {
        let whole = self.size - self.size % V::LANES;
        for first in (0..self.keys).step_by(WIDTH) {
            // Past the edge, the last key is taken again.
            let keys: [usize; WIDTH] = std::array::from_fn(|key| (first + key).min(self.keys - 1));
            let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
            // SAFETY: the rows and the keys have these elements, and the scores have room for the group.
            unsafe {
                // The odd end goes first, so that no sum is alive across the call that may pad it.
                if whole < self.size {
                    self.dot_step::<V, T, ROWS>(q, keys, whole, self.size - whole, &mut sums);
                }
                for column in (0..whole).step_by(V::LANES) {
                    self.dot_step::<V, T, ROWS>(q, keys, column, V::LANES, &mut sums);
                }
                for row in 0..ROWS {
                    for key in 0..WIDTH {
                        *scores.at(row, first + key).start = sums[row][key].sum();
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn dot_step<V: Vector, T: Float, const ROWS: usize>(
        self,
        q: Target,
        keys: [usize; WIDTH],
        column: usize,
        count: usize,
        sums: &mut [[V; WIDTH]; ROWS],
    ) {
        for (index, key) in keys.into_iter().enumerate() {
            let from = self.k.row::<T>(key).wrapping_add(column);
            V::prefetch(from.wrapping_offset(self.k.row_step.wrapping_mul(AHEAD as isize)).cast());
            V::prefetch(self.v.row::<T>(key).wrapping_add(column).cast());
            // SAFETY: the caller has these elements.
            unsafe {
                let elements: V = T::load_first(from, count);
                for (row, sums) in sums.iter_mut().enumerate() {
                    sums[index] = V::load(q.at(row, column).start).mul_add(elements, sums[index]);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn sums<V: Vector, T: Float, const ROWS: usize>(self, weights: Target, fades: &[f32], results: Target) {
        let grouped = self.value_size - self.value_size % (WIDTH * V::LANES);
        // SAFETY: the values have these columns.
        unsafe {
            for column in (0..grouped).step_by(WIDTH * V::LANES) {
                self.sum_columns::<V, T, ROWS, WIDTH>(weights, fades, results, column, V::LANES);
            }
            for column in (grouped..self.value_size).step_by(V::LANES) {
                self.sum_columns::<V, T, ROWS, 1>(
                    weights,
                    fades,
                    results,
                    column,
                    V::LANES.min(self.value_size - column),
                );
            }
        }
    }

    /// Takes `N` vectors of `count` elements from each value.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn sum_columns<V: Vector, T: Float, const ROWS: usize, const N: usize>(
        self,
        weights: Target,
        fades: &[f32],
        results: Target,
        column: usize,
        count: usize,
    ) {
        let mut sums = [[V::splat(0.0); N]; ROWS];
        // SAFETY: the caller has these elements.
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
                    V::load(at).mul_add(V::splat(fades[row]), sums[row][vector]).store(at);
                }
            }
        }
    }
}
