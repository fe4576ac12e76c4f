//! WGSL's scalar operators and conversions as lane ops. They follow WGSL at the edges: integers wrap, a shift takes its
//! count modulo 32, a division by zero does not trap, and conversions to integers saturate.
//!
//! An op may name a [`Rule`]: the algebra by which the interpreter can find its result without a loop over the lanes.
//!
//! A register holds a Bool as a `u32` that is 0 or 1, and an f16 widened to `f32`. Callers of [`binary`] and [`unary`]
//! pass F32 for an f16, and round the result themselves. Those two would take F16 for an integer type.

use naga::{BinaryOperator as Binary, UnaryOperator as Unary};

use super::lane_op::{LaneOp, Rule, lane_op};
use crate::kernel::ScalarType;

/// Each op is a static, so two ops are the same exactly if their addresses are. `compile/fusion.rs` compares addresses
/// to recognise the ops that it fuses.
pub(super) type OpRef = &'static LaneOp;

pub(super) static ADD: OpRef = lane_op!(Rule::Add, |a: u32, b: u32| -> u32 { a.wrapping_add(b) });
pub(super) static SUBTRACT: OpRef = lane_op!(Rule::Subtract, |a: u32, b: u32| -> u32 { a.wrapping_sub(b) });
pub(super) static MULTIPLY: OpRef = lane_op!(Rule::Multiply, |a: u32, b: u32| -> u32 { a.wrapping_mul(b) });
pub(super) static MULTIPLY_ADD: OpRef =
    lane_op!(Rule::MultiplyAdd, |a: u32, b: u32, c: u32| -> u32 { a.wrapping_mul(b).wrapping_add(c) });
pub(super) static SHIFT_RIGHT: OpRef = lane_op!(Rule::ShiftRight, |a: u32, b: u32| -> u32 { a.wrapping_shr(b) });
pub(super) static SHIFT_LEFT: OpRef = lane_op!(Rule::ShiftLeft, |a: u32, b: u32| -> u32 { a.wrapping_shl(b) });
pub(super) static BIT_OR: OpRef = lane_op!(|a: u32, b: u32| -> u32 { a | b });
pub(super) static BIT_XOR: OpRef = lane_op!(|a: u32, b: u32| -> u32 { a ^ b });
pub(super) static BIT_AND: OpRef = lane_op!(Rule::BitAnd, |a: u32, b: u32| -> u32 { a & b });
/// Logical and, for Bools only. Its rule, which would be wrong for [`BIT_AND`], says that an argument of 0 decides the
/// result and that an argument of 1 leaves the other unchanged.
pub(super) static AND: OpRef = lane_op!(Rule::DecidedBy(0), |a: u32, b: u32| -> u32 { a & b });
/// Logical or, for Bools only. An argument of 1 decides the result.
pub(super) static OR: OpRef = lane_op!(Rule::DecidedBy(1), |a: u32, b: u32| -> u32 { a | b });
pub(super) static EQUAL: OpRef = lane_op!(Rule::Equality, |a: u32, b: u32| -> u32 { (a == b).into() });
pub(super) static NOT_EQUAL: OpRef = lane_op!(Rule::Equality, |a: u32, b: u32| -> u32 { (a != b).into() });
pub(super) static DIVIDE: OpRef = lane_op!(Rule::Divide, |a: u32, b: u32| -> u32 { quotient(a, b) });
/// `a % b`, or 0 if `b` is zero, as in WGSL: `b.max(1)` is the divisor that [`quotient`] used.
pub(super) static REMAINDER: OpRef =
    lane_op!(Rule::Remainder, |a: u32, b: u32| -> u32 { a.wrapping_sub(quotient(a, b).wrapping_mul(b.max(1))) });
/// Returns its first argument. It is `abs` of an unsigned integer, and folded over a subgroup it gives the first active
/// lane's value.
pub(super) static FIRST: OpRef = lane_op!(|a: u32| -> u32 { a });
pub(super) static LOW_WORD: OpRef = lane_op!(|a: u64| -> u32 { a as u32 });
pub(super) static HIGH_WORD: OpRef = lane_op!(|a: u64| -> u32 { (a >> 32) as u32 });
pub(super) static JOIN_WORDS: OpRef = lane_op!(|low: u32, high: u32| -> u64 { u64::from(high) << 32 | u64::from(low) });

