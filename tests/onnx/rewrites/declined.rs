//! A fused node whose operands do not fit reports that it declined, and still gives the right answer.

use test_support::graphs::Graph;
use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::DType::{F16, F32, I64};
use wgtensor::Tensor;
use wgtensor::half::f16;
use wgtensor::testing::check_close;

use super::Checker;
use super::Launches::{Declined, Only, With};
use super::net::{Net, array};
use crate::kit::{Load, scalar, vector};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        half_types_do_not_overflow_where_a_fusion_does_not_apply,
        a_norm_whose_constants_are_listed_as_inputs_is_fused_until_one_is_replaced,
    );
    tests!(suite; each_declined_fusion_gives_its_reason, a_trace_names_the_declined_node_in_its_table_and_its_json);
}

fn half_types_do_not_overflow_where_a_fusion_does_not_apply(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    checker.dtype = F16;
    let large = [300.0, 2.0, 4.0, 6.0];
    // A norm over the channels, as ConvNeXt has.
    checker.check(Declined("not over the last axes"), |net| {
        let x = net.input_of(array(&large, &[2, 2]), F16);
        x / (x.pow(2.0).mean(&[0]) + 1e-3).op("Sqrt")
    });
    // The square is an output too. It overflows there, as the graph says.
    checker.check(With("rms_norm"), |net| {
        let x = net.input_of(array(&large, &[4]), F16);
        x / (x.pow(2.0).output().mean(&[-1]) + 1e-3).op("Sqrt") * net.weight(&[4])
    });
    checker.check(Declined("one rank"), |net| {
        let (q, k) = (net.input_of(array(&large, &[1, 2, 2]), F16), net.input_of(array(&large, &[2, 2]), F16));
        q.matmul(k).softmax(-1).matmul(net.input(&[2, 2]))
    });
    checker.finish()
}

fn a_norm_whose_constants_are_listed_as_inputs_is_fused_until_one_is_replaced(target: Target) -> Outcome {
    let (device, half) = (target.open()?, f16::from_f32);
    let graph =
        (Graph::default().any_input("x", F16).any_input("two", F16).any_input("eps", F16).any_input("axes", I64))
            .constant("two", &[half(2.0)], &[])
            .constant("eps", &[half(0.0)], &[])
            .constant("axes", &[-1_i64], &[1])
            .op("Pow", &["x", "two"], "square")
            .op("ReduceMean", &["square", "axes"], "mean")
            .op("Add", &["mean", "eps"], "spread")
            .op("Sqrt", &["spread"], "root")
            .op("Div", &["x", "root"], "y");
    let model = graph.output("y", F16).load(18, &device)?;
    let (x, eps) = (vector(&[300.0, -300.0].map(half), &device)?, scalar(half(32_500.0), &device)?);
    for (inputs, size, declined) in [(&[("x", &x)][..], 1.0, 0), (&[("x", &x), ("eps", &eps)], 300.0 / 350.0, 1)] {
        check_close(&model.run(inputs)?["y"], &vector(&[size, -size].map(half), &device)?, 2e-3, 0.0)?;
        assert_eq!(device.stats().declined_fusions, declined);
    }
    Ok(())
}

fn each_declined_fusion_gives_its_reason() -> Outcome {
    let mut checker = Checker::on(Target::Cpu)?;
    checker.check(Declined("not floats"), |net| {
        let integers = |shape: &[usize]| net.input_of(net.noise(shape).round(), I64);
        integers(&[3, 4]).matmul(integers(&[4, 5])) + integers(&[3, 5])
    });
    checker.check(Declined("empty"), |net| net.input(&[0, 4]).matmul(net.weight(&[4, 5])).op("Relu"));
    checker.check(Declined("its bias"), |net| net.input(&[3, 4]).matmul(net.weight(&[4, 1])) + net.weight(&[5]));
    checker.check(Declined("its shape"), |net| net.input(&[3, 4]).matmul(net.weight(&[4, 5])) + net.input(&[2, 3, 5]));
    checker.check(Declined("weight or bias"), |net| {
        let x = net.input(&[3, 1]);
        x / (x.pow(2.0).mean(&[-1]) + 0.01).op("Sqrt") * net.weight(&[8])
    });
    checker.check(Declined("mask is larger"), |net| {
        let [q, k, v] = [0; 3].map(|_| net.input(&[4, 4]));
        (q.matmul(k) + net.input(&[2, 4, 4])).softmax(-1).matmul(v)
    });
    checker.check(Only(&["matmul"]), |net| net.input(&[3, 4]).matmul(net.weight(&[4, 5])).op("Relu"));
    assert_eq!(checker.device.stats().declined_fusions, 6, "{:?}", checker.faults);
    checker.finish()
}

fn a_trace_names_the_declined_node_in_its_table_and_its_json() -> Outcome {
    let (net, device) = (Net::new(F32, 14), Target::Cpu.open()?);
    let x = net.input(&[2, 2]);
    let y = (x / ((x * x).mean(&[0]) + 0.01).op("Sqrt")).output();
    let (model, ones) = (net.graph().load(14, &device)?, Tensor::ones([2, 2], F32, &device)?);
    let (_, trace) = device.trace(|| model.run(&[(&x.name(), &ones)]))?;

    let (node, reason) = (
        format!("the Mul+ReduceMean+Add+Sqrt+Div node that gives `{}`", y.name()),
        "the norm is not over the last axes",
    );
    assert!(trace.to_string().ends_with(&format!("\nnot fused (1): {reason}; the first is {node}")), "{trace}");
    let json: serde_json::Value = serde_json::from_str(&trace.to_chrome_json())?;
    let last = json["traceEvents"].as_array().and_then(|events| events.last()).unwrap();
    assert_eq!(last["args"], serde_json::json!({ "node": node, "reason": reason }));
    Ok(())
}
