//! What ONNX's node cases do not test about the operators: errors, exactness, BF16, and what is launched or read back.

use std::sync::atomic::{AtomicBool, Ordering};

use test_support::graphs::{Graph, Node, node};
use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::onnx::Run;
use wgtensor::testing::check_close;
use wgtensor::{DType, Device, ErrorKind, Result, Tensor};

use crate::kit::{Load, TWO_DEVICES, assert_refused, scalar, vector};

pub fn register(suite: &mut Suite) {
    tests!(suite; a_bad_attribute_or_input_count_is_refused_at_load, a_malformed_node_is_a_typed_error);
    tests!(suite; intermediates_keep_the_range_and_digits_of_the_result, a_recurrent_layer_is_cancelled_between_steps);
    tests!(suite; bf16_gives_the_answer_of_f32_rounded, group_norm_scales_by_group_before_opset_21);
    tests!(suite; dropout_in_training_scales_what_it_keeps, views_launch_nothing_and_common_layers_launch_one_op);
    tests_on!(suite, TWO_DEVICES; integer_products_are_exact_past_the_digits_of_f32);
    tests_on!(suite, TWO_DEVICES; each_index_of_a_tuple_is_checked_against_its_own_axis, data_stays_on_the_device);
}

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// A node with this many inputs, and the output `y`.
fn op(op_type: &str, inputs: usize) -> Node {
    node(op_type, &NAMES[..inputs], &["y"])
}

/// The output of one node, which has the dtype of its first input.
fn run(node: Node, opset: i64, inputs: &[&Tensor]) -> Result<Tensor> {
    run_as(inputs[0].dtype(), node, opset, inputs)
}

fn run_as(dtype: DType, node: Node, opset: i64, inputs: &[&Tensor]) -> Result<Tensor> {
    let named: Vec<(&str, &Tensor)> = NAMES.into_iter().zip(inputs.iter().copied()).collect();
    let graph = named.iter().fold(Graph::default(), |graph, (name, input)| graph.any_input(name, input.dtype()));
    graph.node(node).output("y", dtype).load(opset, inputs[0].device())?.run(&named)?["y"].eval()
}

fn a_bad_attribute_or_input_count_is_refused_at_load() -> Outcome {
    use ErrorKind::{Format, InvalidArgument, Unsupported};
    let cases = [
        (op("Add", 1), 13, Format, "at least 2"),
        (op("Relu", 2), 13, Format, "at most 1"),
        (op("Clip", 2), 10, Format, "at most 1"),
        (op("ArgMax", 1).int("keepdims", 2), 13, Format, "0 or 1"),
        (op("Concat", 2), 13, Format, "`axis`"),
        (node("Split", &["a"], &["y", ""]), 13, Format, "last output"),
        (op("ReduceSum", 1).ints("axes", &[0]), 13, Unsupported, "`axes`"),
        (op("Resize", 3).string("mode", "area"), 19, Unsupported, "area"),
        (op("Resize", 3).int("antialias", 1), 19, Unsupported, "`antialias`"),
        (op("Pad", 2).string("mode", "symmetric"), 19, Unsupported, "symmetric"),
        (op("Cast", 1).int("to", 17), 19, Unsupported, "float8"),
        (op("Conv", 2).ints("strides", &[1, 0]), 11, InvalidArgument, "`strides`"),
        (op("Conv", 2).int("group", -1), 11, InvalidArgument, "`group`"),
        (op("Conv", 2).string("auto_pad", "VALID").ints("pads", &[1, 1]), 11, Format, "not both"),
        (op("GRU", 3).strings("activations", &["Sigmoid", "Gelu"]), 14, Unsupported, "Gelu"),
        (op("LpNormalization", 1).int("p", 3), 13, Unsupported, "`p`"),
        (op("Attention", 3).int("qk_matmul_output_mode", 4), 23, Unsupported, "`qk_matmul_output_mode`"),
    ];
    for (node, opset, kind, words) in cases {
        let graph = NAMES.iter().fold(Graph::default(), |graph, name| graph.any_input(name, DType::F32));
        assert_refused(graph.node(node).output("y", DType::F32).load(opset, &Device::cpu()), kind, &[words]);
    }
    Ok(())
}

