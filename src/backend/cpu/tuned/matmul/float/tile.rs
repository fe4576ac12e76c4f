//! The innermost F32 loop: a tile of sums stays in registers while it steps along k.
//!
//! Each step loads one row of a panel, broadcasts one element from each row of the left operand, and multiplies every
//! pair. The tile has up to [`TILE_ROWS`] rows and [`Vector::TILE_VECTORS`] vectors, and is compiled for each such
//! shape.

use super::TILE_ROWS;
use crate::backend::cpu::tuned::matmul::RegisterEpilogue;
use crate::backend::cpu::tuned::matrix::{LINE_BYTES, Matrix};
use crate::backend::cpu::tuned::simd::{Float, Vector};

/// Where a row starts in each operand, in elements.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct RowStart {
    pub left: isize,
    pub output: isize,
    pub residual: isize,
}

impl RowStart {
    /// The start of one of the rows of operands that have these row strides.
    #[inline(always)]
    pub fn of_row(row: usize, [left, output, residual]: [isize; 3]) -> Self {
        let row = row as isize;
        Self { left: left.wrapping_mul(row), output: output.wrapping_mul(row), residual: residual.wrapping_mul(row) }
    }

    /// The starts of the first `ROWS` rows of operands that have these row strides.
    #[inline(always)]
    pub fn spaced<const ROWS: usize>(strides: [isize; 3]) -> [Self; ROWS] {
        std::array::from_fn(|row| Self::of_row(row, strides))
    }
}

/// Where a run of evenly spaced terms starts, in each row of the left operand and among the rows of the panel.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Run {
    pub left: isize,
    pub row: isize,
}

/// The tiles of some rows with one panel: `output = epilogue((output +) left × panel)`.
///
/// They are *in bounds* if the left operand and the panel have every term of every run, the output and the epilogue's
/// operands have `columns` elements in each of the rows, and no other thread uses those of the output.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Tiles<'a> {
    /// There is at least one row.
    pub rows: &'a [RowStart],
    pub left: *const f32,
    /// The elements of the left operand from one term of a run to the next.
    pub term_stride: isize,
    pub runs: &'a [Run],
    /// The terms in each run.
    pub run_len: usize,
    /// Its rows are contiguous, and padded to whole vectors.
    pub panel: Matrix,
    /// The rows of the panel from one term of a run to the next.
    pub panel_stride: isize,
    pub output: *mut f32,
    /// From 1 to the width of a panel.
    pub columns: usize,
    /// Whether to add to the output, rather than replace it.
    pub accumulate: bool,
    pub epilogue: RegisterEpilogue,
    /// The first address to prefetch meanwhile, and the bytes from each to the next.
    pub prefetch: (*const u8, isize),
}

impl<'a> Tiles<'a> {
    /// The plain product of `k` adjacent elements of each row with a panel.
    #[inline(always)]
    pub fn of(
        rows: &'a [RowStart],
        left: *const f32,
        panel: Matrix,
        [k, columns]: [usize; 2],
        output: *mut f32,
    ) -> Self {
        Self {
            rows,
            left,
            term_stride: 1,
            runs: &[Run { left: 0, row: 0 }],
            run_len: k,
            panel,
            panel_stride: 1,
            output,
            columns,
            accumulate: false,
            epilogue: RegisterEpilogue::NONE,
            prefetch: (left.cast(), 0),
        }
    }

    /// How many addresses [`Self::multiply`] prefetches.
    #[inline(always)]
    pub fn prefetches(&self) -> usize {
        self.rows.len().div_ceil(TILE_ROWS) * self.runs.len() * (self.run_len / 2)
    }

    /// Makes the tiles prefetch as many of these bytes as they have time for, at an even pace. Returns that number.
    #[inline(always)]
    pub fn prefetch_some(&mut self, start: *const u8, bytes: usize) -> usize {
        let stride = bytes.div_ceil(self.prefetches().max(1)).min(LINE_BYTES);
        self.prefetch = (start, stride as isize);
        stride * self.prefetches()
    }

    /// # Safety
    /// The tiles are [in bounds](Tiles), and `T` is the type of the panel's elements.
    #[inline(always)]
    pub unsafe fn multiply<V: Vector, T: Float>(&self) {
        // The rows are cut evenly, since a tile of one or two rows waits for its loads.
        let count = self.rows.len().div_ceil(TILE_ROWS);
        let (height, taller) =
            if count == 1 { (self.rows.len(), 0) } else { (self.rows.len() / count, self.rows.len() % count) };
        let (tall, short) = self.rows.split_at(taller * (height + 1));
        let mut ahead = self.prefetch.0;
        for (rows, height) in [(tall, height + 1), (short, height)].into_iter().skip(usize::from(taller == 0)) {
            // SAFETY: `rows` are some of the tiles' rows, and each arm has just enough vectors to cover the columns.
            ahead = unsafe {
                match self.columns.div_ceil(V::LANES) {
                    1 => self.with_vectors::<V, T, 1>(rows, height, ahead),
                    3 if const { V::TILE_VECTORS > 2 } => self.with_vectors::<V, T, 3>(rows, height, ahead),
                    4 if const { V::TILE_VECTORS > 2 } => self.with_vectors::<V, T, 4>(rows, height, ahead),
                    _ => self.with_vectors::<V, T, 2>(rows, height, ahead),
                }
            };
        }
    }

