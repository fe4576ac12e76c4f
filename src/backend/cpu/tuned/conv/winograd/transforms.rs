//! Winograd's F(4, 3) along one axis: four outputs of a filter of three taps, from six products.
//!
//! The filter and the inputs are evaluated as polynomials at 0, ±A, ±B and infinity, multiplied, and interpolated back.
//! These points have far less rounding error than the usual ±1 and ±2.

use crate::backend::cpu::tuned::simd::Vector;

const A: f32 = 0.625;
const B: f32 = 1.5;

/// The coefficients of the products in the outputs.
const AT_ZERO: f32 = 1.0 / (A * A * B * B);
const AT_A: [f32; 4] = powers_over_divisor(A, B);
const AT_B: [f32; 4] = powers_over_divisor(B, A);

/// `x * factor + addend`.
#[inline(always)]
fn scaled<V: Vector>(x: V, factor: f32, addend: V) -> V {
    x.mul_add(V::splat(factor), addend)
}

/// One row of points of a 3×3 filter, whose taps are `stride` floats apart. It is a row of `GgGᵀ`, but that the
/// divisors of the interpolation are left to [`outputs`].
///
/// # Safety
/// A whole vector is readable at each of the nine taps.
#[inline(always)]
pub(super) unsafe fn taps<V: Vector>(first: *const f32, stride: usize, row: usize) -> [V; 6] {
    const POINTS: [f32; 6] = [0.0, A, -A, B, -B, 0.0];
    let mut columns = [V::splat(0.0); 3];
    let tap = |index: usize| first.wrapping_add(index.wrapping_mul(stride));
    // SAFETY: every index given to `tap` is below 9.
    unsafe {
        if row == 0 || row == 5 {
            let start = if row == 0 { 0 } else { 6 };
            columns = [V::load(tap(start)), V::load(tap(start + 1)), V::load(tap(start + 2))];
        } else {
            for (x, column) in columns.iter_mut().enumerate() {
                *column =
                    scaled(scaled(V::load(tap(6 + x)), POINTS[row], V::load(tap(3 + x))), POINTS[row], V::load(tap(x)));
            }
        }
    }
    let [g0, g1, g2] = columns;
    let (even_a, even_b) = (scaled(g2, A * A, g0), scaled(g2, B * B, g0));
    [g0, scaled(g1, A, even_a), scaled(g1, -A, even_a), scaled(g1, B, even_b), scaled(g1, -B, even_b), g2]
}

/// The input transform `Bᵀd`.
#[inline(always)]
pub(super) fn inputs<V: Vector>([d0, d1, d2, d3, d4, d5]: [V; 6]) -> [V; 6] {
    let (even_a, odd_a) = (scaled(d2, -B * B, d4), scaled(d1, -B * B, d3));
    let (even_b, odd_b) = (scaled(d2, -A * A, d4), scaled(d1, -A * A, d3));
    [
        scaled(d0, A * A * B * B, scaled(d2, -A * A - B * B, d4)),
        scaled(odd_a, A, even_a),
        scaled(odd_a, -A, even_a),
        scaled(odd_b, B, even_b),
        scaled(odd_b, -B, even_b),
        scaled(d1, A * A * B * B, scaled(d3, -A * A - B * B, d5)),
    ]
}

/// The output transform `Aᵀm`.
#[inline(always)]
pub(super) fn outputs<V: Vector>([m0, m1, m2, m3, m4, m5]: [V; 6]) -> [V; 4] {
    let (even_a, odd_a, even_b, odd_b) = (m1 + m2, m1 - m2, m3 + m4, m3 - m4);
    [
        scaled(even_a, AT_A[0], scaled(m0, AT_ZERO, even_b * V::splat(AT_B[0]))),
        scaled(odd_a, AT_A[1], odd_b * V::splat(AT_B[1])),
        scaled(even_a, AT_A[2], even_b * V::splat(AT_B[2])),
        scaled(odd_a, AT_A[3], scaled(odd_b, AT_B[3], m5)),
    ]
}

/// `factor` times the most that [`outputs`] can make of these magnitudes: those at 0, at ±A, at ±B and at infinity.
#[inline(always)]
pub(super) fn output_magnitudes<V: Vector>([at_zero, at_a, at_b, at_infinity]: [V; 4], factor: f32) -> [V; 4] {
    let mut outputs = [at_zero; 4];
    for (index, output) in outputs.iter_mut().enumerate() {
        *output = scaled(at_a, factor * AT_A[index].abs(), at_b * V::splat(factor * AT_B[index].abs()));
    }
    outputs[0] = scaled(at_zero, factor * AT_ZERO, outputs[0]);
    outputs[3] = scaled(at_infinity, factor, outputs[3]);
    outputs
}

/// The powers 0 to 3 of a point, over its divisor in Lagrange's interpolation. In F32, only the division is rounded.
const fn powers_over_divisor(point: f32, other: f32) -> [f32; 4] {
    let divisor = 2.0 * point * point * (point * point - other * other);
    [1.0 / divisor, point / divisor, point * point / divisor, point * point * point / divisor]
}
