//! The common transcendental functions and activations over SIMD vectors, to within 5 ulp.
//!
//! Each reduces its argument to a short interval, and evaluates a polynomial there. With AVX-512, which looks up a
//! table of 32 in one instruction, some use the piecewise polynomials of `tables` instead.
//!
//! `scripts/coefficients` computes every polynomial and split constant here, and states its interval and error.
//! Coefficients are listed from the highest power down.

mod interleaved;
pub(super) mod scalar;
pub(super) mod slices;
mod tables;
#[cfg(test)]
mod tests;

use super::simd::Vector;
use interleaved::{Arithmetic, Pair};
pub(super) use slices::{SliceFunction, SliceFunctionFor, map_elements, map_vectors};
use tables::Pieces;

/// Below this, e^x rounds to 0 even after it is multiplied by x.
const EXP_FLOOR: f32 = -120.0;

/// Horner's rule. The coefficients are listed from the highest power down.
#[inline(always)]
pub(super) fn polynomial<V: Arithmetic, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, V::splat(coefficient));
    }
    sum
}

/// Adding 1.5 * 2^23 rounds an `f32` to the nearest integer, and leaves that integer in the sum's lowest bits.
const ROUNDER: f32 = 12_582_912.0;

/// Evaluates a piecewise polynomial at `size`, which is from 0 to [`Pieces::end`] or is NaN. If `first_constant` is
/// given, it replaces the constant term of the first piece.
#[inline(always)]
fn piecewise<V: Arithmetic, const N: usize>(size: V, pieces: &Pieces<N>, first_constant: Option<V>) -> V {
    let piece = size.mul_add(V::splat(1.0 / pieces.width), V::splat(ROUNDER));
    let distance = (piece - V::splat(ROUNDER)).mul_add(V::splat(-pieces.width), size);
    let mut sum = piece.look_up(&pieces.coefficients[0]);
    for coefficients in &pieces.coefficients[1..N - 1] {
        sum = sum.mul_add(distance, piece.look_up(coefficients));
    }
    let mut constant = piece.look_up(&pieces.coefficients[N - 1]);
    if let Some(first) = first_constant {
        constant = V::select(piece.less_than(V::splat(ROUNDER + 1.0)), first, constant);
    }
    sum.mul_add(distance, constant)
}

/// Range reduction: gives `n` and `r` such that e^x = 2^n e^r, where `n` is whole and |r| is at most ln(2) / 2. The
/// caller has clamped `x` to about ±120.
#[inline(always)]
fn reduce<V: Arithmetic>(x: V) -> (V, V) {
    let n = x.mul_add(V::splat(std::f32::consts::LOG2_E), V::splat(ROUNDER)) - V::splat(ROUNDER);
    (n, rest(x, n))
}

/// ln 2 as a sum. The first piece has 9 bits, so its product with an exponent is exact.
const LN_2_PIECES: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];

/// `x - n ln 2`.
#[inline(always)]
fn rest<V: Arithmetic>(x: V, n: V) -> V {
    n.mul_add(V::splat(-LN_2_PIECES[1]), n.mul_add(V::splat(-LN_2_PIECES[0]), x))
}

/// e^r for |r| up to ln(2) / 2.
#[inline(always)]
fn exp_reduced<V: Arithmetic>(r: V) -> V {
    polynomial(r, [0.0013818298, 0.008368532, 0.041668292, 0.16666523, 0.49999994, 1.0, 1.0])
}

/// e^x for a clamped `x`, as a factor near 1 and the exponent to give to `scale` with it.
#[inline(always)]
fn exp_parts<V: Arithmetic>(x: V) -> (V, V) {
    if !V::HAS_TABLES {
        let (n, r) = reduce(x);
        return (exp_reduced(r), n);
    }
    // e^x = 2^floor(n) * 2^(k / 32) * e^r, where `n` is x / ln 2 rounded to a multiple of 1/32. The rounding leaves `k`
    // in the lowest five bits, where it indexes the table. `r` is so small that a quadratic is enough.
    let rounder = V::splat(ROUNDER / 32.0);
    let steps = x.mul_add(V::splat(std::f32::consts::LOG2_E), rounder);
    let (n, power) = (steps - rounder, steps.look_up(&tables::POWERS_OF_TWO));
    let r = rest(x, n);
    ((power * r).mul_add(polynomial(r, [0.5000025, 1.000_014_7]), power), n)
}

