//! Products with weights that are packed already, whose left rows are gathered as they are read.
//!
//! A row is any evenly spaced runs of floats, so this serves a matrix, and the windows of a channels-last image too.
//! An element's sum depends only on those runs, never on how the work was cut.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::tile::{RowStart, Run, SUM_DEPTH, TILE_ROWS, Tiles, sum_depth};
use super::{Epilogue, Finish, Panels};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part, parts};
use crate::backend::cpu::tuned::matrix::{Matrix, Target};
use crate::backend::cpu::tuned::simd::{MAX_LANES, with_vector};
use crate::layout::Walk;

/// The most rows of a unit.
const UNIT_ROWS: usize = 16 * TILE_ROWS;
/// The most left floats of a unit that fetches the next one's, so that both fit L2 beside a block.
const FETCHED_LEFT: usize = 48 * 1024;
/// The units that each thread should have, so that all finish together.
const UNITS_PER_THREAD: usize = 8;
/// The depth of the panels in a block, all told. With AVX-512 that is 256 KiB, so L2 has room for the next as well.
const BLOCK_DEPTH: usize = 1024;
/// The most runs that a tile sums at once.
const MAX_RUNS: usize = 64;
/// Reading a weight from memory takes about as long as this many rows' multiply-adds with it.
const READING_COST: usize = 8;

/// For each group of the weights, the product of gathered rows with it. No size is 0, but the depth may be.
pub(in crate::backend::cpu::tuned) struct Gathered<'a> {
    pub op: &'static str,
    pub weights: Panels,
    /// F32. Its row step leads from one group's elements to the next's.
    pub left: Matrix,
    /// Where each row starts in the left operand, the output and the residual.
    pub rows: &'a Walk,
    /// The rows that are computed.
    pub wanted: Range<usize>,
    /// Each term's element of a left row, and its row of a panel.
    pub depth: &'a Walk,
    /// Its columns run over all groups, as do the output's.
    pub epilogue: Epilogue,
    pub output: Target,
}