fn a_malformed_node_is_a_typed_error() -> Outcome {
    use ErrorKind::{InvalidArgument, Shape, Unsupported};
    let device = Device::cpu();
    let (x, ints) = (Tensor::rand([1, 2, 3], 1, &device)?, |values: &[i64]| vector(values, &device));
    let (zero, channel) = (ints(&[0])?, Tensor::rand([2], 2, &device)?);
    let cases: [(Node, &[&Tensor], ErrorKind, &str); 13] = [
        (op("Reshape", 2), &[&x, &ints(&[-2, 3])?], InvalidArgument, "-2"),
        (op("Reshape", 2), &[&x, &ints(&[1, 2, 3, 0])?], Shape, "position 3"),
        (op("Expand", 2), &[&x, &ints(&[1 << 30, 1 << 30, 1, 1])?], Unsupported, "elements"),
        (op("Slice", 5), &[&x, &zero, &zero, &zero, &zero], InvalidArgument, "step"),
        (op("Pad", 2), &[&x, &ints(&[0, 0, i64::MIN, 0, 0, 0])?], Shape, "more than all"),
        (op("Concat", 2).int("axis", 2), &[&x, &x.narrow(1, 0, 0)?], Shape, "cannot join"),
        (op("Tile", 2), &[&x, &ints(&[2])?], Shape, "repeats"),
        (op("Unsqueeze", 2), &[&x, &ints(&[1, -4])?], Shape, "twice"),
        (op("Softmax", 1).int("axis", i64::MIN), &[&x], Shape, "no axis"),
        (op("Conv", 2), &[&x, &channel], Shape, "kernel"),
        (op("Gemm", 2), &[&x, &x], Shape, "matrices"),
        (op("MaxPool", 1).ints("kernel_shape", &[2]).ints("pads", &[2, 0]), &[&x], InvalidArgument, "only padding"),
        (node("BatchNormalization", &["a", "b", "b", "b", "b"], &["z", "y"]), &[&x, &channel], Unsupported, "training"),
    ];
    for (node, inputs, kind, words) in cases {
        assert_refused(run(node, 13, inputs), kind, &[words]);
    }
    Ok(())
}

fn bf16_gives_the_answer_of_f32_rounded() -> Outcome {
    let cases: [(Node, &[&[usize]]); 10] = [
        (op("Asinh", 1), &[&[9]]),
        (op("Selu", 1), &[&[9]]),
        (op("ReduceL2", 1), &[&[300]]),
        (op("LRN", 1).int("size", 2).float("alpha", 1.0), &[&[1, 4, 3]]),
        (op("LayerNormalization", 3), &[&[2, 8], &[8], &[1]]),
        (op("Gemm", 3).float("alpha", 0.3), &[&[2, 9], &[9, 3], &[3]]),
        (op("GridSample", 2).string("mode", "cubic"), &[&[1, 2, 4, 4], &[1, 3, 3, 2]]),
        (op("Attention", 3).float("softcap", 2.0), &[&[1, 2, 3, 4], &[1, 1, 5, 4], &[1, 1, 5, 4]]),
        (op("RotaryEmbedding", 3), &[&[1, 2, 3, 4], &[1, 3, 2], &[1, 3, 2]]),
        (op("LSTM", 3), &[&[6, 2, 3], &[1, 8, 3], &[1, 8, 2]]),
    ];
    for (node, shapes) in cases {
        let answer_in = |dtype| {
            let make = |(seed, shape)| Tensor::randn(shape, seed, &Device::cpu())?.cast(DType::BF16)?.cast(dtype);
            let inputs = (1..).zip(shapes).map(make).collect::<Result<Vec<_>>>()?;
            run(node.clone(), 23, &inputs.iter().collect::<Vec<_>>())
        };
        // The tolerance is one BF16 ulp, since a value near a rounding boundary may round either way.
        check_close(&answer_in(DType::BF16)?, &answer_in(DType::F32)?.cast(DType::BF16)?, 1.0 / 128.0, 0.0)?;
    }
    Ok(())
}

