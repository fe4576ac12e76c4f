//! Matrix products of F64 and of integers. One way of cutting the work serves them all, with a kernel for each.
//!
//! A kernel takes the depth in steps of a few elements. One step of a row of the left operand is a word, and one of a
//! column of the right is a cell. The right operand is packed into panels of cells.

pub(super) mod bytes;
mod grid;
mod kernel;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(super) mod plain;
mod portable;
#[cfg(test)]
mod tests;
mod thin;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

pub(super) use grid::Grid;
pub(super) use kernel::Kernel;
use kernel::{STRIP_ROWS, Strip};

use super::engine::{Engine, Workload, even_size, part, parts};
use crate::Result;

/// The most that a row of the left operand has in one block, so that a strip is 12 KiB and stays in L1.
const LINE_BYTES: usize = 2048;
/// The most that is packed at once, which stays in L2 beside the sums.
const BLOCK_BYTES: usize = 256 * 1024;
const BLOCK_COLUMNS: usize = 512;
/// Each unit packs its block again, which is about 2% of the work on this many rows.
const BLOCK_ROWS: usize = 57 * STRIP_ROWS;
/// Packing a cell takes about as long as this many rows' products with it.
const PACKING_COST: usize = 8;

/// `batches` products of `[rows, depth]` by `[depth, columns]`. No size is 0.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub op: &'static str,
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

/// One product's matrices, as a kernel needs them. The methods need the parts that they are given to exist.
trait Factors {
    /// What finishing needs to know of some columns.
    type Columns;

    /// Rows of words, and the bytes from each to the next. `room` has [`LINE_BYTES`] for each row, should it need them.
    unsafe fn words(&self, rows: &Range<usize>, depth: &Range<usize>, room: *mut u8) -> (*const u8, isize);

    /// Writes panels that are `panel_step` bytes apart, with zeros up to a whole vector.
    unsafe fn pack(&self, depth: &Range<usize>, columns: &Range<usize>, panels: *mut u8, panel_step: usize);

    /// [`LINE_BYTES`] of words that hold ones, if finishing needs the sums of the right operand's columns.
    fn ones(&self) -> Option<*const u8> {
        None
    }

    unsafe fn prepare(&self, columns: &Range<usize>) -> Self::Columns;

    /// Writes a block of the output from its sums.
    unsafe fn finish(&self, rows: &Range<usize>, columns: &Self::Columns, sums: Sums);
}

#[derive(Clone, Copy)]
struct Sums {
    start: *mut u8,
    /// In bytes.
    row_step: usize,
    /// One more row, if [`Factors::ones`] asked for it.
    of_columns: *const u8,
}

impl Sums {
    /// # Safety
    /// They have that many in that row, of that type, and nothing else uses them.
    #[inline(always)]
    unsafe fn row<'a, T>(self, row: usize, len: usize) -> &'a mut [T] {
        // SAFETY: the contract is the same.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.row_step).cast(), len) }
    }
}

/// A whole right operand as panels, which [`Factors::pack`] wrote earlier.
#[derive(Clone, Copy)]
pub(super) struct Packed(pub *const u8);

// SAFETY: it is only an address, of memory that is no longer written.
unsafe impl Sync for Packed {}

/// The rows, columns and depth of a block. A unit of work is a block's rows and columns, through the whole depth.
fn blocking(engine: Engine, sizes: Sizes, kernel: &Kernel) -> [usize; 3] {
    let steps = even_size(sizes.depth.div_ceil(kernel.group), LINE_BYTES / kernel.word_bytes, 1);
    let (width, panels) = (kernel.width(), sizes.columns.div_ceil(kernel.width()));
    let threads = engine.threads_for(kernel.cost(sizes.rows * sizes.batches, sizes.columns, sizes.depth));
    let wanted = if threads > 1 { (3 * threads).div_ceil(sizes.batches) } else { 1 };
    let widest = (BLOCK_BYTES / (steps * kernel.cell_bytes)).min(BLOCK_COLUMNS) / width;
    let row_blocks = sizes.rows.div_ceil(BLOCK_ROWS);
    let panels_each = even_size(panels, widest.min(panels / wanted.div_ceil(row_blocks)), 1);
    let row_blocks = row_blocks.max(wanted.div_ceil(panels.div_ceil(panels_each)));
    let rows = even_size(sizes.rows, sizes.rows.div_ceil(row_blocks).max(4 * STRIP_ROWS), STRIP_ROWS);
    [rows, panels_each * width, steps * kernel.group]
}

