//! The GEMM driver: cache blocking, the division of work among threads, and the loop nest around a microkernel.
//!
//! ```text
//! for each unit of work (a batch, a block of columns, a block of rows), on any thread:
//!     for each block of k:
//!         pack the right operand's block into panels, unless they are at hand     (stays in L2)
//!         for each few rows:
//!             pack those rows of the left operand, if the microkernel needs to
//!             for each strip of rows: multiply it by the panels                   (stays in L1)
//! ```
//!
//! Unlike in BLIS, each thread packs into its own scratch memory, so that no thread waits for another. Consecutive
//! units share their columns, so a thread seldom packs a block twice. Only the microkernel chooses where k is cut,
//! which is why the number of threads cannot change a sum.

use std::ops::Range;

use super::panels::{PanelLayout, Panels};
use super::{Operands, Product};
use crate::Result;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part};
use crate::backend::cpu::tuned::matrix::{LINE_BYTES, Matrix};
use crate::backend::cpu::tuned::simd::MAX_LANES;

/// The rows of a register tile. With 32 registers, 6 rows of 4 vectors are 24 sums and leave 8 for the operands; with
/// 16 registers, 6 rows of 2 are 12 and leave 4. A step along k then has 10 loads for 24 multiply-adds, or 8 for 12,
/// so the multipliers never wait for a load.
pub(in crate::backend::cpu::tuned) const TILE_ROWS: usize = 6;
/// The rows of a unit whose packed block is reused by the next unit. Such units can be small, so that threads finish
/// together.
pub(super) const UNIT_ROWS: usize = 8 * TILE_ROWS;
/// Packing an element of the right operand, or reading it from memory, takes about as long as this many rows'
/// multiply-adds with it. It is an estimate, which only guides the division among threads.
const LOADING_COST: usize = 8;

/// One thread's means of multiplying blocks in one arithmetic.
///
/// Every method requires `operands` to be those of the block's batch in a [valid](Product) product that suits the
/// microkernel, and the block to lie within that product and within the microkernel's [`BlockLimits`].
pub(super) trait Microkernel {
    /// Writes the right operand's part of `block` to `panels`. A microkernel that reads it in place does nothing.
    ///
    /// # Safety
    /// Besides the trait's conditions, the panels have room for the block, and no other user.
    unsafe fn pack_right(&mut self, _operands: &Operands, _block: &Block, _panels: Panels) {}

    /// Called before the strips of each block. `is_new` is false if the previous block had the same panels.
    ///
    /// # Safety
    /// Besides the trait's conditions, the panels hold the block.
    unsafe fn prepare(&mut self, _block: &Block, _panels: Panels, _is_new: bool) {}

    /// Gives the left operand's part of `block` as [`Self::multiply`] reads it, either in place or as a copy.
    ///
    /// # Safety
    /// Besides the trait's conditions, the block has at most [`BlockLimits::left_rows`] rows.
    unsafe fn pack_left(&mut self, operands: &Operands, block: &Block) -> Matrix;

    /// Adds the strip's terms to its sums. If the strip reaches the end of k, it writes the finished output.
    ///
    /// # Safety
    /// Besides the trait's conditions, `left` is the strip's rows of what [`Self::pack_left`] last gave, the panels
    /// hold the strip's block, and no other thread has this part of the output.
    unsafe fn multiply(&mut self, operands: &Operands, strip: &Block, left: Matrix, panels: Panels);
}

/// A part of one product.
#[derive(Clone)]
pub(super) struct Block {
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub k: Range<usize>,
}

impl Block {
    /// Cuts the block into blocks of at most `height` rows.
    #[inline(always)]
    fn split(&self, height: usize) -> impl Iterator<Item = Self> {
        let (mut row, end) = (self.rows.start, self.rows.end);
        std::iter::from_fn(move || {
            let rows = row..end.min(row + height);
            row = rows.end;
            (!rows.is_empty()).then(|| Self { rows, ..self.clone() })
        })
    }

