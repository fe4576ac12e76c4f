//! The innermost kernel: a tile of the product, held in registers while the depth goes by.

use std::hint::black_box;
use std::ops::Range;

use super::Finish;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::even_size;
use crate::backend::cpu::tuned::matrix::{Matrix, Target};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

/// Six rows of four vectors are 24 sums, which leaves 8 of 32 registers for the operands; of two, 12 and 4 of 16.
/// Each step then has 10 loads for 24 multiply-adds, or 8 for 12, so the multipliers never wait.
pub(in crate::backend::cpu::tuned) const TILE_ROWS: usize = 6;

/// The most terms that a tile sums before it adds to the output. It bounds the rounding error, and
/// six rows of it are 12 KiB, which stay in L1 while the panels stream past from L2.
pub(super) const SUM_DEPTH: usize = 512;

/// The depth's steps between two prefetches.
pub(in crate::backend::cpu::tuned) const PREFETCH_PERIOD: usize = 2;

/// Where a row of this depth is cut. Every path that uses the tile cuts there, so that all give the same bits.
pub(super) fn sum_depth(depth: usize) -> usize {
    even_size(depth, SUM_DEPTH, MAX_LANES)
}

/// The rows of each tile. They are cut evenly, since a tile of one or two rows waits for its loads.
#[inline]
pub(in crate::backend::cpu::tuned) fn strips(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let count = rows.div_ceil(TILE_ROWS);
    let (height, taller) = (rows / count.max(1), rows % count.max(1));
    let start = move |strip: usize| strip * height + strip.min(taller);
    (0..count).map(move |strip| start(strip)..start(strip + 1))
}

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
    with_vector!(isa, V => for strip in strips(rows) {
        let tile = Tile::of(left.at(strip.start, 0), panel, [strip.len(), depth, columns], output.at(strip.start, 0));
        // SAFETY: the strip lies within the matrices.
        unsafe { Tile { accumulate, ..tile }.multiply::<V>() }
    })
}

/// Where some evenly spaced terms start, in each left row and among the panel's rows.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Run {
    pub left: isize,
    pub row: isize,
}

/// One tile's work: `output = finish((output +) left × panel)`.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Tile<'a> {
    pub left: [*const f32; TILE_ROWS],
    /// From one term of a run to the next.
    pub left_step: isize,
    pub runs: &'a [Run],
    /// The terms in each run.
    pub depth: usize,
    pub panel: *mut f32,
    /// The floats in a row of the panel, which is whole vectors.
    pub panel_width: usize,
    /// From one term of a run to the next.
    pub panel_step: isize,
    pub output: [*mut f32; TILE_ROWS],
    /// 1 to [`TILE_ROWS`].
    pub rows: usize,
    /// 1 to the panel width.
    pub columns: usize,
    /// Whether to add to the output, rather than replace it.
    pub accumulate: bool,
    pub finish: Finish,
    /// Where each row starts in the residual.
    pub residuals: [isize; TILE_ROWS],
    /// An address to prefetch meanwhile, and the bytes from each to the next.
    pub prefetch: (*const u8, isize),
}

impl Tile<'_> {
    /// The plain product of an F32 matrix with a panel.
    #[inline(always)]
    pub fn of(left: Matrix, panel: Target, [rows, depth, columns]: [usize; 3], output: Target) -> Self {
        Self {
            left: std::array::from_fn(|row| left.row(row)),
            left_step: left.column_step,
            runs: &[Run { left: 0, row: 0 }],
            depth,
            panel: panel.start,
            panel_width: panel.row_step,
            panel_step: panel.row_step as isize,
            output: std::array::from_fn(|row| output.at(row, 0).start),
            rows,
            columns,
            accumulate: false,
            finish: Finish::NONE,
            residuals: [0; TILE_ROWS],
            prefetch: (left.start, 0),
        }
    }

    /// # Safety
    /// The operands have the sizes given, and nothing else uses the output.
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

    /// As [`Self::multiply`] for a whole tile of one run, filling the panel from `source` while the multipliers are busy.
    ///
    /// # Safety
    /// Also, `source` has F32 rows and the panel's size.
    #[inline(always)]
    pub unsafe fn pack_and_multiply<V: Vector>(&self, source: Matrix) {
        let source = (source.row(0), source.row_step);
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
            || unsafe { self.compute::<V, ROWS, VECTORS, false>((std::ptr::null(), 0)) },
        )
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn compute<V: Vector, const ROWS: usize, const VECTORS: usize, const PACKS: bool>(
        &self,
        (mut source, source_step): (*const f32, isize),
    ) {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        let (mut ahead, ahead_step) = self.prefetch;
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                V::prefetch(self.output[row].wrapping_add(vector * V::LANES).cast());
            }
        }
        self.finish.prefetch::<V, VECTORS>(&self.residuals[..ROWS]);
        // Hidden from the optimiser, which would otherwise derive each row from the last, in a chain of additions.
        let left: [*const f32; ROWS] = black_box(std::array::from_fn(|row| self.left[row]));
        let (left_step, panel_step) = (self.left_step, self.panel_step);
        for run in self.runs {
            let mut column = run.left;
            let mut panel = self.panel.wrapping_offset(run.row.wrapping_mul(self.panel_width as isize));
            macro_rules! step {
                () => {
                    let mut right = [V::splat(0.0); VECTORS];
                    for vector in 0..VECTORS {
                        let at = vector * V::LANES;
                        // SAFETY: the panel and the source have the run's rows, of whole vectors.
                        unsafe {
                            right[vector] = V::load(if PACKS { source } else { panel }.wrapping_add(at));
                            if PACKS {
                                right[vector].store(panel.wrapping_add(at));
                            }
                        }
                    }
                    for row in 0..ROWS {
                        // SAFETY: each of the left rows has the run's elements.
                        let factor = V::splat(unsafe { *left[row].wrapping_offset(column) });
                        for vector in 0..VECTORS {
                            sums[row][vector] = factor.mul_add(right[vector], sums[row][vector]);
                        }
                    }
                    column = column.wrapping_add(left_step);
                    panel = panel.wrapping_offset(panel_step);
                    source = source.wrapping_offset(source_step);
                };
            }
            const _: () = assert!(PREFETCH_PERIOD == 2);
            for _ in 0..self.depth % 2 {
                step!();
            }
            for _ in 0..self.depth / 2 {
                V::prefetch(ahead);
                ahead = ahead.wrapping_offset(ahead_step);
                step!();
                step!();
            }
        }

        let last = self.columns.wrapping_sub((VECTORS - 1) * V::LANES);
        // SAFETY: the output and the residual have `columns` elements in each of `ROWS` rows, and the bias in one.
        unsafe {
            if self.accumulate {
                for row in 0..ROWS {
                    Finish::add_row(&mut sums[row], self.output[row], last);
                }
            }
            self.finish.store(sums, &self.output[..ROWS], &self.residuals[..ROWS], last);
        }
    }
}
