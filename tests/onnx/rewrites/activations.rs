//! GELU and SiLU, written out.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use test_support::graphs::{Graph, node};
use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::DType;

use super::Launches::{Only, Without};
use super::net::{Net, Value, array};
use super::{Checker, Launches};
use crate::kit::TWO_DEVICES;

pub const SLOPE: f64 = 0.797_884_560_8;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, TWO_DEVICES; each_spelling_of_an_activation_is_one_op);
    tests!(suite;
        a_lookalike_of_an_activation_is_left_alone,
        a_value_that_is_used_elsewhere_is_still_computed,
        rewrites_apply_inside_branches_and_loops,
    );
}

pub fn gelu(x: Value) -> Value {
    x * ((x / SQRT_2).op("Erf") + 1.0) * 0.5
}

pub fn gelu_tanh(x: Value) -> Value {
    x * 0.5 * (((x + x.pow(3.0) * 0.044715) * SLOPE).op("Tanh") + 1.0)
}

#[track_caller]
fn check(checker: &mut Checker, launches: Launches, function: fn(Value) -> Value) {
    checker.check(launches, |net| function(net.input(&[3, 5])));
}

fn each_spelling_of_an_activation_is_one_op(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    for dtype in [DType::F32, DType::F16] {
        checker.dtype = dtype;
        let checker = &mut checker;
        check(checker, Only(&["gelu"]), gelu);
        check(checker, Only(&["gelu"]), |x| x * (0.5 * ((x / SQRT_2).op("Erf") + 1.0)));
        check(checker, Only(&["gelu"]), |x| (1.0 + (FRAC_1_SQRT_2 * x).op("Erf")) * (x / 2.0));
        check(checker, Only(&["gelu_tanh"]), gelu_tanh);
        check(checker, Only(&["gelu_tanh"]), |x| 0.5 * x * (1.0 + (x * SLOPE * (1.0 + 0.044715 * x * x)).op("Tanh")));
        check(checker, Only(&["gelu_tanh"]), |x| 0.5 * x * (1.0 + (SLOPE * (x + 0.044715 * x * x * x)).op("Tanh")));
        check(checker, Only(&["silu"]), |x| x * x.op("Sigmoid"));
        check(checker, Only(&["silu"]), |x| x.op("Sigmoid").op("Identity") * x);
    }
    checker.finish()
}

fn a_lookalike_of_an_activation_is_left_alone() -> Outcome {
    let mut checker = Checker::on(Target::Cpu)?;
    check(&mut checker, Without("gelu"), |x| x * ((x / 1.41).op("Erf") + 1.0) * 0.5);
    check(&mut checker, Without("gelu"), |x| x * ((x / SQRT_2).op("Erf") + 1.01) * 0.5);
    check(&mut checker, Without("gelu"), |x| x * ((x / SQRT_2).op("Erf") + 1.0) * 0.51);
    check(&mut checker, Without("gelu"), |x| x * ((SQRT_2 / x).op("Erf") + 1.0) * 0.5);
    check(&mut checker, Without("gelu_tanh"), |x| x * 0.5 * (((x + x.pow(2.0) * 0.044715) * SLOPE).op("Tanh") + 1.0));
    check(&mut checker, Without("gelu_tanh"), |x| x * 0.5 * (((x + x.pow(3.0) * 0.045) * SLOPE).op("Tanh") + 1.0));
    check(&mut checker, Without("silu"), |x| x * (1.702 * x).op("Sigmoid"));
    checker.check(Without("gelu"), |net| net.input(&[5]) * ((net.input(&[5]) / SQRT_2).op("Erf") + 1.0) * 0.5);
    // In the first graph a constant raises the result's rank, and in the second the run replaces a constant.
    checker.check(Without("gelu"), |net| {
        let x = net.input(&[5]);
        x * ((x / SQRT_2).op("Erf") + 1.0) * net.constant(array(&[0.5], &[1, 1]), DType::F32)
    });
    checker.check(Without("gelu"), |net| {
        let x = net.input(&[5]);
        x * ((x / SQRT_2).op("Erf") + 1.0) * net.replaced_weight(array(&[3.0], &[]))
    });
    checker.finish()
}

fn always(net: &Net) -> Value<'_> {
    net.input_of(array(&[1.0], &[]), DType::Bool)
}

/// An `If` that has `branch` as both of its branches. Its output should equal `expected`.
pub fn either_way<'a>(net: &'a Net, branch: Graph, expected: Value<'a>) -> Value<'a> {
    let (condition, result) = (always(net).name(), net.value(expected.array(), expected.dtype()));
    let choice = node("If", &[&condition], &[&result.name()]);
    net.edit(|graph| graph.node(choice.graph("then_branch", branch.clone()).graph("else_branch", branch)));
    result
}

fn a_value_that_is_used_elsewhere_is_still_computed() -> Outcome {
    let mut checker = Checker::on(Target::Cpu)?;
    check(&mut checker, Without("silu"), |x| x * x.op("Sigmoid").output());
    check(&mut checker, Without("silu"), |x| {
        let gate = x.op("Sigmoid");
        x * gate + gate
    });
    checker.check(Without("silu"), |net| {
        let x = net.input(&[5]);
        let gate = x.op("Sigmoid");
        let branch = Graph::default().op("Identity", &[&gate.name()], "captured").output("captured", DType::F32);
        either_way(net, branch, gate).output();
        x * gate
    });
    checker.finish()
}

fn rewrites_apply_inside_branches_and_loops() -> Outcome {
    let silu = |graph: Graph, x: &str| {
        graph.op("Identity", &[x], "same").op("Sigmoid", &["same"], "gate").op("Mul", &[x, "gate"], "y")
    };
    let mut checker = Checker::on(Target::Cpu)?;
    // Nothing uses the expected values, so they are not launched.
    checker.check(Only(&["silu"]), |net| {
        let x = net.input(&[5]);
        either_way(net, silu(Graph::default(), &x.name()).output("y", DType::F32), x * x.op("Sigmoid"))
    });
    checker.check(Only(&["silu"]), |net| {
        let x = net.input(&[5]);
        let result = net.value((x * x.op("Sigmoid")).array(), DType::F32);
        let body =
            Graph::default().any_input("turn", DType::I64).any_input("go", DType::Bool).any_input("x", DType::F32);
        let body = silu(body, "x").output("go", DType::Bool).output("y", DType::F32);
        let repeat = node("Loop", &["turns", "", &x.name()], &[&result.name()]).graph("body", body);
        net.edit(|graph| graph.constant("turns", &[1_i64], &[]).node(repeat));
        result
    });
    checker.finish()
}
