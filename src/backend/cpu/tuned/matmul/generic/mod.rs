//! The microkernels for F64, the integers and 8-bit operands, which share one register tile that is generic over its
//! arithmetic.
//!
//! The [`tile`] steps along k one or a few elements at a time. A step of one row of the left operand is a *word*, and a
//! step of one column of the right operand is a *cell*. Its sums go to scratch memory, from where the microkernel
//! finishes them into the output: [`plain`] where all the dtypes are the same, and [`bytes`] for U8 and I8.
//!
//! A new arithmetic, such as BF16 dot products, is one `tile_kernel!` for each instruction set, and a
//! [`Microkernel`](super::driver::Microkernel) that packs its words and cells.

pub(in crate::backend::cpu::tuned) mod bytes;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(super) mod plain;
mod portable;
#[cfg(test)]
mod tests;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

use super::Product;
use super::driver::{Block, BlockLimits, Driver, Microkernel, TILE_ROWS};
use super::panels::{PanelLayout, Panels};
use crate::backend::cpu::tuned::engine::{Engine, even_size};
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::{DType, Result};
use tile::{Strip, TileKernel};

/// The most bytes of words in one row of a block, so that a strip stays in L1: 6 rows × 2 KiB are 12 KiB.
const ROW_BYTES: usize = 2048;
/// The most that is packed at once. It is half of a 512 KiB L2, which leaves room for the sums.
const PACKED_BYTES: usize = 256 * 1024;
/// The most columns of a block. Six rows of as many 8-byte sums are 24 KiB, and are finished while still in L1.
const BLOCK_COLUMNS: usize = 512;
/// The most rows of a block. With several blocks of k, each unit packs its own, which for this many rows adds about
/// 8 / 342, or 2%, to its work.
const BLOCK_ROWS: usize = 57 * TILE_ROWS;

impl TileKernel {
    fn layout(&self, dtype: DType) -> PanelLayout {
        let width = self.lanes * self.vectors;
        PanelLayout { dtype, k_group: self.k_group, cell_bytes: self.cell_bytes, width, column_unit: width }
    }

    /// Computes a product with a microkernel that `new_kernel` builds around each thread's [`Accumulator`].
    ///
    /// # Safety
    /// The product is [valid](Product), and the microkernel packs the words and cells that this kernel takes.
    /// `prepacked` has every batch's right operand, in this kernel's layout.
    unsafe fn run<K: Microkernel>(
        &'static self,
        engine: Engine,
        product: &Product,
        prepacked: Option<Panels>,
        new_kernel: impl Fn(Accumulator) -> K + Sync,
    ) -> Result<()> {
        let limits = BlockLimits {
            layout: self.layout((product.operands)(0).right.dtype),
            k: even_size(product.k.div_ceil(self.k_group), ROW_BYTES / self.word_bytes, 1) * self.k_group,
            m: BLOCK_ROWS,
            n: BLOCK_COLUMNS,
            packed_bytes: PACKED_BYTES,
            left_rows: TILE_ROWS,
            strip_rows: TILE_ROWS,
            units_per_thread: 3,
            sum_bytes: self.sum_bytes,
        };
        let driver = Driver::new(engine, product, limits, prepacked);
        // With one block of k, a strip's sums are finished before the next strip's begin.
        let kept_rows = if product.k > limits.k { driver.rows } else { TILE_ROWS };
        let row_bytes = driver.columns * self.sum_bytes;
        // SAFETY: the caller vouches for the product and the microkernel, and the scratch areas fit the largest block.
        unsafe {
            driver.run([TILE_ROWS * ROW_BYTES, (kept_rows + 1) * row_bytes], |[words, sums]| {
                new_kernel(Accumulator { kernel: self, k: product.k, words, sums, row_bytes, kept_rows })
            })
        }
    }
}

/// One thread's tile kernel, and the scratch memory in which it keeps a block's sums from one block of k to the next.
struct Accumulator {
    kernel: &'static TileKernel,
    k: usize,
    /// Room for a strip of the left operand, with [`ROW_BYTES`] for each row.
    words: *mut u8,
    /// `kept_rows` rows of sums, and then a spare one. Each row is padded to whole panels.
    sums: *mut u8,
    row_bytes: usize,
    kept_rows: usize,
}

impl Accumulator {
    /// The room for a strip of the left operand, as a matrix of this dtype.
    fn left_copy(&self, dtype: DType) -> Matrix {
        Matrix::row_major(self.words, dtype, ROW_BYTES / dtype.size())
    }

    fn spare_row(&self) -> *mut u8 {
        self.sums.wrapping_add(self.kept_rows * self.row_bytes)
    }

    /// Adds a strip's terms to its sums. If that completes them, it returns their first row.
    ///
    /// # Safety
    /// The conditions of [`Microkernel::multiply`] hold, and the rows of `left` are this kernel's words.
    unsafe fn add_strip(&self, strip: &Block, left: Matrix, panels: Panels) -> Option<*mut u8> {
        // A block's first row is a multiple of its height, so the remainder is the strip's place within it.
        let sums = self.sums.wrapping_add(strip.rows.start % self.kept_rows * self.row_bytes);
        // SAFETY: the caller vouches for the operands, and `kept_rows` is a whole number of strips.
        unsafe { self.add_rows(strip, left, strip.rows.len(), panels, sums) };
        (strip.k.end == self.k).then_some(sums)
    }

    /// Adds the products of some rows of words with a block's panels to `sums`, or in the first block of k writes them.
    ///
    /// # Safety
    /// `left` has that many rows of words, at most [`TILE_ROWS`], the panels hold the block, and `sums` has as many
    /// rows of this accumulator's.
    unsafe fn add_rows(&self, block: &Block, left: Matrix, rows: usize, panels: Panels, sums: *mut u8) {
        let strip = Strip {
            words: left.start,
            word_stride: left.row_stride * left.dtype.size() as isize,
            rows,
            panels: panels.cells(0, 0).start,
            panel_stride: panels.panel_stride(),
            columns: block.columns.len(),
            steps: block.k.len().div_ceil(self.kernel.k_group),
            sums,
            sum_stride: self.row_bytes,
            accumulate: block.k.start > 0,
        };
        // SAFETY: the caller vouches for the three matrices, and a `TileKernel` is only chosen on a CPU that runs it.
        unsafe { (self.kernel.multiply)(&strip) }
    }
}
