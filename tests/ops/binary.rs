//! Tests the elementwise ops of two and three operands, with broadcasting and with scalar operands.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::{DType, ErrorKind, Operand, Result, Tensor};

use crate::kit::*;

/// Each binary op, with its reference.
#[rustfmt::skip]
pub const BINARY: &[Binary] = &[
    row("add", |a, b| a.add(b), Rule::Arithmetic(|a, b| a + b, i64::wrapping_add)),
    row("sub", |a, b| a.sub(b), Rule::Arithmetic(|a, b| a - b, i64::wrapping_sub)),
    row("mul", |a, b| a.mul(b), Rule::Arithmetic(|a, b| a * b, i64::wrapping_mul)),
    row("div", |a, b| a.div(b), Rule::Arithmetic(|a, b| a / b, |a, b| a.checked_div(b).unwrap_or(a))),
    row("rem", |a, b| a.rem(b), Rule::Arithmetic(|a, b| a % b, |a, b| a.checked_rem(b).unwrap_or(0))),
    row("pow", |a, b| a.pow(b), Rule::Arithmetic(libm::pow, integer_power)),
    row("atan2", |a, b| a.atan2(b), Rule::Arithmetic(f64::atan2, |_, _| unreachable!())),
    row("minimum", |a, b| a.minimum(b), Rule::Choice(Num::minimum)),
    row("maximum", |a, b| a.maximum(b), Rule::Choice(Num::maximum)),
    row("eq", |a, b| a.eq(b), Rule::Comparison(&[Some(Equal)])),
    row("ne", |a, b| a.ne(b), Rule::Comparison(&[Some(Less), Some(Greater), None])),
    row("lt", |a, b| a.lt(b), Rule::Comparison(&[Some(Less)])),
    row("le", |a, b| a.le(b), Rule::Comparison(&[Some(Less), Some(Equal)])),
    row("gt", |a, b| a.gt(b), Rule::Comparison(&[Some(Greater)])),
    row("ge", |a, b| a.ge(b), Rule::Comparison(&[Some(Greater), Some(Equal)])),
    row("and", |a, b| a.and(b), Rule::Bits(|a, b| a & b)),
    row("or", |a, b| a.or(b), Rule::Bits(|a, b| a | b)),
    row("xor", |a, b| a.xor(b), Rule::Bits(|a, b| a ^ b)),
    // The result is wrapped to the dtype afterwards, so the 64-bit rule for oversized shifts serves every width.
    row("shl", |a, b| a.shl(b), Rule::Bits(|a, b| if (0..64).contains(&b) { a << b } else { 0 })),
    row("shr", |a, b| a.shr(b), Rule::Bits(|a, b| a >> if (0..64).contains(&b) { b } else { 63 })),
];

/// A wrapping power by repeated squaring. A negative exponent gives 0, unless the base is 1 or -1.
fn integer_power(base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    (0..64).rev().fold(1, |power: i64, bit| {
        power.wrapping_mul(power).wrapping_mul(if exponent >> bit & 1 == 1 { base } else { 1 })
    })
}

pub struct Binary {
    pub name: &'static str,
    pub op: fn(&Tensor, Operand) -> Result<Tensor>,
    rule: Rule,
}

/// How the reference computes one element.
enum Rule {
    /// One function for floats, and one for integers.
    Arithmetic(fn(f64, f64) -> f64, fn(i64, i64) -> i64),
    /// The result is one of the two operands.
    Choice(fn(Num, Num) -> Num),
    /// The orderings for which the result is true. `None` means that an operand is NaN.
    Comparison(&'static [Option<Ordering>]),
    Bits(fn(i64, i64) -> i64),
}

const fn row(name: &'static str, op: fn(&Tensor, Operand) -> Result<Tensor>, rule: Rule) -> Binary {
    Binary { name, op, rule }
}

impl Binary {
    pub fn reference(&self, a: &Array, b: &Array) -> Expected {
        let dtype = if let Rule::Comparison(_) = self.rule { DType::Bool } else { a.dtype };
        Array::from_fn(dtype, &common_shape(&[&a.shape, &b.shape]), |index| {
            match (&self.rule, a.at(index), b.at(index)) {
                (Rule::Arithmetic(f, _), Num::Float(a), Num::Float(b)) => Num::Float(f(a, b)).into(),
                (Rule::Arithmetic(_, f) | Rule::Bits(f), a, b) => Num::Int(f(a.int(), b.int())).into(),
                (Rule::Choice(f), a, b) => Want::either_zero(f(a, b)),
                (Rule::Comparison(orders), a, b) => Num::from(orders.contains(&a.compare(b))).into(),
            }
        })
    }
}

/// A tensor or a number, with its values on the host.
struct Argument {
    array: Array,
    tensor: Option<Tensor>,
}

impl Argument {
    /// A scalar one time in five, and otherwise a tensor that broadcasts to `shape`.
    fn random(case: &mut Case, shape: &[usize]) -> Outcome<Argument> {
        if case.rng.one_in(5) {
            let array = Values::Any.array(case.dtype, &[], &mut case.rng);
            case.note(|_| array.values[0]);
            return Ok(Argument { array, tensor: None });
        }
        Argument::tensor(case, shape)
    }