    /// Multiplies by `source` in place of the panel, and copies it to the panel while the multipliers are busy.
    ///
    /// # Safety
    /// The tiles are [in bounds](Tiles), and are one tile of full size with one run. `source` has F32 rows and the
    /// panel's size, and the panel is F32 and has no other user.
    #[inline(always)]
    pub unsafe fn pack_and_multiply<V: Vector>(&self, source: Matrix) {
        let (source, ahead) = ((source.row(0), source.row_stride), self.prefetch.0);
        V::enabled(
            #[inline(always)]
            // SAFETY: a tile of full size has this shape, and the caller vouches for the source and the panel.
            || unsafe {
                match const { V::TILE_VECTORS } {
                    4 => self.compute::<V, f32, TILE_ROWS, 4, true>(self.rows, ahead, source),
                    _ => self.compute::<V, f32, TILE_ROWS, 2, true>(self.rows, ahead, source),
                }
            },
        );
    }

    /// Computes `rows` in tiles of `height` rows, each shape in a function of its own.
    ///
    /// # Safety
    /// The conditions of [`Self::compute`] hold, without `PACKS`.
    #[inline(always)]
    unsafe fn with_vectors<V: Vector, T: Float, const VECTORS: usize>(
        &self,
        rows: &[RowStart],
        height: usize,
        ahead: *const u8,
    ) -> *const u8 {
        macro_rules! with_height {
            ($height:expr) => {
                V::enabled(
                    #[inline(always)]
                    // SAFETY: the caller vouches for the tiles, and without `PACKS` the source is not read.
                    || unsafe { self.compute::<V, T, $height, VECTORS, false>(rows, ahead, (std::ptr::null(), 0)) },
                )
            };
        }
        match height {
            1 => with_height!(1),
            2 => with_height!(2),
            3 => with_height!(3),
            4 => with_height!(4),
            5 => with_height!(5),
            _ => with_height!(TILE_ROWS),
        }
    }

    /// Computes each `ROWS` of `rows` as one tile. It prefetches from `ahead` on, and returns the next such address.
    ///
    /// # Safety
    /// The tiles are [in bounds](Tiles), `rows` are among theirs, `VECTORS` just cover their columns, and `T` is the
    /// panel's type. With `PACKS`, the conditions of [`Self::pack_and_multiply`] hold for the source and its row
    /// stride.
    #[inline(always)]
    unsafe fn compute<V: Vector, T: Float, const ROWS: usize, const VECTORS: usize, const PACKS: bool>(
        &self,
        rows: &[RowStart],
        mut ahead: *const u8,
        (mut source, source_stride): (*const T, isize),
    ) -> *const u8 {
        let (term_stride, ahead_stride) = (self.term_stride, self.prefetch.1);
        let panel_stride = self.panel_stride.wrapping_mul(self.panel.row_stride);
        let last = self.columns.wrapping_sub((VECTORS - 1) * V::LANES);
        for rows in rows.as_chunks::<ROWS>().0 {
            self.epilogue.prefetch::<V, ROWS, VECTORS>(self.output, rows);
            let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
            let mut left = [self.left; ROWS];
            for row in 0..ROWS {
                left[row] = self.left.wrapping_offset(opaque(rows[row].left));
            }
            for run in self.runs {
                let mut term = run.left;
                let mut panel = self.panel.row::<T>(run.row as usize);
                macro_rules! step {
                    () => {
                        let mut right = [V::splat(0.0); VECTORS];
                        for vector in 0..VECTORS {
                            let at = vector * V::LANES;
                            // SAFETY: the panel and the source have the run's rows, which are whole vectors.
                            unsafe {
                                right[vector] = T::load(if PACKS { source } else { panel }.wrapping_add(at));
                                if PACKS {
                                    right[vector].store(panel.wrapping_add(at).cast_mut().cast());
                                }
                            }
                        }
                        for row in 0..ROWS {
                            // SAFETY: each row of the left operand has the run's terms.
                            let factor = V::splat(unsafe { left[row].wrapping_offset(term).read() });
                            for vector in 0..VECTORS {
                                sums[row][vector] = factor.mul_add(right[vector], sums[row][vector]);
                            }
                        }
                        term = opaque(term.wrapping_add(term_stride));
                        panel = panel.wrapping_offset(panel_stride);
                        source = source.wrapping_offset(source_stride);
                    };
                }
                for _ in 0..self.run_len % 2 {
                    step!();
                }
                for _ in 0..self.run_len / 2 {
                    V::prefetch(ahead);
                    ahead = ahead.wrapping_offset(ahead_stride);
                    step!();
                    step!();
                }
            }
            // SAFETY: the output and the residual have `columns` elements in each of the rows, and the bias in one.
            unsafe {
                if self.accumulate {
                    for row in 0..ROWS {
                        RegisterEpilogue::add_row(&mut sums[row], self.output.wrapping_offset(rows[row].output), last);
                    }
                }
                self.epilogue.store(sums, self.output, rows, last);
            }
        }
        ahead
    }
}

/// Hides a number from the optimiser, which would otherwise advance a pointer for each row at each step, and run out
/// of registers.
#[inline(always)]
fn opaque(number: isize) -> isize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    let mut number = number;
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: the assembly is only a comment, so it executes nothing.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) number, options(pure, nomem, nostack, preserves_flags));
    }
    number
}
