//! The public model.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use super::ValueInfo;
use crate::error::error;
use crate::{Device, Result, Tensor};

/// An ONNX model, with its weights on one device.
#[derive(Clone, Debug)]
pub struct Model {
    inputs: Vec<ValueInfo>,
    outputs: Vec<ValueInfo>,
    device: Device,
}

/// Options for [`Model::run_with`].
#[derive(Default)]
#[must_use]
pub struct Run<'a> {
    cancel: Option<&'a AtomicBool>,
    progress: Option<Box<dyn FnMut(usize, usize) + 'a>>,
}

impl<'a> Run<'a> {
    /// Ends the run with a `Cancelled` error, before its next node, once `flag` is true.
    pub fn cancel(self, flag: &'a AtomicBool) -> Self {
        Self { cancel: Some(flag), ..self }
    }

    /// Calls `report(done, total)` after each node.
    pub fn progress(self, report: impl FnMut(usize, usize) + 'a) -> Self {
        Self { progress: Some(Box::new(report)), ..self }
    }
}

impl Model {
    /// Reads a model, and any external data files beside it.
    pub fn load(_path: impl AsRef<Path>, _device: &Device) -> Result<Model> {
        Err(error!(Unsupported, "onnx: the loader is not built yet"))
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(_bytes: &[u8], _device: &Device) -> Result<Model> {
        Err(error!(Unsupported, "onnx: the loader is not built yet"))
    }

    /// The inputs that a run needs, in the model's order.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.inputs
    }

    /// The outputs, in the model's order.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.outputs
    }

    /// Where the weights are, and where inputs must be.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The same model on another device. Nothing is read or parsed again.
    pub fn to_device(&self, device: &Device) -> Result<Model> {
        Ok(Self { device: device.clone(), ..self.clone() })
    }

    /// Computes every output.
    pub fn run(&self, inputs: &[(&str, &Tensor)]) -> Result<BTreeMap<String, Tensor>> {
        self.run_with(inputs, Run::default())
    }

    /// As [`Self::run`], with progress reports or a way to cancel.
    pub fn run_with(&self, _inputs: &[(&str, &Tensor)], _run: Run) -> Result<BTreeMap<String, Tensor>> {
        Err(error!(Unsupported, "onnx: the runner is not built yet"))
    }
}
