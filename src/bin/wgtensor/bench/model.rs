//! An ONNX model as the one case, verified against the CPU's outputs.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use wgtensor::{DType, Device, Result, Tensor, onnx};

use super::workload::{Case, Output, Reference, Run, Workload};
use crate::model::Loaded;

/// As a share of an output's largest value.
const TOLERANCE: f64 = 1e-3;

struct Prepared {
    on_cpu: Loaded,
    /// One for each output.
    references: Vec<Reference>,
}

/// It is named for the file and the inputs' shapes, so that a baseline is compared only with the same work.
pub fn case(file: &Path, on_cpu: Loaded, tolerance: Option<f64>) -> Case {
    let mut inputs: Vec<&(String, Tensor)> = on_cpu.inputs.iter().collect();
    inputs.sort_by_key(|(name, _)| name);
    let mut shapes: Vec<String> = inputs.iter().map(|(_, input)| format!(" {:?}", input.shape())).collect();
    shapes.dedup();
    let name = format!("{}{}", file.file_name().unwrap_or_default().display(), shapes.concat());
    let prepare = move || {
        let reference = |output| match tolerance {
            Some(tolerance) => Reference::new(output, tolerance),
            None => Reference::by_dtype(output, TOLERANCE),
        };
        let references = on_cpu.run(onnx::Run::default())?.into_iter().map(reference).collect::<Result<_>>()?;
        Ok(Box::new(Prepared { on_cpu, references }) as Box<dyn Workload>)
    };
    Case { name, flops: None, dtype: DType::F32, prepare: Box::new(prepare) }
}

impl Workload for Prepared {
    fn bytes(&self) -> Option<f64> {
        None
    }

    fn load(&self, device: &Device, patience: Duration) -> Result<Run<'_>> {
        let placed = self.on_cpu.inputs.iter().map(|(name, tensor)| Ok((name.clone(), tensor.to_device(device)?)));
        let (model, inputs) = (self.on_cpu.model.to_device(device)?, placed.collect::<Result<_>>()?);
        let loaded = Loaded { model, inputs, input_files: Vec::new(), ..self.on_cpu };
        Ok(Box::new(move || {
            let (start, is_late) = (Instant::now(), AtomicBool::new(false));
            let watch = |_, _| is_late.store(start.elapsed() > patience, Ordering::Relaxed);
            loaded.run(onnx::Run::default().cancel(&is_late).progress(watch)).map(Output::Device)
        }))
    }

    fn verify(&self, results: &[Tensor]) -> Result<(), String> {
        for ((output, reference), result) in self.on_cpu.model.outputs().iter().zip(&self.references).zip(results) {
            reference.hold(result).map_err(|problem| format!("{problem}, in the output {:?}", output.name))?;
        }
        Ok(())
    }
}