#[inline(always)]
pub(super) fn exp<V: Arithmetic>(x: V) -> V {
    let (growth, n) = exp_parts(x.at_least(V::splat(EXP_FLOOR)).at_most(V::splat(89.0)));
    growth.scale(n)
}

/// e^x for a softmax's `x <= 0`. A result that would be subnormal is 0, since those slow many CPUs a hundredfold.
#[inline(always)]
pub(super) fn exp_weight<V: Arithmetic>(x: V) -> V {
    let floor = V::splat(-87.3365);
    let (growth, n) = exp_parts(x.at_least(floor));
    V::select(x.less_than(floor), V::splat(0.0), growth.scale(n))
}

/// [`exp_weight`] of four vectors, interleaved.
#[inline(always)]
pub(super) fn exp_weights<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 4] {
    let Pair(Pair(a, b), Pair(c, d)) = exp_weight(Pair(Pair(a, b), Pair(c, d)));
    [a, b, c, d]
}

/// Without tables, this is an odd polynomial below 0.625, and `1 - 2 / (e^2x + 1)` from there on.
#[inline(always)]
pub(super) fn tanh<V: Arithmetic>(x: V) -> V {
    if V::HAS_TABLES {
        return piecewise(x.abs().at_most(V::splat(tables::TANH.end())), &tables::TANH, None).with_sign_of(x);
    }
    let (size, one) = (x.abs().at_most(V::splat(10.0)), V::splat(1.0));
    let square = size * size;
    let series = polynomial(square, [-0.005692296, 0.020628167, -0.053736515, 0.13331406, -0.3333328]);
    let small = (size * square).mul_add(series, size);
    let (n, r) = reduce(size + size);
    let large = one - V::splat(2.0) / (exp_reduced(r).scale(n) + one);
    V::select(size.less_than(V::splat(0.625)), small, large).with_sign_of(x)
}

/// Without tables, this is an odd polynomial below 1, and `1 - e^p(x - 1)` from there on, where p fits ln(erfc).
#[inline(always)]
pub(super) fn erf<V: Arithmetic>(x: V) -> V {
    if V::HAS_TABLES {
        let size = x.abs().at_most(V::splat(tables::ERF.end()));
        return piecewise(size, &tables::ERF, Some(size)).with_sign_of(x);
    }
    let (size, one) = (x.abs().at_most(V::splat(4.0)), V::splat(1.0));
    let series = polynomial(
        size * size,
        [7.806903e-5, -0.0007997853, 0.005187162, -0.026853347, 0.11283579, -0.37612626, 0.12837917],
    );
    let log_erfc =
        polynomial(size - one, [-0.0011627967, 0.009062959, -0.041062385, -0.843213, -2.6389604, -1.8496056]);
    let (n, r) = reduce(log_erfc);
    let large = one - exp_reduced(r).scale(n);
    V::select(size.less_than(one), size.mul_add(series, size), large).with_sign_of(x)
}

/// `factor / (1 + e^-(x + correction))`, where `correction` is the rounding error of `x`.
///
/// For a negative `x` it computes `factor e^x / (1 + e^x)` instead, so that the exponential cannot overflow.
#[inline(always)]
fn logistic<V: Arithmetic>(factor: V, x: V, correction: Option<V>) -> V {
    let (zero, one) = (V::splat(0.0), V::splat(1.0));
    let negative = x.less_than(zero);
    let (n, mut r) = reduce((zero - x.abs()).at_least(V::splat(EXP_FLOOR)));
    if let Some(correction) = correction {
        r = r + V::select(negative, correction, zero - correction);
    }
    let growth = exp_reduced(r);
    let decay = growth.scale(n);
    // Multiplying by `factor` before scaling keeps the digits that a subnormal `decay` has lost.
    let tail = V::select(x.less_than(V::splat(EXP_FLOOR)), factor * zero, (factor * growth).scale(n));
    V::select(negative, tail, factor) / (one + decay)
}

