//! Products of a few rows or columns, which read the larger operand once and in place, since memory sets their pace.

use super::Product;
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part, parts};
use crate::backend::cpu::tuned::matrix::{Format, Matrix, Target, copy_block, deliver, with_float};
use crate::backend::cpu::tuned::simd::{Float, MAX_LANES, Vector, with_vector};

/// Up to here, [`dot_columns`] beats packing in each call.
const MAX_DOT_ROWS: usize = 12;
/// Up to here, it keeps up with a weight that stays packed, as a lone F32 matrix does.
const MAX_DOT_ROWS_IF_KEPT: usize = 6;
/// Up to here, [`dot_columns`] beats a tile that fills only a part of one vector.
const MAX_DOT_COLUMNS: usize = 8;
/// Up to here, [`add_rows`] beats packing.
const MAX_ADD_ROWS: usize = 4;

/// Streaming an element from memory takes about as long as this many multiply-adds.
const READING_COST: usize = 8;
/// The columns that are summed together, to share loads and to hide the adder's latency.
const DOT_COLUMNS: usize = 4;
/// Short columns defeat the CPU's own prefetcher. From memory, this distance was 1.4 times as fast as none, on Zen 5.
const PREFETCH_COLUMNS: usize = 2 * DOT_COLUMNS;
/// The depth that pays for one more sum across lanes.
const DEPTH_PER_SUM: usize = 16;
/// The depth that is summed before it is added to the output. Each lane sums only its share of it.
const DOT_DEPTH: usize = 4096;
/// The right operand's elements that pay for starting a unit, so short columns are taken many at a time.
const DOT_UNIT: usize = 16 * 1024;
/// The right operand's rows that are added at once.
const ADD_GROUP: usize = 8;
/// The depth that is summed before it is added to the output.
const ADD_DEPTH: usize = 256;
/// The most columns of a unit: the sums of four rows are then 32 KiB, and stay in L1.
const ADD_COLUMNS: usize = 2048;

/// `None` unless this is the faster path; then, whether the right operand is read by columns.
pub(super) fn suits(product: &Product) -> Option<bool> {
    let right = (product.operands)(0).right;
    // Each dot product ends in a sum across lanes, which only enough depth pays for.
    let paid = product.depth / DEPTH_PER_SUM;
    let is_narrow = product.columns.next_multiple_of(DOT_COLUMNS) <= paid.min(MAX_DOT_COLUMNS);
    let most = if right.format == Format::F32 && product.batches == 1 { MAX_DOT_ROWS_IF_KEPT } else { MAX_DOT_ROWS };
    let by_columns = right.row_step == 1 && (product.rows <= paid.clamp(1, most) || is_narrow);
    (by_columns || right.column_step == 1 && product.rows <= MAX_ADD_ROWS).then_some(by_columns)
}

/// Computes a product whose right operands have contiguous columns, or else contiguous rows.
///
/// # Safety
/// As for [`super::multiply`].
pub(super) unsafe fn multiply(engine: Engine, product: &Product, by_columns: bool) -> Result<()> {
    let (isa, rows) = (engine.isa, product.rows.min(MAX_DOT_ROWS));
    let column_cost = (rows + READING_COST).saturating_mul(product.depth + MAX_LANES);
    let (width, deepest) = if by_columns {
        let columns = (DOT_UNIT / product.depth).min(product.columns).clamp(2 * MAX_LANES, DOT_UNIT / MAX_LANES);
        (columns.next_multiple_of(MAX_LANES), DOT_DEPTH)
    } else {
        // Long runs of each row suit the prefetcher, so cut no more than the threads need.
        let cost = column_cost.saturating_mul(product.columns).saturating_mul(product.batches);
        let wanted = engine.threads_for(cost).div_ceil(product.batches);
        let blocks = product.columns.div_ceil(ADD_COLUMNS).next_multiple_of(wanted);
        (product.columns.div_ceil(blocks).next_multiple_of(MAX_LANES), ADD_DEPTH)
    };
    let blocks = product.columns.div_ceil(width);
    let row_blocks = product.rows.div_ceil(rows);
    let step = even_size(product.depth, deepest, MAX_LANES);
    let load = Workload {
        op: product.op,
        units: product.batches * row_blocks * blocks,
        unit_cost: column_cost.saturating_mul(width.min(product.columns)),
        scratch: rows * (step + width),
    };
    engine.spread(load, &|units, scratch| {
        let (left_copy, sums) = (Target::new(scratch, step), Target::new(scratch.wrapping_add(rows * step), width));
        let mut copied = None;
        for unit in units.flatten() {
            let operands = (product.operands)(unit / blocks / row_blocks);
            let strip = part(unit / blocks % row_blocks, rows, product.rows);
            let (rows, columns) = (strip.len(), part(unit % blocks, width, product.columns));
            let output = operands.output.at(strip.start, columns.start);
            // SAFETY: the unit lies within the operands, no other has its results, and the scratch fits both copies.
            unsafe {
                for depth in parts(step, product.depth) {
                    let mut left = operands.left.at(strip.start, depth.start);
                    if !left.has_f32_rows() {
                        let wanted = Some((left.start, rows, depth.len()));
                        if std::mem::replace(&mut copied, wanted) != wanted {
                            copy_block(isa, left, [rows, depth.len()], left_copy);
                        }
                        left = left_copy.matrix();
                    }
                    let block = Block {
                        left,
                        right: operands.right.at(depth.start, columns.start),
                        rows,
                        columns: columns.len(),
                        depth: depth.len(),
                    };
                    if by_columns {
                        block.dot_columns(isa, sums);
                    } else {
                        block.add_rows(isa, sums);
                    }
                    deliver(isa, sums, [rows, columns.len()], output, depth.start > 0);
                }
                operands.epilogue.apply(isa, operands.output, [strip.start, columns.start], [rows, columns.len()]);
            }
        }
    })
}

