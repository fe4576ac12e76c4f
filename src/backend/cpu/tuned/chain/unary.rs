//! The exact functions of one operand that a chain seldom has, as plain loops.

use half::bf16;

use crate::DType;
use crate::backend::cpu::interp::round_to_half;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::math::{SliceFunction, each_element};
use crate::backend::cpu::tuned::simd::with_vector;

/// The [`SliceFunction`] for an instruction set that applies a closure to each element.
macro_rules! each {
    ($isa:expr, |$x:ident| $body:expr) => {
        with_vector!($isa, V => each_element!(V, |$x| $body))
    };
}

/// The function with this name in `shaders/scalar`.
pub(super) fn exact(name: &str, isa: Isa) -> Option<SliceFunction> {
    Some(match name {
        "floor_float" => each!(isa, |x| x.floor()),
        "ceil_float" => each!(isa, |x| x.ceil()),
        "trunc_float" => each!(isa, |x| x.trunc()),
        "round_float" => each!(isa, |x| x.round_ties_even()),
        "is_nan_float" => each!(isa, |x| if x.is_nan() { 1.0 } else { 0.0 }),
        "is_inf_float" => each!(isa, |x| if x.is_infinite() { 1.0 } else { 0.0 }),
        "not_bool" => each!(isa, |x| 1.0 - x),
        _ => return None,
    })
}

/// The powers that `pow_float` always computes by multiplying, in its order.
pub(super) fn small_power(exponent: f32, isa: Isa) -> Option<SliceFunction> {
    Some(match exponent {
        2.0 => each!(isa, |x| x * x),
        3.0 => each!(isa, |x| x * (x * x)),
        4.0 => each!(isa, |x| (x * x) * (x * x)),
        _ => return None,
    })
}

/// What takes an `f32` to the value that `dtype` holds for it, unless that is itself.
#[inline]
pub(super) fn rounding(dtype: DType, isa: Isa) -> Option<SliceFunction> {
    Some(match dtype {
        DType::F16 => each!(isa, |x| round_to_half(x)),
        DType::BF16 => each!(isa, |x| bf16::from_f32_const(x).to_f32_const()),
        DType::Bool => each!(isa, |x| if x == 0.0 { 0.0 } else { 1.0 }),
        _ => return None,
    })
}
