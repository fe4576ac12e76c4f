//! The less common functions, as plain loops that the compiler vectorises. Most compute in `f64`.

use std::f64::consts::{FRAC_1_PI, LN_2, LOG2_E};

use super::LN_2_PIECES;
use super::slices::{SliceFunction, slice_function};
use crate::backend::cpu::elementary::{exp2, log2, sine_near_zero};
use crate::backend::cpu::isa::Isa;

/// With `x` as 2^n (1 + f), and 1 + f between sqrt(1/2) and sqrt(2), ln(1 + f) is 2 atanh(f / (2 + f)).
#[inline(always)]
pub(in crate::backend::cpu::tuned) fn log(x: f32) -> f32 {
    const LEAST: i32 = std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32;
    let (normal, shift) = if x < f32::MIN_POSITIVE { (x * 16_777_216.0, 24) } else { (x, 0) };
    let offset = (normal.to_bits() as i32).wrapping_sub(LEAST);
    let (n, f) = (((offset >> 23) - shift) as f32, f32::from_bits(((offset & 0x007f_ffff) + LEAST) as u32) - 1.0);
    let (ratio, half_square) = (f / (2.0 + f), 0.5 * f * f);
    let square = ratio * ratio;
    let series = square * (((0.24286237 * square + 0.28498486) * square + 0.40000975) * square + 0.666_666_6);
    // The small terms are summed first, and the first part of ln(2) is short, so that its product is exact.
    let small = ratio * (half_square + series) + n * LN_2_PIECES[1] - half_square;
    let regular = small + f + n * LN_2_PIECES[0];
    let outside = if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN };
    let inside = if x == f32::INFINITY { x } else { regular };
    if x > 0.0 { inside } else { outside }
}

/// Below this, two terms of a series are enough, and adding 1 would lose too much.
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

/// Up to here, a number of quarter turns times the head of π is exact.
const SMALL_ANGLE: f32 = 1e6;

#[inline(always)]
fn sine<const IS_COSINE: bool>(x: f64) -> f64 {
    const ROUNDER: f64 = (3_u64 << 51) as f64;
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
