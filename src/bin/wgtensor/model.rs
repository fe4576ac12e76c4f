//! A model with the inputs that the user gave for it, ready to run.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use wgtensor::onnx::{Dim, Model, Run, ValueInfo};
use wgtensor::{Device, Tensor};

use crate::failure::{Failure, Result};
use crate::inputs::{self, Inputs};
use crate::output::{self, escape_controls};

pub struct LoadedModel {
    pub model: Model,
    /// The time from opening the file until the weights were on the device.
    pub load_time: Duration,
    pub inputs: Vec<(String, Tensor)>,
    pub input_files: Vec<PathBuf>,
}

impl LoadedModel {
    /// Loads the model and its inputs onto `device`. If the model needs inputs and none is given, this prints its
    /// signature and fails as misuse.
    pub fn new(file: &Path, inputs: &Inputs, device: &Device, json: bool) -> Result<Self> {
        let start = Instant::now();
        let model = Model::load(file, device)?;
        device.synchronize()?;
        let load_time = start.elapsed();
        let names: Vec<&str> = model.inputs().iter().map(|input| input.name.as_str()).collect();
        if inputs.is_empty() && !names.is_empty() {
            describe(&model, json)?;
            let options: String =
                names.iter().map(|name| format!(" --input {}=FILE.npy", escape_controls(name))).collect();
            return Err(Failure::Misuse(format!(
                "the model needs inputs; save each with `numpy.save`, and add{options}"
            )));
        }
        let files = inputs.files(&names)?;
        let read = |(name, file): &(String, PathBuf)| {
            let declared = model.inputs().iter().find(|input| input.name == *name);
            Ok((name.clone(), inputs::read(file, declared, device)?))
        };
        let inputs = files.iter().map(read).collect::<Result<_>>()?;
        device.synchronize()?;
        Ok(Self { model, load_time, inputs, input_files: files.into_iter().map(|(_, file)| file).collect() })
    }

    /// Runs the model and waits for the device. The outputs are in the model's order, and stay on the device.
    pub fn run(&self, options: Run) -> wgtensor::Result<Vec<Tensor>> {
        let inputs: Vec<(&str, &Tensor)> = self.inputs.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        let by_name = self.model.run_with(&inputs, options)?;
        let outputs = self.model.outputs().iter().filter_map(|output| by_name.get(&output.name));
        let outputs = outputs.map(Tensor::eval).collect::<wgtensor::Result<_>>()?;
        self.model.device().synchronize()?;
        Ok(outputs)
    }
}

fn describe(model: &Model, json: bool) -> Result {
    if json {
        let all = |values: &[ValueInfo]| values.iter().map(value_json).collect::<Vec<_>>();
        return output::print_json(&json!({ "inputs": all(model.inputs()), "outputs": all(model.outputs()) }));
    }
    let lines = |values: &[ValueInfo]| {
        values.iter().map(|value| format!("\n  {}", escape_controls(&value.to_string()))).collect::<String>()
    };
    output::print(format_args!("Inputs:{}\nOutputs:{}", lines(model.inputs()), lines(model.outputs())))
}

fn value_json(value: &ValueInfo) -> Value {
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => json!(size),
        Dim::Named(name) => json!(name),
        _ => Value::Null,
    };
    let shape = value.shape.as_ref().map(|shape| shape.iter().map(size).collect::<Vec<_>>());
    json!({ "name": value.name, "dtype": value.dtype.to_string(), "shape": shape })
}