/// A small product, whose left operand has F32 rows.
pub(in crate::backend::cpu::tuned) struct Block {
    pub left: Matrix,
    pub right: Matrix,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

impl Block {
    /// Writes the product with a right operand whose columns are contiguous.
    ///
    /// # Safety
    /// The operands have their sizes, and `sums` has room for rows that are padded to [`MAX_LANES`].
    pub unsafe fn dot_columns(&self, isa: Isa, sums: Target) {
        let ahead = self.right.column_step * PREFETCH_COLUMNS as isize;
        // SAFETY: each group lies within the block, or within its padding in `sums`.
        with_float!(self.right.format, T => with_vector!(isa, V => unsafe {
            for column in (0..self.columns).step_by(DOT_COLUMNS) {
                let mut lines = [std::ptr::null(); DOT_COLUMNS];
                for (index, line) in lines.iter_mut().enumerate() {
                    // Past the edge, the last column is computed again.
                    *line = self.right.transposed().row::<T>((column + index).min(self.columns - 1));
                }
                // Three rows take 12 sums and 4 operands, which is all of 16 registers; six take 24 and 7 of 32.
                let mut row = 0;
                while row < self.rows {
                    let (left, to) = (self.left.at(row, 0), sums.at(row, column));
                    let is_roomy = const { V::TILE_VECTORS > 2 };
                    row += match self.rows - row {
                        1 => dot_group::<V, T, 1>(left, lines, ahead, self.depth, to),
                        2 => dot_group::<V, T, 2>(left, lines, ahead, self.depth, to),
                        4 | 7 | 8 if is_roomy => dot_group::<V, T, 4>(left, lines, ahead, self.depth, to),
                        5 | 9 | 10 if is_roomy => dot_group::<V, T, 5>(left, lines, ahead, self.depth, to),
                        6.. if is_roomy => dot_group::<V, T, 6>(left, lines, ahead, self.depth, to),
                        _ => dot_group::<V, T, 3>(left, lines, ahead, self.depth, to),
                    };
                }
            }
        }))
    }

    /// Writes the product with a right operand whose rows are contiguous.
    ///
    /// # Safety
    /// As for [`Self::dot_columns`].
    pub unsafe fn add_rows(&self, isa: Isa, sums: Target) {
        // SAFETY: each group lies within the block, and `sums` has the padding.
        with_float!(self.right.format, T => with_vector!(isa, V => unsafe {
            for row in 0..self.rows {
                sums.at(row, 0).start.write_bytes(0, self.columns.next_multiple_of(V::LANES));
            }
            let grouped = self.depth - self.depth % ADD_GROUP;
            for first in (0..grouped).step_by(ADD_GROUP) {
                self.add_group::<V, T, ADD_GROUP>(first, sums);
            }
            for first in grouped..self.depth {
                self.add_group::<V, T, 1>(first, sums);
            }
        }))
    }

