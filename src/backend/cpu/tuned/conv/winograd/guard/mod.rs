//! Keeps an output of Winograd's method only if its rounding error is small beside its own window.
//!
//! The method mixes all the inputs of a tile, so an output's error follows the whole tile. The error may be at most
//! [`MAX_ERROR`] × 2⁻²³ × `W`, where `W = Σ |weight × input|` over the output's window. Computing `W` would take as
//! long as a direct convolution, so the guard compares an estimate of the error with lower bounds on `W`, cheapest
//! first.
//!
//! 1. The error at a point of the tile follows the partial sums of `U × V` over the channels, where `U` is a
//!    transformed weight and `V` a transformed input. The finished sum shows their size unless large terms have
//!    cancelled. For that case the estimate adds `‖U‖₄ ‖V‖₄`, which by Hölder's inequality is at least `‖U × V‖₂`.
//! 2. The magnitudes of the output transform's coefficients carry those errors to the outputs.
//! 3. `W` is at least the output's magnitude. By Cauchy-Schwarz it is also at least `t ‖x‖₁ − ‖max(t − |w|, 0)‖₂ ‖x‖₂`
//!    for any level `t`, where `x` is the window and `w` the filter. Both cost a few instructions.
//! 4. If neither is enough, the terms of each pixel's largest channels are added up, until they are enough.
//! 5. If they never are, the output is computed directly.
//!
//! The bounds on `W` are strict. The estimate is statistical, as a strict one would rule the method out on any data.
//! Its factors come from a search over random filters and images that are pruned, span many magnitudes, repeat across
//! channels or cancel. `conv/hostile_tests.rs` repeats that search.
#![expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

mod filter_norms;
mod tile_norms;
mod window;

use std::ops::Range;

pub(super) use filter_norms::FilterNorms;
pub(super) use tile_norms::TileNorms;

use super::stages::TilePlace;
use super::{SIDE, SPAN, WinogradWorker, transforms};
use crate::backend::cpu::tuned::simd::Vector;

/// The largest error that the guard accepts, in units of 2⁻²³ times the sum of the magnitudes of an output's terms.
pub(in crate::backend::cpu::tuned::conv) const MAX_ERROR: f32 = 128.0;

/// A point's error, in units of 2⁻²³, for each unit of its finished sum and of `‖U‖₄ ‖V‖₄`.
const SUM_FACTOR: f32 = 2.5;
const NORM_FACTOR: f32 = 4.0;
/// Equal terms all round one way, so their errors add up. If `r` of a filter's `n` channels repeat an earlier one's
/// weight, this times `r² / n` is added to [`NORM_FACTOR`].
const REPEAT_FACTOR: f32 = 2.0;

/// Points that differ only in sign have coefficients of one magnitude, so they are estimated together as a class.
const CLASSES: usize = 4;
const CLASS_OF: [usize; SPAN] = [0, 1, 1, 2, 2, 3];

/// A vector for each class of points, by column and then by row.
#[derive(Clone, Copy)]
pub(super) struct ByClass<V>([[V; CLASSES]; CLASSES]);

impl<V: Vector> ByClass<V> {
    #[inline(always)]
    pub fn splat(value: f32) -> Self {
        Self([[V::splat(value); CLASSES]; CLASSES])
    }

    /// Sums for fourth powers. They start above zero, so that a power which underflows never makes a norm too small.
    #[inline(always)]
    pub fn for_powers() -> Self {
        Self::splat(f32::MIN_POSITIVE)
    }

    #[inline(always)]
    pub fn add(&mut self, [y, x]: [usize; 2], value: V) {
        let sum = &mut self.0[CLASS_OF[x]][CLASS_OF[y]];
        *sum = *sum + value;
    }

    #[inline(always)]
    pub fn add_fourth_power(&mut self, [y, x]: [usize; 2], value: V) {
        let (sum, square) = (&mut self.0[CLASS_OF[x]][CLASS_OF[y]], value * value);
        *sum = square.mul_add(square, *sum);
    }
}

/// Whether a lower bound on `W` reaches the `W` that the estimated error needs, in every lane.
/// A NaN, or two infinities, make it false.
#[inline(always)]
fn is_enough<V: Vector>(bound: V, needed: V) -> bool {
    V::all(V::splat(-f32::MIN_POSITIVE).less_than(bound - needed))
}

impl WinogradWorker<'_> {
    /// Replaces those of a tile's outputs that may be too far off, for one vector of a panel's filters. `sums` has the
    /// summed magnitudes of each class's products. If the tile's band gets marked, the outputs are left for the direct
    /// kernel.
    ///
    /// # Safety
    /// The norms are those of the tile at `place`, and `within` is where a vector starts among the panel's `filters`.
    #[inline(always)]
    pub(super) unsafe fn guard<V: Vector>(
        &self,
        (place, tile): (&TilePlace, &mut TileNorms),
        (filters, within): (&Range<usize>, usize),
        ByClass(mut sums): ByClass<V>,
        outputs: &mut [[V; SIDE]; SIDE],
    ) {
        let filter = self.filter_norms.at_filter(filters.start + within);
        for x in 0..CLASSES {
            for y in 0..CLASSES {
                // SAFETY: the norms have whole vectors of filters.
                let weights: V = unsafe { filter.of_class(x * CLASSES + y) };
                sums[x][y] = weights.mul_add(V::splat(tile.of_classes[x * CLASSES + y]), sums[x][y]);
            }
            sums[x] = transforms::output_magnitudes(sums[x], SUM_FACTOR / MAX_ERROR);
        }
        // SAFETY: the norms have whole vectors of filters.
        let levels: [[V; 2]; 2] = unsafe { filter.levels() };
        let (mut needed, mut bounds, mut unproven) = (*outputs, *outputs, 0_u32);
        for y in 0..SIDE {
            needed[y] = transforms::output_magnitudes([sums[0][y], sums[1][y], sums[2][y], sums[3][y]], 1.0);
            for x in 0..SIDE {
                let (l1, l2) = (V::splat(tile.l1_norms[y * SIDE + x]), V::splat(tile.l2_norms[y * SIDE + x]));
                bounds[y][x] = outputs[y][x].abs();
                for [level, negated_shortfall] in levels {
                    bounds[y][x] = bounds[y][x].at_least(level.mul_add(l1, negated_shortfall * l2));
                }
                unproven |= u32::from(!is_enough(bounds[y][x], needed[y][x])) << (y * SIDE + x);
            }
        }

        let panel = self.conv.weights.panel(0, filters.start).at(0, within);
        while unproven != 0 {
            let at = unproven.trailing_zeros() as usize;
            let output @ [y, x] = [at / SIDE % SIDE, at % SIDE];
            unproven &= unproven - 1;
            // SAFETY: the panel has whole vectors of filters.
            unsafe {
                if y >= place.size[0]
                    || x >= place.size[1]
                    || self.largest_terms_are_enough(place, tile, output, panel, [bounds[y][x], needed[y][x]])
                {
                    continue;
                }
                self.recompute.add_failures(place.band, V::LANES.min(filters.len() - within));
                if self.recompute.is_marked(place.band) {
                    return;
                }
                outputs[y][x] = self.window_sum(place, output, panel);
            }
        }
    }
}
