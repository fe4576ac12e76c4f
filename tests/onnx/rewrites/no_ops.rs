//! Nodes that do nothing: each is removed, so that it cannot hide a pattern, and its lookalikes are kept.

use test_support::graphs::{Graph, code, node};
use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::DType::{Bool, F16, F32, I64};
use wgtensor::ndarray::{Axis, Slice};

use super::Checker;
use super::Launches::{Only, Without};
use super::net::{Array, Net, Value, array};
use crate::kit::{Load, vector, x_to_y, y, y_of};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL; casts_to_the_same_dtype_do_not_make_an_f16_norm_overflow);
    tests!(suite;
        a_no_op_does_not_hide_a_pattern,
        a_node_that_does_something_is_kept,
        a_declared_dtype_is_not_believed,
        a_cast_stays_in_a_loop_that_changes_the_dtype_that_it_carries,
    );
}

pub type NoOp = for<'a> fn(&'a Net, Value<'a>) -> Value<'a>;

fn same<'a>(x: Value<'a>, op_type: &str, others: &[Value<'a>]) -> Value<'a> {
    x.node(op_type, others, x.array(), |node| node)
}

pub fn shape<'a>(net: &'a Net, x: Value<'a>) -> Value<'a> {
    let shape = net.value(Array::zeros(&[0][..]), I64);
    net.edit(|graph| graph.op("Shape", &[&x.name()], &shape.name()));
    shape
}

fn axes(x: Value) -> Vec<i64> {
    (0..x.array().ndim() as i64).collect()
}

/// Each takes a float tensor of rank 1 or more, and needs opset 13 or later.
pub const NO_OPS: [NoOp; 21] = [
    |_, x| x.op("Identity"),
    |_, x| x.cast(x.dtype()),
    |_, x| x.cast(F32).cast(x.dtype()),
    |_, x| same(x, "CastLike", &[x]),
    |net, x| same(x, "Dropout", &[x.number(0.5), net.constant(array(&[0.0], &[]), Bool)]),
    |net, x| {
        let (result, mask) = (net.value(x.array(), x.dtype()), net.value(x.array(), Bool));
        net.edit(|graph| graph.node(node("Dropout", &[&x.name()], &[&result.name(), &mask.name()])));
        result
    },
    |_, x| x.node("Concat", &[], x.array(), |node| node.int("axis", 0)),
    |_, x| same(x, "Sum", &[]),
    |_, x| x * 1.0,
    |_, x| 1.0 * x,
    |_, x| x / 1.0,
    |_, x| x - 0.0,
    |_, x| x.pow(1.0),
    |net, x| same(x, "Reshape", &[shape(net, x)]),
    |net, x| same(x, "Expand", &[shape(net, x)]),
    |net, x| same(x, "Expand", &[net.integers(&[])]),
    |net, x| same(x, "Pad", &[net.integers(&vec![0; 2 * axes(x).len()])]),
    |net, x| same(x, "Tile", &[net.integers(&vec![1; axes(x).len()])]),
    |net, x| same(x, "Slice", &[net.integers(&[0]), net.integers(&[i64::MAX])]),
    |_, x| x.transpose(&axes(x)),
    |_, x| {
        let (mut there, mut back) = (axes(x), axes(x));
        there.rotate_left(1);
        back.rotate_right(1);
        x.transpose(&there).transpose(&back)
    },
];

/// RMS norm as ONNX Runtime's tool leaves it: the casts to F32 and back have all become casts to F16.
fn casts_to_the_same_dtype_do_not_make_an_f16_norm_overflow(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    checker.dtype = F16;
    checker.check(Only(&["rms_norm"]), |net| {
        let x = net.input_of(array(&[300.0, 2.0, 4.0, 6.0], &[4]), F16).cast(F16);
        let normal = x * (1.0 / (x.pow(2.0).mean(&[-1]) + 1e-5).op("Sqrt"));
        net.constant(Array::ones(&[4][..]), F16) * normal.cast(F16)
    });
    checker.finish()
}

fn a_no_op_does_not_hide_a_pattern() -> Outcome {
    let mut checker = Checker::on(Target::Cpu)?;
    for (dtype, no_op) in [F32, F16].into_iter().flat_map(|dtype| NO_OPS.map(|no_op| (dtype, no_op))) {
        checker.dtype = dtype;
        checker.check(Only(&["rms_norm"]), |net| {
            let (x, pass) = (net.input(&[2, 3, 8]), |x| no_op(net, x));
            let root = pass(pass(pass(pass(pass(x).pow(2.0)).mean(&[-1])) + 0.01).op("Sqrt"));
            pass(pass(x) / root) * pass(net.weight(&[8]))
        });
        checker.check(Only(&["attention"]), |net| {
            let ([q, k, v], pass) = ([0; 3].map(|_| net.input(&[2, 4, 4])), |x| no_op(net, x));
            pass(pass(pass(pass(q * 0.5).matmul(k)) / 3.0).softmax(-1)).matmul(v)
        });
        checker.check(Only(&["matmul"]), |net| {
            let pass = |x| no_op(net, x);
            let biased = pass(pass(net.input(&[3, 4]).matmul(net.weight(&[4, 5]))) + net.weight(&[5]));
            pass(biased) * pass(biased.op("Sigmoid"))
        });
    }
    checker.finish()
}

fn a_node_that_does_something_is_kept() -> Outcome {
    let lookalikes: [NoOp; 6] = [
        |_, x| x * 1.001,
        |_, x| 1.0 / x,
        |_, x| 0.0 - x,
        |net, x| x * net.constant(array(&[1.0], &[1; 4]), F32),
        |_, x| x.transpose(&[1, 2, 0]).transpose(&[1, 2, 0]),
        |net, x| {
            let first = x.array().slice_axis(Axis(0), Slice::from(..1)).to_owned();
            x.node("Slice", &[net.integers(&[0]), net.integers(&[1])], first, |node| node)
        },
    ];
    let mut checker = Checker::on(Target::Cpu)?;
    for lookalike in lookalikes {
        checker.check(Without("silu"), |net| {
            let x = net.input(&[2, 2, 2]);
            x * lookalike(net, x.op("Sigmoid"))
        });
    }

    let cast = |from: &str, to: &str, dtype| node("Cast", &[from], &[to]).int("to", code(dtype));
    let narrowed = x_to_y().node(cast("x", "half", F16)).node(cast("half", "y", F32)).load(14, &checker.device)?;
    assert_eq!(y_of::<f32>(&narrowed, &[2049.0, 1e5])?, [2048.0, f32::INFINITY]);
    let plus_zero = x_to_y().constant("zero", &[0.0_f32], &[]).op("Add", &["x", "zero"], "y");
    assert!(y_of::<f32>(&plus_zero.load(14, &checker.device)?, &[-0.0])?[0].is_sign_positive());
    checker.finish()
}

fn a_declared_dtype_is_not_believed() -> Outcome {
    let graph = (Graph::default().any_input("x", F32).op("Neg", &["x"], "negated").declare("negated", I64, &["1"]))
        .node(node("Cast", &["negated"], &["y"]).int("to", code(I64)))
        .output("y", I64);
    assert_eq!(y_of::<i64>(&graph.load(14, &Target::Cpu.open()?)?, &[2.5])?, [-2]);
    Ok(())
}

fn a_cast_stays_in_a_loop_that_changes_the_dtype_that_it_carries() -> Outcome {
    let body = (Graph::default().any_input("turn", I64).any_input("go", Bool).any_input("carried", F32))
        .node(node("Cast", &["carried"], &["float"]).int("to", code(F32)))
        .op("Mul", &["float", "factor"], "product")
        .node(node("Cast", &["product"], &["whole"]).int("to", code(I64)))
        .output("go", Bool)
        .output("whole", I64);
    let graph = (Graph::default().any_input("x", F32).constant("turns", &[2_i64], &[]))
        .constant("factor", &[1.5_f32], &[])
        .node(node("Loop", &["turns", "", "x"], &["y"]).graph("body", body))
        .output("y", I64);
    let device = Target::Cpu.open()?;
    assert_eq!(y::<i64>(graph.load(14, &device)?.run(&[("x", &vector(&[3.0_f32], &device)?)]))?, [6]);
    Ok(())
}
