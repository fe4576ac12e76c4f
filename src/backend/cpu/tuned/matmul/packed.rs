//! Products of many rows: the right operand is packed into panels, and the left is read in place.
//!
//! A unit of work is some rows of one block of columns. Each thread packs the blocks that it needs into its
//! own scratch, so none waits for another, and it keeps a block while its next rows use the same one.
//! An element's sum depends only on the depth, never on how the work was cut.

use std::ops::Range;

use super::tile::{RowStart, TILE_ROWS, Tiles, sum_depth};
use super::{Finish, Lookahead, Operands, Product};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part, parts};
use crate::backend::cpu::tuned::matrix::{Matrix, Target, copy_block};
use crate::backend::cpu::tuned::simd::{MAX_LANES, with_vector};

/// The depth that is packed at once. A panel of it is 512 KiB with AVX-512 and 128 KiB otherwise:
/// half the smallest L2 of such CPUs. A shallower product fills that room with more panels.
const PACKED_DEPTH: usize = 2048;
/// A wider block saves little on reading the left operand, and crowds the next block out of L2:
/// 256 was 3% slower at 128×384×1536, on Zen 5.
const BLOCK_COLUMNS: usize = 128;
/// A shallow product's time goes into writing its output, in rows as long as a block of this many floats allows.
const SHALLOW_BLOCK: usize = 32 * 1024;
/// The rows of a unit: few, so that threads finish together.
const UNIT_ROWS: usize = 8 * TILE_ROWS;
/// Packing an element takes about as long as this many rows' multiply-adds with it.
const PACKING_COST: usize = 8;

/// Writes the given rows and columns of a right operand to a panel, with the rows padded to whole vectors.
pub(in crate::backend::cpu::tuned) type Packer<'a> = &'a (dyn Fn(Matrix, Range<usize>, Range<usize>, Target) + Sync);

/// How a product is cut.
struct Blocking {
    panel_width: usize,
    columns: usize,
    rows: usize,
    depth: usize,
    /// The terms that a tile sums at once.
    sum_depth: usize,
}

impl Blocking {
    fn new(engine: Engine, product: &Product) -> Self {
        let panel_width = engine.panel_width();
        let threads = engine.threads_for(product.cost());
        let sum_depth = sum_depth(product.depth);
        let depth = even_size(product.depth.div_ceil(sum_depth), PACKED_DEPTH / sum_depth, 1) * sum_depth;
        // Threads that share a block each pack it, so narrow the blocks until each thread has its own.
        let panels = product.columns.div_ceil(panel_width);
        let wanted = threads.div_ceil(product.batches);
        let most = (PACKED_DEPTH / depth).min(BLOCK_COLUMNS.max(SHALLOW_BLOCK / depth) / panel_width);
        let blocks = panels.div_ceil(most).next_multiple_of(wanted).min(panels);
        let rows = if product.depth <= depth {
            UNIT_ROWS
        } else {
            // No block outlasts a unit, so there are only as many units as balance needs.
            let units = if threads > 1 { 3 * wanted } else { 1 };
            product.rows.div_ceil(units.div_ceil(blocks)).max(UNIT_ROWS)
        };
        Self {
            panel_width,
            columns: panels.div_ceil(blocks) * panel_width,
            rows: even_size(product.rows, rows, TILE_ROWS),
            depth,
            sum_depth,
        }
    }

    /// The panel with these columns of the block at `packed`.
    fn panel(&self, packed: *mut f32, columns: &Range<usize>) -> Target {
        let start = packed.wrapping_add(columns.start * self.depth);
        Target::new(start, columns.len().next_multiple_of(MAX_LANES).min(self.panel_width))
    }
}

/// Computes `product`. With a `packer`, the right operands mean only what it makes of them.
///
/// # Safety
/// As for [`super::multiply`].
pub(in crate::backend::cpu::tuned) unsafe fn multiply(
    engine: Engine,
    product: &Product,
    packer: Option<Packer>,
) -> Result<()> {
    let blocking = Blocking::new(engine, product);
    let row_blocks = product.rows.div_ceil(blocking.rows);
    let column_blocks = product.columns.div_ceil(blocking.columns);
    let packed_len = blocking.columns * blocking.depth;
    let load = Workload {
        op: product.op,
        units: product.batches * column_blocks * row_blocks,
        unit_cost: (blocking.rows + PACKING_COST)
            .saturating_mul(blocking.columns.min(product.columns.next_multiple_of(MAX_LANES)))
            .saturating_mul(product.depth + MAX_LANES),
        scratch: packed_len + UNIT_ROWS * (blocking.depth + MAX_LANES),
    };
    engine.spread(load, &|units, scratch| {
        let mut worker = Worker {
            isa: engine.isa,
            blocking: &blocking,
            packer,
            packed: scratch,
            // The extra line keeps the rows in different cache sets.
            left_copy: Target::new(scratch.wrapping_add(packed_len), blocking.depth + MAX_LANES),
            holds: None,
            unpacked: None,
            upcoming: Lookahead::NONE,
        };
        for unit in units.flatten() {
            let (block, row_block) = (unit / row_blocks, unit % row_blocks);
            let operands = (product.operands)(block / column_blocks);
            let rows = part(row_block, blocking.rows, product.rows);
            let columns = part(block % column_blocks, blocking.columns, product.columns);
            for depth in parts(blocking.depth, product.depth) {
                // SAFETY: the unit lies within the operands, and no other has its part of the output.
                unsafe {
                    worker.pack(operands.right, rows.len(), &depth, &columns, product);
                    worker.multiply(&operands, &rows, &columns, &depth, depth.end == product.depth);
                }
            }
        }
    })
}

