//! The innermost kernel: a tile of the product, held in registers while the depth goes by.

use super::Finish;
use crate::backend::cpu::tuned::engine::even_size;
use crate::backend::cpu::tuned::matrix::{LINE_BYTES, Matrix, Target};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector};

/// Six rows of four vectors are 24 sums, which leaves 8 of 32 registers for the operands; of two, 12 and 4 of 16.
/// Each step then has 10 loads for 24 multiply-adds, or 8 for 12, so the multipliers never wait.
pub(in crate::backend::cpu::tuned) const TILE_ROWS: usize = 6;

/// The most terms that a tile sums before it adds to the output. It bounds the rounding error, and
/// six rows of it are 12 KiB, which stay in L1 while the panels stream past from L2.
pub(super) const SUM_DEPTH: usize = 512;

/// Where a row of this depth is cut. Every path that uses the tile cuts there, so that all give the same bits.
pub(super) fn sum_depth(depth: usize) -> usize {
    even_size(depth, SUM_DEPTH, MAX_LANES)
}

/// Where a row starts in each operand, in elements.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct RowStart {
    pub left: isize,
    pub output: isize,
    pub residual: isize,
}

impl RowStart {
    #[inline(always)]
    pub fn new([left, output, residual]: [isize; 3]) -> Self {
        Self { left, output, residual }
    }

    /// Rows that are these steps apart.
    #[inline(always)]
    pub fn spaced<const ROWS: usize>(steps: [isize; 3]) -> [Self; ROWS] {
        std::array::from_fn(|row| Self::new(steps.map(|step| step.wrapping_mul(row as isize))))
    }
}

/// Where some evenly spaced terms start, in each left row and among the panel's rows.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Run {
    pub left: isize,
    pub row: isize,
}

/// The tiles of some rows with one panel: `output = finish((output +) left × panel)`.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Tiles<'a> {
    /// At least one.
    pub rows: &'a [RowStart],
    pub left: *const f32,
    /// From one term of a run to the next.
    pub left_step: isize,
    pub runs: &'a [Run],
    /// The terms in each run.
    pub depth: usize,
    /// Its rows are whole vectors.
    pub panel: Target,
    /// The panel's rows from one term of a run to the next.
    pub panel_step: isize,
    pub output: *mut f32,
    /// 1 to the panel width.
    pub columns: usize,
    /// Whether to add to the output, rather than replace it.
    pub accumulate: bool,
    pub finish: Finish,
    /// An address to prefetch meanwhile, and the bytes from each to the next.
    pub prefetch: (*const u8, isize),
}

impl<'a> Tiles<'a> {
    /// The plain product of rows of an F32 matrix.
    #[inline(always)]
    pub fn of(
        rows: &'a [RowStart],
        left: Matrix,
        panel: Target,
        [depth, columns]: [usize; 2],
        output: *mut f32,
    ) -> Self {
        Self {
            rows,
            left: left.row(0),
            left_step: left.column_step,
            runs: &[Run { left: 0, row: 0 }],
            depth,
            panel,
            panel_step: 1,
            output,
            columns,
            accumulate: false,
            finish: Finish::NONE,
            prefetch: (left.start, 0),
        }
    }

    /// How many addresses [`Self::multiply`] prefetches.
    #[inline(always)]
    pub fn prefetches(&self) -> usize {
        self.rows.len().div_ceil(TILE_ROWS) * self.runs.len() * (self.depth / 2)
    }

    /// Prefetches as many of these bytes as there is time for, at an even pace, and gives that count.
    #[inline(always)]
    pub fn prefetch_some(&mut self, start: *const u8, bytes: usize) -> usize {
        let step = bytes.div_ceil(self.prefetches().max(1)).min(LINE_BYTES);
        self.prefetch = (start, step as isize);
        step * self.prefetches()
    }

