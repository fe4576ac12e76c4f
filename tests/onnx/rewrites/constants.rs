//! Folding constants and removing nodes, within the memory and the time that loading may take.

use test_support::graphs::{Graph, node};
use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::DType::{Bool, F32, I64};
use wgtensor::ndarray::{Axis, concatenate};
use wgtensor::{ErrorKind, Tensor};

use super::Checker;
use super::Launches::{Count, Only, With};
use super::net::array;
use crate::kit::{Load, TWO_DEVICES, vector};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL; a_folded_constant_outlives_its_first_use_if_a_repeat_needs_it);
    tests!(suite;
        constants_are_computed_at_load_and_unused_nodes_never,
        only_a_node_that_repeats_another_exactly_is_shared,
        folding_never_makes_a_large_constant_of_small_ones,
        rewriting_weights_peaks_below_one_and_a_half_times_the_file,
        a_transposed_weight_is_not_a_second_copy,
        a_constant_node_that_fails_is_an_error_only_when_it_is_reached,
        a_very_long_graph_is_rewritten_whole,
    );
}

fn a_folded_constant_outlives_its_first_use_if_a_repeat_needs_it(target: Target) -> Outcome {
    let device = target.open()?;
    let repeated: [(&str, &[&str]); 6] = [
        ("Unsqueeze", &["scalar", "zero"]),
        ("Squeeze", &["matrix", "zero"]),
        ("Gather", &["pair", "zero"]),
        ("Slice", &["pair", "zero", "one"]),
        ("Concat", &["single", "empty"]),
        ("Where", &["true", "single", "scalar"]),
    ];
    for (op_type, inputs) in repeated {
        let copy = |output: &str| match node(op_type, inputs, &[output]) {
            node if op_type == "Concat" => node.int("axis", 0),
            node => node,
        };
        let graph = (Graph::default().any_input("x", F32).constant("true", &[true], &[]))
            .constant("zero", &[0_i64], &[1])
            .constant("one", &[1_i64], &[1])
            .constant::<f32>("empty", &[], &[0])
            .constant("scalar", &[5.0_f32], &[])
            .constant("single", &[5.0_f32], &[1])
            .constant("matrix", &[5.0_f32], &[1, 1])
            .constant("pair", &[5.0_f32, 9.0], &[2]);
        let graph = graph.node(copy("a")).op("Neg", &["a"], "y").node(copy("b")).op("Add", &["x", "b"], "z");
        let model = graph.output("y", F32).output("z", F32).load(14, &device)?;
        let outputs = model.run(&[("x", &vector(&[1.0_f32], &device)?)])?;
        assert_eq!([outputs["y"].to_vec::<f32>()?, outputs["z"].to_vec()?], [[-5.0], [6.0]], "{op_type}");
    }
    Ok(())
}

fn constants_are_computed_at_load_and_unused_nodes_never() -> Outcome {
    let mut checker = Checker::on(Target::Cpu)?;
    checker
        .check(Only(&["add"]), |net| net.input(&[9, 9]) + net.weight(&[9, 9]).matmul(net.weight(&[9, 9])).op("Tanh"));
    checker.check(Count(0), |net| (net.weight(&[9, 9]) * 2.0).softmax(-1));
    checker.check(Count(0), |net| {
        let x = net.input(&[9, 9]);
        x.matmul(x).softmax(-1);
        x.op("Identity").output().op("Identity")
    });
    checker.check(Only(&["mul"]), |net| net.replaced_weight(net.noise(&[9, 9])) * 2.0);
    checker.finish()
}

fn only_a_node_that_repeats_another_exactly_is_shared() -> Outcome {
    let mut checker = Checker::on(Target::Cpu)?;
    for (second_fill, launches) in [(2.0, 1), (3.0, 2)] {
        checker.check(Count(launches), |net| {
            let (condition, x) = (net.input_of(array(&[1.0, 0.0], &[2]), Bool), net.input(&[2]));
            condition.select(x, x.number(2.0)).output();
            condition.select(x, x.number(second_fill))
        });
    }
    checker.check(Count(0), |net| {
        let x = net.input(&[2]);
        let unsqueezed = |axis: usize| {
            x.node("Unsqueeze", &[net.integers(&[axis as i64])], x.array().insert_axis(Axis(axis)), |node| node)
        };
        unsqueezed(0).output();
        unsqueezed(1)
    });
    checker.check(With("copy"), |net| {
        let x = net.input(&[2, 2]);
        let doubled = |axis: usize| {
            let result = concatenate(Axis(axis), &[x.array().view(), x.array().view()]).unwrap();
            x.node("Concat", &[x], result, |node| node.int("axis", axis as i64))
        };
        doubled(0).output();
        doubled(1)
    });
    checker.finish()
}

