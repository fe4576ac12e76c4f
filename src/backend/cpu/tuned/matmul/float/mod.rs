//! The microkernel for F32, F16 and BF16, which sums in F32.
//!
//! It reads the left operand in place where it can, and its [tiles](tile) write straight to the output. The right
//! operand is either packed a block at a time, or is a [weight](weights) that was packed earlier. While the tiles keep
//! the multipliers busy, they [`prefetch`] what the next block needs.

mod prefetch;
pub(in crate::backend::cpu::tuned) mod tile;
mod weights;

use std::ops::Range;

use arrayvec::ArrayVec;

pub(in crate::backend::cpu::tuned) use super::driver::TILE_ROWS;
use super::driver::{Block, BlockLimits, Driver, Microkernel, UNIT_ROWS};
use super::panels::{PanelLayout, Panels};
use super::{Epilogue, Operands, Product, RegisterEpilogue};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, even_size, parts};
use crate::backend::cpu::tuned::matrix::{Matrix, Target, copy_block, with_float};
use crate::backend::cpu::tuned::simd::{MAX_LANES, with_vector};
use crate::layout::Walk;
use crate::{DType, Result};
use prefetch::{BlockPrefetch, PanelPrefetch};
use tile::{RowStart, Run, Tiles};

/// The most terms that a tile sums before it adds them to the output. That bounds the rounding error, and keeps a
/// strip of the left operand in L1 while the panels stream past from L2: 6 rows × 512 × 4 bytes are 12 KiB.
const TILE_K: usize = 512;
/// The most rows of panels that are packed at once, over all of a block's panels. 2048 rows × 64 columns × 4 bytes
/// are 512 KiB with AVX-512, and at most 16 columns make 128 KiB otherwise: half the smallest L2 of such CPUs.
const PACKED_ROWS: usize = 2048;
/// The same for prepacked panels. It is half as much, so that L2 also has room for the block that is being prefetched.
const PREPACKED_ROWS: usize = 1024;
/// A wider block saves little on reading the left operand, and crowds the next block out of L2:
/// 256 was 3% slower at 128×384×1536, on Zen 5.
const BLOCK_COLUMNS: usize = 128;
/// With a small k, the time goes into writing the output, which long rows speed up. Such a block may be wider than
/// [`BLOCK_COLUMNS`], up to this many elements: 128 KiB.
const SHALLOW_BLOCK: usize = 32 * 1024;
/// The most rows that are multiplied by one prepacked panel before the next panel is read.
const STRIP_ROWS: usize = 16 * TILE_ROWS;
/// The most elements of a strip that prefetches the next strip: twice 192 KiB fit a 1 MiB L2 beside two blocks.
const PREFETCHED_STRIP: usize = 48 * 1024;
/// The most runs that a tile sums at once.
const MAX_RUNS: usize = 64;

/// Writes some rows and columns of a right operand to a panel, with the rows padded to whole vectors.
pub(in crate::backend::cpu::tuned) type Packer<'a> = &'a (dyn Fn(Matrix, Range<usize>, Range<usize>, Target) + Sync);

/// Where the right operand comes from.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) enum Right<'a> {
    /// It is [`Operands::right`].
    Matrix,
    /// It is what the packer makes of [`Operands::right`].
    Packer(Packer<'a>),
    /// It is these panels of one matrix, which all batches share. [`Operands::right`] is not read.
    Panels(Panels),
    /// It is these F32 panels, with a group for each batch, and the left operand's rows are the windows of an image.
    Convolution(Panels, &'a Windows<'a>),
}

/// The left operand of a convolution: each row is a window of an F32 image, and is gathered as it is read.
pub(in crate::backend::cpu::tuned) struct Windows<'a> {
    /// Where each window starts in the left operand, and where its row starts in the output and in the residual.
    pub rows: &'a Walk,
    /// The position in `rows` of the product's first row.
    pub first_row: usize,
    /// For each of the k terms, of which there may be none, its element of a window and its row of a panel.
    pub terms: &'a Walk,
}

fn panel_layout(engine: Engine, dtype: DType) -> PanelLayout {
    PanelLayout { dtype, k_group: 1, cell_bytes: dtype.size(), width: engine.panel_width(), column_unit: MAX_LANES }
}

