//! Sequences, optionals and `Scan`. ONNX's node cases have few of these, since they pass sequences in and out of a model.

use test_support::graphs::{Graph, code, node};
use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::DType::{Bool, F32, I64};
use wgtensor::{Device, ErrorKind, Tensor};

use crate::kit::{Load, TWO_DEVICES, assert_refused, vector, x_to_y, y_of};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, TWO_DEVICES;
        a_sequence_is_split_edited_and_joined,
        a_loop_carries_a_sequence,
        a_map_takes_sequences_and_tensors,
        an_optional_may_be_empty,
        a_scan_follows_its_axes_and_directions,
    );
    tests!(suite; a_misused_sequence_is_a_typed_error);
}

/// A graph that splits `x` into the sequence `list`, in parts of 2. It has the constants `0`, `1`, `2` and `-1`.
fn split_in_pairs() -> Graph {
    let graph =
        [0_i64, 1, 2, -1].iter().fold(x_to_y(), |graph, number| graph.constant(&number.to_string(), &[*number], &[]));
    graph.op("SplitToSequence", &["x", "2"], "list")
}

fn joined(graph: Graph, sequence: &str) -> Graph {
    graph.node(node("ConcatFromSequence", &[sequence], &["y"]).int("axis", 0))
}

fn a_sequence_is_split_edited_and_joined(target: Target) -> Outcome {
    let device = target.open()?;
    let run = |graph: Graph| -> Outcome<Vec<f32>> { Ok(y_of(&graph.load(17, &device)?, &[1., 2., 3., 4., 5.])?) };
    let ends = || split_in_pairs().op("SequenceAt", &["list", "0"], "first").op("SequenceAt", &["list", "-1"], "last");
    assert_eq!(run(ends().op("Mul", &["first", "last"], "y"))?, [5., 10.]);
    for (op_type, inputs, expected) in [
        ("SequenceInsert", &["list", "last", "1"][..], &[1., 2., 5., 3., 4., 5.][..]),
        ("SequenceInsert", &["list", "first", "-1"], &[1., 2., 3., 4., 1., 2., 5.]),
        ("SequenceInsert", &["list", "first"], &[1., 2., 3., 4., 5., 1., 2.]),
        ("SequenceErase", &["list", "1"], &[1., 2., 5.]),
        ("SequenceErase", &["list"], &[1., 2., 3., 4.]),
        ("SequenceConstruct", &["last", "x"], &[5., 1., 2., 3., 4., 5.]),
    ] {
        assert_eq!(run(joined(ends().op(op_type, inputs, "edited"), "edited"))?, expected, "{op_type} of {inputs:?}");
    }
    let length = split_in_pairs().op("SequenceLength", &["list"], "length");
    assert_eq!(run(length.node(node("Cast", &["length"], &["y"]).int("to", code(F32))))?, [3.]);

    let rows = node("SplitToSequence", &["x"], &["rows"]).int("keepdims", 0);
    let columns = node("ConcatFromSequence", &["rows"], &["y"]).int("axis", -1).int("new_axis", 1);
    let x = Tensor::from_slice(&[1.0_f32, 2., 3., 4., 5., 6.], [2, 3], &device)?;
    let y = &x_to_y().node(rows).node(columns).load(17, &device)?.run(&[("x", &x)])?["y"];
    assert_eq!((y.shape(), y.to_vec::<f32>()?), (&[3, 2][..], vec![1., 4., 2., 5., 3., 6.]));
    Ok(())
}

/// This is how PyTorch exports a loop that appends to a list.
fn a_loop_carries_a_sequence(target: Target) -> Outcome {
    let body = (Graph::default().input("turn", I64, &[]).input("go", Bool, &[]).any_input("so_far", F32))
        .op("SequenceAt", &["list", "turn"], "part")
        .op("Neg", &["part"], "negated")
        .op("SequenceInsert", &["so_far", "negated", "0"], "longer");
    let graph = (split_in_pairs().op("SequenceLength", &["list"], "length").op("SequenceEmpty", &[], "empty")).node(
        node("Loop", &["length", "", "empty"], &["all"]).graph("body", body.output("go", Bool).output("longer", F32)),
    );
    let device = target.open()?;
    let (model, x) = (joined(graph, "all").load(17, &device)?, vector(&[1.0_f32, 2., 3., 4., 5.], &device)?);
    let (downloaded, outputs) = (device.stats().bytes_downloaded, model.run(&[("x", &x)])?);
    assert_eq!(device.stats().bytes_downloaded, downloaded);
    assert_eq!(outputs["y"].to_vec::<f32>()?, [-5., -3., -4., -1., -2.]);
    Ok(())
}

