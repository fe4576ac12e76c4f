//! The less common functions, as plain loops that the compiler vectorises. Most compute in `f64`.

use std::f64::consts::{FRAC_1_PI, LN_2, LOG2_E, LOG10_2};

use super::SliceFunction;
use crate::backend::cpu::elementary::{exp2, log2, sine_near_zero};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector};

/// The [`SliceFunction`] for a [`Vector`]'s instruction set that applies a closure to each element.
macro_rules! each_element {
    ($vector:ty, |$x:ident| $body:expr) => {
        (|input: *const f32, output: *mut f32, len: usize| {
            <$vector as $crate::backend::cpu::tuned::simd::Vector>::enabled(
                #[inline(always)]
                move || {
                    for chunk in 0..len / 16 {
                        // SAFETY: both slices have that many whole chunks.
                        unsafe {
                            let mut lanes = input.cast::<[f32; 16]>().add(chunk).read();
                            for lane in &mut lanes {
                                let $x = *lane;
                                *lane = $body;
                            }
                            output.cast::<[f32; 16]>().add(chunk).write(lanes);
                        }
                    }
                },
            )
        }) as $crate::backend::cpu::tuned::math::SliceFunction
    };
}
pub(in crate::backend::cpu::tuned) use each_element;

pub(super) fn named<V: Vector>(name: &str) -> Option<SliceFunction> {
    Some(match name {
        "log_float" => each_element!(V, |x| log(x)),
        "log2_float" => each_element!(V, |x| log2(x.into()) as f32),
        "log10_float" => each_element!(V, |x| (LOG10_2 * log2(x.into())) as f32),
        "log1p_float" => each_element!(V, |x| log1p(x.into()) as f32),
        "expm1_float" => each_element!(V, |x| expm1(x.into()) as f32),
        "softplus_float" => each_element!(V, |x| softplus(x.into()) as f32),
        "sin_float" => sines::<V, false>,
        "cos_float" => sines::<V, true>,
        _ => return None,
    })
}

/// With `x` as 2^n (1 + f), and 1 + f between sqrt(1/2) and sqrt(2), ln(1 + f) is 2 atanh(f / (2 + f)).
#[inline(always)]
fn log(x: f32) -> f32 {
    const LEAST: i32 = std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32;
    let (normal, shift) = if x < f32::MIN_POSITIVE { (x * 16_777_216.0, 24) } else { (x, 0) };
    let offset = (normal.to_bits() as i32).wrapping_sub(LEAST);
    let (n, f) = (((offset >> 23) - shift) as f32, f32::from_bits(((offset & 0x007f_ffff) + LEAST) as u32) - 1.0);
    let (ratio, half_square) = (f / (2.0 + f), 0.5 * f * f);
    let square = ratio * ratio;
    let series = square * (((0.240_344_29 * square + 0.285_098_88) * square + 0.400_008_53) * square + 0.666_666_6);
    // The small terms are summed first, and the first part of ln(2) is short, so that its product is exact.
    let small = ratio * (half_square + series) - n * 2.121_944_4e-4 - half_square;
    let regular = small + f + n * (355.0 / 512.0);
    let outside = if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN };
    let inside = if x == f32::INFINITY { x } else { regular };
    if x > 0.0 { inside } else { outside }
}

/// Below this, two terms of a series are enough, and adding 1 would lose too much.
const TINY: f64 = 1e-5;

#[inline(always)]
fn log1p(x: f64) -> f64 {
    let large = LN_2 * log2(1.0 + x);
    if x.abs() < TINY { x * (1.0 - 0.5 * x) } else { large }
}

#[inline(always)]
fn expm1(x: f64) -> f64 {
    let large = exp2(LOG2_E * x) - 1.0;
    if x.abs() < TINY { x * (1.0 + 0.5 * x) } else { large }
}

#[inline(always)]
fn softplus(x: f64) -> f64 {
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

unsafe fn sines<V: Vector, const IS_COSINE: bool>(input: *const f32, output: *mut f32, len: usize) {
    V::enabled(
        #[inline(always)]
        move || {
            for chunk in 0..len / MAX_LANES {
                // SAFETY: both slices have that many whole chunks.
                let angles = unsafe { input.cast::<[f32; MAX_LANES]>().add(chunk).read() };
                let (mut results, mut has_large) = (angles, false);
                for lane in &mut results {
                    has_large |= lane.abs() > SMALL_ANGLE;
                    *lane = sine::<IS_COSINE>((*lane).into()) as f32;
                }
                if has_large {
                    // Not the platform's: MinGW's are wrong for large angles.
                    redo_large(&angles, &mut results, if IS_COSINE { libm::cos } else { libm::sin });
                }
                // SAFETY: as above.
                unsafe { output.cast::<[f32; MAX_LANES]>().add(chunk).write(results) };
            }
        },
    );
}

#[cold]
fn redo_large(angles: &[f32], results: &mut [f32], function: fn(f64) -> f64) {
    for (result, &angle) in results.iter_mut().zip(angles).filter(|(_, angle)| angle.abs() > SMALL_ANGLE) {
        *result = function(angle.into()) as f32;
    }
}