    /// The row and the column of the block's first element of the output.
    #[inline(always)]
    pub fn corner(&self) -> [usize; 2] {
        [self.rows.start, self.columns.start]
    }

    /// The numbers of its rows and of its columns.
    #[inline(always)]
    pub fn size(&self) -> [usize; 2] {
        [self.rows.len(), self.columns.len()]
    }
}

/// What a microkernel tells the driver, so that its blocks fit the caches and its scratch memory.
#[derive(Clone, Copy)]
pub(super) struct BlockLimits {
    pub layout: PanelLayout,
    /// The exact length of a block along k, a multiple of [`PanelLayout::k_group`].
    pub k: usize,
    /// The most rows of a block, before that is rounded up to a multiple of [`TILE_ROWS`].
    pub m: usize,
    /// The most columns of a block, and the most bytes of its panels. A block always has at least one panel.
    pub n: usize,
    pub packed_bytes: usize,
    /// The most rows for one call of [`Microkernel::pack_left`], and of [`Microkernel::multiply`].
    pub left_rows: usize,
    pub strip_rows: usize,
    /// How many units each thread should get. More balance the threads better, and repeat more of the setup.
    pub units_per_thread: usize,
    /// The size of one sum, which tells how many fit a vector, and so what a multiply-add costs.
    pub sum_bytes: usize,
}

/// A product, cut into blocks.
pub(super) struct Driver<'a> {
    engine: Engine<'a>,
    product: &'a Product<'a>,
    limits: BlockLimits,
    prepacked: Option<Panels>,
    /// The most rows of a block, a multiple of [`TILE_ROWS`], and its most columns, a whole number of panels.
    pub rows: usize,
    pub columns: usize,
}

impl<'a> Driver<'a> {
    /// `prepacked` is the right operand, if it was packed earlier in the limits' layout. It has either one group,
    /// which all batches share, or one for each batch.
    pub fn new(engine: Engine<'a>, product: &'a Product, limits: BlockLimits, prepacked: Option<Panels>) -> Self {
        let Product { batches, m, n, k, .. } = *product;
        let (width, panels) = (limits.layout.width, n.div_ceil(limits.layout.width));
        let panel_bytes = width * limits.layout.column_bytes(limits.k);
        let max_panels = (limits.packed_bytes / panel_bytes.max(1)).min(limits.n / width).max(1);
        let threads = engine.threads_for(limits.cost(m, n, k).saturating_mul(batches));
        let units = if threads > 1 { (threads * limits.units_per_thread).div_ceil(batches) } else { 1 };
        let (block_panels, rows) = if prepacked.is_some() {
            // Narrow the blocks first, since threads with the same columns would each read the same weights.
            let block_panels = even_size(panels, max_panels.min(panels * m.div_ceil(limits.m) / units), 1);
            (block_panels, m.div_ceil(units.div_ceil(panels.div_ceil(block_panels))).max(2 * TILE_ROWS))
        } else {
            // Threads that share a block would each pack it, so make the number of blocks a multiple of theirs.
            let blocks = panels.div_ceil(max_panels).next_multiple_of(threads.div_ceil(batches)).min(panels);
            // With several blocks of k, each unit packs its own, so there are only as many units as balance needs.
            let rows = if k > limits.k { m.div_ceil(units.div_ceil(blocks)) } else { 0 };
            (panels.div_ceil(blocks), rows.max(UNIT_ROWS))
        };
        let rows = even_size(m, rows.min(limits.m), TILE_ROWS);
        Self { engine, product, limits, prepacked, rows, columns: block_panels * width }
    }

