//! The heavy scalar functions, over vectors and slices, to about 4 ulp.
//!
//! The polynomials are minimax fits, weighted by their share of the result's error, highest power first.

use super::simd::{Vector, with_vector};
use crate::backend::cpu::isa::Isa;

/// Maps `len` floats, a multiple of 16. `input` and `output` are the same or do not overlap.
pub(crate) type SliceFunction = unsafe fn(input: *const f32, output: *mut f32, len: usize);

/// The SIMD twin of the function with this name in `shaders/scalar`, if it has one.
pub(crate) fn function(name: &str, isa: Isa) -> Option<SliceFunction> {
    with_vector!(isa, V => named::<V>(name))
}

fn named<V: Vector>(name: &str) -> Option<SliceFunction> {
    macro_rules! over_slice {
        ($function:ident) => {
            |input: *const f32, output: *mut f32, len: usize| {
                V::enabled(
                    #[inline(always)]
                    || {
                        for at in (0..len).step_by(V::LANES) {
                            // SAFETY: both slices have `len` elements, which is whole vectors.
                            unsafe { $function(V::load(input.add(at))).store(output.add(at)) }
                        }
                    },
                )
            }
        };
    }
    Some(match name {
        "exp_float" => over_slice!(exp),
        "tanh_float" => over_slice!(tanh),
        "erf_float" => over_slice!(erf),
        "gelu_float" => over_slice!(gelu),
        "gelu_tanh_float" => over_slice!(gelu_tanh),
        "silu_float" => over_slice!(silu),
        "sigmoid_float" => over_slice!(sigmoid),
        _ => return None,
    })
}

/// Below this, e^x is 0 even when multiplied by x.
const EXP_FLOOR: f32 = -120.0;

#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, V::splat(coefficient));
    }
    sum
}

/// Splits a clamped `x` into `n` and `r` such that e^x = 2^n e^r, with |r| at most ln(2) / 2.
#[inline(always)]
fn reduce<V: Vector>(x: V) -> (V, V) {
    // Adding 1.5 * 2^23 leaves no room for a fraction.
    let rounder = V::splat(12_582_912.0);
    let n = x.mul_add(V::splat(std::f32::consts::LOG2_E), rounder) - rounder;
    // The first part of ln(2) is short, so that its product with `n` is exact.
    let r = n.mul_add(V::splat(-355.0 / 512.0), x);
    (n, n.mul_add(V::splat(2.121_944_4e-4), r))
}

#[inline(always)]
fn exp_reduced<V: Vector>(r: V) -> V {
    polynomial(r, [0.0013820743, 0.008368676, 0.041668266, 0.16666521, 0.49999994, 1.0, 1.0])
}

#[inline(always)]
pub(super) fn exp<V: Vector>(x: V) -> V {
    let (n, r) = reduce(x.at_least(V::splat(EXP_FLOOR)).at_most(V::splat(89.0)));
    exp_reduced(r).scale(n)
}

/// e^x for a softmax's `x <= 0`. It is 0 where it would be subnormal, as those slow many CPUs down a hundredfold.
#[inline(always)]
pub(super) fn exp_weight<V: Vector>(x: V) -> V {
    let floor = V::splat(-87.3365);
    let (n, r) = reduce(x.at_least(floor));
    V::select(x.less_than(floor), V::splat(0.0), exp_reduced(r).scale(n))
}

#[inline(always)]
fn tanh<V: Vector>(x: V) -> V {
    let (size, one) = (x.abs().at_most(V::splat(10.0)), V::splat(1.0));
    let square = size * size;
    let series = polynomial(square, [-0.005716203, 0.020649709, -0.053743172, 0.13331486, -0.33333284]);
    let small = (size * square).mul_add(series, size);
    let (n, r) = reduce(size + size);
    let large = one - V::splat(2.0) / (exp_reduced(r).scale(n) + one);
    V::select(size.less_than(V::splat(0.625)), small, large).with_sign_of(x)
}

#[inline(always)]
fn erf<V: Vector>(x: V) -> V {
    let (size, one) = (x.abs().at_most(V::splat(4.0)), V::splat(1.0));
    let series = polynomial(
        size * size,
        [7.806903e-5, -0.0007997853, 0.005187162, -0.026853347, 0.11283579, -0.37612626, 0.12837917],
    );
    let log_erfc = polynomial(size - one, [-0.0011569681, 0.009046319, -0.04104715, -0.8432181, -2.63896, -1.8496056]);
    let (n, r) = reduce(log_erfc);
    let large = one - exp_reduced(r).scale(n);
    V::select(size.less_than(one), size.mul_add(series, size), large).with_sign_of(x)
}

/// `factor / (1 + e^-(x + correction))`, where `correction` is what `x` lost to rounding.
#[inline(always)]
fn logistic<V: Vector>(factor: V, x: V, correction: Option<V>) -> V {
    let (zero, one) = (V::splat(0.0), V::splat(1.0));
    let negative = x.less_than(zero);
    let (n, mut r) = reduce((zero - x.abs()).at_least(V::splat(EXP_FLOOR)));
    if let Some(correction) = correction {
        r = r + V::select(negative, correction, zero - correction);
    }
    let growth = exp_reduced(r);
    let decay = growth.scale(n);
    // Scaling last keeps the digits that a subnormal `decay` has lost. Past the floor, the result is 0.
    let tail = V::select(x.less_than(V::splat(EXP_FLOOR)), factor * zero, (factor * growth).scale(n));
    V::select(negative, tail, factor) / (one + decay)
}

