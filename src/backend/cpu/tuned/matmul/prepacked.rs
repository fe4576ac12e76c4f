//! Products with weights that are packed already, whose left rows are gathered as they are read.
//!
//! A row is any evenly spaced runs of floats, so this serves a matrix, and the windows of a channels-last image too.
//! An element's sum depends only on those runs, never on how the work was cut.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::tile::{PREFETCH_PERIOD, Run, SUM_DEPTH, TILE_ROWS, Tile, strips, sum_depth};
use super::{Epilogue, Finish, Panels};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part, parts};
use crate::backend::cpu::tuned::matrix::{LINE_BYTES, Matrix, Target};
use crate::backend::cpu::tuned::simd::{MAX_LANES, with_vector};
use crate::layout::Walk;

/// The most rows of a unit.
const UNIT_ROWS: usize = 16 * TILE_ROWS;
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

    /// `fetched` is how far this thread has prefetched the weights.
    unsafe fn multiply_unit(
        &self,
        isa: Isa,
        group: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        fetched: &mut *const u8,
    ) {
        let starts = self.row_starts(rows);
        let left = self.left.row::<f32>(group);
        let first_column = group * self.weights.columns;
        let in_registers = self.epilogue.in_registers();
        let (run_len, [left_step, row_step, ..]) = self.depth.axes[self.depth.axes.len() - 1];
        let run_count = self.depth.len().checked_div(run_len).unwrap_or(0);
        let runs_at_once = even_size(run_count, (SUM_DEPTH / run_len.max(1)).min(MAX_RUNS), 1);
        let (is_deep, ahead) = (self.weights.depth > BLOCK_DEPTH, BLOCK_DEPTH * self.weights.width * size_of::<f32>());
        let end_of_weights = self.weights.end_of(self.weights.groups, 0);

        for chosen in parts(runs_at_once, run_count.max(1)) {
            let locate = |run: usize| self.depth.locate(run * run_len).map(|offset| offset as isize);
            let runs = chosen.clone().take(run_count).map(locate).map(|[left, row, ..]| Run { left, row });
            let runs: ArrayVec<Run, MAX_RUNS> = runs.collect();
            for steps in parts(sum_depth(run_len), run_len.max(1)) {
                let is_last = chosen.end >= run_count && steps.end >= run_len;
                let terms = steps.len() * runs.len();
                // Panels that outgrow the cache are followed as they are read, and others a block ahead.
                let panel = self.weights.panel(group, columns.start);
                let read = match is_deep {
                    true => panel.at(chosen.start * run_len + steps.start + terms, 0).start.cast_const().cast(),
                    false => self.weights.end_of(group, columns.end),
                };
                let limit = read.wrapping_add(ahead).min(end_of_weights);
                if !(read..=limit.wrapping_add(ahead)).contains(fetched) {
                    *fetched = read;
                }
                for strip in strips(starts.len()) {
                    let starts = &starts[strip];
                    let of = |view: usize| -> [isize; TILE_ROWS] {
                        std::array::from_fn(|row| starts[row.min(starts.len() - 1)][view])
                    };
                    let first_term = left.wrapping_offset(steps.start as isize * left_step);
                    let (left, outputs, residuals) = (of(0).map(|at| first_term.wrapping_offset(at)), of(1), of(2));
                    with_vector!(isa, V => for within in parts(self.weights.width, columns.len()) {
                        let column = columns.start + within.start;
                        let panel = self.weights.panel(group, column);
                        let finish = in_registers.filter(|_| is_last).unwrap_or(Finish::NONE);
                        let output = self.output.at(0, first_column + column).start;
                        let stride = if *fetched < limit { LINE_BYTES } else { 0 };
                        let tile = Tile {
                            left,
                            left_step,
                            runs: &runs,
                            depth: steps.len(),
                            panel: panel.start.wrapping_offset(steps.start as isize * row_step * panel.row_step as isize),
                            panel_width: panel.row_step,
                            panel_step: row_step * panel.row_step as isize,
                            output: outputs.map(|at| output.wrapping_offset(at)),
                            rows: starts.len(),
                            columns: within.len(),
                            accumulate: chosen.start + steps.start > 0,
                            finish: finish.from(first_column + column),
                            residuals,
                            prefetch: (if stride > 0 { *fetched } else { left[0].cast() }, stride as isize),
                        };
                        *fetched = fetched.wrapping_add(terms / PREFETCH_PERIOD * stride);
                        // SAFETY: the tile lies within the unit.
                        unsafe { tile.multiply::<V>() }
                    });
                    if is_last && in_registers.is_none() {
                        // SAFETY: the strip lies within the unit.
                        unsafe { self.finish_strip(isa, starts, first_column + columns.start, columns.len()) }
                    }
                }
            }
        }
    }

    fn row_starts(&self, rows: Range<usize>) -> ArrayVec<[isize; 3], UNIT_ROWS> {
        let (len, steps) = self.rows.axes[self.rows.axes.len() - 1];
        let (mut starts, mut row) = (ArrayVec::new(), rows.start);
        while row < rows.end {
            let (first, count) = (self.rows.locate(row), (len - row % len).min(rows.end - row));
            let start = |index: isize| [0, 1, 2].map(|view| first[view] as isize + index * steps[view]);
            starts.extend((0..count as isize).map(start));
            row += count;
        }
        starts
    }

    unsafe fn finish_strip(&self, isa: Isa, starts: &[[isize; 3]], column: usize, columns: usize) {
        // Without a residual, rows that are evenly spaced in the output go in one call.
        let step = self.output.row_step as isize;
        for rows in starts.chunk_by(|a, b| b[1] - a[1] == step && self.epilogue.residual.is_none()) {
            let [_, output, added] = rows[0];
            let residual = self.epilogue.residual.map(|residual| residual.offset(added));
            let output = Target::new(self.output.start.wrapping_offset(output), self.output.row_step);
            // SAFETY: the caller has these rows.
            unsafe { Epilogue { residual, ..self.epilogue }.apply(isa, output, [0, column], [rows.len(), columns]) }
        }
    }
}
