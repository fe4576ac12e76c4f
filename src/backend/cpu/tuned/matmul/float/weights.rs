//! Packing a whole F32, F16 or BF16 weight into panels, for many products or convolutions, and unpacking it again.
//!
//! A weight is given as a view `[groups, channels, taps.., n]`, where a matrix has one group and no taps. The rows of
//! its panels are all the channels of one tap, then those of the next, which is the order of a channels-last window.

use super::panel_layout;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::Engine;
use crate::backend::cpu::tuned::matmul::Panels;
use crate::backend::cpu::tuned::matrix::{Matrix, copy_block};
use crate::backend::cpu::tuned::simd::{Vector, with_vector};
use crate::layout::{Layout, Walk};
use crate::{DType, Result};

/// The rows that are packed at once: 96 rows × 64 columns × 4 bytes are 24 KiB, which fit L1.
const PIECE_ROWS: usize = 96;

impl Panels {
    /// The panels of a weight's view, which have no memory yet. `dtype` is F32, or the half type of a matrix.
    pub fn of(view: &Layout, engine: Engine, dtype: DType) -> Self {
        let (groups, n) = (view.shape[0], view.shape[view.rank() - 1]);
        Self::new(panel_layout(engine, dtype), [groups, view.len() / groups / n, n])
    }

    /// One column of the first group, as a matrix of one row.
    pub(in crate::backend::cpu::tuned) fn column(&self, column: usize) -> Matrix {
        let within = column % self.layout.width;
        self.cells(0, column - within).at(0, within).transposed()
    }

    /// Whether no weight is NaN or infinite.
    ///
    /// # Safety
    /// The panels are F32, and have been packed.
    pub(in crate::backend::cpu::tuned) unsafe fn are_finite(&self, isa: Isa) -> bool {
        with_vector!(isa, V => {
            // Zero times a finite number is a zero, and times anything else is NaN.
            let mut bits = V::splat(0.0);
            for (group, columns) in (0..self.count()).map(|index| self.locate(index)) {
                let panel = self.panel(group, columns.start);
                for at in (0..self.k * panel.row_stride).step_by(V::LANES) {
                    // SAFETY: the panel has `k` rows, each padded to whole vectors.
                    bits = bits.or(unsafe { V::load(panel.start.add(at)) } * V::splat(0.0));
                }
            }
            bits.sum() == 0.0
        })
    }

    /// Fills the panels from `view` of the buffer at `start`, and zeroes the spare floats. F32 panels take a buffer of
    /// any of the three dtypes, and half panels one of their own.
    ///
    /// # Safety
    /// The panels were made for that view, which lies within the buffer. They have their memory, and no other user.
    pub(in crate::backend::cpu::tuned) unsafe fn pack(
        &self,
        engine: Engine,
        op: &'static str,
        (start, dtype): (*const u8, DType),
        view: &Layout,
    ) -> Result<()> {
        // SAFETY: the panels' memory includes the spare floats, which are aligned since a row is 32 bytes or more.
        unsafe { self.spare().write_bytes(0, self.spare_len) };
        let rows = WeightRows::new(view);
        let (run_len, [row_stride, ..]) = rows.walk.axes[rows.walk.axes.len() - 1];
        let source = Matrix { start, dtype, row_stride, column_stride: view.strides[view.rank() - 1] };
        self.fill(engine, op, [PIECE_ROWS, PIECE_ROWS * self.layout.width], |group, piece, columns, scratch| {
            let panel = self.cells(group, columns.start);
            let row_bytes = panel.row_stride as usize * self.layout.cell_bytes;
            // The source is read in its own order. With several taps that is not the panel's, so the rows are staged.
            let staged =
                if rows.taps == 1 { panel.at(piece.start, 0) } else { Matrix { start: scratch.cast(), ..panel } };
            let first = source.offset(group as isize * view.strides[0]).at(0, columns.start);
            // SAFETY: the piece lies within the view, the panel and the scratch both have room for its padded rows,
            // and no other piece has the same rows of this panel.
            unsafe {
                if columns.len() < panel.row_stride as usize {
                    staged.start.cast_mut().write_bytes(0, piece.len() * row_bytes);
                }
                let mut row = piece.start;
                while row < piece.end {
                    let size = [(run_len - row % run_len).min(piece.end - row), columns.len()];
                    let (from, to) = (first.offset(rows.walk.locate(row)[0] as isize), staged.at(row - piece.start, 0));
                    match to.dtype {
                        DType::F32 => copy_block(engine.isa, from, size, to.target()),
                        _ => from.copy_to(engine.isa, to, size),
                    }
                    row += size[0];
                }
                for row in piece.clone().filter(|_| rows.taps > 1) {
                    let to = panel.at(rows.in_panel(row), 0).start.cast_mut();
                    to.copy_from_nonoverlapping(staged.at(row - piece.start, 0).start, row_bytes);
                }
            }
        })
    }

    /// Writes each element back to where `view` has it in the buffer at `plain`, in the panels' own dtype.
    ///
    /// # Safety
    /// The panels were packed from that view, which lies within the buffer. The buffer has no other user.
    pub unsafe fn unpack(&self, view: &Layout, plain: *mut u8) {
        let (isa, rows, column_stride) = (Isa::best(), WeightRows::new(view), view.strides[view.rank() - 1]);
        let plain = Matrix { start: plain, dtype: self.layout.dtype, row_stride: 0, column_stride };
        for (group, columns) in (0..self.count()).map(|index| self.locate(index)) {
            let first = plain.offset(group as isize * view.strides[0]).at(0, columns.start);
            for row in 0..self.k {
                let from = self.cells(group, columns.start).at(rows.in_panel(row), 0);
                // SAFETY: both the panel and the view have these columns of this row.
                unsafe { from.copy_to(isa, first.offset(rows.walk.locate(row)[0] as isize), [1, columns.len()]) }
            }
        }
    }
}

/// The rows of a weight's view in their own order, which is all the taps of one channel, then those of the next.
struct WeightRows {
    walk: Walk,
    channels: usize,
    taps: usize,
}

impl WeightRows {
    fn new(view: &Layout) -> Self {
        let (walk, channels) = (Walk::new(&[&view.select(1..view.rank() - 1)]), view.shape[1]);
        Self { taps: walk.len() / channels, channels, walk }
    }

    /// The row of a panel that holds this row of the view.
    fn in_panel(&self, row: usize) -> usize {
        row % self.taps * self.channels + row / self.taps
    }
}
