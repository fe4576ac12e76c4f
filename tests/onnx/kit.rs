//! What the tests of loading and running share.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use test_support::graphs::{Graph, Message, node, tensor_header};
use test_support::{Outcome, Target};
use wgtensor::onnx::Model;
use wgtensor::{DType, Device, Element, ErrorKind, Result, Tensor, io};

/// The targets for behaviour that is the same on every backend: one device that shares the host's memory, and one that
/// does not.
pub const TWO_DEVICES: [Target; 2] = [Target::Cpu, Target::Vulkan];

pub fn vector<T: Element>(values: &[T], device: &Device) -> Result<Tensor> {
    Tensor::from_slice(values, [values.len()], device)
}

pub fn scalar<T: Element>(value: T, device: &Device) -> Result<Tensor> {
    Tensor::from_slice(&[value], [], device)
}

/// The output `y` of a run.
pub fn y<T: Element>(outputs: Result<BTreeMap<String, Tensor>>) -> Result<Vec<T>> {
    outputs?["y"].to_vec()
}

/// The output `y` of a model whose one input, `x`, is this vector.
pub fn y_of<T: Element>(model: &Model, x: &[f32]) -> Result<Vec<T>> {
    y(model.run(&[("x", &vector(x, model.device())?)]))
}

/// A graph with the F32 input `x` and the F32 output `y`.
pub fn x_to_y() -> Graph {
    Graph::default().any_input("x", DType::F32).output("y", DType::F32)
}

/// A graph whose output `y` is that of `then`, the branch that an `If` takes.
pub fn branching(then: Graph) -> Graph {
    let otherwise = Graph::default().output("x", DType::F32);
    let choice = node("If", &["true"], &["y"]).graph("then_branch", then).graph("else_branch", otherwise);
    Graph::default().constant("true", &[true], &[]).node(choice).output("y", DType::F32)
}

/// An F32 tensor in another file.
pub fn external(name: &str, shape: &[usize], entries: &[(&str, &str)]) -> Message {
    let add = |tensor: Message, (key, value): &(&str, &str)| {
        tensor.bytes(13, Message::default().bytes(1, key).bytes(2, value))
    };
    entries.iter().fold(tensor_header(name, DType::F32, shape).int(14, 1), add)
}

/// The entries of a folder, sorted by name.
pub fn entries(folder: &Path) -> Outcome<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Outcome<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// The npy files of a folder, each under its name.
pub fn tensors(folder: &Path, device: &Device) -> Outcome<Vec<(String, Tensor)>> {
    let named = |path: PathBuf| Ok((path.file_stem().unwrap().to_string_lossy().into(), io::load_npy(&path, device)?));
    entries(folder)?.into_iter().map(named).collect()
}

/// Named tensors, as a run takes them.
pub fn by_name(tensors: &[(String, Tensor)]) -> Vec<(&str, &Tensor)> {
    tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect()
}

#[track_caller]
pub fn assert_refused(result: Result<impl Debug>, kind: ErrorKind, words: &[&str]) {
    let error = result.expect_err("it must be refused");
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "`{word}` is not in: {error}");
    }
}

/// Loads a graph that a test has built. The shared `Graph` cannot do this, since it also builds without the `onnx` feature.
pub trait Load {
    fn load(&self, opset: i64, device: &Device) -> Result<Model>;
}

impl Load for Graph {
    fn load(&self, opset: i64, device: &Device) -> Result<Model> {
        Model::from_bytes(&self.model(opset).0, device)
    }
}
