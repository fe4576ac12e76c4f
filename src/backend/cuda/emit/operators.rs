//! C formulas for WGSL's scalar operators, conversions and componentwise built-ins.
//!
//! No formula has undefined behaviour: signed arithmetic wraps through `unsigned`, and divisors and shifts are guarded.

use naga::{BinaryOperator as Binary, MathFunction as Math, UnaryOperator as Unary};

use crate::kernel::Kind;

/// A formula: the stem of its helper's name, and a C expression or statements in which `$0` to `$3` are the operands.
pub(super) type Formula = (&'static str, String);

pub(super) fn unary(op: Unary, kind: Kind) -> Formula {
    let (name, formula) = match (op, kind) {
        (Unary::Negate, Kind::I32) => ("negate", "int(0u - unsigned($0))"),
        (Unary::Negate, _) => ("negate", "-$0"),
        (Unary::LogicalNot, _) => ("not", "!$0"),
        (Unary::BitwiseNot, _) => ("not", "~$0"),
    };
    (name, formula.into())
}

pub(super) fn binary(op: Binary, kind: Kind) -> Formula {
    let (name, formula) = match (op, kind) {
        (Binary::Add, Kind::I32) => ("add", "int(unsigned($0) + unsigned($1))"),
        (Binary::Add, _) => ("add", "$0 + $1"),
        (Binary::Subtract, Kind::I32) => ("sub", "int(unsigned($0) - unsigned($1))"),
        (Binary::Subtract, _) => ("sub", "$0 - $1"),
        (Binary::Multiply, Kind::I32) => ("mul", "int(unsigned($0) * unsigned($1))"),
        (Binary::Multiply, _) => ("mul", "$0 * $1"),
        (Binary::Divide, Kind::I32) => ("div", "$1 == 0 ? $0 : $1 == -1 ? int(0u - unsigned($0)) : $0 / $1"),
        (Binary::Divide, Kind::U32) => ("div", "$0 / max($1, 1u)"),
        (Binary::Divide, _) => ("div", "$0 / $1"),
        (Binary::Modulo, Kind::I32) => ("rem", "$1 == 0 || $1 == -1 ? 0 : $0 % $1"),
        (Binary::Modulo, Kind::U32) => ("rem", "$0 % max($1, 1u)"),
        (Binary::Modulo, Kind::F16 | Kind::F32) => ("rem", "fmodf($0, $1)"),
        (Binary::Modulo, _) => ("rem", "fmod($0, $1)"),
        (Binary::Equal, _) => ("eq", "$0 == $1"),
        (Binary::NotEqual, _) | (Binary::ExclusiveOr, Kind::Bool) => ("ne", "$0 != $1"),
        (Binary::Less, _) => ("lt", "$0 < $1"),
        (Binary::LessEqual, _) => ("le", "$0 <= $1"),
        (Binary::Greater, _) => ("gt", "$0 > $1"),
        (Binary::GreaterEqual, _) => ("ge", "$0 >= $1"),
        (Binary::LogicalAnd, _) | (Binary::And, Kind::Bool) => ("and", "$0 && $1"),
        (Binary::LogicalOr, _) | (Binary::InclusiveOr, Kind::Bool) => ("or", "$0 || $1"),
        (Binary::And, _) => ("and", "$0 & $1"),
        (Binary::InclusiveOr, _) => ("or", "$0 | $1"),
        (Binary::ExclusiveOr, _) => ("xor", "$0 ^ $1"),
        (Binary::ShiftLeft, Kind::I32) => ("shl", "int(unsigned($0) << ($1 & 31u))"),
        (Binary::ShiftLeft, _) => ("shl", "$0 << ($1 & 31u)"),
        (Binary::ShiftRight, _) => ("shr", "$0 >> ($1 & 31u)"),
    };
    (name, formula.into())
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
pub(super) fn convert(from: Kind, to: Kind) -> Formula {
    let name = match to {
        Kind::Bool => "bool_from",
        Kind::U32 => "u32_from",
        Kind::I32 => "i32_from",
        Kind::F16 => "f16_from",
        Kind::F32 => "f32_from",
        Kind::F64 => "f64_from",
    };
    let (least, greatest) = match (from, to) {
        (Kind::F16, Kind::U32) => ("0.0", "65504.0"),
        (Kind::F16, Kind::I32) => ("-65504.0", "65504.0"),
        (Kind::F32, Kind::U32) => ("0.0", "4294967040.0"),
        (Kind::F32, Kind::I32) => ("-2147483648.0", "2147483520.0"),
        (Kind::F64, Kind::U32) => ("0.0", "4294967295.0"),
        (Kind::F64, Kind::I32) => ("-2147483648.0", "2147483647.0"),
        _ => return (name, format!("{}($0)", to.c())),
    };
    let (ty, f) = (to.c(), from.float_suffix());
    (name, format!("$0 != $0 ? 0 : {ty}(fmin{f}(fmax{f}($0, {least}{f}), {greatest}{f}))"))
}

/// A bitcast between two different 32-bit types.
pub(super) fn bitcast(from: Kind, to: Kind) -> Formula {
    let (name, formula) = match (from, to) {
        (Kind::F32, Kind::U32) => ("u32_bits", "__float_as_uint($0)"),
        (Kind::F32, _) => ("i32_bits", "__float_as_int($0)"),
        (Kind::U32, Kind::F32) => ("f32_bits", "__uint_as_float($0)"),
        (_, Kind::F32) => ("f32_bits", "__int_as_float($0)"),
        _ => return convert(from, to),
    };
    (name, formula.into())
}

/// The formula of a componentwise built-in, or `None` for any other.
pub(super) fn math(function: Math, kind: Kind) -> Option<Formula> {
    if (function, kind) == (Math::Sign, Kind::F16) {
        // C has no common type for an `f16` and a `float`.
        return Some(("sign", "$0 > 0 ? 1.0f : $0 < 0 ? -1.0f : float($0)".into()));
    }
    if kind.is_float() {
        let (name, formula) = float_math(function)?;
        return Some((name, formula.replace('#', kind.float_suffix())));
    }
    let (name, formula) = integer_math(function, kind)?;
    Some((name, formula.replace('#', kind.c())))
}

/// `#` stands for the suffix of the float type.
fn float_math(function: Math) -> Option<(&'static str, &'static str)> {
    Some(match function {
        Math::Abs => ("abs", "fabs#($0)"),
        Math::Min => ("min", "fmin#($0, $1)"),
        Math::Max => ("max", "fmax#($0, $1)"),
        Math::Clamp => ("clamp", "fmin#(fmax#($0, $1), $2)"),
        Math::Saturate => ("saturate", "fmin#(fmax#($0, 0.0#), 1.0#)"),
        Math::Cos => ("cos", "cos#($0)"),
        Math::Cosh => ("cosh", "cosh#($0)"),
        Math::Sin => ("sin", "sin#($0)"),
        Math::Sinh => ("sinh", "sinh#($0)"),
        Math::Tan => ("tan", "tan#($0)"),
        Math::Tanh => ("tanh", "tanh#($0)"),
        Math::Acos => ("acos", "acos#($0)"),
        Math::Asin => ("asin", "asin#($0)"),
        Math::Atan => ("atan", "atan#($0)"),
        Math::Atan2 => ("atan2", "atan2#($0, $1)"),
        Math::Asinh => ("asinh", "asinh#($0)"),
        Math::Acosh => ("acosh", "acosh#($0)"),
        Math::Atanh => ("atanh", "atanh#($0)"),
        Math::Radians => ("radians", "$0 * 0.017453292519943295#"),
        Math::Degrees => ("degrees", "$0 * 57.295779513082322#"),
        Math::Ceil => ("ceil", "ceil#($0)"),
        Math::Floor => ("floor", "floor#($0)"),
        Math::Round => ("round", "rint#($0)"),
        Math::Fract => ("fract", "$0 - floor#($0)"),
        Math::Trunc => ("trunc", "trunc#($0)"),
        Math::Ldexp => ("ldexp", "ldexp#($0, $1)"),
        Math::Exp => ("exp", "exp#($0)"),
        Math::Exp2 => ("exp2", "exp2#($0)"),
        Math::Log => ("log", "log#($0)"),
        Math::Log2 => ("log2", "log2#($0)"),
        Math::Pow => ("pow", "pow#($0, $1)"),
        Math::Sign => ("sign", "$0 > 0 ? 1.0# : $0 < 0 ? -1.0# : $0"),
        Math::Fma => ("fma", "fma#($0, $1, $2)"),
        Math::Mix => ("mix", "$0 * (1 - $2) + $1 * $2"),
        Math::Step => ("step", "$0 <= $1 ? 1.0# : 0.0#"),
        Math::SmoothStep => (
            "smoothstep",
            "const auto t = fmin#(fmax#(($2 - $0) / ($1 - $0), 0.0#), 1.0#); return t * t * (3 - 2 * t);",
        ),
        Math::Sqrt => ("sqrt", "sqrt#($0)"),
        Math::InverseSqrt => ("rsqrt", "rsqrt#($0)"),
        Math::QuantizeToF16 => ("quantize", "from_half(to_half($0))"),
        _ => return None,
    })
}

/// `#` stands for the integer type.
fn integer_math(function: Math, kind: Kind) -> Option<(&'static str, &'static str)> {
    Some(match (function, kind) {
        (Math::Abs, Kind::I32) => ("abs", "$0 < 0 ? int(0u - unsigned($0)) : $0"),
        (Math::Abs, _) => ("abs", "$0"),
        (Math::Min, _) => ("min", "min($0, $1)"),
        (Math::Max, _) => ("max", "max($0, $1)"),
        (Math::Clamp, _) => ("clamp", "min(max($0, $1), $2)"),
        (Math::Sign, _) => ("sign", "int($0 > 0) - int($0 < 0)"),
        (Math::CountLeadingZeros, _) => ("clz", "#(__clz(int($0)))"),
        (Math::CountTrailingZeros, _) => ("ctz", "#(__clz(int(__brev(unsigned($0)))))"),
        (Math::CountOneBits, _) => ("popcount", "#(__popc(unsigned($0)))"),
        (Math::ReverseBits, _) => ("reverse_bits", "#(__brev(unsigned($0)))"),
        (Math::FirstTrailingBit, _) => ("first_trailing_bit", "#(__ffs(int($0)) - 1)"),
        (Math::FirstLeadingBit, Kind::I32) => ("first_leading_bit", "31 - __clz($0 ^ ($0 >> 31))"),
        (Math::FirstLeadingBit, _) => ("first_leading_bit", "unsigned(31 - __clz(int($0)))"),
        (Math::ExtractBits, _) => (
            "extract_bits",
            "const unsigned n = min($2, 32u - min($1, 32u)); \
             return n == 0u ? 0 : #(unsigned($0) << (32u - $1 - n)) >> (32u - n);",
        ),
        (Math::InsertBits, _) => (
            "insert_bits",
            "const unsigned n = min($3, 32u - min($2, 32u)); if (n == 0u) return $0; \
             const unsigned mask = ~0u >> (32u - n) << $2; \
             return #((unsigned($0) & ~mask) | ((unsigned($1) << $2) & mask));",
        ),
        _ => return None,
    })
}
