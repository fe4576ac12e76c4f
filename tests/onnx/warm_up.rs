//! Tests that a model's kernels are compiled ahead of its run, by a dry run that leaves no other mark.

use test_support::graphs::{Graph, node};
use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::onnx::{Model, Run};
use wgtensor::testing::check_close;
use wgtensor::{DType, Device, Tensor};

use crate::kit::Load;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, [Target::Vulkan, Target::Cuda];
        a_model_with_fixed_sizes_compiles_as_it_loads,
        a_model_with_symbolic_sizes_compiles_before_its_first_node,
        a_node_that_reads_a_result_only_ends_the_dry_run,
        an_endless_loop_still_loads,
    );
}

/// A device that runs only shaders, since its stats do not count the compilations of tuned kernels.
fn open(target: Target) -> Outcome<Device> {
    target.open_with(|builder| builder.tuned(false))
}

/// A model of several different kernels, with a large constant, and a small one that is uploaded on demand.
fn layers(rows: &str) -> Graph {
    let weights = Vec::from_iter((0..16 * 16).map(|at| (at % 7) as f32 / 8.0 - 0.3));
    Graph::default()
        .input("x", DType::F32, &[rows, "16"])
        .constant("weights", &weights, &[16, 16])
        .constant("scales", &weights[..16], &[16])
        .op("MatMul", &["x", "weights"], "product")
        .op("Softmax", &["product"], "shares")
        .op("Mul", &["shares", "scales"], "scaled")
        .op("Tanh", &["scaled"], "bent")
        .op("ReduceMax", &["bent"], "largest")
        .op("Sub", &["bent", "largest"], "lowered")
}

/// Checks two runs against the CPU's. The first must compile nothing once it has begun, unless `may_compile`, and must
/// launch and trace what the second does.
fn check_runs(graph: &Graph, model: &Model, rows: usize, may_compile: bool) -> Outcome {
    let (device, x) = (model.device(), Tensor::randn([rows, 16], 1, &Device::cpu())?);
    let expected = graph.load(17, x.device())?.run(&[("x", &x)])?;
    let (x, mut counts) = (x.to_device(device)?, Vec::new());
    for _ in 0..2 {
        let (before, mut compiled) = (device.stats().launches, None);
        let options = Run::default().progress(|_, _| compiled = compiled.or(Some(device.stats().compilations)));
        let (outputs, trace) = device.trace(|| model.run_with(&[("x", &x)], options))?;
        assert_eq!(compiled != Some(device.stats().compilations), may_compile && counts.is_empty());
        counts.push((device.stats().launches - before, trace.events.len()));
        check_close(&outputs["y"].to_device(&Device::cpu())?, &expected["y"], 1e-4, 1e-6)?;
    }
    assert_eq!(counts[0], counts[1]);
    Ok(())
}

fn a_model_with_fixed_sizes_compiles_as_it_loads(target: Target) -> Outcome {
    let graph = layers("8").op("Neg", &["lowered"], "y").output("y", DType::F32);
    let model = graph.load(17, &open(target)?)?;
    for model in [model.to_device(&open(target)?)?, model] {
        let loaded = model.device().stats();
        assert!(loaded.compilations >= 4 && loaded.bytes_uploaded == 16 * 16 * 4, "{loaded:?}");
        check_runs(&graph, &model, 8, false)?;
        assert_eq!(model.device().stats().compilations, loaded.compilations);
    }
    Ok(())
}

fn a_model_with_symbolic_sizes_compiles_before_its_first_node(target: Target) -> Outcome {
    let graph = layers("rows").op("Neg", &["lowered"], "y").output("y", DType::F32);
    let model = graph.load(17, &open(target)?)?;
    // Many rows and one row take different kernels, as a decoder's prompt and its tokens do.
    for rows in [40, 1] {
        let before = model.device().stats().compilations;
        check_runs(&graph, &model, rows, false)?;
        assert!(model.device().stats().compilations > before);
    }
    Ok(())
}

fn a_node_that_reads_a_result_only_ends_the_dry_run(target: Target) -> Outcome {
    let graph = layers("8").op("NonZero", &["lowered"], "places");
    let graph = graph.node(node("Cast", &["places"], &["y"]).int("to", 1)).output("y", DType::F32);
    let model = graph.load(17, &open(target)?)?;
    assert!(model.device().stats().compilations >= 3);
    check_runs(&graph, &model, 8, true)
}

fn an_endless_loop_still_loads(target: Target) -> Outcome {
    let body = Graph::default().any_input("round", DType::I64).any_input("go", DType::Bool).any_input("a", DType::F32);
    let body = body.op("Softmax", &["a"], "b").output("go", DType::Bool).output("b", DType::F32);
    let graph = layers("8").node(node("Loop", &["", "", "lowered"], &["y"]).graph("body", body));
    let device = open(target)?;
    graph.output("y", DType::F32).load(17, &device)?;
    assert!(device.stats().compilations >= 4);
    Ok(())
}
