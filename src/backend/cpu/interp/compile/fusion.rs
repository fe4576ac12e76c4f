//! Fuses common pairs of ops into one, which saves a pass over the lanes.
//!
//! A fused op gives the same bits as the two ops: `a * b + c` still rounds twice. The first op is left in place, and is
//! removed later as dead code if nothing else reads it.

use std::ptr;

use naga::BinaryOperator::{self as Binary, Add, Greater, GreaterEqual, Less, LessEqual, Multiply, Subtract};

use super::operators;
use crate::backend::cpu::interp::lane_op::{LaneOp, Rule, lane_op};
use crate::backend::cpu::interp::program::Reg;
use crate::kernel::ScalarType;

/// An op and its arguments.
pub(super) type Applied = (&'static LaneOp, [Reg; 3]);

fn is(op: &LaneOp, operator: Binary, kind: ScalarType) -> bool {
    operators::binary(operator, kind).is_some_and(|other| ptr::eq(op, other))
}

/// Fuses `second` with the op that computed one of its arguments, if such a fused op exists. `origin` finds the op
/// behind a register.
pub(super) fn fuse((second, [x, y, z]): Applied, origin: impl Fn(Reg) -> Option<Applied>) -> Option<Applied> {
    if ptr::eq(second, operators::select(false)) {
        let (comparison, [a, b, _]) = origin(z)?;
        let [or_else, instead] = selections(comparison)?;
        return (x == a).then_some((instead, [a, b, y])).or((y == a).then_some((or_else, [a, b, x])));
    }
    if let Some(fused) = squares((second, [x, y, z]), &origin) {
        return Some(fused);
    }
    let with_product = |kind: ScalarType, product: Reg, other: Reg, op| {
        let (_, [a, b, _]) = origin(product).filter(|(first, _)| is(first, Multiply, kind))?;
        Some((op, [a, b, other]))
    };
    let either_way = |kind, op| with_product(kind, y, x, op).or_else(|| with_product(kind, x, y, op));
    if is(second, Add, ScalarType::U32) {
        either_way(ScalarType::U32, operators::MULTIPLY_ADD)
    } else if is(second, Add, ScalarType::F32) {
        either_way(ScalarType::F32, lane_op!(|a: f32, b: f32, c: f32| -> f32 { a * b + c }))
    } else if is(second, Subtract, ScalarType::F32) {
        with_product(ScalarType::F32, y, x, lane_op!(|a: f32, b: f32, c: f32| -> f32 { c - a * b }))
            .or_else(|| with_product(ScalarType::F32, x, y, lane_op!(|a: f32, b: f32, c: f32| -> f32 { a * b - c })))
    } else {
        None
    }
}

/// Fuses sums and differences of squares, which every `length` and `dot(v, v)` has.
fn squares((op, [x, y, _]): Applied, origin: &impl Fn(Reg) -> Option<Applied>) -> Option<Applied> {
    let operands =
        |value, operator| origin(value).filter(|(op, _)| is(op, operator, ScalarType::F32)).map(|(_, it)| it);
    let root = |value| operands(value, Multiply).and_then(|[a, b, _]| (a == b).then_some(a));
    let last = root(y)?;
    match (root(x), is(op, Add, ScalarType::F32)) {
        (Some(a), true) => Some((lane_op!(|a: f32, b: f32| -> f32 { a * a + b * b }), [a, last, a])),
        (Some(a), false) if is(op, Subtract, ScalarType::F32) => {
            Some((lane_op!(|a: f32, b: f32| -> f32 { a * a - b * b }), [a, last, a]))
        }
        (None, true) => {
            let [a, b, _] = operands(x, Add)?;
            Some((lane_op!(|a: f32, b: f32, c: f32| -> f32 { a * a + b * b + c * c }), [root(a)?, root(b)?, last]))
        }
        _ => None,
    }
}

/// For a comparison of `a` with `b`, the fused ops `if a op b { a } else { other }` and `if a op b { other } else { a
/// }`.
///
/// Unsigned comparisons are not fused. They mostly compare affine indices, which takes no pass over the lanes at all.
fn selections(comparison: &LaneOp) -> Option<[&'static LaneOp; 2]> {
    macro_rules! each_order {
        ($kind:expr, $T:ty) => {
            each_order!($kind, $T, Less <, LessEqual <=, Greater >, GreaterEqual >=)
        };
        ($kind:expr, $T:ty, $($operator:ident $sign:tt),*) => {$(
            if is(comparison, $operator, $kind) {
                return Some([
                    lane_op!(|a: $T, b: $T, other: $T| -> $T { if a $sign b { a } else { other } }),
                    lane_op!(|a: $T, b: $T, other: $T| -> $T { if a $sign b { other } else { a } }),
                ]);
            }
        )*};
    }
    each_order!(ScalarType::I32, i32);
    each_order!(ScalarType::F32, f32);
    None
}
