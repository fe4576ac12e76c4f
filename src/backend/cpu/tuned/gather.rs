//! gather and index_select: each index picks a run of adjacent elements, or a single one.

use std::sync::atomic::{AtomicBool, Ordering};

use super::block::{Grid, copy_bytes, move_block, with_bits};
use super::copy::BYTE_COST;
use super::engine::{Engine, Workload, even_size, part};
use super::view::{View, take_block_axis};
use crate::layout::Walk;
use crate::{DType, Result};

/// The most indices that are checked and turned into offsets together.
const BATCH: usize = 512;
/// About the elements of a unit.
const UNIT_ELEMENTS: usize = 1 << 13;

pub(super) struct Gather<'a> {
    pub op: &'static str,
    /// It has the output's shape, and stays at the start of the indexed axis.
    pub x: View<'a>,
    /// The size of that axis, and its stride.
    pub axis: (usize, isize),
    /// They have the output's shape.
    pub indices: View<'a>,
    /// It is contiguous.
    pub output: View<'a>,
}

impl Gather<'_> {
    /// Whether every index was in range. If one was not, the output is incomplete.
    ///
    /// # Safety
    /// The source has the whole axis. Nothing else uses the output or writes the inputs meanwhile.
    pub unsafe fn compute(&self, engine: Engine) -> Result<bool> {
        let mut outer = Walk::new(&[self.output.layout, self.indices.layout, self.x.layout]);
        let run = outer.axes.last().filter(|(_, steps)| steps[1] == 0).copied();
        let (run_len, [_, _, run_step, _]) = run.and_then(|_| outer.axes.pop()).unwrap_or((1, [1; Walk::VIEWS]));
        let (rows, steps) = take_block_axis(&mut outer, run_len.max(32));
        let width = even_size(run_len, 4 * UNIT_ELEMENTS, 64).min(run_len);
        let height = even_size(rows, BATCH.min(UNIT_ELEMENTS / width), 1);
        let (bands, strips, size) = (rows.div_ceil(height), run_len.div_ceil(width), self.x.dtype.size());
        // The small rows of one table all have the same indices, so a unit takes several and checks those once.
        let shares_indices = outer.axes.last().is_some_and(|(_, steps)| steps[1] == 0);
        let (repeats, repeat_steps) =
            shares_indices.then(|| outer.axes.pop()).flatten().unwrap_or((1, [0; Walk::VIEWS]));
        let depth = even_size(repeats, UNIT_ELEMENTS / (height * width), 1);
        let layers = repeats.div_ceil(depth);

        let all_in_range = AtomicBool::new(true);
        let unit_cost = depth * height * (width * size * BYTE_COST + 64);
        let load = Workload { op: self.op, units: outer.len() * layers * bands * strips, unit_cost, scratch: 0 };
        engine.spread(load, &|units, _| {
            let mut offsets = [0; BATCH];
            for unit in units.flatten() {
                let (band, strip) = (part(unit / strips % bands, height, rows), part(unit % strips, width, run_len));
                let (at, offsets) = (outer.locate(unit / strips / bands / layers), &mut offsets[..band.len()]);
                let indices = self.indices.grid(at[1], [steps[1], 0]).at(band.start, 0);
                // SAFETY: the view has these indices.
                if !unsafe { self.resolve(indices, steps[2], offsets) } {
                    return all_in_range.store(false, Ordering::Relaxed);
                }
                for layer in part(unit / strips / bands % layers, depth, repeats) {
                    let at = [0, 2].map(|view| at[view].wrapping_add_signed(layer as isize * repeat_steps[view]));
                    let to = self.output.grid(at[0], [steps[0], 1]).at(band.start, strip.start);
                    let from = self.x.grid(at[1], [steps[2], run_step]).at(band.start, strip.start);
                    // SAFETY: the offsets are of positions on the axis, and no other unit has this part of the output.
                    unsafe { copy_runs(engine, from, offsets, to, strip.len()) };
                }
            }
        })?;
        Ok(all_in_range.into_inner())
    }

    /// Sets the offset of each run in the source, in elements, unless an index is out of range.
    unsafe fn resolve(&self, indices: Grid, row_step: isize, offsets: &mut [isize]) -> bool {
        let (size, step, mut in_range) = (self.axis.0 as i64, self.axis.1, true);
        for (row, offset) in offsets.iter_mut().enumerate() {
            // SAFETY: the caller has an index for each offset.
            let index = unsafe {
                match indices.dtype {
                    DType::I32 => i64::from(*indices.row::<i32>(row)),
                    DType::U32 => i64::from(*indices.row::<u32>(row)),
                    _ => *indices.row::<i64>(row),
                }
            };
            let position = if index < 0 { index + size } else { index };
            in_range &= (0..size).contains(&position);
            *offset = (position as isize).wrapping_mul(step).wrapping_add(row as isize * row_step);
        }
        in_range
    }
}

/// Copies to each row of `to` the run of `len` elements at that offset in `from`.
unsafe fn copy_runs(engine: Engine, from: Grid, offsets: &[isize], to: Grid, len: usize) {
    let size = from.dtype.size();
    let runs = offsets.iter().enumerate();
    // SAFETY: the caller has the runs and the rows.
    unsafe {
        if len == 1 {
            with_bits!(from.dtype, T => runs.for_each(|(row, &offset)| *to.row::<T>(row) = *from.row::<T>(0).offset(offset)))
        } else if from.steps[1] == 1 {
            engine.isa.vectorize(
                #[inline(always)]
                move || {
                    for (row, &offset) in runs {
                        copy_bytes(from.start.offset(offset * size as isize), to.at(row, 0).start, len * size);
                    }
                },
            )
        } else {
            for (row, &offset) in runs {
                let run = Grid { start: from.start.offset(offset * size as isize), ..from };
                move_block(engine.isa, run, to.at(row, 0), [1, len]);
            }
        }
    }
}
