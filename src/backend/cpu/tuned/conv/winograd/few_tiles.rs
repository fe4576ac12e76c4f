//! The products of a few tiles, for which storing the transformed weights would take longer than using them.
//!
//! A row of points is transformed in registers, and used at once for a group of tiles.
#![expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use std::ops::Range;

use super::{SPAN, TAPS, WinogradWorker, transforms};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::parts;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

impl WinogradWorker<'_> {
    /// Adds these channels' terms to the products of a unit's tiles.
    ///
    /// # Safety
    /// The conditions of [`Self::multiply`] hold, and the inputs are [`super::Inputs::grouped`] by
    /// [`Vector::TILE_VECTORS`] tiles.
    pub(super) unsafe fn multiply_few(&self, isa: Isa, tiles: usize, channels: Range<usize>, filters: &Range<usize>) {
        // SAFETY: the caller vouches for the unit, and each arm's group is the one that the inputs have.
        with_vector!(isa, V => unsafe {
            match const { V::TILE_VECTORS } {
                4 => self.multiply_groups::<V, 4>(tiles, channels, filters),
                _ => self.multiply_groups::<V, 2>(tiles, channels, filters),
            }
        })
    }

    /// # Safety
    /// The conditions of [`Self::multiply_few`] hold, and the inputs are in groups of `GROUP` tiles.
    #[inline(always)]
    unsafe fn multiply_groups<V: Vector, const GROUP: usize>(
        &self,
        tiles: usize,
        channels: Range<usize>,
        filters: &Range<usize>,
    ) {
        let panel = self.conv.weights.panel(0, filters.start);
        let tap_stride = self.conv.geometry.channels * panel.row_stride;
        // The next block of weights is prefetched at an even pace over all the passes through this one.
        let passes = tiles.div_ceil(GROUP) * SPAN * panel.row_stride / V::LANES;
        let (upcoming, len) = self.weights_after(&channels, filters).unwrap_or((panel, 0));
        let (mut ahead, end) = (upcoming.start, upcoming.start.wrapping_add(len));
        let prefetches_per_line = len.div_ceil(MAX_LANES * passes * channels.len().div_ceil(MAX_LANES));
        let ahead_stride = self.conv.geometry.channels * upcoming.row_stride;

        for filter in (0..panel.row_stride).step_by(V::LANES) {
            for (first, row) in (0..tiles).step_by(GROUP).flat_map(|first| (0..SPAN).map(move |row| (first, row))) {
                let mut sums = [[V::splat(0.0); GROUP]; SPAN];
                for line in parts(MAX_LANES, channels.len()) {
                    for _ in 0..if ahead < end { prefetches_per_line } else { 0 } {
                        (0..TAPS).for_each(|tap| V::prefetch(ahead.wrapping_add(tap * ahead_stride).cast()));
                        ahead = ahead.wrapping_add(MAX_LANES);
                    }
                    let mut inputs = self.inputs.at(row * SPAN, first, channels.start + line.start);
                    let mut weights = panel.at(channels.start + line.start, filter).start;
                    for _ in line {
                        // SAFETY: the panel has whole vectors for these channels, and the scratch whole groups of
                        // tiles.
                        unsafe {
                            for (x, weight) in transforms::taps::<V>(weights, tap_stride, row).into_iter().enumerate() {
                                for tile in 0..GROUP {
                                    let input = V::splat(inputs.wrapping_add((x * GROUP + tile) * MAX_LANES).read());
                                    sums[x][tile] = input.mul_add(weight, sums[x][tile]);
                                }
                            }
                        }
                        (inputs, weights) = (inputs.wrapping_add(1), weights.wrapping_add(panel.row_stride));
                    }
                }
                for x in 0..SPAN {
                    for tile in 0..GROUP {
                        let at = self.products.at(row * SPAN + x, first + tile, filter).start;
                        // SAFETY: the scratch has whole groups of tiles.
                        unsafe {
                            if channels.start > 0 { sums[x][tile] + V::load(at) } else { sums[x][tile] }.store(at)
                        }
                    }
                }
            }
        }
    }
}
