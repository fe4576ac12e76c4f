//! The elementwise ops of one operand, one row each.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use wgtensor::{DType, Result, Tensor};

use crate::kit::{Array, Case, Expected, Input, Num, Values, Want, any_shapes, conform, conform_as, edges};
use crate::support::{Outcome, Suite};

#[rustfmt::skip]
pub const UNARY: &[Unary] = &[
    row("neg", Tensor::neg, |x| -x).integers(|i, _| i.wrapping_neg()),
    row("abs", Tensor::abs, f64::abs).integers(|i, _| i.wrapping_abs()),
    row("sign", Tensor::sign, |x| if x == 0.0 { 0.0 } else { x.signum() }).integers(|i, _| i.signum()).scale(|_| 0.0),
    row("sqrt", Tensor::sqrt, f64::sqrt),
    row("rsqrt", Tensor::rsqrt, |x| x.sqrt().recip()),
    row("recip", Tensor::recip, f64::recip),
    row("exp", Tensor::exp, f64::exp),
    row("expm1", Tensor::expm1, f64::exp_m1),
    row("log", Tensor::log, f64::ln),
    row("log2", Tensor::log2, f64::log2),
    row("log10", Tensor::log10, f64::log10),
    row("log1p", Tensor::log1p, f64::ln_1p),
    row("sin", Tensor::sin, f64::sin),
    row("cos", Tensor::cos, f64::cos),
    row("tan", Tensor::tan, f64::tan),
    row("asin", Tensor::asin, f64::asin),
    row("acos", Tensor::acos, f64::acos),
    row("atan", Tensor::atan, f64::atan),
    row("sinh", Tensor::sinh, f64::sinh),
    row("cosh", Tensor::cosh, f64::cosh),
    row("tanh", Tensor::tanh, f64::tanh),
    row("erf", Tensor::erf, libm::erf),
    row("floor", Tensor::floor, f64::floor).integers(|i, _| i),
    row("ceil", Tensor::ceil, f64::ceil).integers(|i, _| i),
    row("round", Tensor::round, f64::round_ties_even).integers(|i, _| i),
    row("trunc", Tensor::trunc, f64::trunc).integers(|i, _| i),
    row("relu", Tensor::relu, |x| if x < 0.0 { 0.0 } else { x }).integers(|i, _| i.max(0)).scale(|_| 0.0),
    row("leaky_relu", |x| x.leaky_relu(0.1), |x| if x < 0.0 { 0.1 * x } else { x }),
    row("gelu", Tensor::gelu, |x| 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2)).scale(up_to_one),
    row("gelu_tanh", Tensor::gelu_tanh, gelu_tanh).scale(up_to_one),
    row("silu", Tensor::silu, |x| x * sigmoid(x)).scale(up_to_one),
    row("sigmoid", Tensor::sigmoid, sigmoid),
    row("softplus", Tensor::softplus, |x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
    row("is_nan", Tensor::is_nan, |x| x.is_nan() as u8 as f64).integers(|_, _| 0).gives_bool(),
    row("is_inf", Tensor::is_inf, |x| x.is_infinite() as u8 as f64).integers(|_, _| 0).gives_bool(),
    row("not", Tensor::not, |_| unreachable!()).integers(|i, dtype| if dtype == DType::Bool { 1 - i } else { !i }),
];

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn gelu_tanh(x: f64) -> f64 {
    x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x))
}

fn up_to_one(x: f64) -> f64 {
    x.abs().min(1.0)
}

pub struct Unary {
    pub name: &'static str,
    pub op: fn(&Tensor) -> Result<Tensor>,
    float: fn(f64) -> f64,
    integer: Option<fn(i64, DType) -> i64>,
    scale: Option<fn(f64) -> f64>,
    gives_bool: bool,
}

const fn row(name: &'static str, op: fn(&Tensor) -> Result<Tensor>, float: fn(f64) -> f64) -> Unary {
    Unary { name, op, float, integer: None, scale: None, gives_bool: false }
}

impl Unary {
    const fn integers(self, integer: fn(i64, DType) -> i64) -> Unary {
        Unary { integer: Some(integer), ..self }
    }

    /// The [`Want::scale`] of the result, from the operand.
    const fn scale(self, scale: fn(f64) -> f64) -> Unary {
        Unary { scale: Some(scale), ..self }
    }

    const fn gives_bool(self) -> Unary {
        Unary { gives_bool: true, ..self }
    }

    pub fn reference(&self, x: &Array) -> Expected {
        let dtype = if self.gives_bool { DType::Bool } else { x.dtype };
        x.map(dtype, |number| match number {
            Num::Float(x) => Want { value: Num::Float((self.float)(x)), scale: self.scale.map(|scale| scale(x)) },
            Num::Int(i) => Num::Int(self.integer.expect("a reference for integers")(i, x.dtype)).into(),
        })
    }

    fn check(&self, case: &mut Case, x: &Input) -> Outcome {
        case.check(|| (self.op)(&x.tensor), || self.reference(x))
    }
}

pub fn register(suite: &mut Suite) {
    for unary in UNARY {
        conform(suite, unary.name, any_shapes(), |case, shape| {
            let x = case.input(shape, Values::Any)?;
            unary.check(case, &x)
        });
        conform_as(suite, unary.name, "holds_over_the_whole_range", [8192], |case, &len| {
            let mut sweep = Values::Any.array(case.dtype, &[len], &mut case.rng);
            sweep.values.iter_mut().zip(edges(case.dtype)).for_each(|(slot, edge)| *slot = edge);
            let x = case.dense(sweep)?;
            unary.check(case, &x)
        });
    }
}
