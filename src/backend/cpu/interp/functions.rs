//! WGSL's built-in functions that work on each component separately, as lane ops.
//!
//! Those that are formulas over other ops, such as `mix` and `dot`, are expanded in `compile/math.rs`.

use std::f64::consts::{LN_2, LOG2_E};

use naga::MathFunction as Math;

use super::half::ROUND_TO_HALF;
use super::lane_op::{LaneOp, Rule, lane_op};
use super::operators::{FIRST, OpRef};
use crate::backend::cpu::elementary::{
    acosh, asinh, atan2, atanh, cosh, exp2, log2, other_leg, pow, sin, sinh, tan, tanh,
};
use crate::kernel::ScalarType;

/// The mask of `insertBits`, from its offset and count.
pub(super) static BIT_FIELD: OpRef = lane_op!(|offset: u32, count: u32| -> u32 {
    let ones = if count < 32 { (1 << count) - 1 } else { u32::MAX };
    if offset < 32 { ones << offset } else { 0 }
});
/// The last step of `insertBits`: the bits of `new` where `mask` is set, and those of `old` elsewhere.
pub(super) static BLEND_BITS: OpRef = lane_op!(|old: u32, new: u32, mask: u32| -> u32 { old & !mask | new & mask });

/// `value * 2^exponent`, in three factors so that each is a normal `f64`. It is exact unless the result is subnormal,
/// where WGSL allows even zero.
#[inline(always)]
fn ldexp(value: f64, exponent: i32) -> f64 {
    let power = |exponent: i32| f64::from_bits(((exponent + 1023) as u64) << 52);
    let (exponent, third) = (exponent.clamp(-2100, 2100), exponent.clamp(-2100, 2100) / 3);
    value * power(third) * power(third) * power(exponent - 2 * third)
}

/// The exponent that `frexp` returns: `e` such that `value = f * 2^e` with `0.5 <= |f| < 1`, or 0 for zero, an infinity
/// or a NaN. A subnormal is scaled into the normal range first.
#[inline(always)]
fn exponent(value: f64) -> i32 {
    let field = |value: f64| (value.to_bits() >> 52 & 0x7ff) as i32;
    match field(value) {
        0 if value != 0.0 => field(ldexp(value, 64)) - 1022 - 64,
        0 | 0x7ff => 0,
        biased => biased - 1022,
    }
}

macro_rules! float_math {
    ($function:expr, $T:ty) => {
        match $function {
            Math::Abs => lane_op!(|a: $T| -> $T { a.abs() }),
            Math::Min => lane_op!(|a: $T, b: $T| -> $T { a.min(b) }),
            Math::Max => lane_op!(|a: $T, b: $T| -> $T { a.max(b) }),
            Math::Clamp => lane_op!(|a: $T, low: $T, high: $T| -> $T { a.max(low).min(high) }),
            Math::Floor => lane_op!(|a: $T| -> $T { a.floor() }),
            Math::Ceil => lane_op!(|a: $T| -> $T { a.ceil() }),
            Math::Trunc => lane_op!(|a: $T| -> $T { a.trunc() }),
            Math::Round => lane_op!(|a: $T| -> $T { a.round_ties_even() }),
            Math::Sqrt => lane_op!(|a: $T| -> $T { a.sqrt() }),
            Math::InverseSqrt => lane_op!(|a: $T| -> $T { 1.0 / a.sqrt() }),
            Math::Fma => lane_op!(|a: $T, b: $T, c: $T| -> $T { a.mul_add(b, c) }),
            Math::Sign => lane_op!(|a: $T| -> $T { if a.abs() > 0.0 { <$T>::copysign(1.0, a) } else { a } }),
            Math::Ldexp => lane_op!(|a: $T, exponent: i32| -> $T { ldexp(a.into(), exponent) as $T }),
            // This gives only the exponent. The compiler derives the fraction from it with `ldexp`.
            Math::Frexp => lane_op!(|a: $T| -> i32 { exponent(a.into()) }),
            _ => return None,
        }
    };
}

macro_rules! integer_math {
    ($function:expr, $T:ty, $rule:expr) => {
        match $function {
            Math::Min => lane_op!($rule, |a: $T, b: $T| -> $T { a.min(b) }),
            Math::Max => lane_op!($rule, |a: $T, b: $T| -> $T { a.max(b) }),
            Math::Clamp => lane_op!(|a: $T, low: $T, high: $T| -> $T { a.max(low).min(high) }),
            Math::ExtractBits => lane_op!(|a: $T, offset: u32, count: u32| -> $T {
                let count = count.min(32 - offset.min(32));
                if count == 0 { 0 } else { a.wrapping_shl(32 - offset - count).wrapping_shr(32 - count) }
            }),
            _ => return None,
        }
    };
}