/// `a / b`, or `a` if `b` is zero. Integer division does not vectorise, so this divides in `f64`, where every `u32` is
/// exact and the rounding error is too small to change the truncated result.
#[inline(always)]
fn quotient(a: u32, b: u32) -> u32 {
    // SAFETY: the divisor is at least 1, so the quotient is finite and lies in `0..=a`, which fits a `u32`.
    unsafe { (f64::from(a) / f64::from(b.max(1))).to_int_unchecked() }
}

/// The signed quotient and remainder, computed in `f64` like [`quotient`]. WGSL divides by 1 where a CPU would trap.
#[inline(always)]
fn signed_division(a: i32, b: i32) -> (i32, i32) {
    let divisor = if (b == 0) | (a == i32::MIN) & (b == -1) { 1 } else { b };
    // SAFETY: the divisor is not zero and `i32::MIN / -1` is excluded, so the quotient is finite and fits an `i32`.
    let quotient: i32 = unsafe { (f64::from(a) / f64::from(divisor)).to_int_unchecked() };
    (quotient, a.wrapping_sub(quotient.wrapping_mul(divisor)))
}

/// WGSL's `select`, on 64-bit values if `wide` and otherwise on 32-bit ones.
pub(super) fn select(wide: bool) -> OpRef {
    if wide {
        lane_op!(Rule::Select, |no: u64, yes: u64, condition: u32| -> u64 { if condition == 0 { no } else { yes } })
    } else {
        lane_op!(Rule::Select, |no: u32, yes: u32, condition: u32| -> u32 { if condition == 0 { no } else { yes } })
    }
}

/// The op for `<`, `<=`, `>` or `>=` on `$T`. For any other operator, it returns `None` from the calling function.
macro_rules! order {
    ($op:expr, $T:ty, $rule:expr) => {
        match $op {
            Binary::Less => lane_op!($rule, |a: $T, b: $T| -> u32 { (a < b).into() }),
            Binary::LessEqual => lane_op!($rule, |a: $T, b: $T| -> u32 { (a <= b).into() }),
            Binary::Greater => lane_op!($rule, |a: $T, b: $T| -> u32 { (a > b).into() }),
            Binary::GreaterEqual => lane_op!($rule, |a: $T, b: $T| -> u32 { (a >= b).into() }),
            _ => return None,
        }
    };
}

macro_rules! float_binary {
    ($op:expr, $T:ty) => {
        match $op {
            Binary::Add => lane_op!(|a: $T, b: $T| -> $T { a + b }),
            Binary::Subtract => lane_op!(|a: $T, b: $T| -> $T { a - b }),
            Binary::Multiply => lane_op!(|a: $T, b: $T| -> $T { a * b }),
            Binary::Divide => lane_op!(|a: $T, b: $T| -> $T { a / b }),
            Binary::Modulo => lane_op!(|a: $T, b: $T| -> $T { a % b }),
            Binary::Equal => lane_op!(|a: $T, b: $T| -> u32 { (a == b).into() }),
            Binary::NotEqual => lane_op!(|a: $T, b: $T| -> u32 { (a != b).into() }),
            other => order!(other, $T, Rule::None),
        }
    };
}

/// The op for a binary operator on `kind`, which is not F16. `None` means that the type has no such operator.
pub(super) fn binary(op: Binary, kind: ScalarType) -> Option<OpRef> {
    Some(match (kind, op) {
        (ScalarType::F32, _) => float_binary!(op, f32),
        (ScalarType::F64, _) => float_binary!(op, f64),
        (ScalarType::Bool, Binary::And | Binary::LogicalAnd) => AND,
        (ScalarType::Bool, Binary::InclusiveOr | Binary::LogicalOr) => OR,
        (_, Binary::Add) => ADD,
        (_, Binary::Subtract) => SUBTRACT,
        (_, Binary::Multiply) => MULTIPLY,
        (_, Binary::And) => BIT_AND,
        (_, Binary::InclusiveOr) => BIT_OR,
        (_, Binary::ExclusiveOr) => BIT_XOR,
        (_, Binary::ShiftLeft) => SHIFT_LEFT,
        (_, Binary::Equal) => EQUAL,
        (_, Binary::NotEqual) => NOT_EQUAL,
        (ScalarType::I32, Binary::Divide) => lane_op!(|a: i32, b: i32| -> i32 { signed_division(a, b).0 }),
        (ScalarType::I32, Binary::Modulo) => lane_op!(|a: i32, b: i32| -> i32 { signed_division(a, b).1 }),
        (ScalarType::I32, Binary::ShiftRight) => lane_op!(|a: i32, b: u32| -> i32 { a.wrapping_shr(b) }),
        (ScalarType::I32, _) => order!(op, i32, Rule::None),
        (_, Binary::Divide) => DIVIDE,
        (_, Binary::Modulo) => REMAINDER,
        (_, Binary::ShiftRight) => SHIFT_RIGHT,
        _ => order!(op, u32, Rule::Order),
    })
}