/// Computes a product whose output is F32. Every kind of [`Right`] cuts k at the same places, and so gives the same
/// bits.
///
/// # Safety
/// The product is [valid](Product), with the right operand and the windows that `right` describes. Its other matrices
/// are F32, F16 or BF16. Panels were packed for this engine's instruction set.
pub(in crate::backend::cpu::tuned) unsafe fn multiply(engine: Engine, product: &Product, right: Right) -> Result<()> {
    let (prepacked, windows) = match right {
        // Widening halves in every tile costs up to a sixth of its time, and widening a block once about as much as 8
        // rows. By that reasoning, the second is cheaper past 48 rows.
        Right::Panels(halves) if halves.layout.dtype != DType::F32 && product.m > UNIT_ROWS => {
            let widen = |_, k: Range<usize>, columns: Range<usize>, to| {
                // SAFETY: the driver asks for one panel of the product, and both layouts have the same width.
                unsafe {
                    copy_block(engine.isa, halves.cells(0, columns.start).at(k.start, 0), [k.len(), columns.len()], to)
                }
            };
            // SAFETY: the caller vouches for the product, and the packer reads only its panels.
            return unsafe { multiply(engine, product, Right::Packer(&widen)) };
        }
        Right::Matrix | Right::Packer(_) => (None, None),
        Right::Panels(panels) => (Some(panels), None),
        Right::Convolution(panels, windows) => (Some(panels), Some(windows)),
    };
    let Operands { left, epilogue, output, .. } = (product.operands)(0);
    // A convolution's terms are runs of channels. Those of a matrix are one run.
    let (run_len, [term_stride, panel_stride, ..]) = match windows {
        Some(windows) => windows.terms.axes[windows.terms.axes.len() - 1],
        None => (product.k, [left.column_stride, 1, 0, 0]),
    };
    let tile_k = even_size(run_len, TILE_K, MAX_LANES);
    let k = match windows {
        Some(_) => product.k.max(1),
        None => even_size(product.k.div_ceil(tile_k), PACKED_ROWS / tile_k, 1) * tile_k,
    };
    let copies_left = left.dtype != DType::F32 || prepacked.is_none() && term_stride != 1;
    let row_stride = match windows.map(|windows| &windows.rows.axes[..]) {
        Some(&[(_, [stride, ..])]) => stride,
        Some(_) => 0,
        None => left.row_stride,
    };
    // The next strip can be prefetched if the left operand is one stretch of memory.
    let is_dense = !copies_left && run_len == product.k && (row_stride, term_stride) == (run_len as isize, 1);
    let prefetches_left = is_dense && (1..=PREPACKED_ROWS).contains(&run_len);

    let layout = prepacked.map_or(panel_layout(engine, DType::F32), |panels| panels.layout);
    let row_bytes = layout.width * size_of::<f32>();
    let packing = BlockLimits {
        layout,
        k,
        m: usize::MAX / 2,
        n: BLOCK_COLUMNS.max(SHALLOW_BLOCK / k),
        packed_bytes: PACKED_ROWS * row_bytes,
        left_rows: UNIT_ROWS,
        strip_rows: TILE_ROWS,
        units_per_thread: 3,
        sum_bytes: size_of::<f32>(),
    };
    let limits = match prepacked {
        None => packing,
        Some(_) => BlockLimits {
            m: if prefetches_left { STRIP_ROWS.min(PREFETCHED_STRIP / run_len) } else { STRIP_ROWS },
            n: usize::MAX,
            packed_bytes: PREPACKED_ROWS * row_bytes,
            left_rows: STRIP_ROWS,
            strip_rows: STRIP_ROWS,
            units_per_thread: 8,
            ..packing
        },
    };
    let driver = Driver::new(engine, product, limits, prepacked);

    // The extra cache line keeps the rows of the copy in different cache sets.
    let copy_stride = k + MAX_LANES;
    let copy_bytes = if copies_left { limits.left_rows.min(product.m) * copy_stride * size_of::<f32>() } else { 0 };
    let left_strides = if copies_left { [copy_stride as isize, 1] } else { [left.row_stride, term_stride] };
    let row_strides = [left_strides[0], output.row_stride, epilogue.residual.map_or(0, |added| added.row_stride)];
    let run_count = product.k.checked_div(run_len).unwrap_or(0);
    let runs_per_tile = even_size(run_count, (TILE_K / run_len.max(1)).min(MAX_RUNS), 1);
    let terms = Terms { run_len, run_count, runs_per_tile, tile_k, strides: [left_strides[1], panel_stride] };
    // SAFETY: the caller vouches for the product. The copy has room for `left_rows` rows of a block, padded to whole
    // vectors, and a strip has at most `STRIP_ROWS` rows.
    unsafe {
        driver.run([copy_bytes], |[left_copy]| FloatKernel {
            isa: engine.isa,
            product,
            limits: &limits,
            block_columns: driver.columns,
            right,
            terms,
            left_copy: copies_left.then(|| Target::new(left_copy.cast(), copy_stride)),
            row_strides,
            starts: ArrayVec::new_const(),
            runs: ArrayVec::new_const(),
            unpacked: None,
            next_block: BlockPrefetch::NONE,
            next_panels: prepacked.map(|panels| PanelPrefetch::new(panels, prefetches_left)),
        })
    }
}