fn folding_never_makes_a_large_constant_of_small_ones() -> Outcome {
    let column = || Graph::default().constant("column", &[1.0_f32; 2048], &[2048, 1]);
    let shape = |graph: Graph| graph.constant("shape", &[2048_i64, 2048], &[2]);
    let numbers = [("start", 0.0_f32), ("limit", 4e6), ("step", 1.0)];
    let range = numbers.iter().fold(Graph::default(), |graph, &(name, number)| graph.constant(name, &[number], &[]));
    // Each constant is small enough to fold, but together they exceed the allowance.
    let many = (0..200).fold(column().constant("wide", &[2048_i64, 8], &[2]), |graph, index| {
        let name = format!("copy{index}");
        graph.op("Expand", &["column", "wide"], &name).output(&name, F32)
    });
    for graph in [
        shape(Graph::default()).op("ConstantOfShape", &["shape"], "y"),
        shape(column()).op("Expand", &["column", "shape"], "y"),
        column().op("Transpose", &["column"], "row").op("MatMul", &["column", "row"], "y"),
        column().op("Transpose", &["column"], "row").op("Add", &["column", "row"], "y"),
        range.op("Range", &["start", "limit", "step"], "y"),
        many.op("Neg", &["column"], "y"),
    ] {
        let device = Target::Cpu.open()?;
        let model = graph.output("y", F32).load(14, &device)?;
        assert!(device.stats().peak_bytes < 1 << 19, "{:?}", device.stats());
        assert!(model.run(&[])?["y"].len() >= 2048);
    }
    Ok(())
}

fn rewriting_weights_peaks_below_one_and_a_half_times_the_file() -> Outcome {
    // With one layer, a second copy of its weight would be too much, so it stays as it is.
    for (layers, is_folded) in [(8, true), (1, false)] {
        let mut graph = Graph::default().any_input("x0", F32).constant("ones", &[1.0_f32; 256], &[256]);
        graph = graph.constant("two", &[2.0_f32], &[]);
        for layer in 0..layers {
            let [x, raw, weight, conv] = ["x", "raw", "weight", "conv"].map(|name| format!("{name}{layer}"));
            let norm =
                node("BatchNormalization", &[&conv, "ones", "ones", "ones", "ones"], &[&format!("x{}", layer + 1)]);
            graph = (graph.constant(&raw, &vec![1.0_f32 / 512.0; 256 * 256], &[256, 256, 1, 1]))
                .op("Mul", &[&raw, "two"], &weight)
                .op("Conv", &[&x, &weight], &conv)
                .node(norm.float("epsilon", 0.0));
        }
        let (device, last) = (Target::Cpu.open()?, format!("x{layers}"));
        let graph = graph.output(&last, F32);
        let model = graph.load(14, &device)?;
        let (stats, file) = (device.stats(), graph.0.0.len() as u64);
        assert!(stats.peak_bytes.max(stats.bytes_reserved) < file * 3 / 2, "{stats:?} for a file of {file}");

        let x = Tensor::full([1, 256, 1, 1], 3, F32, &device)?.eval()?;
        let (outputs, trace) = device.trace(|| model.run(&[("x0", &x)]))?;
        assert_eq!(outputs[&last].to_vec::<f32>()?, [3.0; 256]);
        assert_eq!(trace.events.len() == layers, is_folded, "{trace}");
    }
    Ok(())
}

fn a_transposed_weight_is_not_a_second_copy() -> Outcome {
    let graph = (Graph::default().any_input("ids", I64).constant("table", &vec![0.5_f32; 512 * 128], &[512, 128]))
        .op("Gather", &["table", "ids"], "rows")
        .op("Transpose", &["table"], "head")
        .op("MatMul", &["rows", "head"], "y")
        .output("y", F32);
    for target in TWO_DEVICES {
        let device = target.open()?;
        let model = graph.load(14, &device)?;
        let y = &model.run(&[("ids", &Tensor::from_slice(&[7_i64], [1], &device)?)])?["y"];
        assert_eq!(y.to_vec::<f32>()?, [32.0; 512]);
        assert!(device.stats().peak_bytes < graph.0.0.len() as u64 * 3 / 2, "{:?}", device.stats());
    }
    Ok(())
}

fn a_constant_node_that_fails_is_an_error_only_when_it_is_reached() -> Outcome {
    let gather = |index: i64| {
        Graph::default().constant("index", &[index], &[]).op("Gather", &["table", "index"], "item").output("item", F32)
    };
    let choice = node("If", &["safe"], &["y"]).graph("then_branch", gather(1)).graph("else_branch", gather(9));
    let device = Target::Cpu.open()?;
    let graph = Graph::default().any_input("safe", Bool).constant("table", &[4.0_f32, 5.0], &[2]);
    let model = graph.node(choice).output("y", F32).load(14, &device)?;
    let run = |safe: bool| model.run(&[("safe", &Tensor::from_slice(&[safe], [], &device)?)])?["y"].to_scalar::<f32>();
    assert_eq!(run(true)?, 5.0);
    assert_eq!(run(false).unwrap_err().kind(), ErrorKind::Index);
    Ok(())
}

/// A pass that took quadratic time, or that recursed along the graph, would not get through this.
fn a_very_long_graph_is_rewritten_whole() -> Outcome {
    const LAYERS: usize = 20_000;
    let graph = (0..LAYERS).fold(Graph::default().any_input("x0", F32), |graph, layer| {
        let [x, same, gate] = ["x", "same", "gate"].map(|name| format!("{name}{layer}"));
        graph.op("Identity", &[&x], &same).op("Sigmoid", &[&same], &gate).op(
            "Mul",
            &[&x, &gate],
            &format!("x{}", layer + 1),
        )
    });
    let (device, last) = (Target::Cpu.open()?, format!("x{LAYERS}"));
    let model = graph.output(&last, F32).load(14, &device)?;
    let (x, mut nodes) = (Tensor::from_slice(&[30.0_f32], [1], &device)?, 0);
    let outputs = model.run_with(&[("x0", &x)], wgtensor::onnx::Run::default().progress(|_, total| nodes = total))?;
    assert_eq!((nodes, outputs[&last].to_scalar::<f32>()?), (LAYERS, 30.0));
    Ok(())
}