fn group_norm_scales_by_group_before_opset_21() -> Outcome {
    let device = Device::cpu();
    let x = Tensor::from_slice(&[1.0_f32, 3.0, 8.0, 4.0], [1, 4], &device)?;
    let (scale, bias) = (vector(&[2.0_f32, 3.0], &device)?, vector(&[0.0_f32, 10.0], &device)?);
    let y = run(op("GroupNormalization", 3).int("num_groups", 2), 18, &[&x, &scale, &bias])?;
    Ok(check_close(&y, &Tensor::from_slice(&[-2.0_f32, 2.0, 13.0, 7.0], [1, 4], &device)?, 1e-4, 0.0)?)
}

fn dropout_in_training_scales_what_it_keeps() -> Outcome {
    let device = Device::cpu();
    let inputs = [&Tensor::ones([4000], DType::F32, &device)?, &scalar(0.75_f32, &device)?, &scalar(true, &device)?];
    let y = run(op("Dropout", 3).int("seed", 1), 13, &inputs)?.to_vec::<f32>()?;
    let count = |value: f32| y.iter().filter(|&&found| found == value).count();
    assert_eq!(count(0.0) + count(4.0), 4000);
    assert!((900..1100).contains(&count(4.0)), "{} were kept", count(4.0));
    Ok(())
}

fn views_launch_nothing_and_common_layers_launch_one_op() -> Outcome {
    let device = Target::Cpu.open()?;
    let (image, matrix) = (Tensor::rand([8, 8, 8, 8], 1, &device)?, Tensor::rand([90, 90], 2, &device)?);
    let (row, ints) = (Tensor::rand([90], 3, &device)?, |values: &[i64]| vector(values, &device));
    let cases: [(Node, &[&Tensor], usize); 9] = [
        (op("Reshape", 2), &[&image, &ints(&[0, -1])?], 0),
        (op("Transpose", 1), &[&image], 0),
        (op("Slice", 3), &[&image, &ints(&[1, 2])?, &ints(&[5, 4])?], 0),
        (op("Gather", 2), &[&image, &ints(&[1, 2])?], 1),
        (op("Gemm", 3).int("transB", 1), &[&matrix, &matrix, &row], 1),
        (op("Conv", 2), &[&image, &image], 1),
        (op("MaxPool", 1).ints("kernel_shape", &[2, 2]), &[&image], 1),
        (op("Softmax", 1), &[&image], 1),
        (op("LayerNormalization", 3), &[&matrix, &row, &row], 1),
    ];
    for (node, inputs, launches) in cases {
        let (_, trace) = device.trace(|| run(node, 17, inputs))?;
        assert_eq!(trace.events.len(), launches, "{trace}");
    }
    Ok(())
}

fn integer_products_are_exact_past_the_digits_of_f32(target: Target) -> Outcome {
    let device = target.open()?;
    let bytes = |shape: &[usize]| Tensor::full(shape, 255, DType::U8, &device);
    let cases: [(&str, [&[usize]; 2], i32); 3] = [
        ("MatMulInteger", [&[8, 3001], &[3001, 8]], 3001),
        ("ConvInteger", [&[1, 129, 16, 16], &[32, 129, 3, 3]], 129 * 9),
        ("ConvInteger", [&[1, 3, 20, 20], &[2, 3, 19, 19]], 3 * 19 * 19),
    ];
    for (op_type, [a, b], terms) in cases {
        let sums = run_as(DType::I32, op(op_type, 2), 10, &[&bytes(a)?, &bytes(b)?])?.to_vec::<i32>()?;
        assert_eq!(sums, vec![terms * 255 * 255; sums.len().max(1)], "{op_type}");
    }
    Ok(())
}

