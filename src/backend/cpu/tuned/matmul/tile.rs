//! The innermost kernel: a tile of the product, held in registers while the depth goes by.

use std::hint::black_box;

use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::parts;
use crate::backend::cpu::tuned::matrix::{Matrix, Target};
use crate::backend::cpu::tuned::simd::{Vector, with_vector};

/// Six rows of four vectors are 24 sums, which leaves 8 of 32 registers for the operands; of two, 12 and 4 of 16.
/// Each step then has 10 loads for 24 multiply-adds, or 8 for 12, so the multipliers never wait.
pub(super) const TILE_ROWS: usize = 6;

/// The depth's steps between two prefetches.
pub(super) const PREFETCH_PERIOD: usize = 4;

/// `output (+)= left × panel`, for any number of rows, with the meanings of [`Tile`].
///
/// # Safety
/// As for [`Tile::multiply`].
pub(in crate::backend::cpu::tuned) unsafe fn multiply_panel(
    isa: Isa,
    left: Matrix,
    panel: Target,
    [rows, depth, columns]: [usize; 3],
    output: Target,
    accumulate: bool,
) {
    with_vector!(isa, V => for strip in parts(TILE_ROWS, rows) {
        let (left, output) = (left.at(strip.start, 0), output.at(strip.start, 0));
        let tile = Tile { left, panel, output, rows: strip.len(), columns, depth, accumulate, prefetch: (left.start, 0) };
        // SAFETY: the strip lies within the matrices.
        unsafe { tile.multiply::<V>() }
    })
}

/// One tile's work: `output (+)= left × panel`.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    /// F32, read in place.
    pub left: Matrix,
    /// Its rows are padded to whole vectors.
    pub panel: Target,
    pub output: Target,
    /// 1 to [`TILE_ROWS`].
    pub rows: usize,
    /// 1 to the panel width.
    pub columns: usize,
    pub depth: usize,
    /// Whether to add to the output, rather than replace it.
    pub accumulate: bool,
    /// An address to prefetch meanwhile, and the bytes from each to the next.
    pub prefetch: (*const u8, isize),
}

impl Tile {
    /// # Safety
    /// The three matrices have the sizes given, and nothing else uses the output.
    #[inline(always)]
    pub unsafe fn multiply<V: Vector>(&self) {
        // SAFETY: the contract is the same, and the vectors cover the columns.
        unsafe {
            match self.columns.div_ceil(V::LANES) {
                1 => self.with_vectors::<V, 1>(),
                3 if const { V::TILE_VECTORS > 2 } => self.with_vectors::<V, 3>(),
                4 if const { V::TILE_VECTORS > 2 } => self.with_vectors::<V, 4>(),
                _ => self.with_vectors::<V, 2>(),
            }
        }
    }

    /// As [`Self::multiply`] for a whole tile, filling the panel from `source` while the multipliers are busy.
    ///
    /// # Safety
    /// Also, `source` has F32 rows and the panel's size.
    #[inline(always)]
    pub unsafe fn pack_and_multiply<V: Vector>(&self, source: Matrix) {
        V::enabled(
            #[inline(always)]
            // SAFETY: the contract is the same.
            || unsafe {
                match const { V::TILE_VECTORS } {
                    4 => self.compute::<V, TILE_ROWS, 4, true>(source),
                    _ => self.compute::<V, TILE_ROWS, 2, true>(source),
                }
            },
        )
    }

    #[inline(always)]
    unsafe fn with_vectors<V: Vector, const VECTORS: usize>(&self) {
        // SAFETY: the contract is that of `multiply`.
        unsafe {
            match self.rows {
                1 => self.with_shape::<V, 1, VECTORS>(),
                2 => self.with_shape::<V, 2, VECTORS>(),
                3 => self.with_shape::<V, 3, VECTORS>(),
                4 => self.with_shape::<V, 4, VECTORS>(),
                5 => self.with_shape::<V, 5, VECTORS>(),
                _ => self.with_shape::<V, TILE_ROWS, VECTORS>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn with_shape<V: Vector, const ROWS: usize, const VECTORS: usize>(&self) {
        V::enabled(
            #[inline(always)]
            // SAFETY: the contract is that of `multiply`.
            || unsafe { self.compute::<V, ROWS, VECTORS, false>(self.panel.matrix()) },
        )
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn compute<V: Vector, const ROWS: usize, const VECTORS: usize, const PACKS: bool>(&self, source: Matrix) {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        // Hidden from the optimiser, which would otherwise derive each row from the last, in a chain of additions.
        let left: [*const f32; ROWS] = black_box(std::array::from_fn(|row| self.left.row(row)));
        let (mut column, mut panel, mut source_row) = (0, self.panel.start, source.row::<f32>(0));
        let (mut ahead, ahead_step) = self.prefetch;
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                V::prefetch(self.output.at(row, vector * V::LANES).start.cast());
            }
        }
        for step in 0..self.depth {
            if step % PREFETCH_PERIOD == 0 {
                V::prefetch(ahead);
                ahead = ahead.wrapping_offset(ahead_step);
            }
            let mut right = [V::splat(0.0); VECTORS];
            for vector in 0..VECTORS {
                let at = vector * V::LANES;
                // SAFETY: the panel and the source have `depth` rows of whole vectors.
                unsafe {
                    right[vector] = V::load(if PACKS { source_row.wrapping_add(at) } else { panel.wrapping_add(at) });
                    if PACKS {
                        right[vector].store(panel.wrapping_add(at));
                    }
                }
            }
            for row in 0..ROWS {
                // SAFETY: the left matrix has `ROWS` rows of `depth` elements.
                let factor = V::splat(unsafe { *left[row].wrapping_offset(column) });
                for vector in 0..VECTORS {
                    sums[row][vector] = factor.mul_add(right[vector], sums[row][vector]);
                }
            }
            column = column.wrapping_add(self.left.column_step);
            panel = panel.wrapping_add(self.panel.row_step);
            source_row = source_row.wrapping_offset(source.row_step);
        }

        let (output, accumulate) = (self.output, self.accumulate);
        let last = self.columns - (VECTORS - 1) * V::LANES;
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let at = output.at(row, vector * V::LANES).start;
                let count = if vector + 1 < VECTORS { V::LANES } else { last };
                let mut sum = sums[row][vector];
                // SAFETY: the output has `columns` elements in each of `ROWS` rows.
                unsafe {
                    if accumulate {
                        sum = sum + V::load_first(at, count);
                    }
                    sum.store_first(at, count);
                }
            }
        }
    }
}
