//! Transcendental functions with no call and no branch, so that the compiler vectorises a loop over lanes. The
//! interpreter uses them for WGSL's built-ins, and some fast forms build on them.
//!
//! Each reduces its argument and sums a Taylor series in `f64`, with enough terms to be within an ulp once rounded to
//! `f32`. `scripts/coefficients` checks the series' divisors, and states each one's interval and error.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, PI, SQRT_2, TAU};

/// Adding 1.5 * 2^52 rounds an `f64` to the nearest integer, and leaves that integer in the sum's lowest bits.
pub(super) const ROUNDER: f64 = (3_u64 << 51) as f64;

/// The sum of `x^k / divisors[k]`.
#[inline(always)]
fn series<const N: usize>(x: f64, divisors: [f64; N]) -> f64 {
    let mut sum = 1.0 / divisors[N - 1];
    for k in (0..N - 1).rev() {
        sum = sum * x + 1.0 / divisors[k];
    }
    sum
}

/// 2^x as 2^n e^r, where `n` is the nearest integer to `x`, and `r` is `(x - n) ln 2`.
#[inline(always)]
pub(super) fn exp2(x: f64) -> f64 {
    // Past ±200, the result is zero or infinite as an `f32`.
    let x = x.clamp(-200.0, 200.0);
    let rest = (x - (x + ROUNDER - ROUNDER)) * LN_2;
    let power = f64::from_bits((x + ROUNDER).to_bits().wrapping_add(1023) << 52);
    power * series(rest, [1.0, 1.0, 2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40_320.0])
}

/// log2(x) for an `x` that is not a subnormal `f64`. With x = 2^n m and `m` between sqrt(1/2) and sqrt(2), it is `n + 2
/// log2(e) atanh((m - 1) / (m + 1))`.
#[inline(always)]
pub(super) fn log2(x: f64) -> f64 {
    let bits = x.to_bits();
    let (exponent, fraction) = ((bits >> 52) as i32 - 1023, f64::from_bits(bits << 12 >> 12 | 1_f64.to_bits()));
    let (exponent, fraction) = if fraction > SQRT_2 { (exponent + 1, fraction * 0.5) } else { (exponent, fraction) };
    let ratio = (fraction - 1.0) / (fraction + 1.0);
    let log = f64::from(exponent) + 2.0 * LOG2_E * ratio * series(ratio * ratio, [1.0, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0]);
    let outside = if x == 0.0 { f64::NEG_INFINITY } else { f64::NAN };
    let inside = if x == f64::INFINITY { f64::INFINITY } else { log };
    if x > 0.0 { inside } else { outside }
}

/// `2^(exponent log2|base|)`, with C's results for the special cases that WGSL leaves undefined.
#[inline(always)]
pub(super) fn pow(base: f32, exponent: f32) -> f32 {
    let magnitude = exp2(f64::from(exponent) * log2(base.abs().into())) as f32;
    let (is_whole, is_even) = (exponent.trunc() == exponent, (exponent * 0.5).trunc() == exponent * 0.5);
    let signed = if is_whole & !is_even { magnitude.copysign(base) } else { magnitude };
    let real = if (base < 0.0) & !is_whole { f32::NAN } else { signed };
    if (exponent == 0.0) | (base == 1.0) { 1.0 } else { real }
}

/// sin(x + 2π `more_turns`), so a quarter turn gives the cosine. Its error grows to an `f32`'s ulp at about `x = 1e8`.
#[inline(always)]
pub(super) fn sin(x: f32, more_turns: f64) -> f64 {
    let turns = f64::from(x) * (1.0 / TAU) + more_turns;
    let part = turns - turns.round_ties_even();
    sine_near_zero(TAU * if part.abs() > 0.25 { 0.5_f64.copysign(part) - part } else { part })
}

/// The sine of an angle between -π/2 and π/2.
#[inline(always)]
pub(super) fn sine_near_zero(angle: f64) -> f64 {
    angle * series(-angle * angle, [1.0, 6.0, 120.0, 5040.0, 362_880.0, 39_916_800.0, 6_227_020_800.0])
}

#[inline(always)]
pub(super) fn tan(x: f32) -> f32 {
    (sin(x, 0.0) / sin(x, 0.25)) as f32
}

