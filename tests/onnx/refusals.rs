//! Bad files, models that cannot run, and wrong inputs. Each error must say which fault it is.

use std::fs;

use test_support::graphs::{Graph, Message, node, tensor, tensor_header};
use test_support::{self, Outcome, Suite, Target};
use wgtensor::onnx::Model;
use wgtensor::{DType, Device, ErrorKind, Result, Tensor};

use crate::kit::{assert_refused, branching, external, x_to_y};

pub fn register(suite: &mut Suite) {
    test_support::tests!(suite;
        a_file_cut_at_any_byte_is_called_truncated,
        other_kinds_of_file_are_named,
        damage_to_any_byte_is_an_error_or_a_model,
        faults_of_external_data_name_its_file,
        a_tensor_must_have_the_elements_of_its_shape,
        a_cycle_names_a_node_on_it,
        names_must_be_defined_once,
        unsupported_operators_are_all_listed_before_any_weight_is_read,
        an_attribute_that_is_not_implemented_is_refused,
        unsupported_opsets_and_types_are_named,
        a_wrong_input_shows_what_the_model_expects,
    );
}

fn from_bytes(bytes: impl AsRef<[u8]>) -> Result<Model> {
    Model::from_bytes(bytes.as_ref(), &Device::cpu())
}

fn load(graph: Graph) -> Result<Model> {
    from_bytes(graph.model(13))
}

fn sample() -> Message {
    let then = Graph::default().node(node("LeakyRelu", &["sum"], &["y"]).float("alpha", 0.5)).output("y", DType::F32);
    let graph = branching(then).input("x", DType::F32, &["n"]).constant("w", &[1.0_f32, 2.0], &[2]);
    graph.op("Add", &["x", "w"], "sum").model(13)
}

fn a_file_cut_at_any_byte_is_called_truncated() -> Outcome {
    let whole = sample().0;
    from_bytes(&whole)?;
    (0..whole.len()).for_each(|len| assert_refused(from_bytes(&whole[..len]), ErrorKind::Format, &["truncated"]));
    Ok(())
}

fn other_kinds_of_file_are_named() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("m.onnx");
    assert_refused(Model::load(&path, &Device::cpu()), ErrorKind::Io, &["m.onnx", "cannot open"]);
    assert_refused(Model::load(folder.path(), &Device::cpu()), ErrorKind::Io, &["folder"]);
    let tar = [&b"m.onnx"[..], &[0; 251], b"ustar\x0000"].concat();
    let cases: [(&[u8], &str); 17] = [
        (b"\x1f\x8b\x08\x08....m.onnx\0", "gunzip"),
        (b"BZh91AY&SY", "bunzip2"),
        (b"\xfd7zXZ\0\0", "unxz"),
        (b"\x28\xb5\x2f\xfd\x24", "unzstd"),
        (&tar, "tar archive"),
        (b"\x14\0\0\0ORTM\0\0", "ORT format"),
        (b"\x1c\0\0\0TFL3\0\0", "TensorFlow Lite"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"\x89HDF\r\n", "HDF5"),
        (b"\x80\x02\x8a\x0a", "pickle"),
        (b"\x93NUMPY\x01\0", "npy file"),
        (b"\xef\xbb\xbf{\"hidden_size\": 384}", "JSON"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"PK\x03\x04....", "zip"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"Entry not found", "not an ONNX model"),
    ];
    for (content, words) in cases {
        fs::write(&path, content)?;
        assert_refused(Model::load(&path, &Device::cpu()), ErrorKind::Format, &["m.onnx", words]);
    }
    Ok(())
}

fn damage_to_any_byte_is_an_error_or_a_model() -> Outcome {
    let (whole, x) = (sample().0, Tensor::ones([2], DType::F32, &Device::cpu())?);
    let mut refused = 0;
    for at in 0..whole.len() {
        for byte in [0, 0x7f, 0xff, whole[at] ^ 1, whole[at] ^ 8] {
            let mut damaged = whole.clone();
            damaged[at] = byte;
            refused += usize::from(from_bytes(damaged).and_then(|model| model.run(&[("x", &x)])).is_err());
        }
    }
    assert!(refused > 3 * whole.len(), "only {refused} were refused");
    Ok(())
}

fn faults_of_external_data_name_its_file() -> Outcome {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("w.bin"), [0; 8])?;
    fs::write(folder.path().join("lfs.bin"), "version https://git-lfs.github.com/spec/v1\n")?;
    let cases = [
        ("absent.bin", ("offset", "0"), ErrorKind::Io, "missing"),
        ("lfs.bin", ("offset", "0"), ErrorKind::Format, "Git LFS pointer"),
        ("w.bin", ("offset", "4"), ErrorKind::Format, "truncated"),
        ("w.bin", ("offset", "18446744073709551615"), ErrorKind::Format, "truncated"),
        ("w.bin", ("length", "4"), ErrorKind::Format, "takes 8 bytes"),
    ];
    for (location, entry, kind, words) in cases {
        let graph = Graph::default().initializer(external("w", &[2], &[("location", location), entry]));
        fs::write(folder.path().join("m.onnx"), graph.output("w", DType::F32).model(13))?;
        assert_refused(Model::load(folder.path().join("m.onnx"), &Device::cpu()), kind, &[location, "`w`", words]);
    }
    Ok(())
}

