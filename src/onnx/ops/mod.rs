//! ONNX's operators, one file a family, and the interface that the runner calls them through.

use std::sync::Arc;

use super::attributes::Attributes;
use crate::error::{ensure, error};
use crate::{Device, Result, Tensor};

/// One node's work, with its attributes parsed. It serves every device, so it holds no tensor but on the host.
#[derive(Clone)]
pub(super) struct Operator {
    compute: Arc<Compute>,
    /// The inputs whose elements it reads as numbers: shapes, axes, pads. They arrive on a CPU device, which need
    /// not be the call's.
    pub host_inputs: &'static [usize],
    /// The inputs of which it takes only the shape and dtype. They arrive on any device, perhaps not yet computed.
    pub shape_inputs: &'static [usize],
    /// Whether small inputs can give a large output, as with `Expand`. Such work stays off the host.
    pub grows: bool,
}

type Compute = dyn Fn(&Call) -> Result<Vec<Tensor>> + Send + Sync;

/// What an operator is given.
pub(super) struct Call<'a> {
    /// On `device`, but for the host and shape inputs. `None` is an optional input left blank.
    pub inputs: &'a [Option<Tensor>],
    /// For each input, a copy on a CPU device if one is at hand: a small constant, or a result of shape arithmetic.
    pub known: &'a [Option<Tensor>],
    /// How many outputs are wanted. More may be returned.
    pub outputs: usize,
    /// Where to compute. For shape arithmetic it is `host`.
    pub device: &'a Device,
    /// Where to put an output that is made of host numbers, as that of `Shape` is.
    pub host: &'a Device,
}

impl Operator {
    /// An operator with one output.
    pub fn new(compute: impl Fn(&Call) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self::many(move |call| Ok(vec![compute(call)?]))
    }

    pub fn many(compute: impl Fn(&Call) -> Result<Vec<Tensor>> + Send + Sync + 'static) -> Self {
        Self { compute: Arc::new(compute), host_inputs: &[], shape_inputs: &[], grows: false }
    }

    pub fn host_inputs(self, host_inputs: &'static [usize]) -> Self {
        Self { host_inputs, ..self }
    }

    pub fn shape_inputs(self, shape_inputs: &'static [usize]) -> Self {
        Self { shape_inputs, ..self }
    }

    pub fn grows(self) -> Self {
        Self { grows: true, ..self }
    }

    /// Exactly `call.outputs` tensors, each on the call's device or its host. The caller adds the node to an error.
    pub fn run(&self, call: &Call) -> Result<Vec<Tensor>> {
        let mut outputs = (self.compute)(call)?;
        ensure!(outputs.len() >= call.outputs, Format, "it has {} outputs, not {}", outputs.len(), call.outputs);
        outputs.truncate(call.outputs);
        Ok(outputs)
    }
}

impl Call<'_> {
    pub fn optional(&self, index: usize) -> Option<&Tensor> {
        self.inputs.get(index)?.as_ref()
    }

    pub fn input(&self, index: usize) -> Result<&Tensor> {
        self.optional(index).ok_or_else(|| error!(Format, "input {index} is required, and missing"))
    }
}

/// The operator for a node of the default domain, or `None` if there is none of that name. The caller refuses any
/// attribute that was not taken.
pub(super) fn parse(op_type: &str, _attributes: &Attributes, _opset: u32) -> Result<Option<Operator>> {
    Ok(match op_type {
        "Identity" => Some(Operator::new(|call| call.input(0).cloned())),
        _ => None,
    })
}