    fn tensor(case: &mut Case, shape: &[usize]) -> Outcome<Argument> {
        let shape = case.rng.broadcastable(shape);
        let Input { array, tensor } = case.input(&shape, Values::Any)?;
        Ok(Argument { array, tensor: Some(tensor) })
    }

    fn operand(&self) -> Operand {
        self.tensor.as_ref().map_or_else(|| self.array.values[0].into(), Operand::from)
    }
}

pub fn register(suite: &mut Suite) {
    for binary in BINARY {
        conform(suite, binary.name, any_shapes(), |case, shape| {
            let own = if case.rng.one_in(4) { case.rng.broadcastable(shape) } else { shape.clone() };
            let (a, b) = (case.input(&own, Values::Any)?, Argument::random(case, shape)?);
            case.check(|| (binary.op)(&a.tensor, b.operand()), || binary.reference(&a, &b.array))
        });
        conform_as(suite, binary.name, "holds_for_every_pair_of_edges", [()], |case, _| {
            let edges = edges(case.dtype);
            let side = |axis: usize| Array::from_fn(case.dtype, &[edges.len(); 2], |index| edges[index[axis]]);
            let (a, b) = (side(0), side(1));
            let (a, b) = (case.dense(a)?, case.dense(b)?);
            case.check(|| (binary.op)(&a.tensor, (&b.tensor).into()), || binary.reference(&a, &b))
        });
    }
    conform(suite, "clamp", any_shapes(), |case, shape| clamp(case, shape));
    conform(suite, "where_cond", any_shapes(), |case, shape| where_cond(case, shape));
    tests_on!(suite, Target::ALL;
        a_number_takes_the_tensors_dtype,
        small_whole_powers_are_exact,
        two_numbers_give_where_cond_f32_or_i32,
    );
    tests!(suite; operators_mean_the_methods, operands_that_do_not_fit_are_named);
}

fn clamp(case: &mut Case, shape: &[usize]) -> Outcome {
    let x = case.input(shape, Values::Any)?;
    let (low, high) = (Argument::random(case, shape)?, Argument::random(case, shape)?);
    let at = |i: &[usize]| Want::either_zero(x.at(i).maximum(low.array.at(i)).minimum(high.array.at(i)));
    case.check(|| x.tensor.clamp(low.operand(), high.operand()), || Array::from_fn(x.dtype, shape, at))
}

fn where_cond(case: &mut Case, shape: &[usize]) -> Outcome {
    let mut sides = [Argument::tensor(case, shape)?, Argument::random(case, shape)?];
    sides.rotate_left(case.rng.below(2));
    let [yes, no] = &sides;
    let own = case.rng.broadcastable(shape);
    let condition = case.input_of(DType::Bool, &own, Values::Any)?;
    let shape = common_shape(&[&condition.shape, &yes.array.shape, &no.array.shape]);
    let at = |i: &[usize]| {
        if condition.at(i).is_true() { yes.array.at(i) } else { no.array.at(i) }
    };
    case.check(
        || condition.tensor.where_cond(yes.operand(), no.operand()),
        || Array::from_fn(yes.array.dtype, &shape, at),
    )
}

fn a_number_takes_the_tensors_dtype(target: Target) -> Outcome {
    let device = target.open()?;
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::F64] {
        let tenth = Tensor::full([1], 0.1, dtype, &device)?;
        assert_values(&tenth, &[dtype.fit(Num::Float(0.1)).float()], 0.0)?;
        assert_values(&tenth.eq(0.1)?, &[1.0], 0.0)?;
        assert_values(&tenth.sub(0.1)?, &[0.0], 0.0)?;
    }
    assert_eq!(vector(&[1_u8], &device)?.add(2.0)?.to_vec::<u8>()?, [3]);
    assert_eq!(vector(&[1_u32], &device)?.add(u32::MAX)?.to_vec::<u32>()?, [0]);
    assert_eq!(vector(&[true, false], &device)?.xor(true)?.to_vec::<bool>()?, [false, true]);
    Ok(())
}

