//! Steps 4 and 5 of the guard, which sum over the window of one output for a vector of filters: first a lower bound on
//! `W` from its largest inputs, and then the output itself.

use super::{TileNorms, is_enough};
use crate::backend::cpu::tuned::conv::winograd::stages::TilePlace;
use crate::backend::cpu::tuned::conv::winograd::{POINTS, SPAN, TAPS, WinogradWorker};
use crate::backend::cpu::tuned::lanes::Lanes;
use crate::backend::cpu::tuned::matrix::Target;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector};

/// The middle tap comes first and the corners last, since trained filters tend to fall off from the middle.
const TAP_ORDER: [usize; TAPS] = [4, 1, 3, 5, 7, 0, 2, 6, 8];
/// The sums that are under way together, to hide the adder's latency.
const SUMS: usize = 4;

/// For each pixel of a tile, the largest of the channels with each remainder modulo [`MAX_LANES`]. They are found on
/// demand.
#[repr(C)]
pub(super) struct LargestChannels {
    magnitudes: [[[f32; SUMS]; MAX_LANES / SUMS]; POINTS],
    channels: [[[i32; SUMS]; MAX_LANES / SUMS]; POINTS],
    /// A bit for each pixel that has been looked at, and one for each of those that is not in the padding.
    visited: u64,
    found: u64,
}

impl LargestChannels {
    #[inline(always)]
    pub(super) fn forget(&mut self) {
        (self.visited, self.found) = (0, 0);
    }

    /// Finds the largest channels of the tile's pixel with this index.
    ///
    /// # Safety
    /// `pixel` has these channels, which are [`MAX_LANES`] or more.
    #[inline(always)]
    unsafe fn find<V: Vector>(&mut self, index: usize, pixel: *const f32, channels: usize) {
        let mut starts = [0.0; MAX_LANES];
        // SAFETY: the pixel has the channels that are read, and the arrays are whole vectors. Each start is
        // a whole number below the channel count, so it converts to `i32`.
        unsafe {
            for lane in (0..MAX_LANES).step_by(V::LANES) {
                let [mut largest, mut chosen, mut start] = [V::splat(0.0); 3];
                for channel in (lane..channels).step_by(MAX_LANES) {
                    // A lane past the last channel reads 0, which is never chosen.
                    let magnitude = V::read(pixel.add(channel), V::LANES.min(channels - channel)).abs();
                    chosen = V::select(largest.less_than(magnitude), start, chosen);
                    (largest, start) = (largest.at_least(magnitude), start + V::splat(MAX_LANES as f32));
                }
                largest.store(self.magnitudes[index].as_flattened_mut().as_mut_ptr().add(lane));
                chosen.store(starts.as_mut_ptr().add(lane));
            }
            for (lane, channel) in self.channels[index].as_flattened_mut().iter_mut().enumerate() {
                *channel = starts[lane].to_int_unchecked::<i32>().wrapping_add(lane as i32);
            }
        }
        self.found |= 1 << index;
    }
}

impl WinogradWorker<'_> {
    /// Whether, for every filter, the `known` bound on `W` or the terms of the window's largest inputs reach `needed`.
    ///
    /// # Safety
    /// The norms are those of the tile at `place`, and the panel has a vector for each tap of each channel.
    #[inline(always)]
    pub(super) unsafe fn largest_terms_are_enough<V: Vector>(
        &self,
        place: &TilePlace,
        TileNorms { largest, .. }: &mut TileNorms,
        [y, x]: [usize; 2],
        panel: Target,
        [known, needed]: [V; 2],
    ) -> bool {
        let (channels, mut sums) = (self.conv.geometry.channels, [V::splat(0.0); SUMS]);
        for tap in TAP_ORDER {
            let (row, column) = (y + tap / 3, x + tap % 3);
            let index = row * SPAN + column;
            if largest.visited >> index & 1 == 0 {
                largest.visited |= 1 << index;
                if let Some(pixel) = self.pixel(place, row, column) {
                    // SAFETY: the pixel has these channels.
                    unsafe { largest.find::<V>(index, pixel, channels) };
                }
            }
            if largest.found >> index & 1 == 0 {
                continue;
            }
            let weights = panel.at(tap.wrapping_mul(channels), 0);
            for (magnitudes, chosen) in largest.magnitudes[index].iter().zip(&largest.channels[index]) {
                sums = add_products(
                    sums,
                    #[inline(always)]
                    // SAFETY: the panel has the chosen channels.
                    |at| (unsafe { V::load(weights.at(chosen[at] as usize, 0).start) }.abs(), magnitudes[at]),
                );
            }
            if is_enough(((sums[0] + sums[1]) + (sums[2] + sums[3])).at_least(known), needed) {
                return true;
            }
        }
        false
    }

    /// The output, computed directly. It skips the padding, which is right since a weight that is not finite marks
    /// every band.
    ///
    /// # Safety
    /// The panel has a vector for each tap of each channel.
    #[inline(always)]
    pub(super) unsafe fn window_sum<V: Vector>(&self, place: &TilePlace, [y, x]: [usize; 2], panel: Target) -> V {
        let (channels, mut total) = (self.conv.geometry.channels, V::splat(0.0));
        for tap in 0..TAPS {
            let Some(pixel) = self.pixel(place, y + tap / 3, x + tap % 3) else { continue };
            let (weights, mut sums) = (panel.at(tap * channels, 0), [V::splat(0.0); SUMS]);
            let whole = channels - channels % SUMS;
            // SAFETY: the pixel and the panel have these channels.
            unsafe {
                for first in (0..whole).step_by(SUMS) {
                    let (weights, inputs) = (weights.at(first, 0), &*pixel.wrapping_add(first).cast::<[f32; SUMS]>());
                    sums = add_products(
                        sums,
                        #[inline(always)]
                        |at| (V::load(weights.at(at, 0).start), inputs[at]),
                    );
                }
                for channel in whole..channels {
                    sums[0] = V::load(weights.at(channel, 0).start).mul_add(V::splat(*pixel.add(channel)), sums[0]);
                }
            }
            total = total + ((sums[0] + sums[1]) + (sums[2] + sums[3]));
        }
        total
    }
}

/// Adds to each sum the product of the two factors for its index. It is written out, so that the sums stay in
/// registers.
#[inline(always)]
fn add_products<V: Vector>(sums: [V; SUMS], factors: impl Fn(usize) -> (V, f32)) -> [V; SUMS] {
    let [a, b, c, d] = [factors(0), factors(1), factors(2), factors(3)];
    [
        a.0.mul_add(V::splat(a.1), sums[0]),
        b.0.mul_add(V::splat(b.1), sums[1]),
        c.0.mul_add(V::splat(c.1), sums[2]),
        d.0.mul_add(V::splat(d.1), sums[3]),
    ]
}