    #[inline(always)]
    unsafe fn add_group<V: Vector, T: Float, const GROUP: usize>(&self, first: usize, sums: Target) {
        let (right, columns) = (self.right.at(first, 0), self.columns);
        let whole = columns - columns % V::LANES;
        for row in 0..self.rows {
            let mut factors = [V::splat(0.0); GROUP];
            let sums = sums.at(row, 0).start;
            // SAFETY: the group's rows exist, and `sums` has the padding.
            unsafe {
                for (step, factor) in factors.iter_mut().enumerate() {
                    *factor = V::splat(*self.left.row::<f32>(row).wrapping_add(first + step));
                }
                for column in (0..whole).step_by(V::LANES) {
                    add_vector::<V, T, GROUP>(&factors, right, column, V::LANES, sums);
                }
                if whole < columns {
                    add_vector::<V, T, GROUP>(&factors, right, whole, columns - whole, sums);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn add_vector<V: Vector, T: Float, const GROUP: usize>(
    factors: &[V; GROUP],
    right: Matrix,
    column: usize,
    count: usize,
    sums: *mut f32,
) {
    // SAFETY: each of the group's rows has `count` elements from `column` on, and `sums` a whole vector.
    unsafe {
        let mut sum = V::load(sums.wrapping_add(column));
        for (step, factor) in factors.iter().enumerate() {
            sum = factor.mul_add(T::load_first(right.row::<T>(step).wrapping_add(column), count), sum);
        }
        sum.store(sums.wrapping_add(column));
    }
}

/// Gives `ROWS`.
#[inline(always)]
unsafe fn dot_group<V: Vector, T: Float, const ROWS: usize>(
    left: Matrix,
    lines: [*const T; DOT_COLUMNS],
    ahead: isize,
    depth: usize,
    to: Target,
) -> usize {
    let mut sums = [[V::splat(0.0); DOT_COLUMNS]; ROWS];
    let whole = depth - depth % V::LANES;
    // SAFETY: the rows and lines have `depth` elements, and `to` has room for the group.
    unsafe {
        // The odd end goes first, so that no sum is alive across the call that may pad it.
        if whole < depth {
            dot_step(left, lines, whole, depth - whole, &mut sums);
        }
        for step in (0..whole).step_by(V::LANES) {
            for line in lines {
                V::prefetch(line.wrapping_add(step).wrapping_offset(ahead).cast());
            }
            dot_step(left, lines, step, V::LANES, &mut sums);
        }
        for (row, sums) in sums.iter().enumerate() {
            let mut lanes = [0.0; MAX_LANES];
            totals(*sums).store(lanes.as_mut_ptr());
            to.at(row, 0).start.copy_from_nonoverlapping(lanes.as_ptr(), DOT_COLUMNS);
        }
    }
    ROWS
}

/// The sum of each vector's lanes, in the first four lanes. Summing them together takes half the steps.
#[inline(always)]
fn totals<V: Vector>([a, b, c, d]: [V; DOT_COLUMNS]) -> V {
    let mut all = add_pairs::<V, 2>(add_pairs::<V, 1>(a, b), add_pairs::<V, 1>(c, d));
    for distance in [4, 8] {
        if distance < V::LANES {
            all = all + all.exchange(distance);
        }
    }
    all
}

/// Adds lanes that are `DISTANCE` apart: those of `low` into the lower lane of each pair, and of `high` into the other.
#[inline(always)]
fn add_pairs<V: Vector, const DISTANCE: usize>(low: V, high: V) -> V {
    let is_lower = V::lane_numbers().less_than(V::lane_numbers().exchange(DISTANCE));
    V::select(is_lower, low, high) + V::select(is_lower, high, low).exchange(DISTANCE)
}

#[inline(always)]
unsafe fn dot_step<V: Vector, T: Float, const ROWS: usize>(
    left: Matrix,
    lines: [*const T; DOT_COLUMNS],
    step: usize,
    count: usize,
    sums: &mut [[V; DOT_COLUMNS]; ROWS],
) {
    let mut factors = [V::splat(0.0); ROWS];
    // SAFETY: the rows and lines have `count` elements from `step` on.
    unsafe {
        for (row, factor) in factors.iter_mut().enumerate() {
            *factor = V::load_first(left.row::<f32>(row).wrapping_add(step), count);
        }
        for (column, line) in lines.iter().enumerate() {
            let values: V = T::load_first(line.wrapping_add(step), count);
            for row in 0..ROWS {
                sums[row][column] = factors[row].mul_add(values, sums[row][column]);
            }
        }
    }
}