fn small_whole_powers_are_exact(target: Target) -> Outcome {
    let x = vector(&[-3.0_f32, -1.0, 0.0, 2.0, 10.0], &target.open()?)?;
    assert_values(&x.pow(0)?, &[1.0; 5], 0.0)?;
    assert_values(&x.pow(1)?, &[-3.0, -1.0, 0.0, 2.0, 10.0], 0.0)?;
    assert_values(&x.pow(2)?, &[9.0, 1.0, 0.0, 4.0, 100.0], 0.0)?;
    assert_values(&x.pow(3)?, &[-27.0, -1.0, 0.0, 8.0, 1000.0], 0.0)
}

fn two_numbers_give_where_cond_f32_or_i32(target: Target) -> Outcome {
    let condition = vector(&[true, false], &target.open()?)?;
    assert_eq!(condition.where_cond(1, -2)?.to_vec::<i32>()?, [1, -2]);
    assert_eq!(condition.where_cond(1, 0.5)?.to_vec::<f32>()?, [1.0, 0.5]);
    assert_eq!(condition.where_cond(0.0, f64::NEG_INFINITY)?.to_vec::<f32>()?, [0.0, f32::NEG_INFINITY]);
    Ok(())
}

fn operators_mean_the_methods() -> Outcome {
    let device = Target::Cpu.open()?;
    let (a, b) = (vector(&[6.0_f32, 8.0], &device)?, vector(&[2.0_f32, -4.0], &device)?);
    assert_values(&(&a + &b)?, &[8.0, 4.0], 0.0)?;
    assert_values(&(&a - &b)?, &[4.0, 12.0], 0.0)?;
    assert_values(&(&a * 0.5)?, &[3.0, 4.0], 0.0)?;
    assert_values(&(&a / b)?, &[3.0, -2.0], 0.0)?;
    assert_values(&(-&a)?, &[-6.0, -8.0], 0.0)
}

fn operands_that_do_not_fit_are_named() -> Outcome {
    let device = Target::Cpu.open()?;
    let x = ones(&[2, 3], &device)?;
    let of = |dtype| Tensor::ones([3], dtype, &device);
    refuses(x.add(ones(&[2, 4], &device)?), ErrorKind::Shape, "add", &["[2, 3]", "[2, 4]"]);
    refuses(x.add(of(DType::F64)?), ErrorKind::DType, "add", &["F32", "F64", "cast"]);
    refuses(x.lt(of(DType::I32)?), ErrorKind::DType, "lt", &["F32", "I32"]);
    refuses(x.clamp(0, of(DType::F16)?), ErrorKind::DType, "clamp", &["F32", "F16"]);
    refuses(x.where_cond(1, 2), ErrorKind::DType, "where_cond", &["F32", "Bool"]);
    refuses(x.gt(0)?.where_cond(&x, of(DType::U8)?), ErrorKind::DType, "where_cond", &["F32", "U8"]);
    refuses(x.mul(ones(&[3], &Target::CpuUntuned.open()?)?), ErrorKind::DeviceMismatch, "mul", &["to_device"]);

    refuses(of(DType::U8)?.add(256), ErrorKind::DType, "add", &["256", "U8"]);
    refuses(of(DType::U32)?.mul(-1), ErrorKind::DType, "mul", &["-1", "U32"]);
    refuses(of(DType::I32)?.mul(0.5), ErrorKind::DType, "mul", &["0.5", "I32"]);
    refuses(of(DType::I32)?.eq(1_i64 << 31), ErrorKind::DType, "eq", &["2147483648", "I32"]);
    refuses(of(DType::I8)?.add(f64::NAN), ErrorKind::DType, "add", &["NaN", "I8"]);
    refuses(of(DType::I64)?.add(u64::MAX), ErrorKind::DType, "add", &["18446744073709551615", "I64"]);
    refuses(of(DType::I64)?.add(9223372036854775808.0), ErrorKind::DType, "add", &["I64"]);
    Ok(())
}
