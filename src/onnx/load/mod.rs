//! The loader, which turns a file's bytes into a [`Graph`] whose constants are on a CPU device.
//!
//! 1. `head` recognises files that are not models at all, such as Git LFS pointers.
//! 2. `outline` decodes the protobuf messages but skips the tensors' elements, and notes where in the file they are.
//!    If the caller has chosen the outputs, `extract` then removes what they do not need.
//! 3. `preflight` refuses a model that is past the limits or has unsupported operators.
//! 4. `build` resolves names, inlines functions and parses each node's operator.
//! 5. `weights` reads each tensor straight into its buffer. This comes last, so that other faults are found quickly.

mod build;
mod declared;
mod external;
mod extract;
mod head;
mod limits;
mod order;
mod outline;
mod preflight;
mod proto;
mod scope;
mod weights;
mod wire;

use std::collections::BTreeMap;
use std::io::Cursor;
use std::path::Path;

use super::graph::{Block, Graph};
use super::ops::registry::{DEFAULT_DOMAIN, DOMAINS, Registry, canonical_domain};
use super::{Loader, ValueInfo};
use crate::error::error;
use crate::io::reader::Reader;
use crate::{Device, Result};

pub(super) struct Loaded {
    pub graph: Graph,
    /// One for each input of the main block, including the weights that a run may replace.
    pub inputs: Vec<ValueInfo>,
    /// The name of each output, and its declared type unless the caller chose it.
    pub outputs: Vec<(String, Option<ValueInfo>)>,
    pub metadata: BTreeMap<String, String>,
}

pub(super) fn from_file(path: &Path, device: &Device, loader: &Loader) -> Result<Loaded> {
    read(Reader::open(path)?, Some(path), device, loader)
}

pub(super) fn from_bytes(bytes: &[u8], device: &Device, loader: &Loader) -> Result<Loaded> {
    read(Reader::new(Cursor::new(bytes), bytes.len() as u64), None, device, loader)
}

fn read(mut reader: Reader, path: Option<&Path>, device: &Device, loader: &Loader) -> Result<Loaded> {
    head::expect_model(&mut reader)?;
    let mut model = outline::read(&mut reader)?;
    if let (Some(main), Some(names)) = (&mut model.graph, &loader.outputs) {
        extract::choose_outputs(main, names)?;
    }
    let incomplete = |what| error!(Format, "the file is truncated, or not an ONNX model: it has no {what}");
    let main = model.graph.as_ref().ok_or_else(|| incomplete("graph"))?;
    // ONNX requires a function's opsets to agree with the model's, but a model may leave it to its functions to name one.
    let imports = model.opsets.iter().chain(model.functions.iter().flat_map(|function| &function.opsets));
    let imported =
        |domain: &str| Some(imports.clone().find(|import| canonical_domain(&import.domain) == domain)?.version);
    let uses_default = main.nodes.iter().any(|node| canonical_domain(&node.domain) == DEFAULT_DOMAIN);
    if imported(DEFAULT_DOMAIN).is_none() && (uses_default || model.opsets.is_empty()) {
        return Err(incomplete("opset"));
    }
    let (registry, functions) = (Registry::new(DOMAINS, imported)?, preflight::Functions::new(&model.functions));
    preflight::check(main, &functions, &registry, loader, reader.len)?;
    let describe = |role: &str, declared: &proto::ValueInfo| {
        declared::value_info(declared).map_err(|cause| cause.within(format_args!("the {role} `{}`", declared.name)))
    };
    main.inputs.iter().try_for_each(|input| describe("input", input).map(drop))?;
    let declared = |output| loader.outputs.is_none().then(|| describe("output", output)).transpose();
    let outputs =
        main.outputs.iter().map(|output| Ok((output.name.clone(), declared(output)?))).collect::<Result<_>>()?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let metadata = model.metadata.iter().map(|property| (text(&property.key), text(&property.value))).collect();

    // A CPU device takes its weights as they are read. Another gets them once they have been rewritten.
    let device = if device.runs_on_host() { device.clone() } else { Device::builder().open("cpu")? };
    let weights = weights::Weights::new(reader, path);
    let empty = Graph { registry, device, values: Vec::new(), main: Block::default() };
    let graph = build::Builder::new(empty, model.ir_version, functions, weights, loader).build(main)?;
    let inputs = graph.main.inputs.iter().map(|&id| &graph.values[id]);
    let inputs = inputs.filter_map(|input| {
        Some(ValueInfo { name: input.name.clone(), dtype: input.dtype?, shape: input.shape.clone() })
    });
    Ok(Loaded { inputs: inputs.collect(), outputs, metadata, graph })
}
