//! Weights in the order that the tile reads them, packed once for many products.

use std::ops::Range;

use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload, part, parts};
use crate::backend::cpu::tuned::matrix::{Format, Matrix, Target, copy_block};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};
use crate::layout::{Layout, Walk};

/// The rows that are packed at once: with a panel's width, they fit L1.
const PACKED_ROWS: usize = 96;
/// Packing an element takes about as long as this many multiply-adds.
const PACKING_COST: usize = 16;

/// For each group, `[depth, columns]` in F32, cut into panels of adjacent columns that each lie row after row.
/// Rows are padded with zeros to a cache line.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Panels {
    pub start: *mut f32,
    pub groups: usize,
    pub depth: usize,
    pub columns: usize,
    /// The columns of each panel but the last.
    pub width: usize,
    /// The floats after the panels, in which a kernel may keep what it has worked out from them. Packing zeroes them.
    pub spare_len: usize,
}

// SAFETY: it is only an address; whoever reads through it vouches that nothing writes there meanwhile.
unsafe impl Sync for Panels {}

impl Panels {
    /// The panels of a view `[groups, channels, taps.., columns]`, with no memory yet. Their rows are the channels
    /// of one tap after those of another.
    pub fn of(view: &Layout, width: usize) -> Self {
        let (groups, columns) = (view.shape[0], view.shape[view.rank() - 1]);
        Self { start: std::ptr::null_mut(), groups, depth: view.len() / groups / columns, columns, width, spare_len: 0 }
    }

    pub fn at(self, start: *const u8) -> Self {
        Self { start: start.cast_mut().cast(), ..self }
    }

    pub fn bytes(&self) -> usize {
        (self.groups * self.group_len() + self.spare_len) * size_of::<f32>()
    }

    /// The first of the [`Self::spare_len`] floats.
    pub(in crate::backend::cpu::tuned) fn spare(&self) -> *mut f32 {
        self.start.wrapping_add(self.groups * self.group_len())
    }

    /// Whether no weight is NaN or infinite.
    ///
    /// # Safety
    /// The panels have been filled.
    pub(in crate::backend::cpu::tuned) unsafe fn are_finite(&self, isa: Isa) -> bool {
        with_vector!(isa, V => {
            let mut bits = V::splat(0.0);
            for index in 0..self.groups * self.columns.div_ceil(self.width) {
                let (group, columns) = self.place(index);
                let panel = self.panel(group, columns.start);
                for at in (0..self.depth * panel.row_step).step_by(V::LANES) {
                    // SAFETY: the rows are padded to whole vectors.
                    bits = bits.or(unsafe { V::load(panel.start.add(at)) } * V::splat(0.0));
                }
            }
            bits.sum() == 0.0
        })
    }

    fn group_len(&self) -> usize {
        self.depth * self.columns.next_multiple_of(MAX_LANES)
    }

    /// The panel whose first column is `column`.
    #[inline]
    pub(in crate::backend::cpu::tuned) fn panel(&self, group: usize, column: usize) -> Target {
        let start = self.start.wrapping_add(group * self.group_len() + column * self.depth);
        Target::new(start, (self.columns - column).next_multiple_of(MAX_LANES).min(self.width))
    }

    /// Where the panels before `column` end.
    pub(super) fn end_of(&self, group: usize, column: usize) -> *const u8 {
        self.start.wrapping_add(group * self.group_len() + column.next_multiple_of(MAX_LANES) * self.depth).cast()
    }

    /// The group and the columns of a panel, counted over all groups.
    fn place(&self, panel: usize) -> (usize, Range<usize>) {
        let panels = self.columns.div_ceil(self.width);
        (panel / panels, part(panel % panels, self.width, self.columns))
    }

    /// Fills the panels from `view` of the buffer that starts at `start`.
    ///
    /// # Safety
    /// They were made for that view, which lies in the buffer. They have their memory, and nothing else uses it.
    pub(in crate::backend::cpu::tuned) unsafe fn pack(
        &self,
        engine: Engine,
        op: &'static str,
        (start, format): (*const u8, Format),
        view: &Layout,
    ) -> Result<()> {
        // SAFETY: the memory has the spare floats.
        unsafe { self.spare().write_bytes(0, self.spare_len) };
        let rows = Rows::new(view);
        let (run_len, [row_step, ..]) = rows.walk.axes[rows.walk.axes.len() - 1];
        let source = Matrix { row_step, column_step: view.strides[view.rank() - 1], start, format };
        let chunks = self.depth.div_ceil(PACKED_ROWS);
        let load = Workload {
            op,
            units: self.groups * self.columns.div_ceil(self.width) * chunks,
            unit_cost: PACKED_ROWS.min(self.depth) * self.width * PACKING_COST,
            scratch: PACKED_ROWS * self.width,
        };
        engine.spread(load, &|units, scratch| {
            for unit in units.flatten() {
                let ((group, columns), chunk) =
                    (self.place(unit / chunks), part(unit % chunks, PACKED_ROWS, self.depth));
                let panel = self.panel(group, columns.start);
                // The source is read in its own order, which needs a stop on the way if the panel's differs.
                let block =
                    if rows.taps == 1 { panel.at(chunk.start, 0) } else { Target::new(scratch, panel.row_step) };
                let first = source.offset(group as isize * view.strides[0]).at(0, columns.start);
                // SAFETY: the chunk lies in the view, and its rows, with their padding, in the panel and the scratch.
                unsafe {
                    if columns.len() < panel.row_step {
                        block.start.write_bytes(0, chunk.len() * panel.row_step);
                    }
                    let mut row = chunk.start;
                    while row < chunk.end {
                        let len = (run_len - row % run_len).min(chunk.end - row);
                        let from = first.offset(rows.walk.locate(row)[0] as isize);
                        copy_block(engine.isa, from, [len, columns.len()], block.at(row - chunk.start, 0));
                        row += len;
                    }
                    for row in chunk.clone().filter(|_| rows.taps > 1) {
                        let to = panel.at(rows.packed(row), 0).start;
                        to.copy_from_nonoverlapping(block.at(row - chunk.start, 0).start, panel.row_step);
                    }
                }
            }
        })
    }

    /// Writes each element back to where `view` has it in `plain`.
    ///
    /// # Safety
    /// They were filled from that view, which lies in `plain`. Nothing else uses that.
    pub unsafe fn unpack(&self, view: &Layout, plain: *mut f32) {
        let (rows, column_step) = (Rows::new(view), view.strides[view.rank() - 1]);
        for (group, columns) in
            (0..self.groups).flat_map(|group| parts(self.width, self.columns).map(move |c| (group, c)))
        {
            for row in 0..self.depth {
                let from = self.panel(group, columns.start).at(rows.packed(row), 0).start;
                let first = rows.walk.locate(row)[0] as isize + group as isize * view.strides[0];
                for (index, column) in columns.clone().enumerate() {
                    // SAFETY: both have this element.
                    unsafe { *plain.offset(first + column as isize * column_step) = *from.add(index) }
                }
            }
        }
    }
}

/// The rows of a view, which are the taps of one channel after those of another.
struct Rows {
    walk: Walk,
    channels: usize,
    taps: usize,
}

impl Rows {
    fn new(view: &Layout) -> Self {
        let (walk, channels) = (Walk::new(&[&view.select(1..view.rank() - 1)]), view.shape[1]);
        Self { taps: walk.len() / channels, channels, walk }
    }

    /// The panel's row for one of the view's.
    fn packed(&self, row: usize) -> usize {
        row % self.taps * self.channels + row / self.taps
    }
}