fn a_map_takes_sequences_and_tensors(target: Target) -> Outcome {
    let body = (Graph::default().any_input("a", F32).any_input("b", F32).any_input("c", F32))
        .op("Mul", &["a", "b"], "square")
        .op("Add", &["square", "c"], "sum");
    let map = node("SequenceMap", &["list", "list", "ten"], &["", "sums"])
        .graph("body", body.output("a", F32).output("sum", F32));
    let model =
        joined(split_in_pairs().constant("ten", &[10.0_f32], &[]).node(map), "sums").load(17, &target.open()?)?;
    assert_eq!(y_of::<f32>(&model, &[1., 2., 3.])?, [11., 14., 19.]);
    Ok(())
}

fn an_optional_may_be_empty(target: Target) -> Outcome {
    let device = target.open()?;
    for (held, expected) in [(&["x"][..], 3.0), (&[], -3.0)] {
        let then = Graph::default().op("OptionalGetElement", &["maybe"], "value").output("value", F32);
        let otherwise = Graph::default().op("Neg", &["x"], "negated").output("negated", F32);
        let graph = (x_to_y().op("Optional", held, "maybe").op("OptionalHasElement", &["maybe"], "has"))
            .node(node("If", &["has"], &["y"]).graph("then_branch", then).graph("else_branch", otherwise));
        assert_eq!(y_of::<f32>(&graph.load(18, &device)?, &[3.])?, [expected]);
    }
    Ok(())
}

fn a_scan_follows_its_axes_and_directions(target: Target) -> Outcome {
    let device = target.open()?;
    let x = Tensor::arange(0, 12, 1, F32, &device)?.reshape([2, 2, 3])?;
    for (reads_back, writes_back) in [(false, false), (true, false), (false, true), (true, true)] {
        let body = Graph::default().any_input("sum", F32).any_input("part", F32).op("Add", &["sum", "part"], "next");
        let scan = (node("Scan", &["zero", "x"], &["total", "y"])
            .graph("body", body.output("next", F32).output("next", F32)))
        .int("num_scan_inputs", 1)
        .ints("scan_input_axes", &[-1])
        .ints("scan_input_directions", &[reads_back.into()])
        .ints("scan_output_axes", &[1])
        .ints("scan_output_directions", &[writes_back.into()]);
        let model =
            x_to_y().output("total", F32).constant("zero", &[0.0_f32; 4], &[2, 2]).node(scan).load(16, &device)?;
        let flipped = |x: Tensor, flips: bool| if flips { x.flip(2) } else { Ok(x) };
        let expected = flipped(flipped(x.clone(), reads_back)?.cumsum(2)?, writes_back)?.transpose(1, 2)?;
        let outputs = model.run(&[("x", &x)])?;
        assert_eq!((outputs["y"].shape(), outputs["y"].to_vec::<f32>()?), (expected.shape(), expected.to_vec()?));
        assert_eq!(outputs["total"].to_vec::<f32>()?, [3., 12., 21., 30.]);
    }
    Ok(())
}

fn a_misused_sequence_is_a_typed_error() -> Outcome {
    let start = || split_in_pairs().op("SequenceEmpty", &[], "empty").op("Optional", &[], "none");
    for (graph, kind, words) in [
        (start().op("SequenceAt", &["list", "2"], "y"), ErrorKind::Index, "no position 2 in a sequence of 2"),
        (start().op("SequenceAt", &["x", "0"], "y"), ErrorKind::DType, "must be a sequence"),
        (start().op("Neg", &["list"], "y"), ErrorKind::DType, "a sequence is given where a tensor is needed"),
        (start().op("SequenceErase", &["list"], "y"), ErrorKind::DType, "a sequence is given"),
        (start().op("SequenceErase", &["empty"], "y"), ErrorKind::Index, "is empty"),
        (start().op("OptionalGetElement", &["none"], "y"), ErrorKind::InvalidArgument, "is empty"),
        (joined(start(), "empty"), ErrorKind::Shape, "is empty"),
    ] {
        assert_refused(y_of::<f32>(&graph.load(18, &Device::cpu())?, &[1., 2., 3.]), kind, &[words]);
    }
    let singles = joined(x_to_y().op("SplitToSequence", &["x"], "list"), "list").load(18, &Device::cpu())?;
    assert_refused(y_of::<f32>(&singles, &[0.; 70_000]), ErrorKind::Unsupported, &["70000", "65536"]);
    Ok(())
}
