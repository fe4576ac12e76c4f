//! `Loader`'s own operators and chosen outputs, and a model's metadata.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use test_support::graphs::{Graph, Message, node};
use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::DType::{Bool, F32, I64};
use wgtensor::onnx::{Loader, Model};
use wgtensor::{Device, ErrorKind, Kernel};

use crate::kit::{TWO_DEVICES, assert_refused, vector, x_to_y, y_of};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, TWO_DEVICES; an_operator_launches_the_callers_own_wgsl, an_operator_replaces_a_built_in_one_in_each_run);
    tests!(suite; chosen_outputs_cut_off_what_they_do_not_need, misuses_of_the_loader_are_named, metadata_is_read);
}

const SCALE: &str = "
    @group(0) @binding(0) var<storage, read> x: array<f32>;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;
    @group(0) @binding(2) var<uniform> factor: f32;
    @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3<u32>) { y[id.x] = factor * x[id.x]; }";

fn an_operator_launches_the_callers_own_wgsl(target: Target) -> Outcome {
    let (device, kernel) = (target.open()?, Kernel::from_wgsl(SCALE, "main")?);
    let scale = node("Scale", &["negated"], &["y"]).domain("com.example").float("factor", 2.5);
    let bytes = x_to_y().op("Neg", &["x"], "negated").node(scale).model(17).0;
    assert_refused(
        Model::from_bytes(&bytes, &device),
        ErrorKind::Unsupported,
        &["com.example.Scale", "Loader::operator"],
    );
    let loader = Loader::default().operator("com.example", "Scale", move |call| {
        let (x, factor) = (call.input(0)?, call.float("factor")?.unwrap_or(1.0));
        let launch = kernel.launch(call.device()).input("x", x).output("y", x.shape(), F32);
        launch.uniform("factor", &factor).run([x.len() as u32, 1, 1])
    });
    assert_eq!(y_of::<f32>(&loader.from_bytes(&bytes, &device)?, &[2., -4.])?, [-5., 10.]);
    assert_eq!(device.stats().fallbacks, 0);
    Ok(())
}

/// The built-in `Relu` would be folded at its constant, and fused into the product. A GPU also makes a dry run.
fn an_operator_replaces_a_built_in_one_in_each_run(target: Target) -> Outcome {
    let (device, calls) = (target.open()?, Arc::new(AtomicUsize::new(0)));
    let graph = (Graph::default().input("x", F32, &["1", "1"]).output("y", F32).constant("w", &[-3.0_f32], &[1, 1]))
        .op("Relu", &["w"], "weight")
        .op("MatMul", &["x", "weight"], "product")
        .op("Relu", &["product"], "activated")
        .op("Neg", &["activated"], "y");
    let counter = calls.clone();
    let loader = Loader::default().operator("ai.onnx", "Relu", move |call| {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(vec![call.input(0)?.add(1)?.to_device(&Device::cpu())?])
    });
    let model = loader.from_bytes(&graph.model(17).0, &device)?;
    for run in 0..3 {
        assert_eq!(calls.load(Ordering::Relaxed), 2 * run);
        let x = vector(&[5.0_f32], &device)?.reshape([1, 1])?;
        assert_eq!(model.run(&[("x", &x)])?["y"].to_vec::<f32>()?, [9.]);
    }
    Ok(())
}

/// `y` needs an operator that does not exist. `chosen` reads `negated` only from inside a branch.
fn with_unsupported_ending() -> Vec<u8> {
    let branch = || Graph::default().output("negated", F32);
    let choice = node("If", &["yes"], &["chosen"]).graph("then_branch", branch()).graph("else_branch", branch());
    let graph =
        (x_to_y().constant("yes", &[true], &[]).op("Neg", &["x"], "negated").op("Shape", &["x"], "shape").node(choice))
            .op("IsNaN", &["x"], "is_nan")
            .op("Decode", &["chosen"], "decoded")
            .op("Abs", &["decoded"], "y");
    graph.model(17).0
}

fn chosen_outputs_cut_off_what_they_do_not_need() -> Outcome {
    let device = Device::cpu();
    let model =
        Loader::default().outputs(["shape", "chosen", "is_nan"]).from_bytes(&with_unsupported_ending(), &device)?;
    let described = Vec::from_iter(model.outputs().iter().map(|output| (output.name.as_str(), output.dtype)));
    assert_eq!(described, [("shape", I64), ("chosen", F32), ("is_nan", Bool)]);
    let outputs = model.run(&[("x", &vector(&[1.0_f32, 2.], &device)?)])?;
    assert_eq!((outputs["chosen"].to_vec::<f32>()?, outputs["shape"].to_vec::<i64>()?), (vec![-1., -2.], vec![2]));
    Ok(())
}

fn misuses_of_the_loader_are_named() -> Outcome {
    let load = |loader: Loader| loader.from_bytes(&with_unsupported_ending(), &Device::cpu());
    assert_refused(load(Loader::default().outputs(["absent"])), ErrorKind::InvalidArgument, &["`absent`"]);
    assert_refused(load(Loader::default().outputs(["y"])), ErrorKind::Unsupported, &["Decode"]);
    let silent = Loader::default().operator("", "Decode", |_| Ok(Vec::new()));
    assert_refused(load(silent.clone().outputs(["decoded"])), ErrorKind::Unsupported, &["`decoded`", "dtype"]);
    assert_refused(y_of::<f32>(&load(silent)?, &[1.]), ErrorKind::Format, &["custom Decode", "0 outputs"]);
    Ok(())
}

fn metadata_is_read() -> Outcome {
    let property = |key: &str, value: &[u8]| Message::default().bytes(1, key).bytes(2, value).0;
    let file = x_to_y()
        .op("Neg", &["x"], "y")
        .model(17)
        .bytes(14, property("rate", b"22050"))
        .bytes(14, property("by", b"Zo\xeb"));
    let model = Model::from_bytes(&file.0, &Device::cpu())?.to_device(&Device::cpu())?;
    let expected = [("by", "Zo\u{fffd}"), ("rate", "22050")].map(|(key, value)| (key.to_owned(), value.to_owned()));
    assert_eq!(model.metadata(), &expected.into());
    Ok(())
}