    /// # Safety
    /// The operands have the sizes given, and nothing else uses the output.
    #[inline(always)]
    pub unsafe fn multiply<V: Vector>(&self) {
        // The rows are cut evenly, since a tile of one or two waits for its loads.
        let count = self.rows.len().div_ceil(TILE_ROWS);
        let (height, taller) =
            if count == 1 { (self.rows.len(), 0) } else { (self.rows.len() / count, self.rows.len() % count) };
        let (tall, short) = self.rows.split_at(taller * (height + 1));
        let mut ahead = self.prefetch.0;
        for (rows, height) in [(tall, height + 1), (short, height)].into_iter().skip(usize::from(taller == 0)) {
            // SAFETY: the contract is the same, and the vectors cover the columns.
            ahead = unsafe {
                match self.columns.div_ceil(V::LANES) {
                    1 => self.with_vectors::<V, 1>(rows, height, ahead),
                    3 if const { V::TILE_VECTORS > 2 } => self.with_vectors::<V, 3>(rows, height, ahead),
                    4 if const { V::TILE_VECTORS > 2 } => self.with_vectors::<V, 4>(rows, height, ahead),
                    _ => self.with_vectors::<V, 2>(rows, height, ahead),
                }
            };
        }
    }

    /// As [`Self::multiply`] for one whole tile of one run, filling the panel from `source` while the multipliers are busy.
    ///
    /// # Safety
    /// Also, `source` has F32 rows and the panel's size.
    #[inline(always)]
    pub unsafe fn pack_and_multiply<V: Vector>(&self, source: Matrix) {
        let (source, ahead) = ((source.row(0), source.row_step), self.prefetch.0);
        V::enabled(
            #[inline(always)]
            // SAFETY: the contract is the same.
            || unsafe {
                match const { V::TILE_VECTORS } {
                    4 => self.compute::<V, TILE_ROWS, 4, true>(self.rows, ahead, source),
                    _ => self.compute::<V, TILE_ROWS, 2, true>(self.rows, ahead, source),
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn with_vectors<V: Vector, const VECTORS: usize>(
        &self,
        rows: &[RowStart],
        height: usize,
        ahead: *const u8,
    ) -> *const u8 {
        // SAFETY: the contract is that of `multiply`.
        unsafe {
            match height {
                1 => self.with_shape::<V, 1, VECTORS>(rows, ahead),
                2 => self.with_shape::<V, 2, VECTORS>(rows, ahead),
                3 => self.with_shape::<V, 3, VECTORS>(rows, ahead),
                4 => self.with_shape::<V, 4, VECTORS>(rows, ahead),
                5 => self.with_shape::<V, 5, VECTORS>(rows, ahead),
                _ => self.with_shape::<V, TILE_ROWS, VECTORS>(rows, ahead),
            }
        }
    }

    #[inline(always)]
    unsafe fn with_shape<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        rows: &[RowStart],
        ahead: *const u8,
    ) -> *const u8 {
        V::enabled(
            #[inline(always)]
            // SAFETY: the contract is that of `multiply`.
            || unsafe { self.compute::<V, ROWS, VECTORS, false>(rows, ahead, (std::ptr::null(), 0)) },
        )
    }

    /// Gives the next address to prefetch.
    #[inline(always)]
    unsafe fn compute<V: Vector, const ROWS: usize, const VECTORS: usize, const PACKS: bool>(
        &self,
        rows: &[RowStart],
        mut ahead: *const u8,
        (mut source, source_step): (*const f32, isize),
    ) -> *const u8 {
        let (left_step, ahead_step) = (self.left_step, self.prefetch.1);
        let panel_step = self.panel_step.wrapping_mul(self.panel.row_step as isize);
        let last = self.columns.wrapping_sub((VECTORS - 1) * V::LANES);
        for rows in rows.as_chunks::<ROWS>().0 {
            self.finish.prefetch::<V, ROWS, VECTORS>(self.output, rows);
            let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
            let mut left = [self.left; ROWS];
            for row in 0..ROWS {
                left[row] = self.left.wrapping_offset(opaque(rows[row].left));
            }
            for run in self.runs {
                let mut column = run.left;
                let mut panel = self.panel.at(run.row as usize, 0).start;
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
                        column = opaque(column.wrapping_add(left_step));
                        panel = panel.wrapping_offset(panel_step);
                        source = source.wrapping_offset(source_step);
                    };
                }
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
            // SAFETY: the output and the residual have `columns` elements in each of the rows, and the bias in one.
            unsafe {
                if self.accumulate {
                    for row in 0..ROWS {
                        Finish::add_row(&mut sums[row], self.output.wrapping_offset(rows[row].output), last);
                    }
                }
                self.finish.store(sums, self.output, rows, last);
            }
        }
        ahead
    }
}

/// The same number, hidden from the optimiser, which would otherwise keep a pointer for each row at each step.
#[inline(always)]
fn opaque(number: isize) -> isize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    let mut number = number;
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) number, options(pure, nomem, nostack, preserves_flags));
    }
    number
}
