//! Every encoding and layout that a valid file may use.

use std::fs;

use test_support::graphs::{Graph, Message, Node, node, tensor, tensor_header};
use test_support::{self, Outcome, Suite, Target};
use wgtensor::half::{bf16, f16};
use wgtensor::onnx::{Dim, Model};
use wgtensor::{DType, Device, Element, ErrorKind, Tensor};

use crate::kit::{Load, TWO_DEVICES, assert_refused, external, vector, x_to_y, y, y_of};

pub fn register(suite: &mut Suite) {
    test_support::tests!(suite;
        every_dtype_loads_raw_packed_and_unpacked,
        sparse_tensors_take_both_kinds_of_index,
        constant_nodes_load_in_every_form,
        inputs_and_outputs_keep_their_order_and_dimensions,
        nodes_may_come_in_any_order,
        functions_are_inlined_with_their_attributes,
        functions_may_name_the_opset,
        old_files_list_constants_as_inputs,
        a_tensors_name_is_never_a_path,
    );
    test_support::tests_on!(suite, TWO_DEVICES; to_device_needs_neither_the_files_nor_the_first_model);
}

/// The output `y` of a graph with no inputs.
fn output_of(graph: Graph, dtype: DType) -> Outcome<Tensor> {
    Ok(graph.output("y", dtype).load(13, &Device::cpu())?.run(&[])?["y"].clone())
}

/// `encode` writes one element in the encoding of the typed `field`, whose protobuf wire type is `wire_type`.
fn loads<T: Element>(values: [T; 2], field: u64, wire_type: u64, encode: fn(Message, T) -> Message) -> Outcome {
    let header = || tensor_header("y", T::DTYPE, &[1, 2]);
    let packed = header().bytes(field, values.into_iter().fold(Message::default(), encode));
    let unpacked =
        values.into_iter().fold(header(), |tensor, value| encode(tensor.varint(field << 3 | wire_type), value));
    for tensor in [tensor("y", &values, &[1, 2]), packed, unpacked] {
        let loaded = output_of(Graph::default().initializer(tensor), T::DTYPE)?;
        assert_eq!((loaded.shape(), &loaded.to_vec::<T>()?[..]), (&[1, 2][..], &values[..]));
    }
    Ok(())
}

fn every_dtype_loads_raw_packed_and_unpacked() -> Outcome {
    loads([1.5_f32, -2.0], 4, 5, |message, value| message.append(value.to_le_bytes()))?;
    loads([1e300_f64, -2.0], 10, 1, |message, value| message.append(value.to_le_bytes()))?;
    loads([i64::MIN, 1 << 40], 7, 0, |message, value| message.varint(value as u64))?;
    loads([u32::MAX, 1], 11, 0, |message, value| message.varint(value.into()))?;
    loads([i32::MIN, 300], 5, 0, |message, value| message.varint(value as u64))?;
    loads([-128_i8, 127], 5, 0, |message, value| message.varint(value as u64))?;
    loads([255_u8, 0], 5, 0, |message, value| message.varint(value.into()))?;
    loads([true, false], 5, 0, |message, value| message.varint(value.into()))?;
    loads([f16::MAX, -f16::ONE], 5, 0, |message, value| message.varint(value.to_bits().into()))?;
    loads([bf16::MAX, -bf16::ONE], 5, 0, |message, value| message.varint(value.to_bits().into()))
}

/// A `SparseTensorProto` of the shape `[2, 3]` that holds 7 and 8.
fn sparse(indices: &[i64], shape: &[usize]) -> Message {
    let values = Message::default().bytes(1, tensor("y", &[7.0_f32, 8.0], &[2]));
    values.bytes(2, tensor("", indices, shape)).ints(3, &[2, 3])
}

