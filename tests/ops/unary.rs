//! Tests the elementwise ops of one operand. Their table of f64 references, `unary_table!`, is shared with `wgtensor
//! check`, and expands to calls of the functions and builder methods in this file.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use test_support::{Outcome, Suite};
use wgtensor::unary_table;
use wgtensor::{DType, Result, Tensor};

use crate::kit::{Array, Case, Expected, Input, Num, Values, Want, any_shapes, conform, conform_as, edges};

macro_rules! rows {
    ($($op:ident => $reference:expr;)*) => {
        &[
            $($reference.of(stringify!($op), Tensor::$op),)*
            reference(|x| if x < 0.0 { 0.1 * x } else { x }).of("leaky_relu", |x| x.leaky_relu(0.1)),
        ]
    };
}

pub const UNARY: &[Unary] = unary_table!(rows);

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn gelu_tanh(x: f64) -> f64 {
    x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x))
}

fn up_to_one(x: f64) -> f64 {
    x.abs().min(1.0)
}

/// A unary op, with its references for floats and for integers.
pub struct Unary {
    pub name: &'static str,
    pub op: fn(&Tensor) -> Result<Tensor>,
    float: fn(f64) -> f64,
    integer: Option<fn(i64, DType) -> i64>,
    scale: Option<fn(f64) -> f64>,
    gives_bool: bool,
}

/// Starts a row of the table from its reference for floats. [`Unary::of`] adds the op.
const fn reference(float: fn(f64) -> f64) -> Unary {
    Unary { name: "", op: Tensor::eval, float, integer: None, scale: None, gives_bool: false }
}

impl Unary {
    const fn of(self, name: &'static str, op: fn(&Tensor) -> Result<Tensor>) -> Unary {
        Unary { name, op, ..self }
    }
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
            Num::Float(x) => Want { scale: self.scale.map(|scale| scale(x)), ..Num::Float((self.float)(x)).into() },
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