#[inline(always)]
fn sigmoid<V: Vector>(x: V) -> V {
    logistic(V::splat(1.0), x, None)
}

#[inline(always)]
pub(super) fn silu<V: Vector>(x: V) -> V {
    logistic(x, x, None)
}

/// (1 + tanh(u)) / 2 is the logistic function of 2u, which is carried in two floats since e^2u magnifies its error.
#[inline(always)]
pub(super) fn gelu_tanh<V: Vector>(x: V) -> V {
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

/// `x` times the normal distribution function, which comes from its tail because 1 + erf cancels.
#[inline(always)]
pub(super) fn gelu<V: Vector>(x: V) -> V {
    let (limit, three, minus_half) = (V::splat(14.5), V::splat(3.0), V::splat(-0.5));
    let size = x.abs().at_most(limit);
    let inverse = V::splat(1.0) / (size + three);
    // The tail beyond `size`, times (size + 3) e^(size² / 2).
    let ratio = polynomial(
        // (size - 3) / (size + 3), in the form that loses least near 0.
        (size + size).mul_add(inverse, V::splat(-1.0)),
        [
            -0.0002649741,
            -0.00090183166,
            0.0010751936,
            0.0069240876,
            -0.010479717,
            -0.047256656,
            0.23001935,
            -0.5093322,
            0.72908366,
        ],
    );
    let half = size * minus_half;
    let (n, r) = reduce(half * size);
    let growth = exp_reduced(r + half.product_error(size));
    let shortfall = (size * inverse * ratio * growth).scale(n);
    // The product with 0 makes NaN of -inf, as the shader's does.
    let zero = V::splat(0.0);
    (V::select(x.less_than(zero), x * zero, x) - shortfall).abs().with_sign_of(x)
}

/// NaN stays, and -0 becomes 0.
#[inline(always)]
pub(super) fn relu<V: Vector>(x: V) -> V {
    x.at_least(V::splat(0.0)) + V::splat(0.0)
}

#[cfg(test)]
mod tests {
    use super::super::testing::{self, is_close};
    use super::*;

    /// Each function, its reference, and the most ulp that it may be off by.
    type Case = (&'static str, fn(f64) -> f64, f64);
    const CASES: [Case; 7] = [
        ("exp_float", f64::exp, 2.0),
        ("tanh_float", f64::tanh, 2.0),
        ("erf_float", testing::erf, 2.0),
        ("sigmoid_float", testing::sigmoid, 4.0),
        ("silu_float", |x| x * testing::sigmoid(x), 4.0),
        ("gelu_tanh_float", testing::gelu_tanh, 4.0),
        ("gelu_float", testing::gelu, 5.0),
    ];

    fn inputs() -> Vec<f32> {
        let special = [0.0, f32::INFINITY, f32::NAN, f32::MAX, 1e-45, 88.72283, 88.72284, 103.9];
        let every_size = (0..=u32::MAX).step_by(65_521).map(f32::from_bits);
        let near = testing::noise(100_000, 1).into_iter().map(|x| x * x * x * 16.0);
        let far = testing::noise(20_000, 2).into_iter().map(|x| x * 125.0);
        let special = special.into_iter().flat_map(|x| [x, -x]);
        let mut inputs: Vec<_> = special.chain(every_size).chain(near).chain(far).collect();
        inputs.resize(inputs.len().next_multiple_of(16), 1.0);
        inputs
    }

    #[test]
    fn functions_are_within_a_few_ulp_and_keep_special_values() {
        let inputs = inputs();
        for (name, reference, most) in CASES {
            let expected: Vec<_> = inputs.iter().map(|&x| reference(x.into())).collect();
            for isa in Isa::available() {
                let mut outputs = inputs.clone();
                let both = outputs.as_mut_ptr();
                // SAFETY: the length is a multiple of 16.
                unsafe { function(name, isa).unwrap()(both, both, inputs.len()) };
                for ((x, actual), &exact) in inputs.iter().zip(outputs).zip(&expected) {
                    let rounded = exact as f32;
                    let exact = if rounded.is_finite() { exact } else { rounded.into() };
                    let ulp = f64::from(rounded.abs() - rounded.abs().next_down());
                    let same_sign = rounded.is_nan() || actual.is_sign_negative() == rounded.is_sign_negative();
                    assert!(
                        is_close(actual, exact, most * ulp) && same_sign,
                        "{isa:?}: {name}({x:e}) is {actual:e}, not {exact:e}"
                    );
                }
            }
        }
    }

    #[test]
    fn twins_go_by_their_names_in_the_shader_library() {
        let has_twin = |op| function(crate::op::Function::known(op, crate::DType::F32).name, Isa::best()).is_some();
        assert!(["exp", "tanh", "erf", "gelu", "gelu_tanh", "silu", "sigmoid"].into_iter().all(has_twin));
        assert!(!has_twin("log"));
    }
}
