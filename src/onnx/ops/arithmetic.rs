//! Elementwise arithmetic, comparisons, logic and casts.

use std::f64::consts::LN_2;

use super::{ANY, BOOL, OpCall, Operator, SAME, Schema};
use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::{DType, Operand, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("Abs", 1..=1, SAME, |_, _| unary(Tensor::abs)),
    ("Acos", 1..=1, SAME, |_, _| unary(Tensor::acos)),
    ("Acosh", 1..=1, SAME, |_, _| unary(|x| rounded_once(x, acosh))),
    ("Add", 2..=2, SAME, |_, _| binary("add")),
    ("And", 2..=2, SAME, |_, _| binary("and")),
    ("Asin", 1..=1, SAME, |_, _| unary(Tensor::asin)),
    ("Asinh", 1..=1, SAME, |_, _| unary(|x| rounded_once(x, asinh))),
    ("Atan", 1..=1, SAME, |_, _| unary(Tensor::atan)),
    ("Atanh", 1..=1, SAME, |_, _| unary(|x| rounded_once(x, |x| x.log1p()?.sub(x.neg()?.log1p()?)?.mul(0.5)))),
    ("BitCast", 1..=1, |node, _| node.attribute("to"), bit_cast),
    ("BitShift", 2..=2, SAME, bit_shift),
    ("BitwiseAnd", 2..=2, SAME, |_, _| binary("and")),
    ("BitwiseNot", 1..=1, SAME, |_, _| unary(Tensor::not)),
    ("BitwiseOr", 2..=2, SAME, |_, _| binary("or")),
    ("BitwiseXor", 2..=2, SAME, |_, _| binary("xor")),
    ("Cast", 1..=1, |node, _| node.attribute("to"), cast),
    ("CastLike", 2..=2, |node, _| node.input(1), cast_like),
    ("Ceil", 1..=1, SAME, |_, _| unary(Tensor::ceil)),
    ("Clip", 1..=3, SAME, clip),
    ("Cos", 1..=1, SAME, |_, _| unary(Tensor::cos)),
    ("Cosh", 1..=1, SAME, |_, _| unary(Tensor::cosh)),
    ("Div", 2..=2, SAME, |_, _| binary("div")),
    ("Equal", 2..=2, BOOL, |_, _| binary("eq")),
    ("Erf", 1..=1, SAME, |_, _| unary(|x| as_float(x)?.erf()?.cast(x.dtype()))),
    ("Exp", 1..=1, SAME, |_, _| unary(Tensor::exp)),
    ("Floor", 1..=1, SAME, |_, _| unary(Tensor::floor)),
    ("Greater", 2..=2, BOOL, |_, _| binary("gt")),
    ("GreaterOrEqual", 2..=2, BOOL, |_, _| binary("ge")),
    ("IsInf", 1..=1, BOOL, is_inf),
    ("IsNaN", 1..=1, BOOL, |_, _| unary(Tensor::is_nan)),
    ("Less", 2..=2, BOOL, |_, _| binary("lt")),
    ("LessOrEqual", 2..=2, BOOL, |_, _| binary("le")),
    ("Log", 1..=1, SAME, |_, _| unary(Tensor::log)),
    ("Max", 1..=ANY, SAME, |_, _| binary("maximum")),
    ("Mean", 1..=ANY, SAME, |_, _| Ok(Operator::new(mean))),
    ("Min", 1..=ANY, SAME, |_, _| binary("minimum")),
    ("Mod", 2..=2, SAME, modulo),
    ("Mul", 2..=2, SAME, |_, _| binary("mul")),
    ("Neg", 1..=1, SAME, |_, _| unary(Tensor::neg)),
    ("Not", 1..=1, SAME, |_, _| unary(Tensor::not)),
    ("Or", 2..=2, SAME, |_, _| binary("or")),
    ("Pow", 2..=2, SAME, |_, _| Ok(Operator::new(pow))),
    ("Reciprocal", 1..=1, SAME, |_, _| unary(Tensor::recip)),
    ("Round", 1..=1, SAME, |_, _| unary(Tensor::round)),
    ("Sign", 1..=1, SAME, |_, _| unary(Tensor::sign)),
    ("Sin", 1..=1, SAME, |_, _| unary(Tensor::sin)),
    ("Sinh", 1..=1, SAME, |_, _| unary(Tensor::sinh)),
    ("Sqrt", 1..=1, SAME, |_, _| unary(Tensor::sqrt)),
    ("Sub", 2..=2, SAME, |_, _| binary("sub")),
    ("Sum", 1..=ANY, SAME, |_, _| binary("add")),
    ("Tan", 1..=1, SAME, |_, _| unary(Tensor::tan)),
    (
        "Where",
        3..=3,
        |node, _| node.shared_from(1),
        |_, _| Ok(Operator::new(|call| call.input(0)?.where_cond(call.input(1)?, call.input(2)?))),
    ),
    ("Xor", 2..=2, SAME, |_, _| binary("xor")),
];

