//! Matches ReLU, both forms of GELU, and SiLU, whether each is one operator or is written out as several nodes.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::fusion::Fusion;
use super::pattern::{Match, inputs_of};
use crate::onnx::graph::ValueId;
use crate::onnx::ops::fused::apply_activation;

/// The coefficients of `1`, `x`, `x²` and `x³`.
type Cubic = [f64; 4];

// GELU is `0.5 x (1 + erf(x / √2))`, and its approximation is `0.5 x (1 + tanh(√(2/π) (x + 0.044715 x³)))`.
const ERF_ARGUMENT: Cubic = [0.0, FRAC_1_SQRT_2, 0.0, 0.0];
const TANH_SLOPE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const TANH_ARGUMENT: Cubic = [0.0, TANH_SLOPE, 0.0, TANH_SLOPE * 0.044715];
/// The most levels of nodes in a polynomial. It is enough for `c * (x + d * x * x * x)`, however that is bracketed.
const CUBIC_DEPTH: usize = 5;

/// A matched activation: the name of its function in `shaders/scalar/`, and its operand.
#[derive(Clone, Copy)]
pub(super) struct Activation {
    pub name: &'static str,
    pub operand: ValueId,
}

pub(super) fn rule(found: &mut Match, root: ValueId) -> Option<Fusion> {
    let Activation { name, operand } = activation(found, root)?;
    Some(Fusion::new(operand, [], move |frame| apply_activation(frame, name, operand)))
}

/// Matches an activation that computes `value`. Only those that every tuned product has as an epilogue are matched.
pub(super) fn activation(found: &mut Match, value: ValueId) -> Option<Activation> {
    [relu, gelu_operator, swish_operator, silu, gelu]
        .into_iter()
        .find_map(|form| found.attempt(|found| form(found, value)))
}

fn relu(found: &mut Match, value: ValueId) -> Option<Activation> {
    found.inputs(value, "Relu").map(|[operand]| Activation { name: "relu", operand })
}

fn gelu_operator(found: &mut Match, value: ValueId) -> Option<Activation> {
    let node = found.node(value, "Gelu")?;
    let name = if node.attributes.string("approximate").ok()? == Some("tanh") { "gelu_tanh" } else { "gelu" };
    inputs_of(node).map(|[operand]| Activation { name, operand })
}

fn swish_operator(found: &mut Match, value: ValueId) -> Option<Activation> {
    let node = found.node(value, "Swish").filter(|node| node.attributes.float_or("alpha", 1.0).ok() == Some(1.0))?;
    inputs_of(node).map(|[operand]| Activation { name: "silu", operand })
}

/// `x * Sigmoid(x)`.
fn silu(found: &mut Match, value: ValueId) -> Option<Activation> {
    found.commuted(value, "Mul", |found, operand, gate| {
        (found.inputs(gate, "Sigmoid")? == [operand]).then_some(Activation { name: "silu", operand })
    })
}

/// Matches `0.5 * x * gate(x)`, where the 0.5 may multiply either factor or their product.
fn gelu(found: &mut Match, value: ValueId) -> Option<Activation> {
    let of_product = found.attempt(|found| {
        let product = halved(found, value)?;
        found.commuted(product, "Mul", gelu_gate)
    });
    of_product.or_else(|| {
        found.commuted(value, "Mul", |found, half, other| {
            let whole = halved(found, half)?;
            found.attempt(|found| gelu_gate(found, whole, other)).or_else(|| gelu_gate(found, other, whole))
        })
    })
}

fn halved(found: &mut Match, value: ValueId) -> Option<ValueId> {
    found.scaled(value).filter(|&(_, factor)| factor == 0.5).map(|(whole, _)| whole)
}

/// Matches `gate` as `1 + Erf(p)` or `1 + Tanh(p)`, where `p` is GELU's polynomial in `operand`.
fn gelu_gate(found: &mut Match, operand: ValueId, gate: ValueId) -> Option<Activation> {
    let curve = found.commuted(gate, "Add", |found, one, curve| found.exactly(one, 1.0).map(|()| curve))?;
    let (name, expected, [argument]) = match found.inputs(curve, "Erf") {
        Some(argument) => ("gelu", ERF_ARGUMENT, argument),
        None => ("gelu_tanh", TANH_ARGUMENT, found.inputs(curve, "Tanh")?),
    };
    let given = cubic(found, argument, operand, CUBIC_DEPTH)?;
    let is_expected = given.into_iter().zip(expected).all(|(given, expected)| found.is_close(given, expected));
    is_expected.then_some(Activation { name, operand })
}

/// Reads `value` as a polynomial in `x`. Its constants must be positive, so that no terms cancel: the graph would give
/// NaN for an infinite `x` there, and GELU would not.
fn cubic(found: &mut Match, value: ValueId, x: ValueId, depth: usize) -> Option<Cubic> {
    if value == x {
        return Some([0.0, 1.0, 0.0, 0.0]);
    }
    if let Some(number) = found.number(value) {
        return (number > 0.0).then_some([number, 0.0, 0.0, 0.0]);
    }
    let operators = ["Add", "Mul", "Div", "Pow"];
    let (op_type, [a, b]) = operators.into_iter().find_map(|op_type| Some((op_type, found.inputs(value, op_type)?)))?;
    let depth = depth.checked_sub(1)?;
    let (a, b) = (cubic(found, a, x, depth)?, cubic(found, b, x, depth)?);
    match (op_type, b) {
        ("Add", _) => Some(std::array::from_fn(|power| a[power] + b[power])),
        ("Mul", _) => multiply(a, b),
        ("Div", [divisor, 0.0, 0.0, 0.0]) => Some(a.map(|coefficient| coefficient / divisor)),
        ("Pow", [2.0, 0.0, 0.0, 0.0]) => multiply(a, a),
        ("Pow", [3.0, 0.0, 0.0, 0.0]) => multiply(multiply(a, a)?, a),
        _ => None,
    }
}

/// The product of two polynomials, or `None` if its degree is above 3.
fn multiply(a: Cubic, b: Cubic) -> Option<Cubic> {
    let mut product = [0.0; 7];
    for (power, coefficient) in a.into_iter().enumerate() {
        product[power..].iter_mut().zip(b).for_each(|(sum, other)| *sum += coefficient * other);
    }
    let [c0, c1, c2, c3, 0.0, 0.0, 0.0] = product else { return None };
    Some([c0, c1, c2, c3])
}
