//! The norms of each tile's inputs that the guard needs. They are computed as the inputs are transformed.

use super::window::LargestChannels;
use super::{ByClass, CLASSES};
use crate::backend::cpu::tuned::conv::winograd::stages::Pixels;
use crate::backend::cpu::tuned::conv::winograd::{SIDE, SPAN};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector};

/// This type is laid over a thread's scratch memory, so every bit pattern must be valid for it.
#[repr(C, align(64))]
pub(in crate::backend::cpu::tuned::conv::winograd) struct TileNorms {
    /// `‖V‖₄` over each class of points.
    pub(super) of_classes: [f32; CLASSES * CLASSES],
    /// `‖x‖₁` and `‖x‖₂` of each output's window.
    pub(super) l1_norms: [f32; SIDE * SIDE],
    pub(super) l2_norms: [f32; SIDE * SIDE],
    pub(super) largest: LargestChannels,
}

impl TileNorms {
    /// Fills in the norms of a tile. `powers` has the summed fourth powers of its transformed inputs.
    ///
    /// # Safety
    /// The pixels have these channels.
    #[inline(always)]
    pub unsafe fn measure<V: Vector>(&mut self, pixels: &Pixels, channels: usize, powers: &ByClass<V>) {
        // The sums over three adjacent pixels of each row.
        let [mut totals, mut squares] = [[[V::splat(0.0); SIDE]; SPAN]; 2];
        for y in 0..SPAN {
            let (mut total, mut square) = ([V::splat(0.0); SPAN], [V::splat(f32::MIN_POSITIVE); SPAN]);
            each_vector::<V>(
                channels,
                #[inline(always)]
                |channel, count| {
                    for x in 0..SPAN {
                        // SAFETY: the pixels have these channels.
                        let value = unsafe { pixels.load::<V>(y, x, channel, count) };
                        (total[x], square[x]) = (total[x] + value.abs(), value.mul_add(value, square[x]));
                    }
                },
            );
            for x in 0..SIDE {
                totals[y][x] = total[x] + total[x + 1] + total[x + 2];
                squares[y][x] = square[x] + square[x + 1] + square[x + 2];
            }
        }
        for y in 0..SIDE {
            for x in 0..SIDE {
                totals[y][x] = totals[y][x] + totals[y + 1][x] + totals[y + 2][x];
                squares[y][x] = squares[y][x] + squares[y + 1][x] + squares[y + 2][x];
            }
        }
        sum_lanes::<V, 0>(totals.as_flattened(), &mut self.l1_norms);
        sum_lanes::<V, 1>(squares.as_flattened(), &mut self.l2_norms);
        sum_lanes::<V, 2>(powers.0.as_flattened(), &mut self.of_classes);
        // A tile of zeros has no error, though its sums of powers start above zero.
        if self.l1_norms.iter().all(|&total| total == 0.0) {
            self.of_classes.fill(0.0);
        }
        self.largest.forget();
    }
}

/// Sums the lanes of each of the first 16 vectors, and takes the square root of that `ROOTS` times.
#[inline(always)]
fn sum_lanes<V: Vector, const ROOTS: usize>(vectors: &[V], sums: &mut [f32; 16]) {
    for first in (0..sums.len()).step_by(V::LANES) {
        let mut square = [V::splat(0.0); MAX_LANES];
        square[..V::LANES].copy_from_slice(&vectors[first..first + V::LANES]);
        V::transpose(&mut square);
        let mut sum = square[0];
        for row in 1..V::LANES {
            sum = sum + square[row];
        }
        for _ in 0..ROOTS {
            sum = sum.sqrt();
        }
        // SAFETY: 16 is a multiple of the lanes.
        unsafe { sum.store(sums.as_mut_ptr().add(first)) };
    }
}