fn sparse_tensors_take_both_kinds_of_index() -> Outcome {
    let holding = |tensor: Message| Graph(Message::default().bytes(15, tensor));
    for tensor in [sparse(&[1, 5], &[2]), sparse(&[0, 1, 1, 2], &[2, 2])] {
        let loaded = output_of(holding(tensor), DType::F32)?;
        assert_eq!((loaded.shape(), loaded.to_vec::<f32>()?), (&[2, 3][..], vec![0., 7., 0., 0., 0., 8.]));
    }
    for tensor in [sparse(&[1, 6], &[2]), sparse(&[-1, 2], &[2]), sparse(&[0, 3, 1, 2], &[2, 2])] {
        assert_refused(holding(tensor).load(13, &Device::cpu()), ErrorKind::Format, &["`y`", "outside [2, 3]"]);
    }
    Ok(())
}

fn constant_nodes_load_in_every_form() -> Outcome {
    let constant = || node("Constant", &[], &["y"]);
    let sparse_value = constant().attribute("sparse_value", 11, Message::default().bytes(22, sparse(&[0, 4], &[2])));
    let cases: [(Node, DType, &[usize], &[f64]); 6] = [
        (constant().tensor("value", &[3_u8, 4], &[2, 1]), DType::U8, &[2, 1], &[3., 4.]),
        (constant().float("value_float", 0.5), DType::F32, &[], &[0.5]),
        (constant().floats("value_floats", &[0.5, 2.0]), DType::F32, &[2], &[0.5, 2.]),
        (constant().int("value_int", -3), DType::I64, &[], &[-3.]),
        (constant().ints("value_ints", &[-3]), DType::I64, &[1], &[-3.]),
        (sparse_value, DType::F32, &[2, 3], &[7., 0., 0., 0., 8., 0.]),
    ];
    for (node, dtype, shape, values) in cases {
        let loaded = output_of(Graph::default().node(node), dtype)?;
        assert_eq!((loaded.dtype(), loaded.shape()), (dtype, shape));
        assert_eq!(loaded.cast(DType::F64)?.to_vec::<f64>()?, values);
    }
    let text = Graph::default().node(constant().string("value_string", "text"));
    assert_refused(text.load(13, &Device::cpu()), ErrorKind::Unsupported, &["value_string"]);
    Ok(())
}

fn inputs_and_outputs_keep_their_order_and_dimensions() -> Outcome {
    let model = (Graph::default().input("z", DType::I64, &["batch", "3", "?", "-1"]).any_input("a", DType::Bool))
        .shaped_output("z", DType::I64, &["batch", "3", "?", "-1"])
        .shaped_output("not", DType::Bool, &[])
        .op("Not", &["a"], "not")
        .load(13, &Device::cpu())?;
    let shown: Vec<String> = model.inputs().iter().chain(model.outputs()).map(ToString::to_string).collect();
    assert_eq!(shown, ["z: I64 [batch, 3, ?, ?]", "a: Bool of any shape", "z: I64 [batch, 3, ?, ?]", "not: Bool []"]);
    let dims = vec![Dim::Named("batch".into()), Dim::Fixed(3), Dim::Unknown, Dim::Unknown];
    assert_eq!(model.inputs()[0].shape, Some(dims));
    Ok(())
}

fn nodes_may_come_in_any_order() -> Outcome {
    let branch = || Graph::default().op("Neg", &["twice"], "out").output("out", DType::F32);
    let model = (x_to_y().constant("true", &[true], &[]))
        .op("Add", &["chosen", "x"], "y")
        .node(node("If", &["true"], &["chosen"]).graph("then_branch", branch()).graph("else_branch", branch()))
        .op("Add", &["x", "x"], "twice")
        .load(13, &Device::cpu())?;
    assert_eq!(y_of::<f32>(&model, &[3.])?, [-3.]);
    Ok(())
}

