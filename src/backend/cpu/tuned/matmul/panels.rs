//! Where a packed right operand keeps each of its columns. What the cells hold is the microkernel's business.
//!
//! A `[k, n]` matrix is cut into *panels* of adjacent columns, each as wide as a register tile. A panel lies row after
//! row, so a microkernel reads it from start to end. A row of a panel has one *cell* for each column: one element, or
//! several along k, as dot-product instructions and quantised blocks need.

use std::ops::Range;

use crate::backend::cpu::tuned::engine::{Engine, Workload, part};
use crate::backend::cpu::tuned::matrix::{Matrix, Target};
use crate::{DType, Result};

/// Packing a cell takes about as long as this many multiply-adds. It is an estimate.
const PACKING_COST: usize = 16;

/// The shape of a microkernel's panels.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct PanelLayout {
    /// The type of the elements in the cells.
    pub dtype: DType,
    /// The elements along k in one cell, a power of two, and the cell's size.
    pub k_group: usize,
    pub cell_bytes: usize,
    /// The columns of each panel but the last.
    pub width: usize,
    /// The last panel is padded with zeros to a multiple of this many columns, which is a power of two.
    pub column_unit: usize,
}

impl PanelLayout {
    /// The size of the cells that hold `k` elements of one column.
    pub(super) fn column_bytes(&self, k: usize) -> usize {
        k.div_ceil(self.k_group) * self.cell_bytes
    }

    #[inline(always)]
    pub(super) fn padded(&self, columns: usize) -> usize {
        (columns + self.column_unit - 1) & !(self.column_unit - 1)
    }
}

/// The panels of `groups` matrices of `[k, n]`, one matrix after another. It does not own its memory.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Panels {
    start: *mut u8,
    pub(in crate::backend::cpu::tuned) layout: PanelLayout,
    pub groups: usize,
    pub k: usize,
    pub n: usize,
    /// The number of floats after the panels, in which a kernel may keep what it has derived from them.
    pub spare_len: usize,
    column_bytes: usize,
    /// The rows of cells that a [block](Self::block) skips at the start of each panel.
    first_row: usize,
}

// SAFETY: `Panels` is only an address and sizes. Every access through it is unsafe, and its caller rules out data
// races.
unsafe impl Sync for Panels {}

impl Panels {
    /// Panels that have no memory until [`Self::at`] gives them some.
    pub(super) fn new(layout: PanelLayout, [groups, k, n]: [usize; 3]) -> Self {
        let (start, column_bytes) = (std::ptr::null_mut(), layout.column_bytes(k));
        Self { start, layout, groups, k, n, spare_len: 0, column_bytes, first_row: 0 }
    }

    /// The same panels in the [`Self::bytes`] from `start`, which is aligned to a cache line.
    #[inline]
    pub fn at(self, start: *const u8) -> Self {
        Self { start: start.cast_mut(), ..self }
    }

    /// The same panels, followed by this many spare floats.
    pub fn with_spare(self, spare_len: usize) -> Self {
        Self { spare_len, ..self }
    }

    pub fn bytes(&self) -> usize {
        self.offset(self.groups, 0) + self.spare_len * size_of::<f32>()
    }

    /// The first of the spare floats.
    pub(in crate::backend::cpu::tuned) fn spare(&self) -> *mut f32 {
        self.end_of(self.groups, 0).cast_mut().cast()
    }

    #[inline(always)]
    fn offset(&self, group: usize, column: usize) -> usize {
        (group * self.layout.padded(self.n) + column) * self.column_bytes
    }

    /// The address after the panels of a group's first `columns`.
    #[inline(always)]
    pub(super) fn end_of(&self, group: usize, columns: usize) -> *const u8 {
        self.start.wrapping_add(self.offset(group, self.layout.padded(columns)))
    }

    /// The bytes from one panel to the next.
    #[inline(always)]
    pub(super) fn panel_stride(&self) -> usize {
        self.layout.width * self.column_bytes
    }

    /// Some columns of one group, from the element `first_k` on. They start at a panel, and `first_k` at a cell.
    #[inline(always)]
    pub(super) fn block(&self, group: usize, first_k: usize, columns: &Range<usize>) -> Self {
        let start = self.start.wrapping_add(self.offset(group, columns.start));
        let first_row = first_k >> self.layout.k_group.trailing_zeros();
        Self { start, groups: 1, n: columns.len(), first_row, ..*self }
    }

    /// The panel whose first column is `column`. Its row stride counts cells, which are elements if `k_group` is 1.
    #[inline(always)]
    pub(super) fn cells(&self, group: usize, column: usize) -> Matrix {
        let width = self.layout.padded(self.n - column).min(self.layout.width);
        let offset = self.offset(group, column) + self.first_row * width * self.layout.cell_bytes;
        Matrix::row_major(self.start.wrapping_add(offset), self.layout.dtype, width)
    }

    /// The panel whose first column is `column`, of panels that are F32.
    #[inline(always)]
    pub(in crate::backend::cpu::tuned) fn panel(&self, group: usize, column: usize) -> Target {
        self.cells(group, column).target()
    }

    pub(super) fn count(&self) -> usize {
        self.groups * self.n.div_ceil(self.layout.width)
    }

    /// The group and the columns of the panel with this index, which counts over all groups.
    pub(super) fn locate(&self, index: usize) -> (usize, Range<usize>) {
        let per_group = self.n.div_ceil(self.layout.width);
        (index / per_group, part(index % per_group, self.layout.width, self.n))
    }

    /// Shares the packing of a whole operand among threads. `pack` is called once for each `piece_len` elements along
    /// k of each panel, with their group, their range of k, their columns, and `scratch` floats of its thread's own.
    pub(super) fn fill(
        &self,
        engine: Engine,
        op: &'static str,
        [piece_len, scratch]: [usize; 2],
        pack: impl Fn(usize, Range<usize>, Range<usize>, *mut f32) + Sync,
    ) -> Result<()> {
        let pieces = self.k.div_ceil(piece_len);
        let unit_cost = piece_len.min(self.k).div_ceil(self.layout.k_group) * self.layout.width * PACKING_COST;
        engine.spread(Workload { op, units: self.count() * pieces, unit_cost, scratch }, &|units, scratch| {
            for unit in units.flatten() {
                let (group, columns) = self.locate(unit / pieces);
                pack(group, part(unit % pieces, piece_len, self.k), columns, scratch);
            }
        })
    }
}