/// The angle of the point (x, y), with C's results at zeros and infinities.
///
/// The point is reflected into the first octant. Its angle there is measured from the axis or from the diagonal,
/// whichever is nearer, so that the series' argument is at most tan(π/8).
#[inline(always)]
pub(super) fn atan2(y: f64, x: f64) -> f32 {
    // Beside any finite `f32`, these bounds are as good as zero and infinity.
    let (rise, run) = (y.abs().clamp(0.0, 1e150), x.abs().clamp(1e-150, 1e150));
    let (less, more) = if rise > run { (run, rise) } else { (rise, run) };
    let is_near_diagonal = less > (SQRT_2 - 1.0) * more;
    let (from, above, below) = if is_near_diagonal { (FRAC_PI_4, less - more, less + more) } else { (0.0, less, more) };
    let ratio = above / below;
    let octant = from + ratio * series(-ratio * ratio, [1.0, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0, 15.0, 17.0]);
    let quadrant = if rise > run { FRAC_PI_2 - octant } else { octant };
    (if x.is_sign_negative() { PI - quadrant } else { quadrant }).copysign(y) as f32
}

/// sqrt(1 - x²): the other leg of a right triangle with a leg of `x` and a hypotenuse of 1.
#[inline(always)]
pub(super) fn other_leg(x: f32) -> f64 {
    (1.0 - f64::from(x) * f64::from(x)).sqrt()
}

/// Completes an odd function whose slope at 0 is 1, given its `magnitude` at `|x|`. Near 0, where the formula for that
/// may cancel, the result is `x` itself.
#[inline(always)]
fn odd(x: f32, magnitude: f64) -> f32 {
    if x.abs() < 1e-4 { x } else { (magnitude as f32).copysign(x) }
}

#[inline(always)]
pub(super) fn sinh(x: f32) -> f32 {
    let growth = exp2(LOG2_E * f64::from(x.abs()));
    odd(x, 0.5 * growth - 0.5 / growth)
}

#[inline(always)]
pub(super) fn cosh(x: f32) -> f32 {
    let growth = exp2(LOG2_E * f64::from(x));
    (0.5 * growth + 0.5 / growth) as f32
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let decay = exp2(-2.0 * LOG2_E * f64::from(x.abs()));
    odd(x, (1.0 - decay) / (1.0 + decay))
}

#[inline(always)]
pub(super) fn asinh(x: f32) -> f32 {
    let size = f64::from(x.abs());
    odd(x, LN_2 * log2(size + (size * size + 1.0).sqrt()))
}

#[inline(always)]
pub(super) fn acosh(x: f32) -> f32 {
    let x = f64::from(x);
    (LN_2 * log2(x + (x - 1.0).sqrt() * (x + 1.0).sqrt())) as f32
}

#[inline(always)]
pub(super) fn atanh(x: f32) -> f32 {
    let size = f64::from(x.abs());
    odd(x, 0.5 * LN_2 * log2((1.0 + size) / (1.0 - size)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_function_is_within_an_ulp_of_the_standard_librarys() {
        let edges = [0.0, 1.0, 2.0, 3.0, 0.5, 1e-45, f32::MAX, f32::INFINITY, f32::NAN];
        let spread = (0..1 << 31).step_by(50_021).map(f32::from_bits);
        for x in spread.chain(edges).flat_map(|x| [x, -x]) {
            let check = |name: &str, found: f32, exact: f64| {
                let is_near = found.to_bits().abs_diff((exact as f32).to_bits()) <= 1 || found == exact as f32;
                assert!(is_near || found.is_nan() && exact.is_nan(), "{name}({x:e}) is {found:e}, not {exact:e}");
            };
            let wide = f64::from(x);
            check("exp2", exp2(wide) as f32, wide.exp2());
            check("log2", log2(wide) as f32, wide.log2());
            check("tanh", tanh(x), wide.tanh());
            check("sinh", sinh(x), wide.sinh());
            check("cosh", cosh(x), wide.cosh());
            check("asinh", asinh(x), wide.asinh());
            check("acosh", acosh(x), wide.acosh());
            check("atanh", atanh(x), wide.atanh());
            check("asin", atan2(wide, other_leg(x)), wide.asin());
            check("acos", atan2(other_leg(x), wide), wide.acos());
            for other in [0.0, -0.0, 1.0, -0.3, f64::INFINITY, f64::NEG_INFINITY, f64::NAN] {
                check("atan2", atan2(wide, other), wide.atan2(other));
                check("atan2", atan2(other, wide), other.atan2(wide));
            }
            for exponent in [0.0, 2.0, -3.0, 0.37, 80.5].into_iter().filter(|_| x != f32::NEG_INFINITY) {
                check("pow", pow(x, exponent), wide.powf(exponent.into()));
            }
            if x.abs() < 1e3 || !x.is_finite() {
                check("sin", sin(x, 0.0) as f32, wide.sin());
                check("cos", sin(x, 0.25) as f32, wide.cos());
                check("tan", tan(x), wide.tan());
            }
        }
    }
}
