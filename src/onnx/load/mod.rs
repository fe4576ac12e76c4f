//! The loader: from a file's bytes to a graph whose constants are on a CPU device.

mod build;
mod declared;
mod external;
mod head;
mod limits;
mod order;
mod outline;
mod proto;
mod scope;
mod survey;
mod weights;
mod wire;

use std::io::Cursor;
use std::ops::RangeInclusive;
use std::path::Path;

use super::ValueInfo;
use super::graph::Graph;
use crate::error::{ensure, error};
use crate::{Api, Device, Result};
use wire::Wire;

const OPSETS: RangeInclusive<u32> = 7..=27;

pub(super) struct Loaded {
    pub graph: Graph,
    /// One for each of the main block's.
    pub inputs: Vec<ValueInfo>,
    pub outputs: Vec<ValueInfo>,
}

pub(super) fn from_file(path: &Path, device: &Device) -> Result<Loaded> {
    read(Wire::open(path)?, Some(path), device)
}

pub(super) fn from_bytes(bytes: &[u8], device: &Device) -> Result<Loaded> {
    read(Wire::new(Cursor::new(bytes), bytes.len() as u64), None, device)
}

fn read(mut wire: Wire, path: Option<&Path>, device: &Device) -> Result<Loaded> {
    head::expect_model(&wire.head()?)?;
    let model = outline::read(&mut wire)?;
    let incomplete = |what| error!(Format, "the file is truncated, or not an ONNX model: it has no {what}");
    let main = model.graph.as_ref().ok_or_else(|| incomplete("graph"))?;
    // ONNX demands that a function's opset agree with the model's, which may leave it to its functions to name one.
    let mut opsets = model.opsets.iter().chain(model.functions.iter().flat_map(|function| &function.opsets));
    let opset = match opsets.find(|opset| proto::is_default_domain(&opset.domain)) {
        Some(opset) => supported_opset(opset.version)?,
        // It uses other domains alone, and the survey lists their operators.
        None if !model.opsets.is_empty() && !main.nodes.iter().any(|node| proto::is_default_domain(&node.domain)) => {
            *OPSETS.end()
        }
        None => return Err(incomplete("opset")),
    };
    let functions = survey::Functions::new(&model.functions);
    survey::check(main, &functions, opset, wire.len)?;
    let describe = |role: &str, declared: &proto::ValueInfo| {
        declared::value_info(declared).map_err(|cause| cause.within(format_args!("the {role} `{}`", declared.name)))
    };
    main.inputs.iter().try_for_each(|input| describe("input", input).map(drop))?;
    let outputs = main.outputs.iter().map(|output| describe("output", output)).collect::<Result<_>>()?;

    // A CPU device takes its weights as they are read. Another gets them once they have been rewritten.
    let device = if device.info().api == Api::Cpu { device.clone() } else { Device::builder().open("cpu")? };
    let weights = weights::Weights::new(wire, path);
    let graph = build::Builder::new(opset, model.ir_version, device, functions, weights).build(main)?;
    let inputs = graph.main.inputs.iter().map(|&id| &graph.values[id]);
    let inputs = inputs.filter_map(|input| {
        Some(ValueInfo { name: input.name.clone(), dtype: input.dtype?, shape: input.shape.clone() })
    });
    Ok(Loaded { inputs: inputs.collect(), outputs, graph })
}

fn supported_opset(version: i64) -> Result<u32> {
    let opset = u32::try_from(version).unwrap_or(0);
    ensure!(
        OPSETS.contains(&opset),
        Unsupported,
        "the model has opset {version}, and those supported are {} to {}; convert it with `onnx.version_converter`",
        OPSETS.start(),
        OPSETS.end()
    );
    Ok(opset)
}
