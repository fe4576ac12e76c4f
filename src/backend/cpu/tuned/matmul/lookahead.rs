//! Prefetching a block of weights a little at a time.

use crate::backend::cpu::tuned::matrix::{LINE_BYTES, Matrix};

/// The cache lines of the block that will be read next. The tiles prefetch them a run at a time,
/// so that weights come in from memory while the multipliers are busy.
pub(in crate::backend::cpu::tuned) struct Lookahead {
    start: *const u8,
    /// The lines in a run, and the bytes between them.
    run: (usize, isize),
    /// The runs that are left, and the bytes between them.
    runs: (usize, isize),
    taken: usize,
}

impl Lookahead {
    pub const NONE: Self = Self { start: std::ptr::null(), run: (0, 0), runs: (0, 0), taken: 0 };

    pub fn over(block: Matrix, rows: usize, columns: usize) -> Self {
        let (along, across, step) = match (block.row_step, block.column_step) {
            _ if columns == 0 => return Self::NONE,
            (step, 1) => (columns, rows, step),
            (1, step) => (rows, columns, step),
            _ => return Self::NONE,
        };
        let size = block.format.size();
        let lines = |elements: usize| ((elements * size).div_ceil(LINE_BYTES), LINE_BYTES as isize);
        let (mut run, mut runs) = (lines(along), (across, step * size as isize));
        if step == along as isize {
            (run, runs) = (lines(along * across), (1, 0));
        } else if runs.0 > run.0 {
            (run, runs) = (runs, run);
        }
        Self { start: block.start, run, runs, taken: 0 }
    }

    /// The first of the next `lines`, and the bytes between them.
    #[inline(always)]
    pub fn take(&mut self, lines: usize) -> Option<(*const u8, isize)> {
        if self.runs.0 == 0 {
            return None;
        }
        let first = self.start.wrapping_offset(self.taken as isize * self.run.1);
        self.taken += lines;
        if self.taken >= self.run.0 {
            self.start = self.start.wrapping_offset(self.runs.1);
            (self.runs.0, self.taken) = (self.runs.0 - 1, 0);
        }
        Some((first, self.run.1))
    }
}