fn each_index_of_a_tuple_is_checked_against_its_own_axis(target: Target) -> Outcome {
    let device = target.open()?;
    let (x, update) = (Tensor::rand([30, 3], 1, &device)?, Tensor::rand([1], 2, &device)?);
    // Flattened to one offset, this tuple would name the valid element [1, 0].
    let tuple = Tensor::from_slice(&[0_i64, 3], [1, 2], &device)?;
    for (node, inputs) in [(op("GatherND", 2), &[&x, &tuple][..]), (op("ScatterND", 3), &[&x, &tuple, &update])] {
        assert_refused(run(node, 13, inputs).and_then(|y| y.to_vec::<f32>()), ErrorKind::Index, &["index 3"]);
    }
    Ok(())
}

fn data_stays_on_the_device(target: Target) -> Outcome {
    let device = target.open()?;
    let graph = Graph::default()
        .any_input("x", DType::F32)
        .constant("pads", &[1_i64, 0], &[2])
        .constant("depth", &[3_i64], &[])
        .constant("values", &[0.0_f32, 1.0], &[2])
        .node(node("ReduceMax", &["x"], &["top"]).int("keepdims", 0))
        .op("Pad", &["x", "pads", "top"], "padded")
        .op("Clip", &["padded", "", "top"], "clipped")
        .node(node("DynamicQuantizeLinear", &["clipped"], &["bytes", "scale", "zero"]))
        .op("DequantizeLinear", &["bytes", "scale", "zero"], "restored")
        .op("OneHot", &["restored", "depth", "values"], "y");
    let model = graph.output("y", DType::F32).load(13, &device)?;
    let (x, before) = (vector(&[0.0_f32, 1.5, 2.5], &device)?, device.stats().bytes_downloaded);
    let y = model.run(&[("x", &x)])?["y"].eval()?;
    assert_eq!(device.stats().bytes_downloaded, before);
    assert_eq!(y.argmax(1)?.to_vec::<u32>()?, [2, 0, 1, 2]);
    Ok(())
}

fn intermediates_keep_the_range_and_digits_of_the_result() -> Outcome {
    let cpu = Device::cpu();
    let large = Tensor::full([1], 40_000, DType::F16, &cpu)?;
    check_close(&run(op("Mean", 2), 13, &[&large, &large])?, &large, 0.0, 0.0)?;
    let bases = Tensor::from_slice(&[-1.0_f32, -1.0, -2.0, 0.0], [4], &cpu)?;
    let exponents = Tensor::from_slice(&[16_777_217_i64, 16_777_218, -3, 5], [4], &cpu)?;
    assert_eq!(run(op("Pow", 2), 15, &[&bases, &exponents])?.to_vec::<f32>()?, [-1.0, 1.0, -0.125, 0.0]);
    Ok(())
}

fn a_recurrent_layer_is_cancelled_between_steps() -> Outcome {
    let device = Device::builder().open("cpu")?;
    let graph = Graph::default().any_input("x", DType::F32).constant("w", &[0.5_f32; 3], &[1, 3, 1]);
    let gru = node("GRU", &["x", "w", "w"], &["y"]).int("hidden_size", 1);
    let model = graph.node(gru).output("y", DType::F32).load(14, &device)?;
    let (x, cancel) = (Tensor::ones([1_000_000, 1, 1], DType::F32, &device)?, AtomicBool::new(false));
    let outcome = std::thread::scope(|scope| {
        let run = scope.spawn(|| model.run_with(&[("x", &x)], Run::default().cancel(&cancel)));
        while device.stats().launches < 100 && !run.is_finished() {
            std::thread::yield_now();
        }
        cancel.store(true, Ordering::Relaxed);
        run.join().unwrap()
    });
    assert_refused(outcome, ErrorKind::Cancelled, &["GRU"]);
    Ok(())
}
