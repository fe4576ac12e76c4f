//! Tests each transcendental fast form against an `f64` reference, with every instruction set.

use super::super::testing::{self, is_close};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::FastForm;

/// Each function, its reference, and the most ulp that it may be off by.
type Case = (&'static str, fn(f64) -> f64, f64);
const CASES: [Case; 15] = [
    ("exp_float", f64::exp, 2.0),
    ("tanh_float", f64::tanh, 2.0),
    ("erf_float", libm::erf, 2.0),
    ("sigmoid_float", testing::sigmoid, 4.0),
    ("silu_float", |x| x * testing::sigmoid(x), 4.0),
    ("gelu_tanh_float", testing::gelu_tanh, 4.0),
    ("gelu_float", testing::gelu, 5.0),
    ("log_float", f64::ln, 1.0),
    ("log2_float", f64::log2, 1.0),
    ("log10_float", f64::log10, 1.0),
    ("log1p_float", f64::ln_1p, 1.0),
    ("expm1_float", f64::exp_m1, 1.0),
    ("softplus_float", |x| if x > 40.0 { x } else { x.exp().ln_1p() }, 1.0),
    ("sin_float", libm::sin, 1.0),
    ("cos_float", libm::cos, 1.0),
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
            // SAFETY: `inputs` pads its length to a multiple of 16, and `outputs` is as long and is mapped in place.
            unsafe { FastForm::transcendental(name, isa).unwrap()(both, both, inputs.len()) };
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
