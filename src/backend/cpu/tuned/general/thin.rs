//! Plain products of a few rows, which read the right operand once and in place, since memory sets their pace.

use super::plain::{Number, Operands};
use super::{Grid, Sizes};
use crate::Result;
use crate::backend::cpu::tuned::engine::{Engine, Workload, part, parts};

/// With more, packing pays.
const MAX_ROWS: usize = 4;
/// Streaming an element from memory takes about as long as this many F32 multiply-adds.
const READING_COST: usize = 16;
/// The lines of the right operand that are read side by side.
const LINES: usize = 4;
/// A dot product's partial sums.
const LANES: usize = 16;
/// The terms that one sum takes in sequence, which bounds the rounding error.
const SUM_DEPTH: usize = 256;
/// The columns of a unit that takes dot products.
const DOT_COLUMNS: usize = 32;
/// The most sums of a unit that adds rows, which stay in L1.
const ADD_SUMS: usize = 2048;

pub(super) fn suits<T>(sizes: Sizes, right: Grid<T>) -> bool {
    sizes.rows <= MAX_ROWS && (right.column_step == 1 || right.row_step == 1 && sizes.depth >= LANES)
}

/// # Safety
/// As for [`super::plain::multiply`], and the product [`suits`].
pub(super) unsafe fn multiply<T: Number>(
    engine: Engine,
    sizes: Sizes,
    operands: &(dyn Fn(usize) -> Operands<T> + Sync),
) -> Result<()> {
    let (rows, by_columns) = (sizes.rows, operands(0).right.row_step == 1 && sizes.depth >= LANES);
    let column_cost = (2 * rows + READING_COST).saturating_mul(sizes.depth + LANES);
    let (width, deepest) = if by_columns {
        (DOT_COLUMNS, LANES * SUM_DEPTH)
    } else {
        // Long runs of each row suit the prefetcher, so cut no more than the threads need.
        let threads = engine.threads_for(column_cost.saturating_mul(sizes.columns * sizes.batches));
        let blocks = sizes.columns.div_ceil(ADD_SUMS / rows).next_multiple_of(threads.div_ceil(sizes.batches));
        (sizes.columns.div_ceil(blocks).next_multiple_of(LANES), SUM_DEPTH)
    };
    let blocks = sizes.columns.div_ceil(width);
    let len = rows * (2 * width + deepest);
    let load = Workload {
        op: sizes.op,
        units: sizes.batches * blocks,
        unit_cost: column_cost.saturating_mul(width.min(sizes.columns)),
        scratch: len * size_of::<T>() / size_of::<f32>(),
    };
    engine.spread(load, &|units, scratch| {
        // SAFETY: the scratch is that long and aligned, and any bits are a number.
        let scratch = unsafe { std::slice::from_raw_parts_mut(scratch.cast::<T>(), len) };
        let (left_copy, scratch) = scratch.split_at_mut(rows * deepest);
        for unit in units.flatten() {
            let (operands, columns) = (operands(unit / blocks), part(unit % blocks, width, sizes.columns));
            let (totals, sums) = scratch[..2 * rows * columns.len()].split_at_mut(rows * columns.len());
            totals.fill(T::default());
            engine.isa.vectorize(
                #[inline(always)]
                // SAFETY: the unit lies within the matrices, and no other has its columns.
                || unsafe {
                    for depth in parts(deepest, sizes.depth) {
                        let mut left = operands.left.at(0, depth.start);
                        let right = operands.right.at(depth.start, columns.start);
                        if by_columns && left.column_step != 1 {
                            for (row, copy) in left_copy.chunks_mut(deepest).enumerate() {
                                left.at(row, 0).beside(&mut copy[..depth.len()], |copy, element| *copy = element);
                            }
                            left = Grid { start: left_copy.as_ptr(), row_step: deepest as isize, column_step: 1 };
                        }
                        if by_columns {
                            dot_columns(left, right.transposed(), [rows, depth.len(), columns.len()], sums);
                        } else {
                            add_rows(left, right, [rows, depth.len(), columns.len()], sums);
                        }
                        for (total, &sum) in totals.iter_mut().zip(&*sums) {
                            *total = total.plus(sum);
                        }
                    }
                    for (row, totals) in totals.chunks(columns.len()).enumerate() {
                        operands.finish(row, columns.start, totals);
                    }
                },
            );
        }
    })
}

/// Writes the product of `left`'s rows with `lines`' rows. Both have adjacent columns.
#[inline(always)]
unsafe fn dot_columns<T: Number>(left: Grid<T>, lines: Grid<T>, [rows, depth, columns]: [usize; 3], sums: &mut [T]) {
    for column in 0..columns {
        for row in 0..rows {
            // SAFETY: the caller has these rows.
            let ((left, left_rest), (right, right_rest)) =
                unsafe { (left.row(row, depth).as_chunks::<LANES>(), lines.row(column, depth).as_chunks::<LANES>()) };
            let mut lanes = [T::default(); LANES];
            for (left, right) in left.iter().zip(right) {
                for lane in 0..LANES {
                    lanes[lane] = lanes[lane].plus(left[lane].times(right[lane]));
                }
            }
            // Hidden, or the optimiser would fit the loop's vectors to this sum.
            let mut lanes = std::hint::black_box(lanes);
            for half in [8, 4, 2, 1] {
                for lane in 0..half {
                    lanes[lane] = lanes[lane].plus(lanes[lane + half]);
                }
            }
            let rest = left_rest.iter().zip(right_rest);
            sums[row * columns + column] = rest.fold(lanes[0], |sum, (&left, &right)| sum.plus(left.times(right)));
        }
    }
}

/// Writes the product with a `right` that has adjacent columns.
#[inline(always)]
unsafe fn add_rows<T: Number>(left: Grid<T>, right: Grid<T>, [rows, depth, columns]: [usize; 3], sums: &mut [T]) {
    sums.fill(T::default());
    let grouped = depth - depth % LINES;
    // SAFETY: the caller has these rows.
    unsafe {
        for first in (0..grouped).step_by(LINES) {
            add_lines::<T, LINES>(left.at(0, first), right.at(first, 0), [rows, columns], sums);
        }
        for first in grouped..depth {
            add_lines::<T, 1>(left.at(0, first), right.at(first, 0), [rows, columns], sums);
        }
    }
}

#[inline(always)]
unsafe fn add_lines<T: Number, const N: usize>(
    left: Grid<T>,
    right: Grid<T>,
    [rows, columns]: [usize; 2],
    sums: &mut [T],
) {
    // SAFETY: the caller has `N` of the depth.
    let lines: [&[T]; N] = std::array::from_fn(|line| unsafe { right.row(line, columns) });
    for row in 0..rows {
        // SAFETY: as above.
        let factors: [T; N] = std::array::from_fn(|line| unsafe { left.get(row, line) });
        for (column, sum) in sums[row * columns..][..columns].iter_mut().enumerate() {
            // SAFETY: each line has these columns.
            let term = |line: usize| factors[line].times(unsafe { *lines[line].get_unchecked(column) });
            *sum = (0..N).fold(*sum, |sum, line| sum.plus(term(line)));
        }
    }
}