/// One thread's state.
struct Worker<'a> {
    isa: Isa,
    blocking: &'a Blocking,
    packer: Option<Packer<'a>>,
    packed: *mut f32,
    left_copy: Target,
    /// What is packed: the operand, and the block's first row and column.
    holds: Option<(*const u8, usize, usize)>,
    /// That block, if packing it is left to the next strip.
    unpacked: Option<Matrix>,
    upcoming: Lookahead,
}

impl Worker<'_> {
    unsafe fn pack(
        &mut self,
        right: Matrix,
        rows: usize,
        depth: &Range<usize>,
        columns: &Range<usize>,
        product: &Product,
    ) {
        let wanted = Some((right.start, depth.start, columns.start));
        if std::mem::replace(&mut self.holds, wanted) == wanted {
            return;
        }
        let has_whole_tiles = rows >= TILE_ROWS && columns.len().is_multiple_of(self.blocking.panel_width);
        self.unpacked = (self.packer.is_none() && right.has_f32_rows() && has_whole_tiles)
            .then(|| right.at(depth.start, columns.start));
        for within in parts(self.blocking.panel_width, if self.unpacked.is_some() { 0 } else { columns.len() }) {
            let panel = self.blocking.panel(self.packed, &within);
            let first = columns.start + within.start;
            match self.packer {
                Some(packer) => packer(right, depth.clone(), first..first + within.len(), panel),
                // SAFETY: the operand has this block, and the scratch has room for its panels.
                None => unsafe {
                    copy_block(self.isa, right.at(depth.start, first), [depth.len(), within.len()], panel)
                },
            }
        }
        if self.packer.is_none() {
            let (row, column) = if depth.end < product.depth { (depth.end, columns.start) } else { (0, columns.end) };
            let rows = self.blocking.depth.min(product.depth - row);
            let columns = self.blocking.columns.min(product.columns - column);
            self.upcoming = Lookahead::over(right.at(row, column), rows, columns);
        }
    }

    unsafe fn multiply(
        &mut self,
        operands: &Operands,
        rows: &Range<usize>,
        columns: &Range<usize>,
        depth: &Range<usize>,
        is_last: bool,
    ) {
        for chunk in parts(UNIT_ROWS, rows.len()) {
            let first_row = rows.start + chunk.start;
            let mut left = operands.left.at(first_row, depth.start);
            // SAFETY: the chunk lies within the operands and the output, and fits the copy.
            unsafe {
                if !left.has_f32_rows() {
                    copy_block(self.isa, left, [chunk.len(), depth.len()], self.left_copy);
                    left = self.left_copy.matrix();
                }
                for strip in parts(TILE_ROWS, chunk.len()) {
                    let corner = [first_row + strip.start, columns.start];
                    let size = [strip.len(), columns.len()];
                    let output = operands.output.at(corner[0], corner[1]);
                    let epilogue = operands.epilogue.map(|matrix| matrix.at(corner[0], corner[1]));
                    let finish = epilogue.in_registers().filter(|_| is_last);
                    let residual_step = epilogue.residual.map_or(0, |residual| residual.row_step);
                    let ending = (finish.unwrap_or(Finish::NONE), residual_step);
                    self.multiply_strip(left.at(strip.start, 0), output, size, depth, ending);
                    if is_last && finish.is_none() {
                        operands.epilogue.apply(self.isa, operands.output, corner, size);
                    }
                }
            }
        }
    }

    /// Multiplies one tile's height of the left operand by the packed block.
    unsafe fn multiply_strip(
        &mut self,
        left: Matrix,
        output: Target,
        [rows, columns]: [usize; 2],
        depth: &Range<usize>,
        (finish, residual_step): (Finish, isize),
    ) {
        let unpacked = self.unpacked.take();
        let starts = RowStart::spaced::<TILE_ROWS>([left.row_step, output.row_step as isize, residual_step]);
        with_vector!(self.isa, V => {
            for steps in parts(self.blocking.sum_depth, depth.len()) {
                for within in parts(self.blocking.panel_width, columns) {
                    let panel = self.blocking.panel(self.packed, &within).at(steps.start, 0);
                    let (left, output) = (left.at(0, steps.start), output.at(0, within.start).start);
                    let mut tile = Tiles::of(&starts[..rows], left, panel, [steps.len(), within.len()], output);
                    tile.accumulate = depth.start + steps.start > 0;
                    tile.finish = if steps.end == depth.len() { finish.from(within.start) } else { Finish::NONE };
                    tile.prefetch = self.upcoming.take(tile.prefetches()).unwrap_or(tile.prefetch);
                    // SAFETY: the tile lies within the strip and the packed block.
                    unsafe {
                        match unpacked {
                            Some(block) => tile.pack_and_multiply::<V>(block.at(steps.start, within.start)),
                            None => tile.multiply::<V>(),
                        }
                    }
                }
            }
        })
    }
}
