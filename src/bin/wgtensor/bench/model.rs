//! Turns an ONNX model into a benchmark case, whose results are verified against its outputs on the CPU.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use wgtensor::{DType, Device, Result, Tensor, onnx};

use super::workload::{Case, Output, Reference, Run, Workload};
use crate::model::LoadedModel;
use crate::options::Precision;

/// The allowed error, as a fraction of an output's largest magnitude.
const TOLERANCE: f64 = 1e-3;
/// Under `--tf32` or `--bf16`, the error of one rounded input is allowed this many times, since it grows over the layers.
const ROUNDINGS: f64 = 10.0;

struct ModelWorkload {
    on_cpu: LoadedModel,
    /// The expected value of each output.
    references: Vec<Reference>,
}

/// Makes the case. Its name holds the file's name and the inputs' shapes, so that a baseline is matched only to the
/// same work.
pub fn case(file: &Path, on_cpu: LoadedModel, tolerance: Option<f64>, precision: Precision) -> Case {
    let mut inputs: Vec<&(String, Tensor)> = on_cpu.inputs.iter().collect();
    inputs.sort_by_key(|(name, _)| name);
    let mut shapes: Vec<String> = inputs.iter().map(|(_, input)| format!(" {:?}", input.shape())).collect();
    shapes.dedup();
    let name = format!("{}{}", file.file_name().unwrap_or_default().display(), shapes.concat());
    let prepare = move || {
        let reference = |output| match tolerance {
            Some(tolerance) => Reference::new(output, tolerance),
            None => Reference::by_dtype(output, TOLERANCE + ROUNDINGS * precision.input_error()),
        };
        let references = on_cpu.run(onnx::Run::default())?.into_iter().map(reference).collect::<Result<_>>()?;
        Ok(Box::new(ModelWorkload { on_cpu, references }) as Box<dyn Workload>)
    };
    Case { name, flops: None, dtype: DType::F32, prepare: Box::new(prepare) }
}

impl Workload for ModelWorkload {
    fn bytes(&self) -> Option<f64> {
        None
    }

    fn load(&self, device: &Device, timeout: Duration) -> Result<Run<'_>> {
        let placed = self.on_cpu.inputs.iter().map(|(name, tensor)| Ok((name.clone(), tensor.to_device(device)?)));
        let (model, inputs) = (self.on_cpu.model.to_device(device)?, placed.collect::<Result<_>>()?);
        let loaded = LoadedModel { model, inputs, input_files: Vec::new(), ..self.on_cpu };
        Ok(Box::new(move || {
            let (start, is_late) = (Instant::now(), AtomicBool::new(false));
            let watch = |_, _| is_late.store(start.elapsed() > timeout, Ordering::Relaxed);
            loaded.run(onnx::Run::default().cancel(&is_late).progress(watch)).map(Output::Device)
        }))
    }

    fn verify(&self, results: &[Tensor]) -> Result<(), String> {
        for ((output, reference), result) in self.on_cpu.model.outputs().iter().zip(&self.references).zip(results) {
            reference.check(result).map_err(|problem| format!("{problem}, in the output {:?}", output.name))?;
        }
        Ok(())
    }
}
