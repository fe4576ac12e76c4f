//! Copies and casts between any two views of one shape.
//!
//! Two axes are chosen to make a matrix, which is cut into blocks for the threads. [`move_block`] moves each block.

use super::block::move_block;
use super::engine::{Engine, Workload, even_size, part};
use super::view::{View, take_block_axis, walk_in_memory_order};
use crate::Result;

/// Moving a byte within the caches takes about as long as this many multiply-adds.
pub(super) const BYTE_COST: usize = 2;
/// The elements of a block: enough to outweigh the cost of locating it.
const BLOCK_ELEMENTS: usize = 1 << 15;
/// The most rows of a block that is transposed. Its source is then read in runs of a page.
const TRANSPOSED_ROWS: usize = 1024;

/// # Safety
/// The views have one shape and dtypes that [`move_block`] accepts, and do not overlap. Nothing else uses `to` or
/// writes `from` meanwhile.
pub(super) unsafe fn copy(engine: Engine, op: &'static str, from: View, to: View) -> Result<()> {
    let mut outer = walk_in_memory_order([to.layout, from.layout]);
    let (columns, column_strides) = outer.axes.pop().unwrap_or_default();
    // The columns are the target's innermost axis. If the source has a smaller stride along another axis, that axis
    // gives the rows, and the block is transposed. Subtracting 1 ranks a broadcast axis last.
    let reach = |strides: &[isize]| strides[1].unsigned_abs().wrapping_sub(1);
    let denser = (0..outer.axes.len()).min_by_key(|&axis| reach(&outer.axes[axis].1));
    let denser = denser.filter(|&axis| column_strides[1] != 0 && reach(&outer.axes[axis].1) < reach(&column_strides));
    let denser = denser.filter(|&axis| outer.axes[axis].0 * columns >= 64);
    let (rows, row_strides) = match denser {
        Some(axis) => outer.axes.remove(axis),
        None => take_block_axis(&mut outer, columns),
    };

    let (height, width) = if denser.is_some() {
        let height = even_size(rows, TRANSPOSED_ROWS.max(BLOCK_ELEMENTS / columns), 16).min(rows);
        (height, even_size(columns, BLOCK_ELEMENTS / height, 32))
    } else {
        let width = even_size(columns, BLOCK_ELEMENTS, 64).min(columns);
        (even_size(rows, BLOCK_ELEMENTS / width, 1), width)
    };
    let (bands, strips) = (rows.div_ceil(height), columns.div_ceil(width));
    let is_plain = column_strides[..2] == [1, 1];
    let element_cost = BYTE_COST * from.dtype.size().max(to.dtype.size()) * if is_plain { 1 } else { 2 };
    let unit_cost = height * width.min(columns) * element_cost;
    let load = Workload { op, units: outer.len() * bands * strips, unit_cost, scratch: 0 };
    engine.spread(load, &|units, _| {
        for unit in units.flatten() {
            let (band, strip) = (part(unit / strips % bands, height, rows), part(unit % strips, width, columns));
            let at = outer.locate(unit / strips / bands);
            let corner = |view: View, slot: usize| {
                view.matrix(at[slot], [row_strides[slot], column_strides[slot]]).at(band.start, strip.start)
            };
            // SAFETY: `band` and `strip` are within the two axes and `at` is a position of the others, so both views
            // have the block. No other unit has it.
            unsafe { move_block(engine.isa, corner(from, 1), corner(to, 0), [band.len(), strip.len()]) };
        }
    })
}