/// Computes the products. An element's sum depends only on the depth, never on how the work was cut.
///
/// # Safety
/// Every matrix has the sizes, and suits the kernel. Nothing else uses the outputs or writes the operands meanwhile.
/// `packed` is every batch's right operand.
unsafe fn multiply<F: Factors>(
    engine: Engine,
    sizes: Sizes,
    kernel: &Kernel,
    packed: Option<Packed>,
    factors: &(dyn Fn(usize) -> F + Sync),
) -> Result<()> {
    let [height, width, deepest] = blocking(engine, sizes, kernel);
    let (row_blocks, column_blocks) = (sizes.rows.div_ceil(height), sizes.columns.div_ceil(width));
    // With one block of depth, a strip's sums are done with before the next strip's begin.
    let kept_rows = if sizes.depth > deepest { height } else { STRIP_ROWS };
    let panel_step = kernel.panel_bytes(if packed.is_some() { sizes.depth } else { deepest });
    let row_step = width * kernel.sum_bytes;
    let block_bytes = if packed.is_some() { 0 } else { width / kernel.width() * panel_step };
    let lens =
        [STRIP_ROWS * LINE_BYTES, row_step, kept_rows * row_step, block_bytes].map(|len| len.next_multiple_of(64));
    let load = Workload {
        op: sizes.op,
        units: sizes.batches * column_blocks * row_blocks,
        unit_cost: kernel.cost(height.min(sizes.rows), width.min(sizes.columns), sizes.depth),
        scratch: lens.iter().sum::<usize>() / size_of::<f32>(),
    };
    engine.spread(load, &|units, scratch| {
        let mut scratch = scratch.cast::<u8>();
        let [room, of_columns, kept, block] = lens.map(|len| {
            let after = scratch.wrapping_add(len);
            std::mem::replace(&mut scratch, after)
        });
        for unit in units.flatten() {
            let factors = factors(unit / row_blocks / column_blocks);
            let rows = part(unit % row_blocks, height, sizes.rows);
            let columns = part(unit / row_blocks % column_blocks, width, sizes.columns);
            // SAFETY: the unit lies within the matrices and fits the scratch, and no other has its part of the output.
            unsafe {
                let prepared = factors.prepare(&columns);
                for depth in parts(deepest, sizes.depth) {
                    let panels = match packed {
                        Some(Packed(whole)) => {
                            whole.add(columns.start / kernel.width() * panel_step + kernel.panel_bytes(depth.start))
                        }
                        None => {
                            factors.pack(&depth, &columns, block, panel_step);
                            block
                        }
                    };
                    let multiply = |(words, word_step), rows, sums| {
                        let (columns, steps) = (columns.len(), depth.len().div_ceil(kernel.group));
                        let accumulate = depth.start > 0;
                        let strip = Strip {
                            words,
                            word_step,
                            rows,
                            panels,
                            panel_step,
                            columns,
                            steps,
                            sums,
                            row_step,
                            accumulate,
                        };
                        (kernel.multiply)(&strip)
                    };
                    if let Some(ones) = factors.ones() {
                        multiply((ones, 0), 1, of_columns);
                    }
                    for within in parts(STRIP_ROWS, rows.len()) {
                        let start = kept.add(within.start % kept_rows * row_step);
                        let rows = rows.start + within.start..rows.start + within.end;
                        multiply(factors.words(&rows, &depth, room), rows.len(), start);
                        if depth.end == sizes.depth {
                            factors.finish(&rows, &prepared, Sums { start, row_step, of_columns });
                        }
                    }
                }
            }
        }
    })
}