impl Gathered<'_> {
    /// # Safety
    /// Every element that the walks reach exists. The output's rows are disjoint, and nothing else uses them or
    /// writes the operands meanwhile.
    pub unsafe fn multiply(&self, engine: Engine) -> Result<()> {
        let Panels { groups, columns, width, .. } = self.weights;
        let (rows, depth) = (self.wanted.len(), self.depth.len());
        let column_cost = |rows: usize| (rows + READING_COST).saturating_mul(depth + MAX_LANES);
        let threads = engine.threads_for(column_cost(rows).saturating_mul(groups * columns));
        let wanted_units = if threads > 1 { (threads * UNITS_PER_THREAD).div_ceil(groups) } else { 1 };

        let panels = columns.div_ceil(width);
        let most_panels = (BLOCK_DEPTH / depth.max(1)).min(panels * rows.div_ceil(UNIT_ROWS) / wanted_units);
        let block_columns = even_size(panels, most_panels, 1) * width;
        let column_blocks = columns.div_ceil(block_columns);
        let most_rows = rows.div_ceil(wanted_units.div_ceil(column_blocks)).clamp(2 * TILE_ROWS, UNIT_ROWS);
        let most_rows = if self.fetches_left() { most_rows.min(FETCHED_LEFT / depth) } else { most_rows };
        let unit_rows = even_size(rows, most_rows, TILE_ROWS);
        let row_blocks = rows.div_ceil(unit_rows);

        let load = Workload {
            op: self.op,
            units: groups * column_blocks * row_blocks,
            unit_cost: column_cost(unit_rows).saturating_mul(block_columns.min(columns.next_multiple_of(MAX_LANES))),
            scratch: 0,
        };
        engine.spread(load, &|units, _| {
            let mut fetched = std::ptr::null();
            for unit in units.flatten() {
                let block = unit / row_blocks;
                let within = part(unit % row_blocks, unit_rows, rows);
                let rows = self.wanted.start + within.start..self.wanted.start + within.end;
                let columns = part(block % column_blocks, block_columns, columns);
                // SAFETY: the contract is the same, and no other unit has this part of the output.
                unsafe { self.multiply_unit(engine.isa, block / column_blocks, rows, columns, &mut fetched) }
            }
        })
    }

    /// Whether a unit prefetches the next one's rows, which must be one stretch of memory.
    fn fetches_left(&self) -> bool {
        let (&[(depth, [1, ..])], &[(_, [row_step, ..])]) = (&self.depth.axes[..], &self.rows.axes[..]) else {
            return false;
        };
        row_step == depth as isize && (1..=BLOCK_DEPTH).contains(&depth)
    }

    /// `fetched` is how far this thread has prefetched the weights.
    unsafe fn multiply_unit(
        &self,
        isa: Isa,
        group: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        fetched: &mut *const u8,
    ) {
        let starts = self.row_starts(rows.clone());
        let left = self.left.row::<f32>(group);
        let first_column = group * self.weights.columns + columns.start;
        let in_registers = self.epilogue.in_registers();
        let (run_len, [left_step, row_step, ..]) = self.depth.axes[self.depth.axes.len() - 1];
        let run_count = self.depth.len().checked_div(run_len).unwrap_or(0);
        let runs_at_once = even_size(run_count, (SUM_DEPTH / run_len.max(1)).min(MAX_RUNS), 1);
        // The next block is fetched while this one is read for the last time.
        let ahead = BLOCK_DEPTH * self.weights.width * size_of::<f32>();
        let beyond = if rows.end == self.wanted.end { ahead } else { 0 };
        let limit = self
            .weights
            .end_of(group, columns.end)
            .wrapping_add(beyond)
            .min(self.weights.end_of(self.weights.groups, 0));
        let next_rows = if self.fetches_left() { rows.len().min(self.wanted.end - rows.end) } else { 0 };
        let mut next_left: *const u8 = left.wrapping_offset(starts[0].left).wrapping_add(rows.len() * run_len).cast();
        let next_left_end = next_left.addr().wrapping_add(next_rows * run_len * size_of::<f32>());

        for chosen in parts(runs_at_once, run_count.max(1)) {
            let locate = |run: usize| self.depth.locate(run * run_len).map(|offset| offset as isize);
            let runs = chosen.clone().take(run_count).map(locate).map(|[left, row, ..]| Run { left, row });
            let runs: ArrayVec<Run, MAX_RUNS> = runs.collect();
            for steps in parts(sum_depth(run_len), run_len.max(1)) {
                let is_last = chosen.end >= run_count && steps.end >= run_len;
                let finish = in_registers.filter(|_| is_last).unwrap_or(Finish::NONE);
                for within in parts(self.weights.width, columns.len()) {
                    let (panel, column) =
                        (self.weights.panel(group, columns.start + within.start), first_column + within.start);
                    let mut tiles = Tiles {
                        rows: &starts,
                        left: left.wrapping_offset(steps.start as isize * left_step),
                        left_step,
                        runs: &runs,
                        depth: steps.len(),
                        panel: panel.at(steps.start * row_step as usize, 0),
                        panel_step: row_step,
                        output: self.output.at(0, column).start,
                        columns: within.len(),
                        accumulate: chosen.start + steps.start > 0,
                        finish: finish.from(column),
                        prefetch: (panel.start.cast_const().cast(), 0),
                    };
                    let read: *const u8 = panel
                        .at((chosen.start + runs.len().max(1) - 1) * run_len + steps.end, 0)
                        .start
                        .cast_const()
                        .cast();
                    if !(read..=read.wrapping_add(2 * ahead)).contains(fetched) {
                        *fetched = read;
                    }
                    let wanted = limit.min(read.wrapping_add(ahead)).addr().saturating_sub(fetched.addr());
                    if wanted > 0 {
                        *fetched = fetched.wrapping_add(tiles.prefetch_some(*fetched, wanted));
                    } else if let wanted @ 1.. = next_left_end.saturating_sub(next_left.addr()) {
                        next_left = next_left.wrapping_add(tiles.prefetch_some(next_left, wanted));
                    }
                    // SAFETY: the tiles lie within the unit.
                    unsafe {
                        with_vector!(isa, V => tiles.multiply::<V>());
                        if is_last && in_registers.is_none() {
                            self.finish_rows(isa, &starts, column, within.len());
                        }
                    }
                }
            }
        }
    }

    fn row_starts(&self, rows: Range<usize>) -> ArrayVec<RowStart, UNIT_ROWS> {
        let (len, steps) = self.rows.axes[self.rows.axes.len() - 1];
        let (mut starts, mut row) = (ArrayVec::new(), rows.start);
        while row < rows.end {
            let (first, count) = (self.rows.locate(row), (len - row % len).min(rows.end - row));
            let start = |index: isize| RowStart::new([0, 1, 2].map(|view| first[view] as isize + index * steps[view]));
            starts.extend((0..count as isize).map(start));
            row += count;
        }
        starts
    }

    unsafe fn finish_rows(&self, isa: Isa, starts: &[RowStart], column: usize, columns: usize) {
        let residual_step = self.epilogue.residual.map(|residual| residual.row_step);
        let is_next = |a: &RowStart, b: &RowStart| {
            b.output - a.output == self.output.row_step as isize
                && residual_step.is_none_or(|step| b.residual - a.residual == step)
        };
        for rows in starts.chunk_by(is_next) {
            let residual = self.epilogue.residual.map(|residual| residual.offset(rows[0].residual));
            let output = Target::new(self.output.start.wrapping_offset(rows[0].output), self.output.row_step);
            // SAFETY: the caller has these rows.
            unsafe { Epilogue { residual, ..self.epilogue }.apply(isa, output, [0, column], [rows.len(), columns]) }
        }
    }
}