/// How the k terms of a sum are laid out, and cut into tiles. They come in runs of evenly spaced terms.
#[derive(Clone, Copy)]
struct Terms {
    run_len: usize,
    run_count: usize,
    /// A tile sums this many runs, and this many terms of each.
    runs_per_tile: usize,
    tile_k: usize,
    /// From one term of a run to the next, in a row of the left operand and among the rows of a panel.
    strides: [isize; 2],
}

struct FloatKernel<'a> {
    isa: Isa,
    product: &'a Product<'a>,
    limits: &'a BlockLimits,
    block_columns: usize,
    right: Right<'a>,
    terms: Terms,
    /// Room for some rows of the left operand as F32, if it cannot be read in place.
    left_copy: Option<Target>,
    /// The row strides of the left operand as the tiles read it, of the output and of the residual.
    row_strides: [isize; 3],
    /// The rows of the current strip, and the runs of the current tile. Those of a matrix are set only once.
    starts: ArrayVec<RowStart, STRIP_ROWS>,
    runs: ArrayVec<Run, MAX_RUNS>,
    /// A block of the right operand that the next strip is to pack as it multiplies.
    unpacked: Option<Matrix>,
    next_block: BlockPrefetch,
    next_panels: Option<PanelPrefetch>,
}

impl Microkernel for FloatKernel<'_> {
    unsafe fn pack_right(&mut self, operands: &Operands, Block { rows, columns, k, .. }: &Block, panels: Panels) {
        let (right, width) = (operands.right, panels.layout.width);
        if let Right::Matrix = self.right {
            let (row, column) = if k.end < self.product.k { (k.end, columns.start) } else { (0, columns.end) };
            let size = [self.limits.k.min(self.product.k - row), self.block_columns.min(self.product.n - column)];
            self.next_block = BlockPrefetch::over(right.at(row, column), size);
            if right.has_f32_rows() && rows.len() >= TILE_ROWS && columns.len().is_multiple_of(width) {
                self.unpacked = Some(right.at(k.start, columns.start));
                return;
            }
        }
        for within in parts(width, columns.len()) {
            let (panel, first) = (panels.panel(0, within.start), columns.start + within.start);
            match self.right {
                Right::Packer(packer) => packer(right, k.clone(), first..first + within.len(), panel),
                // SAFETY: the right operand has the block, and the panel's rows are padded to whole vectors.
                _ => unsafe { copy_block(self.isa, right.at(k.start, first), [k.len(), within.len()], panel) },
            }
        }
    }

    unsafe fn pack_left(&mut self, operands: &Operands, block: &Block) -> Matrix {
        if let Right::Convolution(_, windows) = self.right {
            windows.locate_rows(&block.rows, &mut self.starts);
            return operands.left;
        }
        if self.runs.is_empty() {
            let rows = 0..self.limits.strip_rows.min(self.product.m);
            self.starts.extend(rows.map(|row| RowStart::of_row(row, self.row_strides)));
            self.runs.push(Run { left: 0, row: 0 });
        }
        let left = operands.left.at(block.rows.start, block.k.start);
        let Some(copy) = self.left_copy else { return left };
        // SAFETY: the left operand has the block, and this thread's copy has room for its padded rows.
        unsafe { copy_block(self.isa, left, [block.rows.len(), block.k.len()], copy) };
        copy.matrix()
    }

    unsafe fn multiply(&mut self, operands: &Operands, strip: &Block, left: Matrix, panels: Panels) {
        let Terms { run_count, runs_per_tile, tile_k, strides: [term_stride, panel_stride], .. } = self.terms;
        // The starts of windows count from the product's first row, and those of a matrix from the strip's.
        let (windows, first_row, run_len) = match self.right {
            Right::Convolution(_, windows) => (Some(windows), 0, self.terms.run_len),
            _ => (None, strip.rows.start, strip.k.len()),
        };
        let output = operands.output.at(first_row, strip.columns.start);
        let epilogue = operands.epilogue.map(|matrix| matrix.at(first_row, strip.columns.start));
        let ends_k = strip.k.end >= self.product.k;
        let in_registers = epilogue.in_registers().filter(|_| ends_k);
        let (starts, unpacked) = (&self.starts[..strip.rows.len()], self.unpacked.take());
        if let Some(prefetch) = &mut self.next_panels {
            prefetch.start_strip(self.product, strip, left.offset(starts[0].left));
        }

        with_vector!(self.isa, V => for runs in parts(runs_per_tile, run_count.max(1)) {
            if let Some(windows) = windows {
                windows.locate_runs(runs.start..runs.end.min(run_count), run_len, &mut self.runs);
            }
            for terms in parts(tile_k, run_len.max(1)) {
                let is_last = runs.end >= run_count && terms.end >= run_len;
                let epilogue = in_registers.filter(|_| is_last).unwrap_or(RegisterEpilogue::NONE);
                for columns in parts(panels.layout.width, panels.n) {
                    let panel = panels.cells(0, columns.start);
                    let mut tiles = Tiles {
                        rows: starts,
                        left: left.row::<f32>(0).wrapping_offset(terms.start as isize * term_stride),
                        term_stride,
                        runs: &self.runs,
                        run_len: terms.len(),
                        panel: panel.at(terms.start * panel_stride as usize, 0),
                        panel_stride,
                        output: output.target().at(0, columns.start).start,
                        columns: columns.len(),
                        accumulate: strip.k.start + runs.start + terms.start > 0,
                        epilogue: epilogue.at_column(columns.start),
                        prefetch: (panel.start, 0),
                    };
                    match &mut self.next_panels {
                        Some(prefetch) => {
                            prefetch.assign(&mut tiles, panel.at((runs.end - 1) * run_len + terms.end, 0))
                        }
                        None => self.next_block.assign(&mut tiles),
                    }
                    // SAFETY: the tiles lie within the strip, and `T` is the panels' type. A block was left unpacked
                    // only if it has F32 rows and whole panels, and this first strip of it has a whole tile's rows.
                    unsafe {
                        match unpacked {
                            Some(block) => tiles.pack_and_multiply::<V>(block.at(terms.start, columns.start)),
                            None => with_float!(panel.dtype, T => tiles.multiply::<V, T>()),
                        }
                    }
                }
            }
        });

        if ends_k && in_registers.is_none() {
            let residual_stride = epilogue.residual.map(|residual| residual.row_stride);
            let are_adjacent = |a: &RowStart, b: &RowStart| {
                b.output - a.output == output.row_stride
                    && residual_stride.is_none_or(|stride| b.residual - a.residual == stride)
            };
            for rows in starts.chunk_by(are_adjacent) {
                let residual = epilogue.residual.map(|residual| residual.offset(rows[0].residual));
                let (output, size) = (output.offset(rows[0].output), [rows.len(), panels.n]);
                // SAFETY: these are adjacent rows of the strip, in the output and in the residual. The bias needs no
                // offset, since a matrix's strip is one such chunk, and a convolution's bias is the same in every row.
                unsafe { Epilogue { residual, ..epilogue }.apply(self.isa, output, [0, 0], size) }
            }
        }
    }
}

impl Windows<'_> {
    /// Replaces `starts` with those of some rows of the product.
    fn locate_rows(&self, rows: &Range<usize>, starts: &mut ArrayVec<RowStart, STRIP_ROWS>) {
        let (len, strides) = self.rows.axes[self.rows.axes.len() - 1];
        let (mut row, end) = (self.first_row + rows.start, self.first_row + rows.end);
        starts.clear();
        while row < end {
            let (first, count) = (self.rows.locate(row), (len - row % len).min(end - row));
            for index in 0..count as isize {
                let at = |view: usize| first[view] as isize + index * strides[view];
                starts.push(RowStart { left: at(0), output: at(1), residual: at(2) });
            }
            row += count;
        }
    }

    /// Replaces `runs` with the runs that have these indices.
    fn locate_runs(&self, indices: Range<usize>, run_len: usize, runs: &mut ArrayVec<Run, MAX_RUNS>) {
        runs.clear();
        runs.extend(indices.map(|index| {
            let [left, row, ..] = self.terms.locate(index * run_len);
            Run { left: left as isize, row: row as isize }
        }));
    }
}
