//! `gather` and `index_select`, where each index picks one element of the source or a run of them.
//!
//! A unit of work checks a batch of indices and turns them into offsets, and then copies a run for each.

use std::sync::atomic::{AtomicBool, Ordering};

use super::block::{copy_bytes, move_block, with_bits};
use super::copy::BYTE_COST;
use super::engine::{Engine, Workload, even_size, part};
use super::matrix::Matrix;
use super::view::{View, take_block_axis};
use crate::layout::Walk;
use crate::{DType, Result};

/// The most indices that are checked and turned into offsets together.
const BATCH: usize = 512;
/// Roughly the number of elements that a unit of work copies.
const UNIT_ELEMENTS: usize = 1 << 13;

pub(super) struct Gather<'a> {
    pub op: &'static str,
    /// The source, viewed with the output's shape and a stride of 0 along the indexed axis.
    pub x: View<'a>,
    /// The size and the stride of the indexed axis in the source.
    pub axis: (usize, isize),
    /// The indices, broadcast to the output's shape.
    pub indices: View<'a>,
    /// The output, which is contiguous.
    pub output: View<'a>,
}

impl Gather<'_> {
    /// Returns whether every index was in range. If one was not, the output is incomplete.
    ///
    /// # Safety
    /// From each element of `x`, the source has the whole indexed axis. The indices are I32, U32 or I64. Nothing else
    /// uses the output or writes the inputs meanwhile.
    pub unsafe fn compute(&self, engine: Engine) -> Result<bool> {
        let mut outer = Walk::new(&[self.output.layout, self.indices.layout, self.x.layout]);
        let run = outer.axes.last().filter(|(_, strides)| strides[1] == 0).copied();
        let (run_len, [_, _, run_stride, _]) = run.and_then(|_| outer.axes.pop()).unwrap_or((1, [1; Walk::VIEWS]));
        let (rows, strides) = take_block_axis(&mut outer, run_len.max(32));
        let width = even_size(run_len, 4 * UNIT_ELEMENTS, 64).min(run_len);
        let height = even_size(rows, BATCH.min(UNIT_ELEMENTS / width), 1);
        let (bands, strips, size) = (rows.div_ceil(height), run_len.div_ceil(width), self.x.dtype.size());
        // Along an outer axis where the indices are broadcast, a unit takes several layers and checks the indices once.
        let shares_indices = outer.axes.last().is_some_and(|(_, strides)| strides[1] == 0);
        let (repeats, repeat_strides) =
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
                let indices = self.indices.matrix(at[1], [strides[1], 0]).at(band.start, 0);
                // SAFETY: `band` is within the rows of the indices' view, and `offsets` has one entry for each of them.
                if !unsafe { self.resolve(indices, strides[2], offsets) } {
                    return all_in_range.store(false, Ordering::Relaxed);
                }
                for layer in part(unit / strips / bands % layers, depth, repeats) {
                    let at = [0, 2].map(|view| at[view].wrapping_add_signed(layer as isize * repeat_strides[view]));
                    let to = self.output.matrix(at[0], [strides[0], 1]).at(band.start, strip.start);
                    let from = self.x.matrix(at[1], [strides[2], run_stride]).at(band.start, strip.start);
                    // SAFETY: `resolve` found every index on the axis, so each offset starts a run within the source.
                    // No other unit has this block of the output.
                    unsafe { copy_runs(engine, from, offsets, to, strip.len()) };
                }
            }
        })?;
        Ok(all_in_range.into_inner())
    }

    /// Sets the offset of each run in the source, in elements. Returns whether every index was in range.
    ///
    /// # Safety
    /// `indices` has a row for each offset, of I32, U32 or I64.
    unsafe fn resolve(&self, indices: Matrix, row_stride: isize, offsets: &mut [isize]) -> bool {
        let (size, stride, mut in_range) = (self.axis.0 as i64, self.axis.1, true);
        for (row, offset) in offsets.iter_mut().enumerate() {
            // SAFETY: `row` is below `offsets.len()`, so the caller vouches for this index.
            let index = unsafe { read_index(indices.at(row, 0).start, indices.dtype) };
            let position = if index < 0 { index + size } else { index };
            in_range &= (0..size).contains(&position);
            *offset = (position as isize).wrapping_mul(stride).wrapping_add(row as isize * row_stride);
        }
        in_range
    }
}

/// Copies to each row of `to` the run of `len` elements that starts at that row's offset in `from`.
///
/// # Safety
/// `from` has each of those runs. `to` has the same dtype and a contiguous row of `len` for each offset, which nothing
/// else uses.
unsafe fn copy_runs(engine: Engine, from: Matrix, offsets: &[isize], to: Matrix, len: usize) {
    let size = from.dtype.size();
    let runs = offsets.iter().enumerate();
    // SAFETY: each branch copies `len` elements from one offset to its own row, both of which the caller guarantees.
    unsafe {
        if len == 1 {
            with_bits!(from.dtype, T => for (row, &offset) in runs {
                *to.row_mut::<T>(row) = *from.row::<T>(0).offset(offset);
            })
        } else if from.column_stride == 1 {
            engine.isa.vectorize(
                #[inline(always)]
                move || {
                    for (row, &offset) in runs {
                        copy_bytes(
                            from.start.offset(offset * size as isize),
                            to.at(row, 0).start.cast_mut(),
                            len * size,
                        );
                    }
                },
            )
        } else {
            for (row, &offset) in runs {
                move_block(engine.isa, from.offset(offset), to.at(row, 0), [1, len]);
            }
        }
    }
}

/// # Safety
/// `address` holds a value of `dtype`, which is I32, U32 or I64.
#[inline(always)]
pub(super) unsafe fn read_index(address: *const u8, dtype: DType) -> i64 {
    // SAFETY: each arm reads the type of its dtype.
    unsafe {
        match dtype {
            DType::I32 => i64::from(*address.cast::<i32>()),
            DType::U32 => i64::from(*address.cast::<u32>()),
            _ => *address.cast::<i64>(),
        }
    }
}
