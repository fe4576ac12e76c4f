//! C formulas for WGSL's scalar operators, conversions and componentwise built-ins.
//!
//! No formula has undefined behaviour: signed arithmetic wraps through `unsigned`, and divisors and shifts are guarded.

use naga::{BinaryOperator as Binary, MathFunction as Math, UnaryOperator as Unary};

use super::types::Shape;
use crate::kernel::ScalarType;

/// A formula: the stem of its helper's name, and a C expression or statements in which `$0` to `$3` are the operands.
pub(super) type Formula = (String, String);

pub(super) fn unary(op: Unary, kind: ScalarType) -> Formula {
    let (name, formula) = match (op, kind) {
        (Unary::Negate, ScalarType::I32) => ("negate", "int(0u - unsigned($0))"),
        (Unary::Negate, _) => ("negate", "-$0"),
        (Unary::LogicalNot, _) => ("not", "!$0"),
        (Unary::BitwiseNot, _) => ("not", "~$0"),
    };
    (name.into(), formula.into())
}

pub(super) fn binary(op: Binary, kind: ScalarType) -> Formula {
    let (name, formula) = match (op, kind) {
        (Binary::Add, ScalarType::I32) => ("add", "int(unsigned($0) + unsigned($1))"),
        (Binary::Add, _) => ("add", "$0 + $1"),
        (Binary::Subtract, ScalarType::I32) => ("sub", "int(unsigned($0) - unsigned($1))"),
        (Binary::Subtract, _) => ("sub", "$0 - $1"),
        (Binary::Multiply, ScalarType::I32) => ("mul", "int(unsigned($0) * unsigned($1))"),
        (Binary::Multiply, _) => ("mul", "$0 * $1"),
        (Binary::Divide, ScalarType::I32) => ("div", "$1 == 0 ? $0 : $1 == -1 ? int(0u - unsigned($0)) : $0 / $1"),
        (Binary::Divide, ScalarType::U32) => ("div", "$0 / max($1, 1u)"),
        (Binary::Divide, _) => ("div", "$0 / $1"),
        (Binary::Modulo, ScalarType::I32) => ("rem", "$1 == 0 || $1 == -1 ? 0 : $0 % $1"),
        (Binary::Modulo, ScalarType::U32) => ("rem", "$0 % max($1, 1u)"),
        (Binary::Modulo, ScalarType::F16 | ScalarType::F32) => ("rem", "fmodf($0, $1)"),
        (Binary::Modulo, _) => ("rem", "fmod($0, $1)"),
        (Binary::Equal, _) => ("eq", "$0 == $1"),
        (Binary::NotEqual, _) | (Binary::ExclusiveOr, ScalarType::Bool) => ("ne", "$0 != $1"),
        (Binary::Less, _) => ("lt", "$0 < $1"),
        (Binary::LessEqual, _) => ("le", "$0 <= $1"),
        (Binary::Greater, _) => ("gt", "$0 > $1"),
        (Binary::GreaterEqual, _) => ("ge", "$0 >= $1"),
        (Binary::LogicalAnd, _) | (Binary::And, ScalarType::Bool) => ("and", "$0 && $1"),
        (Binary::LogicalOr, _) | (Binary::InclusiveOr, ScalarType::Bool) => ("or", "$0 || $1"),
        (Binary::And, _) => ("and", "$0 & $1"),
        (Binary::InclusiveOr, _) => ("or", "$0 | $1"),
        (Binary::ExclusiveOr, _) => ("xor", "$0 ^ $1"),
        (Binary::ShiftLeft, ScalarType::I32) => ("shl", "int(unsigned($0) << ($1 & 31u))"),
        (Binary::ShiftLeft, _) => ("shl", "$0 << ($1 & 31u)"),
        (Binary::ShiftRight, _) => ("shr", "$0 >> ($1 & 31u)"),
    };
    (name.into(), formula.into())
}

/// The unguarded form of an operator on `u32`, if this constant right operand makes the guard needless.
pub(super) fn unchecked(op: Binary, right: u32) -> Option<&'static str> {
    match (op, right) {
        (Binary::Divide, 1..) => Some("$0 / $1"),
        (Binary::Modulo, 1..) => Some("$0 % $1"),
        (Binary::ShiftLeft, ..32) => Some("$0 << $1"),
        (Binary::ShiftRight, ..32) => Some("$0 >> $1"),
        _ => None,
    }
}

/// A value conversion. From a float to an integer, it saturates at the last integer that the float type holds exactly,
/// and NaN gives 0.
pub(super) fn convert(from: ScalarType, to: ScalarType) -> Formula {
    let name = format!("{}_from", Shape { kind: to, size: 1 }.label());
    let (least, greatest) = match (from, to) {
        (ScalarType::F16, ScalarType::U32) => ("0.0", "65504.0"),
        (ScalarType::F16, ScalarType::I32) => ("-65504.0", "65504.0"),
        (ScalarType::F32, ScalarType::U32) => ("0.0", "4294967040.0"),
        (ScalarType::F32, ScalarType::I32) => ("-2147483648.0", "2147483520.0"),
        (ScalarType::F64, ScalarType::U32) => ("0.0", "4294967295.0"),
        (ScalarType::F64, ScalarType::I32) => ("-2147483648.0", "2147483647.0"),
        _ => return (name, format!("{}($0)", to.c())),
    };
    let (ty, f) = (to.c(), from.float_suffix());
    (name, format!("$0 != $0 ? 0 : {ty}(fmin{f}(fmax{f}($0, {least}{f}), {greatest}{f}))"))
}

