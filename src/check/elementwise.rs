//! The elementwise cases: each scalar function in F32, the code that is specific to other dtypes, and each way in which
//! the shader indexes its operands.

use super::case::{Arguments, CHAIN};
use super::contract::{Contract, DTYPES};
use super::input::Layout::{Offset, Reversed, Strided, Transposed};
use super::input::{Input, random};
use super::unary::{UNARY, Unary};
use super::{Case, scales};
use crate::DType::{self, BF16, Bool, F16, F32, F64, I32, I64};
use crate::{Result, Tensor};

type Binary = (&'static str, fn(&Tensor, &Tensor) -> Result<Tensor>);

macro_rules! unary {
    ($($op:ident)*) => { [$((stringify!($op), Tensor::$op as fn(&Tensor) -> _)),*] };
}

macro_rules! binary {
    ($($op:ident)*) => { [$((stringify!($op), (|a, b| a.$op(b)) as fn(&Tensor, &Tensor) -> _)),*] };
}

const BINARY: &[Binary] =
    &binary! { add sub mul div rem pow atan2 minimum maximum eq ne lt le gt ge and or xor shl shr };

/// Large enough for all the edge values. The count is odd, so it ends inside a workgroup and inside a packed word.
const SHAPE: [usize; 2] = [3, 257];

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let first_dtype = |op| Contract::of(op).dtypes[0];
    cases.extend(UNARY.iter().map(|&op| unary(op, first_dtype(op.0))));
    cases.extend(BINARY.iter().map(|&op| binary(op, first_dtype(op.0))));
    cases.extend([
        Case::new("leaky_relu", [random(SHAPE).edges()], |x| x[0].leaky_relu(0.125)),
        Case::new("clamp", [random(SHAPE).edges()], |x| x[0].clamp(-1, 0.5)),
        Case::new("where_cond", [random([3, 1]).of(Bool), random(SHAPE).edges()], |x| x[0].where_cond(&x[1], 7)),
    ]);

    // F64 has its own polynomials and bit tricks, which these cases reach. F16 and BF16 only round the F32 results.
    cases.extend(unary!(sqrt exp log sin atan erf).map(|op| unary(op, F64)));
    cases.extend(binary!(div pow).map(|op| binary(op, F64)));
    cases.extend([unary(("gelu", Tensor::gelu), F16), unary(("silu", Tensor::silu), BF16)]);
    cases.extend([F16, BF16, F64].map(float_chain));
    cases.extend(DTYPES.into_iter().filter(|dtype| !dtype.is_float()).map(integer_chain));

    let casts = DTYPES[1..].iter().map(|&to| (F32, to)).chain([F16, F64, I32, I64].map(|from| (from, F32)));
    cases.extend(casts.map(|(from, to)| {
        let values = if from.is_float() { random(SHAPE).within(-300.0, 300.0) } else { random(SHAPE) };
        Case::new("cast", [values.of(from).edges()], move |x| x[0].cast(to)).remark(format!("to {to}"))
    }));

    let layouts: [[Input; 2]; 6] = [
        [random([5, 1025]), random([1025])],
        [random([33, 65]).laid(Transposed), random([33, 1])],
        [random([7, 5, 3]).laid(Reversed), random([5, 3]).laid(Strided)],
        [random([2, 1, 3, 2, 2, 1, 2, 3]).laid(Transposed), random([3, 1, 2, 5, 1, 3]).laid(Offset)],
        [random([5, 258]).of(F16).laid(Offset), random([258]).of(F16)],
        [random([0, 3]), random([3])],
    ];
    cases.extend(layouts.map(|inputs| Case::new("add", inputs, |x| x[0].add(&x[1]))));
    cases.push(
        Case::new(CHAIN, [random(SHAPE).edges(), random(SHAPE).crossed_edges(), random(SHAPE)], |x| {
            x[0].mul(&x[1])?.add(&x[2])?.sub(&x[2])?.add(x[0].sub(&x[0])?)
        })
        .remark("neither contracted nor reordered"),
    );
    cases
}

fn unary((op, function): Unary, dtype: DType) -> Case {
    let values = match op {
        "sqrt" | "rsqrt" | "log" | "log2" | "log10" | "log1p" => random(SHAPE).within(0.0, 10.0),
        "asin" | "acos" => random(SHAPE).within(-1.0, 1.0),
        _ => random(SHAPE).within(-8.0, 8.0),
    };
    let case = Case::new(op, [values.of(dtype).edges()], move |x| function(&x[0]));
    if matches!(op, "gelu" | "gelu_tanh" | "silu") { case.scale(scales::gate) } else { case }
}

fn binary((op, function): Binary, dtype: DType) -> Case {
    let (left, right) = match op {
        "pow" => (random(SHAPE).within(0.0, 10.0), random(SHAPE).within(-8.0, 8.0)),
        "shl" | "shr" => (random(SHAPE), random(SHAPE).within(-2.0, 35.0)),
        _ => (random(SHAPE), random(SHAPE)),
    };
    Case::new(op, [left.of(dtype).edges(), right.of(dtype).crossed_edges()], move |x| function(&x[0], &x[1]))
}

/// A fused chain, which must round to the dtype after each op.
fn float_chain(dtype: DType) -> Case {
    let inputs = [random(SHAPE).of(dtype).within(-9.0, 9.0).edges(), random(SHAPE).of(dtype).crossed_edges()];
    Case::new(CHAIN, inputs, |x| x[0].mul(&x[1])?.add(x[0].round()?)?.sub(x[0].maximum(&x[1])?.floor()?))
        .remark("rounds after each op")
}

/// A chain of every op that the dtype has. The results are combined by `xor`, so a wrong bit in any one shows in the output.
fn integer_chain(dtype: DType) -> Case {
    let has = move |op: &str| Contract::of(op).dtypes.contains(&dtype);
    let small = if dtype == Bool { random(SHAPE) } else { random(SHAPE).within(-3.0, 67.0) };
    let inputs = [random(SHAPE).edges(), random(SHAPE).crossed_edges(), small].map(|input| input.of(dtype));
    let all = move |x: &Arguments| {
        let unary = UNARY.iter().filter(|(op, _)| has(op)).map(|(_, function)| function(&x[0]));
        let binary = BINARY.iter().filter(|(op, _)| has(op)).map(|(op, function)| match *op {
            "pow" | "shl" | "shr" | "div" => function(&x[0], &x[2]),
            _ => function(&x[0], &x[1]),
        });
        unary.chain(binary).try_fold(x[2].clone(), |joined, result| joined.xor(result?.cast(dtype)?))
    };
    Case::new(CHAIN, inputs, all).remark("every op")
}