fn functions_are_inlined_with_their_attributes() -> Outcome {
    let leaky = node("LeakyRelu", &["x"], &["t"]).attribute("alpha", 1, Message::default().bytes(21, "slope"));
    let function = (Message::default().bytes(1, "Leak").bytes(10, "local").strings(4, &["x", "most"]).bytes(5, "y"))
        .bytes(11, Message::default().bytes(1, "slope").float(2, 0.5).int(20, 1))
        .bytes(7, leaky.0)
        .bytes(7, node("Clip", &["t", "", "most"], &["y"]).0);
    let graph = (x_to_y().constant("limit", &[3.0_f32], &[]))
        .node(node("Leak", &["x"], &["t"]).domain("local"))
        .node(node("Leak", &["t", "limit"], &["y"]).domain("local").float("slope", 0.25));
    let model = Model::from_bytes(&graph.model(13).bytes(25, function).0, &Device::cpu())?;
    assert_eq!(y_of::<f32>(&model, &[-8., 5.])?, [-1., 3.]);
    Ok(())
}

fn functions_may_name_the_opset() -> Outcome {
    let function = (Message::default().bytes(1, "Old").bytes(10, "local").bytes(4, "x").bytes(5, "y"))
        .bytes(7, node("Softmax", &["x"], &["y"]).0)
        .bytes(9, Message::default().int(2, 11));
    let graph = x_to_y().node(node("Old", &["x"], &["y"]).domain("local"));
    let file = Message::default().bytes(7, graph.0).bytes(8, Message::default().bytes(1, "local").int(2, 1));
    let model = Model::from_bytes(&file.bytes(25, function).0, &Device::cpu())?;
    let x = Tensor::zeros([1, 2, 2], DType::F32, model.device())?;
    assert_eq!(y::<f32>(model.run(&[("x", &x)]))?, [0.25; 4]);
    Ok(())
}

fn old_files_list_constants_as_inputs() -> Outcome {
    let graph = x_to_y().input("w", DType::F32, &["1"]).constant("w", &[10.0_f32], &[1]).op("Add", &["x", "w"], "y");
    let model = Model::from_bytes(&graph.model(7).int(1, 3).0, &Device::cpu())?;
    assert_eq!(y_of::<f32>(&model, &[1.])?, [11.]);
    let x = vector(&[1.0_f32], model.device())?;
    assert_refused(model.run(&[("x", &x), ("w", &x)]), ErrorKind::InvalidArgument, &["no input `w`"]);
    Ok(())
}

fn a_tensors_name_is_never_a_path() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("m.onnx");
    fs::write(folder.path().join("w.bin"), 1.0_f32.to_le_bytes())?;
    let named = |tensor| Graph::default().initializer(tensor).op("Neg", &["w.bin"], "y").output("y", DType::F32);

    fs::write(&path, named(external("w.bin", &[1], &[])).model(13))?;
    assert_refused(Model::load(&path, &Device::cpu()), ErrorKind::Format, &["no location"]);
    fs::write(&path, named(tensor("w.bin", &[2.0_f32], &[1])).model(13))?;
    assert_eq!(y::<f32>(Model::load(&path, &Device::cpu())?.run(&[]))?, [-2.]);
    Ok(())
}

fn to_device_needs_neither_the_files_nor_the_first_model(target: Target) -> Outcome {
    let (first, second, folder) = (target.open()?, Target::Cpu.open()?, tempfile::tempdir()?);
    let weights: Vec<f32> = (0..1000_u16).map(f32::from).collect();
    let graph = (x_to_y().initializer(external("w", &[1000], &[("location", "data/w.bin"), ("length", "4000")])))
        .constant("one", &[1.0_f32], &[])
        .op("Sum", &["x", "w", "one"], "y");
    fs::create_dir(folder.path().join("data"))?;
    fs::write(folder.path().join("data/w.bin"), bytemuck::cast_slice(&weights))?;
    fs::write(folder.path().join("m.onnx"), graph.model(13))?;
    let mut model = Model::load(folder.path().join("m.onnx"), &first)?;
    folder.close()?;

    let expected: Vec<f32> = weights.iter().map(|weight| weight + 3.0).collect();
    for (to, from) in [(&second, &first), (&first, &second)] {
        assert_eq!(y_of::<f32>(&model, &[2.])?, expected);
        model = model.to_device(to)?;
        assert_eq!((model.device(), from.stats().bytes_in_use), (to, 0));
    }
    assert_eq!(y_of::<f32>(&model, &[2.])?, expected);
    Ok(())
}