/// A bitcast between two different 32-bit types.
pub(super) fn bitcast(from: ScalarType, to: ScalarType) -> Formula {
    let (name, formula) = match (from, to) {
        (ScalarType::F32, ScalarType::U32) => ("u32_bits", "__float_as_uint($0)"),
        (ScalarType::F32, _) => ("i32_bits", "__float_as_int($0)"),
        (ScalarType::U32, ScalarType::F32) => ("f32_bits", "__uint_as_float($0)"),
        (_, ScalarType::F32) => ("f32_bits", "__int_as_float($0)"),
        _ => return convert(from, to),
    };
    (name.into(), formula.into())
}

/// The formula of a componentwise built-in, or `None` for any other.
pub(super) fn math(function: Math, kind: ScalarType) -> Option<Formula> {
    use Math::*;
    let name = format!("{function:?}").to_lowercase();
    let formula = match (function, kind) {
        // C has no common type for an `f16` and a `float`.
        (Sign, ScalarType::F16) => "$0 > 0 ? 1.0f : $0 < 0 ? -1.0f : float($0)".into(),
        // These take only floats, and have the same names in C.
        (
            Cos | Cosh | Sin | Sinh | Tan | Tanh | Acos | Asin | Atan | Asinh | Acosh | Atanh | Ceil | Floor | Trunc
            | Exp | Exp2 | Log | Log2 | Sqrt,
            _,
        ) => format!("{name}{}($0)", kind.float_suffix()),
        _ if kind.is_float() => float_math(function)?.replace('#', kind.float_suffix()),
        _ => integer_math(function, kind)?.replace('#', kind.c()),
    };
    Some((name, formula))
}

/// `#` stands for the suffix of the float type.
fn float_math(function: Math) -> Option<&'static str> {
    Some(match function {
        Math::Abs => "fabs#($0)",
        Math::Min => "fmin#($0, $1)",
        Math::Max => "fmax#($0, $1)",
        Math::Clamp => "fmin#(fmax#($0, $1), $2)",
        Math::Saturate => "fmin#(fmax#($0, 0.0#), 1.0#)",
        Math::Atan2 => "atan2#($0, $1)",
        Math::Radians => "$0 * 0.017453292519943295#",
        Math::Degrees => "$0 * 57.295779513082322#",
        Math::Round => "rint#($0)",
        Math::Fract => "$0 - floor#($0)",
        Math::Ldexp => "ldexp#($0, $1)",
        Math::Pow => "pow#($0, $1)",
        Math::Sign => "$0 > 0 ? 1.0# : $0 < 0 ? -1.0# : $0",
        Math::Fma => "fma#($0, $1, $2)",
        Math::Mix => "$0 * (1 - $2) + $1 * $2",
        Math::Step => "$0 <= $1 ? 1.0# : 0.0#",
        Math::SmoothStep => {
            "const auto t = fmin#(fmax#(($2 - $0) / ($1 - $0), 0.0#), 1.0#); return t * t * (3 - 2 * t);"
        }
        Math::InverseSqrt => "rsqrt#($0)",
        Math::QuantizeToF16 => "from_half(to_half($0))",
        _ => return None,
    })
}

/// `#` stands for the integer type.
fn integer_math(function: Math, kind: ScalarType) -> Option<&'static str> {
    Some(match (function, kind) {
        (Math::Abs, ScalarType::I32) => "$0 < 0 ? int(0u - unsigned($0)) : $0",
        (Math::Abs, _) => "$0",
        (Math::Min, _) => "min($0, $1)",
        (Math::Max, _) => "max($0, $1)",
        (Math::Clamp, _) => "min(max($0, $1), $2)",
        (Math::Sign, _) => "int($0 > 0) - int($0 < 0)",
        (Math::CountLeadingZeros, _) => "#(__clz(int($0)))",
        (Math::CountTrailingZeros, _) => "#(__clz(int(__brev(unsigned($0)))))",
        (Math::CountOneBits, _) => "#(__popc(unsigned($0)))",
        (Math::ReverseBits, _) => "#(__brev(unsigned($0)))",
        (Math::FirstTrailingBit, _) => "#(__ffs(int($0)) - 1)",
        (Math::FirstLeadingBit, ScalarType::I32) => "31 - __clz($0 ^ ($0 >> 31))",
        (Math::FirstLeadingBit, _) => "unsigned(31 - __clz(int($0)))",
        (Math::ExtractBits, _) => {
            "const unsigned n = min($2, 32u - min($1, 32u)); \
             return n == 0u ? 0 : #(unsigned($0) << (32u - $1 - n)) >> (32u - n);"
        }
        (Math::InsertBits, _) => {
            "const unsigned n = min($3, 32u - min($2, 32u)); if (n == 0u) return $0; \
             const unsigned mask = ~0u >> (32u - n) << $2; \
             return #((unsigned($0) & ~mask) | ((unsigned($1) << $2) & mask));"
        }
        _ => return None,
    })
}
