//! Chooses what each tile prefetches, so that weights come in from memory while the multipliers are busy.
//!
//! A tile prefetches evenly spaced addresses, one for every two steps along k.

use super::PREPACKED_ROWS;
use super::tile::Tiles;
use crate::backend::cpu::tuned::matmul::driver::Block;
use crate::backend::cpu::tuned::matmul::{Panels, Product};
use crate::backend::cpu::tuned::matrix::{LINE_BYTES, Matrix};

/// The cache lines of the block of the right operand that will be packed next, as runs of evenly spaced lines.
pub(super) struct BlockPrefetch {
    /// The first line of the current run.
    start: *const u8,
    /// The number of lines in a run, and the bytes between them.
    run: (usize, isize),
    /// The number of runs that are left, and the bytes between them.
    runs: (usize, isize),
    /// The lines of the current run that earlier tiles were given.
    taken: usize,
}

impl BlockPrefetch {
    pub const NONE: Self = Self { start: std::ptr::null(), run: (0, 0), runs: (0, 0), taken: 0 };

    /// Covers a block whose rows or columns are contiguous, and prefetches nothing of any other.
    pub fn over(block: Matrix, [rows, columns]: [usize; 2]) -> Self {
        let (along, across, stride) = match (block.row_stride, block.column_stride) {
            _ if columns == 0 => return Self::NONE,
            (stride, 1) => (columns, rows, stride),
            (1, stride) => (rows, columns, stride),
            _ => return Self::NONE,
        };
        let size = block.dtype.size();
        let lines = |elements: usize| ((elements * size).div_ceil(LINE_BYTES), LINE_BYTES as isize);
        let (mut run, mut runs) = (lines(along), (across, stride * size as isize));
        // A tile stays within one run, so the runs are made as long as they can be.
        if stride == along as isize {
            (run, runs) = (lines(along * across), (1, 0));
        } else if runs.0 > run.0 {
            (run, runs) = (runs, run);
        }
        Self { start: block.start, run, runs, taken: 0 }
    }

    /// Gives the tiles the next lines to prefetch.
    #[inline(always)]
    pub fn assign(&mut self, tiles: &mut Tiles) {
        if self.runs.0 == 0 {
            return;
        }
        tiles.prefetch = (self.start.wrapping_offset(self.taken as isize * self.run.1), self.run.1);
        self.taken += tiles.prefetches();
        if self.taken >= self.run.0 {
            self.start = self.start.wrapping_offset(self.runs.1);
            (self.runs.0, self.taken) = (self.runs.0 - 1, 0);
        }
    }
}

/// Keeps one block ahead of the reads of prepacked panels, which are one stretch of memory. Tiles that have no panels
/// left to prefetch take the next strip of the left operand.
pub(super) struct PanelPrefetch {
    panels: Panels,
    /// Whether the left operand is F32 with no gaps, so that its next strip follows the current one.
    prefetches_left: bool,
    /// The bytes to keep ahead by.
    distance: usize,
    /// How far the panels have been prefetched, and how far the current strip may go.
    reached: *const u8,
    limit: *const u8,
    /// The first byte of the next strip that has not been prefetched, and that strip's end.
    next_left: *const u8,
    next_left_end: *const u8,
}

impl PanelPrefetch {
    pub fn new(panels: Panels, prefetches_left: bool) -> Self {
        let (distance, null) = (PREPACKED_ROWS * panels.layout.width * size_of::<f32>(), std::ptr::null());
        Self { panels, prefetches_left, distance, reached: null, limit: null, next_left: null, next_left_end: null }
    }

    /// `left` is the strip's first row.
    #[inline]
    pub fn start_strip(&mut self, product: &Product, strip: &Block, left: Matrix) {
        // The next block is prefetched only while this one is read for the last time.
        let beyond = if strip.rows.end == product.m { self.distance } else { 0 };
        let block_end = self.panels.end_of(strip.batch.min(self.panels.groups - 1), strip.columns.end);
        self.limit = block_end.wrapping_add(beyond).min(self.panels.end_of(self.panels.groups, 0));
        let next_rows = if self.prefetches_left { strip.rows.len().min(product.m - strip.rows.end) } else { 0 };
        self.next_left = left.offset((strip.rows.len() * product.k) as isize).start;
        self.next_left_end = self.next_left.wrapping_add(next_rows * product.k * size_of::<f32>());
    }

    /// Gives the tiles the next lines to prefetch. `unread` is the first row of their panel after those that they read.
    #[inline(always)]
    pub fn assign(&mut self, tiles: &mut Tiles, unread: Matrix) {
        let unread = unread.start;
        if !(unread..=unread.wrapping_add(2 * self.distance)).contains(&self.reached) {
            self.reached = unread;
        }
        let wanted = self.limit.min(unread.wrapping_add(self.distance)).addr().saturating_sub(self.reached.addr());
        if wanted > 0 {
            self.reached = self.reached.wrapping_add(tiles.prefetch_some(self.reached, wanted));
        } else if let wanted @ 1.. = self.next_left_end.addr().saturating_sub(self.next_left.addr()) {
            self.next_left = self.next_left.wrapping_add(tiles.prefetch_some(self.next_left, wanted));
        }
    }
}
