//! Small models that runtimes are known to get wrong, on every device.

use std::fs;

use test_support::graphs::{Graph, Message, code, node};
use test_support::{self, Outcome, Suite, Target};
use wgtensor::onnx::Model;
use wgtensor::{DType, ErrorKind, Fallback, Tensor};

use crate::kit::{Load, assert_refused, external, vector, x_to_y, y, y_of};

pub fn register(suite: &mut Suite) {
    test_support::tests_on!(suite, Target::ALL;
        slice_with_a_negative_step_follows_onnx,
        softmax_changes_its_meaning_at_opset_13,
        optional_inputs_may_be_omitted_or_empty,
        a_weight_listed_as_an_input_may_be_replaced,
        external_data_needs_no_length,
        int64_shape_arithmetic_downloads_nothing,
        int64_indices_need_no_fallback,
        quantization_rounds_ties_to_even,
    );
    #[cfg(unix)]
    test_support::tests_on!(suite, Target::ALL; external_data_may_leave_the_folder_only_by_a_caches_links);
}

fn slice_with_a_negative_step_follows_onnx(target: Target) -> Outcome {
    let device = target.open()?;
    let cases: [([i64; 3], &[f32]); 3] =
        [([3, 0, -1], &[3., 2., 1.]), ([-1, i64::MIN, -2], &[4., 2., 0.]), ([1, i64::MAX, 1], &[1., 2., 3., 4.])];
    for ([start, end, step], expected) in cases {
        let graph = x_to_y().constant("start", &[start], &[1]).constant("end", &[end], &[1]);
        let graph = graph.constant("step", &[step], &[1]).op("Slice", &["x", "start", "end", "", "step"], "y");
        assert_eq!(y_of::<f32>(&graph.load(13, &device)?, &[0., 1., 2., 3., 4.])?, expected);
    }
    Ok(())
}

fn quantization_rounds_ties_to_even(target: Target) -> Outcome {
    let device = target.open()?;
    for scale in [3.0_f32, 7.0, 0.171875, 41.0] {
        let graph = Graph::default().any_input("x", DType::F32).output("y", DType::U8).constant("scale", &[scale], &[]);
        let model = graph.op("QuantizeLinear", &["x", "scale"], "y").load(13, &device)?;
        let ties = Vec::from_iter((0..255_u8).map(|step| (f32::from(step) + 0.5) * scale));
        assert_eq!(y_of::<u8>(&model, &ties)?, Vec::from_iter((0..255).map(|step| step + step % 2)));
    }
    Ok(())
}

fn softmax_changes_its_meaning_at_opset_13(target: Target) -> Outcome {
    let device = target.open()?;
    let x = Tensor::from_slice(&[0.0_f32; 4], [1, 2, 2], &device)?;
    for (opset, expected) in [(11, 0.25), (13, 0.5)] {
        let model = x_to_y().op("Softmax", &["x"], "y").load(opset, &device)?;
        assert_eq!(y::<f32>(model.run(&[("x", &x)]))?, [expected; 4]);
    }
    Ok(())
}

fn optional_inputs_may_be_omitted_or_empty(target: Target) -> Outcome {
    let device = target.open()?;
    let clip = x_to_y().constant("one", &[1.0_f32], &[]).op("Clip", &["x", "", "one"], "y");
    assert_eq!(y_of::<f32>(&clip.load(13, &device)?, &[-5., 5.])?, [-5., 1.]);

    let x = Tensor::from_slice(&[1.0_f32, 2.0], [1, 1, 1, 2], &device)?;
    for (opset, absent) in [(13, ""), (13, "empty"), (11, "empty")] {
        let graph = x_to_y().constant::<f32>("empty", &[], &[0]).constant("sizes", &[1_i64, 1, 2, 4], &[4]);
        let outputs =
            graph.op("Resize", &["x", absent, absent, "sizes"], "y").load(opset, &device)?.run(&[("x", &x)])?;
        assert_eq!(outputs["y"].shape(), [1, 1, 2, 4]);
        assert_eq!(outputs["y"].to_vec::<f32>()?, [1., 1., 2., 2., 1., 1., 2., 2.]);
    }
    Ok(())
}

