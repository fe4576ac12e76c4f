//! [`Model`], the public type, which ties together loading, rewriting and running.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::graph::Value;
use super::load::{self, Loaded};
use super::run::CompiledGraph;
use super::signature::Signature;
use super::{Loader, Run, ValueInfo, rewrite};
use crate::error::error;
use crate::{Device, Result, Tensor};

/// An ONNX model, with its weights on one device. Clones share the weights, and many threads may run a model at once.
#[derive(Clone)]
pub struct Model {
    signature: Arc<Signature>,
    metadata: Arc<BTreeMap<String, String>>,
    compiled: CompiledGraph,
}

impl Model {
    /// Reads a model, and any external data files beside it. The files are not needed afterwards.
    ///
    /// A model that has unsupported operators is refused here, with a list of them all. A [`Loader`] can supply them.
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Model> {
        Loader::default().load(path, device)
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(bytes: &[u8], device: &Device) -> Result<Model> {
        Loader::default().from_bytes(bytes, device)
    }

    /// Like [`Self::from_bytes`], but every node runs as it is written. The tests compare the rewritten model with
    /// this.
    #[doc(hidden)]
    pub fn from_bytes_without_rewrites(bytes: &[u8], device: &Device) -> Result<Model> {
        Self::assemble(load::from_bytes(bytes, device, &Loader::default())?, device)
    }

    pub(super) fn prepare(mut loaded: Loaded, device: &Device) -> Result<Model> {
        rewrite::apply(&mut loaded.graph)?;
        Self::assemble(loaded, device)
    }

    fn assemble(Loaded { graph, inputs, outputs, metadata }: Loaded, device: &Device) -> Result<Model> {
        let replaceable = graph.main.inputs.iter().filter(|&&id| graph.values[id].default.is_some()).count();
        let described = |((name, declared), &id): ((String, Option<ValueInfo>), &usize)| {
            declared.map_or_else(|| chosen_output(name, &graph.values[id]), Ok)
        };
        let outputs = outputs.into_iter().zip(&graph.main.outputs).map(described).collect::<Result<_>>()?;
        let (signature, metadata) = (Arc::new(Signature::new(inputs, replaceable, outputs)), Arc::new(metadata));
        Ok(Self { signature, metadata, compiled: CompiledGraph::new(graph, device)? }.warmed_up())
    }

    /// Compiles the model's kernels now, if the sizes of its inputs are known.
    fn warmed_up(self) -> Self {
        if self.compiled.can_warm_up()
            && let Some(inputs) = self.signature.placeholders(self.device())
        {
            self.compiled.warm_up(&Vec::from_iter(inputs.iter().map(Option::as_ref)), Default::default());
        }
        self
    }

    /// The inputs that a run needs, in the model's order.
    ///
    /// Weights that the model also lists as inputs are not among them, though a run may replace them by name.
    pub fn inputs(&self) -> &[ValueInfo] {
        self.signature.required()
    }

    /// The outputs, in the model's order.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.signature.outputs
    }

    /// The file's `metadata_props`, in which exporters record such things as labels or a sample rate.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The device that holds the weights. Inputs must be on it too.
    pub fn device(&self) -> &Device {
        &self.compiled.device
    }

    /// The same model on another device. Nothing is read from disk or parsed again.
    pub fn to_device(&self, device: &Device) -> Result<Model> {
        let compiled = self.compiled.to_device(device).map_err(|cause| cause.within("Model::to_device"))?;
        Ok(Self { signature: self.signature.clone(), metadata: self.metadata.clone(), compiled }.warmed_up())
    }

    /// Launches the work for every output, and returns the outputs by name, on the model's device. It does not wait for
    /// the work to finish, but reading an output does.
    pub fn run(&self, inputs: &[(&str, &Tensor)]) -> Result<BTreeMap<String, Tensor>> {
        self.run_with(inputs, Run::default())
    }

    /// Like [`Self::run`], with progress reports or a way to cancel.
    pub fn run_with(&self, inputs: &[(&str, &Tensor)], run: Run) -> Result<BTreeMap<String, Tensor>> {
        let outputs = (self.signature.bind(inputs, self.device()))
            .and_then(|bound| self.compiled.run(&bound, run).map_err(|cause| self.signature.explain(cause, &bound)))
            .map_err(|cause| cause.within("Model::run"))?;
        Ok(self.outputs().iter().map(|output| output.name.clone()).zip(outputs).collect())
    }
}

/// Describes an output that the caller chose, which the file need not declare.
fn chosen_output(name: String, value: &Value) -> Result<ValueInfo> {
    let dtype = value.inferred_dtype.or(value.dtype).ok_or_else(|| {
        error!(
            Unsupported,
            "the dtype of the output `{name}` is neither declared nor inferable; choose a tensor that has a `value_info`, \
             or add one with the `onnx` package"
        )
    })?;
    Ok(ValueInfo { name, dtype, shape: value.shape.clone() })
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut model = f.debug_struct("Model");
        model.field("device", self.device()).field("inputs", &self.inputs()).field("outputs", &self.outputs()).finish()
    }
}
