//! The less common functions, written for one element and without branches, so that the compiler vectorises a loop over
//! them. Most compute in `f64`. `scripts/coefficients` computes the polynomial and the pieces of π.

use std::f64::consts::{FRAC_1_PI, LN_2, LOG2_E};

use super::LN_2_PIECES;
use super::slices::{SliceFunction, slice_function};
use crate::backend::cpu::elementary::{ROUNDER, exp2, log2, sine_near_zero};
use crate::backend::cpu::isa::Isa;

/// The natural logarithm.
///
/// 1. Write `x` as 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
/// 2. ln(1 + f) is 2 atanh(s) for s = f / (2 + f), which an odd polynomial gives.
/// 3. Add n ln 2.
#[inline(always)]
pub(in crate::backend::cpu::tuned) fn log(x: f32) -> f32 {
    const LEAST: i32 = std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32;
    let (normal, shift) = if x < f32::MIN_POSITIVE { (x * 16_777_216.0, 24) } else { (x, 0) };
    let offset = (normal.to_bits() as i32).wrapping_sub(LEAST);
    let (n, f) = (((offset >> 23) - shift) as f32, f32::from_bits(((offset & 0x007f_ffff) + LEAST) as u32) - 1.0);
    let (ratio, half_square) = (f / (2.0 + f), 0.5 * f * f);
    let square = ratio * ratio;
    let series = square * (((0.24286237 * square + 0.28498486) * square + 0.40000975) * square + 0.666_666_6);
    // The small terms are summed first, so that their rounding errors stay small.
    let small = ratio * (half_square + series) + n * LN_2_PIECES[1] - half_square;
    let regular = small + f + n * LN_2_PIECES[0];
    let outside = if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN };
    let inside = if x == f32::INFINITY { x } else { regular };
    if x > 0.0 { inside } else { outside }
}

/// Below this, two terms of a Taylor series are enough, and adding or subtracting 1 would lose too many digits.
const TINY: f64 = 1e-5;

#[inline(always)]
pub(in crate::backend::cpu::tuned) fn log1p(x: f64) -> f64 {
    let large = LN_2 * log2(1.0 + x);
    if x.abs() < TINY { x * (1.0 - 0.5 * x) } else { large }
}

#[inline(always)]
pub(in crate::backend::cpu::tuned) fn expm1(x: f64) -> f64 {
    let large = exp2(LOG2_E * x) - 1.0;
    if x.abs() < TINY { x * (1.0 + 0.5 * x) } else { large }
}

#[inline(always)]
pub(in crate::backend::cpu::tuned) fn softplus(x: f64) -> f64 {
    x.max(0.0) + log1p(exp2(-LOG2_E * x.abs()))
}

/// Up to this angle, the number of half turns times the first piece of π is exact.
const SMALL_ANGLE: f32 = 1e6;

/// Subtracts the nearest multiple of π (for the cosine, of π offset by a half), and takes the sine of the rest. An odd
/// multiple flips the sign.
#[inline(always)]
fn sine<const IS_COSINE: bool>(x: f64) -> f64 {
    const PI_PIECES: [f64; 2] = [3.141_592_653_468_251_2, 1.215_420_101_301_238_4e-10];
    let shift = if IS_COSINE { 0.5 } else { 0.0 };
    let rounded = x * FRAC_1_PI + shift + ROUNDER;
    let half_turns = rounded - ROUNDER - shift;
    let sine = sine_near_zero(x - half_turns * PI_PIECES[0] - half_turns * PI_PIECES[1]);
    f64::from_bits(sine.to_bits() ^ rounded.to_bits() << 63)
}

/// The sine or the cosine of a slice. The rare angles above [`SMALL_ANGLE`] are recomputed one at a time.
pub(in crate::backend::cpu::tuned) fn sine_or_cosine<const IS_COSINE: bool>(isa: Isa) -> SliceFunction {
    slice_function!(each_chunk, |angles| {
        let (mut results, mut has_large) = (angles, false);
        for lane in &mut results {
            has_large |= lane.abs() > SMALL_ANGLE;
            *lane = sine::<IS_COSINE>((*lane).into()) as f32;
        }
        if has_large {
            // These come from the `libm` crate, because MinGW's own are wrong for large angles.
            redo_large(&angles, &mut results, if IS_COSINE { libm::cos } else { libm::sin });
        }
        results
    })(isa)
}

#[cold]
fn redo_large(angles: &[f32], results: &mut [f32], function: fn(f64) -> f64) {
    for (result, &angle) in results.iter_mut().zip(angles).filter(|(_, angle)| angle.abs() > SMALL_ANGLE) {
        *result = function(angle.into()) as f32;
    }
}