fn a_weight_listed_as_an_input_may_be_replaced(target: Target) -> Outcome {
    let device = target.open()?;
    let graph = x_to_y().input("w", DType::F32, &["1"]).constant("w", &[10.0_f32], &[1]);
    let model = graph.op("Add", &["x", "w"], "y").load(13, &device)?;
    assert_eq!(model.inputs().iter().map(|input| &input.name).collect::<Vec<_>>(), ["x"]);
    let (x, w) = (vector(&[1.0_f32], &device)?, vector(&[20.0_f32], &device)?);
    assert_eq!(y::<f32>(model.run(&[("x", &x)]))?, [11.]);
    assert_eq!(y::<f32>(model.run(&[("w", &w), ("x", &x)]))?, [21.]);
    assert_eq!(y::<f32>(model.run(&[("x", &x)]))?, [11.]);
    Ok(())
}

/// A model that gives the two numbers that `entries` point to.
fn giving_external(entries: &[(&str, &str)]) -> Message {
    let graph = Graph::default().initializer(external("w", &[2], entries));
    graph.op("Identity", &["w"], "y").output("y", DType::F32).model(13)
}

fn external_data_needs_no_length(target: Target) -> Outcome {
    let (device, folder) = (target.open()?, tempfile::tempdir()?);
    fs::write(folder.path().join("w.bin"), bytemuck::cast_slice(&[1.0_f32, 2.0, 3.0]))?;
    let entries = [("location", "w.bin"), ("offset", "4"), ("length", "0")];
    for entries in [&entries[..2], &entries] {
        let (path, model) = (folder.path().join("m.onnx"), giving_external(entries));
        fs::write(&path, &model)?;
        assert_eq!(y::<f32>(Model::load(&path, &device)?.run(&[]))?, [2., 3.]);
        assert_refused(Model::from_bytes(&model.0, &device), ErrorKind::InvalidArgument, &["w.bin", "Model::load"]);
    }
    Ok(())
}

#[cfg(unix)]
fn external_data_may_leave_the_folder_only_by_a_caches_links(target: Target) -> Outcome {
    use std::os::unix::fs::symlink;

    let (device, folder) = (target.open()?, tempfile::tempdir()?);
    let at = |name: &str| folder.path().join(name);
    ["snap", "blobs"].into_iter().try_for_each(|name| fs::create_dir(at(name)))?;
    for name in ["blobs/2", "other.bin"] {
        fs::write(at(name), bytemuck::cast_slice(&[4.0_f32, 5.0]))?;
    }
    fs::write(at("blobs/1"), giving_external(&[("location", "m.data")]))?;
    symlink("../blobs/1", at("snap/m.onnx"))?;
    symlink("../blobs/2", at("snap/m.data"))?;
    assert_eq!(y::<f32>(Model::load(at("snap/m.onnx"), &device)?.run(&[]))?, [4., 5.]);

    symlink("../other.bin", at("snap/link.bin"))?;
    for location in ["../other.bin", "link.bin", &at("other.bin").display().to_string()] {
        fs::write(at("blobs/1"), giving_external(&[("location", location)]))?;
        assert_refused(Model::load(at("snap/m.onnx"), &device), ErrorKind::Format, &[location, "outside"]);
    }
    Ok(())
}

fn int64_shape_arithmetic_downloads_nothing(target: Target) -> Outcome {
    let device = target.open_with(|builder| builder.portable(true).fallback(Fallback::Deny))?;
    let model = (x_to_y().constant("first", &[0_i64], &[1]).constant("rest", &[-1_i64], &[1]))
        .op("Shape", &["x"], "shape")
        .op("Gather", &["shape", "first"], "rows")
        .node(node("Concat", &["rows", "rest"], &["new"]).int("axis", 0))
        .op("Reshape", &["x", "new"], "y")
        .load(13, &device)?;
    let x = Tensor::arange(0, 12, 1, DType::F32, &device)?.reshape([2, 3, 2])?;
    let before = device.stats();
    let outputs = model.run(&[("x", &x)])?;
    assert_eq!(outputs["y"].shape(), [2, 6]);
    assert_eq!((device.stats().bytes_downloaded, device.stats().launches), (before.bytes_downloaded, before.launches));
    assert_eq!(outputs["y"].to_vec::<f32>()?, x.to_vec::<f32>()?);
    Ok(())
}

fn int64_indices_need_no_fallback(target: Target) -> Outcome {
    let device = target.open_with(|builder| builder.portable(true).fallback(Fallback::Deny))?;
    let model = (x_to_y().constant("table", &[5.0_f32, 6.0, 7.0], &[3]))
        .node(node("Cast", &["x"], &["indices"]).int("to", code(DType::I64)))
        .op("Gather", &["table", "indices"], "y")
        .load(13, &device)?;
    assert_eq!(y_of::<f32>(&model, &[2., -3.])?, [7., 5.]);
    Ok(())
}