/// Above this, `x² + 1` equals `x²` even in F64, so `asinh` and `acosh` are `log(2x)`. That form needs no square, which
/// could overflow.
const LARGE: f64 = 1e9;

pub(super) fn unary(op: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Result<Operator> {
    Ok(Operator::new(move |call| op(call.input(0)?)))
}

/// Runs `ops` on a half type in F32, and rounds only the final result.
pub(super) fn rounded_once(x: &Tensor, ops: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    ops(&x.widened()?)?.cast(x.dtype())
}

/// Casts an integer or a Bool tensor to F32, and leaves a float tensor as it is.
pub(super) fn as_float(x: &Tensor) -> Result<Tensor> {
    x.cast(if x.dtype().is_float() { x.dtype() } else { DType::F32 })
}

/// Casts an integer tensor to a float dtype that keeps all of its digits, and leaves a float tensor as it is.
///
/// F64 has 53 bits. An I64 may use 48 of them, which leaves room for the rounding errors of a weighted sum.
pub(super) fn as_exact_float(x: &Tensor) -> Result<Tensor> {
    let wide =
        if matches!(x.dtype(), DType::I32 | DType::U32 | DType::I64) { x.cast(DType::F64) } else { as_float(x) }?;
    if x.dtype() == DType::I64 && !x.is_empty() {
        let largest: f64 = wide.abs()?.max(..)?.to_scalar()?;
        ensure!(
            largest <= 2_f64.powi(48),
            InvalidArgument,
            "it computes in F64, which is exact only for I64 elements within ±2^48, and one has the magnitude \
             {largest:e}; subtract an offset from the elements first"
        );
    }
    Ok(wide)
}

fn binary(op: &'static str) -> Result<Operator> {
    Ok(Operator::new(move |call| fold(op, call)))
}

/// Applies a binary op to all the inputs, from left to right.
fn fold(op: &'static str, call: &OpCall) -> Result<Tensor> {
    (1..call.inputs.len()).try_fold(call.input(0)?.clone(), |x, index| x.apply(op, &[call.operand(index, &x)?]))
}

/// The sum is taken in F32 for a half type, in which it could overflow although the mean does not.
fn mean(call: &OpCall) -> Result<Tensor> {
    let dtype = call.input(0)?.dtype();
    let add = |sum: Tensor, index| {
        let term = call.input(index)?;
        ensure!(term.dtype() == dtype, DType, "{dtype} and {} do not mix", term.dtype());
        sum.add(term.widened()?)
    };
    rounded_once(call.input(0)?, |first| (1..call.inputs.len()).try_fold(first.clone(), add)?.div(call.inputs.len()))
}

/// `asinh(x) = sign(x) * log1p(|x| + x² / (sqrt(x² + 1) + 1))`, a form that stays accurate near 0.
fn asinh(x: &Tensor) -> Result<Tensor> {
    let (size, square) = (x.abs()?, x.mul(x)?);
    let excess = square.div(square.add(1)?.sqrt()?.add(1)?)?;
    log_of_double(&size, &size.add(excess)?)?.mul(x.sign()?)
}

/// `acosh(x) = log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1))`, a form that stays accurate near 1.
fn acosh(x: &Tensor) -> Result<Tensor> {
    let above_one = x.sub(1)?;
    log_of_double(x, &above_one.add(above_one.sqrt()?.mul(x.add(1)?.sqrt()?)?)?)
}

/// `log1p(rest)`, except that it is `log(2 * size)` where `size` is above [`LARGE`], since `rest` may have overflowed
/// there.
fn log_of_double(size: &Tensor, rest: &Tensor) -> Result<Tensor> {
    let is_large = size.gt(LARGE)?;
    let log = is_large.where_cond(size, rest)?.log1p()?;
    log.add(is_large.cast(size.dtype())?.mul(LN_2)?)
}

fn bit_shift(attributes: &Attributes, _: u32) -> Result<Operator> {
    attributes.required("direction", Attributes::string)?;
    binary(attributes.choice("direction", &[("LEFT", "shl"), ("RIGHT", "shr")])?)
}

/// These two attributes affect only casts to float8 types, which are refused anyway.
fn take_float8_options(attributes: &Attributes) -> Result<()> {
    attributes.int("saturate")?;
    attributes.choice("round_mode", &[("up", ()), ("down", ()), ("nearest", ())])
}

fn cast(attributes: &Attributes, _: u32) -> Result<Operator> {
    take_float8_options(attributes)?;
    let dtype = attributes.required("to", Attributes::dtype)?;
    unary(move |x| x.cast(dtype))
}

fn cast_like(attributes: &Attributes, _: u32) -> Result<Operator> {
    take_float8_options(attributes)?;
    Ok(Operator::new(|call| call.input(0)?.cast(call.input(1)?.dtype())).shape_inputs(&[1]))
}

fn clip(attributes: &Attributes, opset: u32) -> Result<Operator> {
    if opset < 11 {
        let (low, high) = (attributes.float_or("min", f32::MIN)?, attributes.float_or("max", f32::MAX)?);
        return Ok(unary(move |x| x.clamp(low, high))?.at_most_inputs(1));
    }
    Ok(Operator::new(|call| {
        let mut x = call.input(0)?.clone();
        for (index, op) in [(1, "maximum"), (2, "minimum")] {
            if call.optional(index).is_some() {
                let bound = call.single(index)?;
                x = x.apply(op, &[call.known_number(index)?.map_or(bound.into(), Operand::from)])?;
            }
        }
        Ok(x)
    }))
}

fn is_inf(attributes: &Attributes, _: u32) -> Result<Operator> {
    let signs = (attributes.flag_or("detect_negative", true)?, attributes.flag_or("detect_positive", true)?);
    unary(move |x| match signs {
        (true, false) => x.eq(f64::NEG_INFINITY),
        (false, true) => x.eq(f64::INFINITY),
        (both, _) => x.is_inf()?.and(both),
    })
}

fn modulo(attributes: &Attributes, _: u32) -> Result<Operator> {
    if attributes.flag_or("fmod", false)? {
        return binary("rem");
    }
    // As in Python, the result has the sign of the divisor.
    Ok(Operator::new(|call| {
        let (rest, divisor) = (fold("rem", call)?, call.input(1)?);
        let divisor = divisor.broadcast_to(rest.shape())?;
        rest.ne(0)?.and(rest.lt(0)?.xor(divisor.lt(0)?)?)?.where_cond(rest.add(divisor)?, rest)
    }))
}

/// The exponent's dtype may differ from the base's. The result has the dtype of the base.
fn pow(call: &OpCall) -> Result<Tensor> {
    let (base, exponent) = (call.input(0)?, call.input(1)?);
    ensure!(base.dtype() != DType::Bool, DType, "the base must be a number, not Bool");
    let known = call.known_number(1)?.filter(|_| exponent.rank() <= base.rank());
    let whole_power = || base.cast(DType::I64)?.pow(exponent.cast(DType::I64)?);
    match known.map(|number| number.to_f64()) {
        Some(2.0) => base.mul(base),
        Some(3.0) => rounded_once(base, |x| x.mul(x)?.mul(x)),
        _ if base.dtype() == exponent.dtype() => fold("pow", call),
        // Casting a large integer exponent to a float can lose its last bit, which decides the sign of the result. So
        // the even and the odd part are applied separately.
        _ if base.dtype().is_float() && !exponent.dtype().is_float() => rounded_once(base, |x| {
            let odd = exponent.rem(2)?;
            x.pow(exponent.sub(&odd)?.cast(x.dtype())?)?.mul(x.pow(odd.cast(x.dtype())?)?)
        }),
        _ if base.dtype().is_float() => rounded_once(base, |x| x.pow(exponent.cast(x.dtype())?)),
        _ if !exponent.dtype().is_float() => whole_power()?.cast(base.dtype()),
        _ => {
            let exponent = exponent.widened()?;
            let power = base.cast(exponent.dtype())?.pow(&exponent)?;
            // A root such as `27 ^ (1/3)` may come out an ulp short, and must not be truncated to the integer below.
            let ulps = 2.0 * if exponent.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
            let is_whole = power.sub(power.round()?)?.abs()?.le(power.abs()?.mul(ulps)?)?;
            let power = is_whole.where_cond(power.round()?, &power)?.cast(DType::I64)?;
            exponent.eq(exponent.trunc()?)?.where_cond(whole_power()?, power)?.cast(base.dtype())
        }
    }
}

/// No op reinterprets bits, so the bytes pass through the host.
fn bit_cast(attributes: &Attributes, _: u32) -> Result<Operator> {
    let dtype = attributes.required("to", Attributes::dtype)?;
    unary(move |x| {
        ensure!(x.dtype().size() == dtype.size(), DType, "{} and {dtype} do not have the same width", x.dtype());
        // A Bool tensor may hold only 0 and 1.
        let stored = if dtype == DType::Bool { DType::U8 } else { dtype };
        Tensor::from_bytes(&x.to_bytes()?, x.shape(), stored, x.device())?.cast(dtype)
    })
}