#[inline(always)]
pub(super) fn sigmoid<V: Arithmetic>(x: V) -> V {
    // Both sides of the quotient are scaled by 2^-64, so that e^-x cannot overflow before the result is 0.
    let (growth, n) = exp_parts((V::splat(0.0) - x).at_least(V::splat(-30.0)).at_most(V::splat(-EXP_FLOOR)));
    let one = V::splat(f32::from_bits((127 - 64) << 23));
    one / (growth.scale(n - V::splat(64.0)) + one)
}

#[inline(always)]
pub(super) fn silu<V: Arithmetic>(x: V) -> V {
    logistic(x, x, None)
}

/// `x (1 + tanh(u)) / 2`, with `u = sqrt(2 / π) (x + 0.044715 x³)`.
///
/// That is `x` times the logistic function of 2u. The exponential magnifies the error of 2u, so each value on the way
/// to 2u is carried as two floats: the rounded value, and the `rest` that rounding took from it.
#[inline(always)]
pub(super) fn gelu_tanh<V: Arithmetic>(x: V) -> V {
    let (linear, linear_rest) = (V::splat(1.5957692), V::splat(-4.534068e-8));
    let (cubic, cubic_rest) = (V::splat(0.071354814), V::splat(2.3988325e-9));
    let clamped = x.at_least(V::splat(-12.0)).at_most(V::splat(12.0));
    let square = clamped * clamped;
    let term = square * cubic;
    let term_rest = square.mul_add(cubic_rest, square.product_error(cubic));
    let term_rest = clamped.product_error(clamped).mul_add(cubic, term_rest);
    let slope = term + linear;
    let sum_rest = term.at_most(linear) - (slope - term.at_least(linear));
    let slope_rest = sum_rest + term_rest + linear_rest;
    let rest = clamped.mul_add(slope_rest, clamped.product_error(slope));
    logistic(x, clamped * slope, Some(rest))
}

/// `x Φ(x)`, where Φ is the normal distribution function.
///
/// It is computed as `max(x, 0) - |x| Q(|x|)` from the upper tail Q, because `1 + erf` cancels for a negative `x`.
#[inline(always)]
pub(super) fn gelu<V: Arithmetic>(x: V) -> V {
    if !V::HAS_TABLES {
        return gelu_anywhere(x);
    }
    let (zero, end) = (V::splat(0.0), V::splat(tables::NORMAL_TAIL.end()));
    let size = x.abs().at_most(end);
    let near = size.with_sign_of(zero - end).mul_add(piecewise(size, &tables::NORMAL_TAIL, None), x.at_least(zero));
    let is_near = (zero - end).less_than(x);
    if V::all(is_near) { near } else { V::select(is_near, near, gelu_anywhere(x)) }
}

/// [`gelu`] without tables, which also covers the very negative `x` that they do not reach.
#[inline(always)]
fn gelu_anywhere<V: Arithmetic>(x: V) -> V {
    let (limit, three, minus_half) = (V::splat(14.5), V::splat(3.0), V::splat(-0.5));
    let size = x.abs().at_most(limit);
    let inverse = V::splat(1.0) / (size + three);
    // `ratio` is Q(size) (size + 3) e^(size² / 2), which varies slowly enough for one polynomial.
    let ratio = polynomial(
        // (size - 3) / (size + 3), in the form that loses least near 0.
        (size + size).mul_add(inverse, V::splat(-1.0)),
        [
            -2.6499128e-4,
            -9.018527e-4,
            0.0010752055,
            0.0069241053,
            -0.010479718,
            -0.04725666,
            0.23001935,
            -0.5093322,
            0.72908366,
        ],
    );
    let half = size * minus_half;
    let (n, r) = reduce(half * size);
    let growth = exp_reduced(r + half.product_error(size));
    let shortfall = (size * inverse * ratio * growth).scale(n);
    // Multiplying by 0 turns -inf into NaN, which is what the shader and PyTorch give.
    let zero = V::splat(0.0);
    (V::select(x.less_than(zero), x * zero, x) - shortfall).abs().with_sign_of(x)
}

/// As in the shader, NaN stays NaN and -0 becomes 0.
#[inline(always)]
pub(super) fn relu<V: Arithmetic>(x: V) -> V {
    x.at_least(V::splat(0.0)) + V::splat(0.0)
}