    /// Computes the product. `new_kernel` makes a thread's microkernel from scratch areas of the given sizes in bytes,
    /// which are aligned to a cache line, and may hold anything.
    ///
    /// # Safety
    /// The product is [valid](Product), and suits the microkernel, whose limits the driver was given.
    pub unsafe fn run<K: Microkernel, const AREAS: usize>(
        &self,
        scratch_bytes: [usize; AREAS],
        new_kernel: impl Fn([*mut u8; AREAS]) -> K + Sync,
    ) -> Result<()> {
        let (Product { op, batches, m, n, k, operands }, limits) = (*self.product, &self.limits);
        let (row_blocks, column_blocks) = (m.div_ceil(self.rows), n.div_ceil(self.columns));
        // A phase of a transposed convolution may have no terms, and must still write its output.
        let k_blocks = k.div_ceil(limits.k).max(1);
        let own_panels = Panels::new(limits.layout, [1, limits.k, self.columns]);
        let own_bytes = if self.prepacked.is_some() { 0 } else { own_panels.bytes().next_multiple_of(LINE_BYTES) };
        let load = Workload {
            op,
            units: batches * column_blocks * row_blocks,
            unit_cost: limits.cost(self.rows.min(m), self.columns.min(n), k),
            scratch: (own_bytes + scratch_bytes.iter().sum::<usize>() + AREAS * LINE_BYTES) / size_of::<f32>(),
        };
        self.engine.spread(load, &|units, scratch| {
            let own_panels = own_panels.at(scratch.cast());
            let (mut areas, mut free) = ([std::ptr::null_mut(); AREAS], scratch.cast::<u8>().wrapping_add(own_bytes));
            for (area, bytes) in areas.iter_mut().zip(scratch_bytes) {
                (*area, free) = (free, free.wrapping_add(bytes.next_multiple_of(LINE_BYTES)));
            }
            let mut kernel = new_kernel(areas);
            // The right operand and the first element of the last block, which identify its panels.
            let mut previous = None;
            for unit in units.flatten() {
                // Many small products are one unit each, and would spend much of their time on the divisions.
                let (batch, rows, columns) = match (row_blocks, column_blocks) {
                    (1, 1) => (unit, 0..m, 0..n),
                    _ => {
                        let columns = part(unit / row_blocks % column_blocks, self.columns, n);
                        (unit / row_blocks / column_blocks, part(unit % row_blocks, self.rows, m), columns)
                    }
                };
                let operands = operands(batch);
                for k in (0..k_blocks).map(|index| part(index, limits.k, k)) {
                    let block = Block { batch, rows: rows.clone(), columns: columns.clone(), k };
                    let identity = Some((operands.right.start, block.k.start, block.columns.start));
                    let is_new = std::mem::replace(&mut previous, identity) != identity;
                    let panels = match self.prepacked {
                        Some(whole) => whole.block(batch.min(whole.groups - 1), block.k.start, &block.columns),
                        None => own_panels.block(0, 0, &(0..block.columns.len())),
                    };
                    // SAFETY: the block lies within the product and the limits, this thread's panels were sized for
                    // the largest block, and no other unit has these rows and columns of this batch.
                    unsafe {
                        if is_new && self.prepacked.is_none() {
                            kernel.pack_right(&operands, &block, panels);
                        }
                        kernel.prepare(&block, panels, is_new);
                        for chunk in block.split(limits.left_rows) {
                            let left = kernel.pack_left(&operands, &chunk);
                            for strip in chunk.split(limits.strip_rows) {
                                let left = left.at(strip.rows.start - chunk.rows.start, 0);
                                kernel.multiply(&operands, &strip, left, panels);
                            }
                        }
                    }
                }
            }
        })
    }
}

impl BlockLimits {
    /// The number of F32 multiply-adds that take about as long as a product of these sizes. Storing a sum counts as
    /// [`MAX_LANES`] more steps along k.
    fn cost(&self, m: usize, n: usize, k: usize) -> usize {
        let lanes = self.layout.padded(n) * self.sum_bytes / size_of::<f32>();
        (m + LOADING_COST).saturating_mul(lanes).saturating_mul(k / self.layout.k_group + MAX_LANES)
    }
}
