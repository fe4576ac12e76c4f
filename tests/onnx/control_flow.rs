//! `If` and `Loop`.

use std::sync::atomic::{AtomicBool, Ordering};

use test_support::graphs::{Graph, code, node};
use test_support::{self, Outcome, Suite, Target};
use wgtensor::onnx::Run;
use wgtensor::{DType, Device, ErrorKind};

use crate::kit::{Load, TWO_DEVICES, assert_refused, scalar, vector, x_to_y, y, y_of};

pub fn register(suite: &mut Suite) {
    test_support::tests_on!(suite, TWO_DEVICES;
        if_runs_one_branch_and_sees_outer_values,
        loop_carries_values_and_stacks_its_scans,
        loop_ends_when_its_body_says_so,
        nested_loops_with_constant_counts_download_nothing,
    );
    test_support::tests!(suite; an_endless_loop_can_be_cancelled, control_flow_checks_its_graphs_and_conditions);
}

/// The start of a loop's body: it takes the carried input `value`, and has no outputs yet.
fn body() -> Graph {
    Graph::default().input("turn", DType::I64, &[]).input("go", DType::Bool, &[]).any_input("value", DType::F32)
}

fn if_runs_one_branch_and_sees_outer_values(target: Target) -> Outcome {
    let device = target.open()?;
    let then = Graph::default().constant("w", &[1.0_f32, 2.0], &[2]).op("Add", &["negated", "w"], "sum");
    let choice = (node("If", &["condition"], &["y"]).graph("then_branch", then.output("sum", DType::F32)))
        .graph("else_branch", Graph::default().output("negated", DType::F32));
    let model = x_to_y().any_input("condition", DType::Bool).op("Neg", &["x"], "negated").node(choice);
    let model = model.load(13, &device)?;
    let run = |condition: bool, x: &[f32]| {
        y::<f32>(model.run(&[("x", &vector(x, &device)?), ("condition", &vector(&[condition], &device)?)]))
    };
    assert_eq!(run(true, &[5., 5.])?, [-4., -3.]);
    assert_eq!(run(false, &[5., 6., 7.])?, [-5., -6., -7.]);
    assert_refused(run(true, &[5., 6., 7.]), ErrorKind::Shape, &["the If node", "the Add node that gives `sum`"]);
    Ok(())
}

fn loop_carries_values_and_stacks_its_scans(target: Target) -> Outcome {
    let device = target.open()?;
    let body = (body().op("Add", &["value", "x"], "next").output("go", DType::Bool).output("next", DType::F32))
        .shaped_output("value", DType::F32, &["2"])
        .shaped_output("turn", DType::I64, &[]);
    let model = (x_to_y().any_input("count", DType::I64).output("values", DType::F32).output("turns", DType::I64))
        .node(node("Loop", &["count", "", "x"], &["y", "values", "turns"]).graph("body", body))
        .load(13, &device)?;
    let x = vector(&[1.0_f32, 10.0], &device)?;
    for count in [3, 0, -1] {
        let outputs = model.run(&[("x", &x), ("count", &scalar::<i64>(count, &device)?)])?;
        let turns = count.max(0) as usize;
        assert_eq!(outputs["y"].to_vec::<f32>()?, [turns as f32 + 1., 10. * (turns as f32 + 1.)]);
        assert_eq!((outputs["values"].shape(), outputs["turns"].shape()), (&[turns, 2][..], &[turns][..]));
        assert_eq!(outputs["values"].to_vec::<f32>()?, [1., 10., 2., 20., 3., 30.][..2 * turns]);
        assert_eq!(outputs["turns"].to_vec::<i64>()?, [0, 1, 2][..turns]);
    }
    Ok(())
}

fn loop_ends_when_its_body_says_so(target: Target) -> Outcome {
    let body = body().op("Add", &["value", "value"], "next").op("Less", &["next", "limit"], "again");
    let body = body.output("again", DType::Bool).output("next", DType::F32);
    let model = (x_to_y().constant("limit", &[100.0_f32], &[]).op("Less", &["x", "limit"], "start"))
        .node(node("Loop", &["", "start", "x"], &["y"]).graph("body", body))
        .load(13, &target.open()?)?;
    assert_eq!(y_of::<f32>(&model, &[3.])?, [192.]);
    assert_eq!(y_of::<f32>(&model, &[101.])?, [101.]);
    Ok(())
}

fn nested_loops_with_constant_counts_download_nothing(target: Target) -> Outcome {
    let device = target.open()?;
    let ending = |body: Graph| body.output("go", DType::Bool).output("next", DType::F32);
    let inner = ending(body().op("Mul", &["x", "factor"], "part").op("Add", &["value", "part"], "next"));
    let outer = (body().node(node("Cast", &["turn"], &["factor"]).int("to", code(DType::F32))))
        .node(node("Loop", &["turn", "", "value"], &["next"]).graph("body", inner));
    let model = (x_to_y().constant("count", &[4_i64], &[]))
        .node(node("Loop", &["count", "", "x"], &["y"]).graph("body", ending(outer)))
        .load(13, &device)?;
    let before = device.stats().bytes_downloaded;
    let outputs = model.run(&[("x", &vector(&[1.0_f32, 2.0], &device)?)]);
    assert_eq!(device.stats().bytes_downloaded, before);
    assert_eq!(y::<f32>(outputs)?, [15., 30.]);
    Ok(())
}

fn an_endless_loop_can_be_cancelled() -> Outcome {
    let device = Device::cpu();
    let empty = body().output("go", DType::Bool).output("value", DType::F32);
    let model = x_to_y().node(node("Loop", &["", "", "x"], &["y"]).graph("body", empty)).load(13, &device)?;
    let (cancel, mut reports) = (AtomicBool::new(false), 0);
    let run = Run::default().cancel(&cancel).progress(|done, total| {
        assert_eq!((done, total), (0, 1));
        reports += 1;
        cancel.store(reports == 50, Ordering::Relaxed);
    });
    assert_refused(model.run_with(&[("x", &scalar(1.0_f32, &device)?)], run), ErrorKind::Cancelled, &["Loop"]);
    assert_eq!(reports, 50);
    Ok(())
}

fn control_flow_checks_its_graphs_and_conditions() -> Outcome {
    let device = Device::cpu();
    let short = node("Loop", &["", "", "x"], &["y"]).graph("body", body().output("go", DType::Bool));
    assert_refused(x_to_y().node(short).load(13, &device), ErrorKind::Format, &["3 inputs and 2 outputs"]);

    let giving_x = || Graph::default().output("x", DType::F32);
    let choice =
        |otherwise| node("If", &["x"], &["y"]).graph("then_branch", giving_x()).graph("else_branch", otherwise);
    assert_refused(x_to_y().node(choice(Graph::default())).load(13, &device), ErrorKind::Format, &["each branch"]);
    let model = x_to_y().node(choice(giving_x())).load(13, &device)?;
    assert_refused(y_of::<f32>(&model, &[1.]), ErrorKind::DType, &["must be Bool"]);
    Ok(())
}