/// The op for a unary operator on `kind`, which is not F16.
pub(super) fn unary(op: Unary, kind: ScalarType) -> OpRef {
    match (op, kind) {
        (Unary::Negate, ScalarType::F32) => lane_op!(|a: f32| -> f32 { -a }),
        (Unary::Negate, ScalarType::F64) => lane_op!(|a: f64| -> f64 { -a }),
        (Unary::Negate, _) => lane_op!(|a: u32| -> u32 { a.wrapping_neg() }),
        (Unary::LogicalNot, _) => lane_op!(|a: u32| -> u32 { a ^ 1 }),
        (Unary::BitwiseNot, _) => lane_op!(|a: u32| -> u32 { !a }),
    }
}

/// A conversion from a float to an integer. WGSL clamps to `$greatest`, the greatest value that both types can
/// represent: from `f32` to `i32` that is 2^31 - 128. Rust's `as` would give `i32::MAX` there, and would not vectorise.
macro_rules! saturating {
    ($From:ty, $To:ty, $greatest:expr) => {
        saturating!($From, $To, <$To>::MIN as $From, $greatest)
    };
    ($From:ty, $To:ty, $least:expr, $greatest:expr) => {
        lane_op!(|a: $From| -> $To {
            let number = if a.is_nan() { 0.0 } else { a };
            let least = $least;
            let above = if number > least { number } else { least };
            // SAFETY: NaN was replaced by zero, and the value is clamped to bounds that lie in the integer's range.
            unsafe { (if above < $greatest { above } else { $greatest }).to_int_unchecked() }
        })
    };
}

/// The op that converts a value. `None` is no failure here: it means that the register's bits stay as they are, so no
/// op is needed. Rounding to f16 is left to the caller.
pub(super) fn convert(from: ScalarType, to: ScalarType) -> Option<OpRef> {
    Some(match (from, to) {
        _ if from == to => return None,
        (ScalarType::F16, ScalarType::U32) => saturating!(f32, u32, 65_504.0),
        (ScalarType::F16, ScalarType::I32) => saturating!(f32, i32, -65_504.0, 65_504.0),
        (ScalarType::F16, _) => return convert(ScalarType::F32, to),
        (_, ScalarType::F16) => return convert(from, ScalarType::F32),
        (ScalarType::Bool | ScalarType::U32 | ScalarType::I32, ScalarType::U32 | ScalarType::I32) => return None,
        (ScalarType::F32, ScalarType::Bool) => lane_op!(|a: f32| -> u32 { (a != 0.0).into() }),
        (ScalarType::F64, ScalarType::Bool) => lane_op!(|a: f64| -> u32 { (a != 0.0).into() }),
        (_, ScalarType::Bool) => lane_op!(|a: u32| -> u32 { (a != 0).into() }),
        (ScalarType::F32, ScalarType::U32) => saturating!(f32, u32, 4_294_967_040.0),
        (ScalarType::F32, ScalarType::I32) => saturating!(f32, i32, 2_147_483_520.0),
        (ScalarType::F64, ScalarType::U32) => saturating!(f64, u32, 4_294_967_295.0),
        (ScalarType::F64, ScalarType::I32) => saturating!(f64, i32, 2_147_483_647.0),
        (ScalarType::F64, _) => lane_op!(|a: f64| -> f32 { a as f32 }),
        (ScalarType::F32, _) => lane_op!(|a: f32| -> f64 { a.into() }),
        (ScalarType::I32, ScalarType::F32) => lane_op!(|a: i32| -> f32 { a as f32 }),
        (ScalarType::I32, ScalarType::F64) => lane_op!(|a: i32| -> f64 { a.into() }),
        (_, ScalarType::F32) => lane_op!(|a: u32| -> f32 { a as f32 }),
        (_, ScalarType::F64) => lane_op!(|a: u32| -> f64 { a.into() }),
    })
}