/// The functions that WGSL defines for no type wider than `f32`. They are computed in `f64`, and rounded.
fn transcendental(function: Math) -> Option<OpRef> {
    Some(match function {
        Math::Exp => lane_op!(|a: f32| -> f32 { exp2(f64::from(a) * LOG2_E) as f32 }),
        Math::Exp2 => lane_op!(|a: f32| -> f32 { exp2(a.into()) as f32 }),
        Math::Log => lane_op!(|a: f32| -> f32 { (log2(a.into()) * LN_2) as f32 }),
        Math::Log2 => lane_op!(|a: f32| -> f32 { log2(a.into()) as f32 }),
        Math::Pow => lane_op!(|a: f32, b: f32| -> f32 { pow(a, b) }),
        Math::Sin => lane_op!(|a: f32| -> f32 { sin(a, 0.0) as f32 }),
        Math::Cos => lane_op!(|a: f32| -> f32 { sin(a, 0.25) as f32 }),
        Math::Tan => lane_op!(|a: f32| -> f32 { tan(a) }),
        Math::Asin => lane_op!(|a: f32| -> f32 { atan2(a.into(), other_leg(a)) }),
        Math::Acos => lane_op!(|a: f32| -> f32 { atan2(other_leg(a), a.into()) }),
        Math::Atan => lane_op!(|a: f32| -> f32 { atan2(a.into(), 1.0) }),
        Math::Atan2 => lane_op!(|a: f32, b: f32| -> f32 { atan2(a.into(), b.into()) }),
        Math::Sinh => lane_op!(|a: f32| -> f32 { sinh(a) }),
        Math::Cosh => lane_op!(|a: f32| -> f32 { cosh(a) }),
        Math::Tanh => lane_op!(|a: f32| -> f32 { tanh(a) }),
        Math::Asinh => lane_op!(|a: f32| -> f32 { asinh(a) }),
        Math::Acosh => lane_op!(|a: f32| -> f32 { acosh(a) }),
        Math::Atanh => lane_op!(|a: f32| -> f32 { atanh(a) }),
        Math::QuantizeToF16 => ROUND_TO_HALF,
        _ => return None,
    })
}

/// The lane op for `function` on scalars of `kind`, or `None` if there is no such single op.
pub(super) fn math(function: Math, kind: ScalarType) -> Option<OpRef> {
    if let Some(op) = transcendental(function) {
        return (kind == ScalarType::F32).then_some(op);
    }
    Some(match (kind, function) {
        (ScalarType::F32, _) => float_math!(function, f32),
        (ScalarType::F64, _) => float_math!(function, f64),
        (_, Math::CountLeadingZeros) => lane_op!(|a: u32| -> u32 { a.leading_zeros() }),
        (_, Math::CountTrailingZeros) => lane_op!(|a: u32| -> u32 { a.trailing_zeros() }),
        (_, Math::CountOneBits) => lane_op!(|a: u32| -> u32 { a.count_ones() }),
        (_, Math::ReverseBits) => lane_op!(|a: u32| -> u32 { a.reverse_bits() }),
        (_, Math::FirstTrailingBit) => lane_op!(|a: u32| -> u32 { if a == 0 { u32::MAX } else { a.trailing_zeros() } }),
        (ScalarType::I32, Math::Abs) => lane_op!(|a: i32| -> i32 { a.wrapping_abs() }),
        (ScalarType::I32, Math::Sign) => lane_op!(|a: i32| -> i32 { a.signum() }),
        (ScalarType::I32, Math::FirstLeadingBit) => {
            lane_op!(|a: i32| -> u32 { 31_u32.wrapping_sub((a ^ a >> 31).leading_zeros()) })
        }
        (ScalarType::I32, _) => integer_math!(function, i32, Rule::None),
        (_, Math::Abs) => FIRST,
        (_, Math::FirstLeadingBit) => {
            lane_op!(|a: u32| -> u32 { 31_u32.wrapping_sub(a.leading_zeros()) })
        }
        _ => integer_math!(function, u32, Rule::MinOrMax),
    })
}