fn a_tensor_must_have_the_elements_of_its_shape() -> Outcome {
    let tensors = [
        tensor("w", &[1.0_f32], &[2]),
        tensor("w", &[1.0_f32; 3], &[2]),
        tensor("w", &[1.0_f32], &[1 << 30]),
        tensor_header("w", DType::I64, &[2]).ints(7, &[1, 2, 3]),
        tensor_header("w", DType::I64, &[2]).ints(5, &[1, 2]),
        tensor_header("w", DType::I64, &[]).int(1, -1),
    ];
    for tensor in tensors {
        assert_refused(load(Graph::default().initializer(tensor)), ErrorKind::Format, &["the tensor `w`"]);
    }
    Ok(())
}

fn a_cycle_names_a_node_on_it() -> Outcome {
    let behind = x_to_y().op("Neg", &["a"], "y").op("Add", &["x", "b"], "a").op("Relu", &["a"], "b");
    assert_refused(load(behind), ErrorKind::Format, &["cycle", "Add", "`a`"]);
    assert_refused(load(x_to_y().op("Neg", &["y"], "y")), ErrorKind::Format, &["cycle", "Neg"]);
    let through_a_branch = branching(Graph::default().op("Neg", &["y"], "z").output("z", DType::F32));
    assert_refused(load(through_a_branch.any_input("x", DType::F32)), ErrorKind::Format, &["cycle", "If"]);
    Ok(())
}

fn names_must_be_defined_once() -> Outcome {
    assert_refused(load(x_to_y()), ErrorKind::Format, &["`y`", "nothing defines"]);
    assert_refused(load(x_to_y().op("Neg", &["z"], "y")), ErrorKind::Format, &["Neg", "`z`", "nothing defines"]);
    assert_refused(load(x_to_y().op("Neg", &["x"], "y").op("Abs", &["x"], "y")), ErrorKind::Format, &["`y`", "twice"]);
    Ok(())
}

fn unsupported_operators_are_all_listed_before_any_weight_is_read() -> Outcome {
    let graph = (branching(Graph::default().op("ImageDecoder", &["x"], "y")).initializer(external("w", &[2], &[])))
        .node(node("Relu", &["x"], &["a"]).int("unknown", 1))
        .node(node("Relu", &["a"], &["b"]).domain("com.example"))
        .op("StringNormalizer", &["b"], "c")
        .op("ImageDecoder", &["c"], "d");
    assert_refused(load(graph), ErrorKind::Unsupported, &[": ImageDecoder, StringNormalizer, com.example.Relu;"]);
    Ok(())
}

fn an_attribute_that_is_not_implemented_is_refused() -> Outcome {
    let relu = node("Relu", &["x"], &["y"]).named("first").float("slope", 0.1);
    assert_refused(load(x_to_y().node(relu)), ErrorKind::Unsupported, &["Relu node `first`", "`slope`"]);
    let choice = node("If", &["x"], &["y"]).int("lazy", 1);
    assert_refused(load(x_to_y().node(choice)), ErrorKind::Unsupported, &["If", "`lazy`"]);
    let softmax = node("Softmax", &["x"], &["y"]).float("axis", 1.0);
    assert_refused(load(x_to_y().node(softmax)), ErrorKind::Format, &["`axis`", "an integer"]);
    Ok(())
}

fn unsupported_opsets_and_types_are_named() -> Outcome {
    let graph = x_to_y().op("Relu", &["x"], "y");
    for opset in [7, 27] {
        from_bytes(graph.model(opset))?;
    }
    for opset in [6, 28] {
        assert_refused(from_bytes(graph.model(opset)), ErrorKind::Unsupported, &[&format!("opset {opset}"), "7 to 27"]);
    }
    let int16 = tensor_header("w", DType::F32, &[]).int(2, 5).bytes(9, [0, 0]);
    assert_refused(load(graph.clone().initializer(int16)), ErrorKind::Unsupported, &["`w`", "int16"]);
    let sequence = Message::default().bytes(1, "list").bytes(2, Message::default().bytes(4, []));
    assert_refused(load(Graph(graph.0.bytes(11, sequence))), ErrorKind::Unsupported, &["`list`", "sequence"]);
    Ok(())
}

fn a_wrong_input_shows_what_the_model_expects() -> Outcome {
    let device = Device::cpu();
    let graph = Graph::default().input("a", DType::F32, &["n", "2"]).input("b", DType::F32, &["n", "2"]);
    let model = load(graph.node(node("Add", &["a", "b"], &["y"]).named("sum")).output("y", DType::F32))?;
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, &device);
    let good = ones(&[3, 2])?;

    let both = "expects a: F32 [n, 2], b: F32 [n, 2]";
    assert_refused(model.run(&[("a", &good)]), ErrorKind::InvalidArgument, &["`b` is missing", both]);
    assert_refused(model.run(&[("a", &good), ("B", &good)]), ErrorKind::InvalidArgument, &["no input `B`", both]);
    assert_refused(model.run(&[("a", &good), ("a", &good)]), ErrorKind::InvalidArgument, &["`a` is given twice"]);
    let cases = [
        (ones(&[3, 1])?, ErrorKind::Shape, ["[3, 1]", "b: F32 [n, 2]"]),
        (ones(&[2])?, ErrorKind::Shape, ["shape [2]", "b: F32 [n, 2]"]),
        (ones(&[4, 2])?, ErrorKind::Shape, ["b: F32 [n, 2], and `n` is 3 in one and 4", "the Add node `sum`"]),
        (good.cast(DType::F64)?, ErrorKind::DType, ["is F64", "b: F32 [n, 2]"]),
        (good.to_device(&Target::Cpu.open()?)?, ErrorKind::DeviceMismatch, ["`b`", "to_device"]),
    ];
    for (b, kind, words) in cases {
        assert_refused(model.run(&[("a", &good), ("b", &b)]), kind, &words);
    }
    Ok(())
}
