//! Real models against ONNX Runtime's outputs, which `make_models.py` wrote.
//!
//! The default run has the two MiniLM files, with the small cases in `expected/`. The full run adds the folder that
//! `WGTENSOR_TEST_ONNX_MODELS` names.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use test_support::pretrained::{model_folder, strict_device};
use test_support::{Outcome, Suite, Target, is_full_run, repository, skip};
use wgtensor::onnx::Model;
use wgtensor::testing::check_close;
use wgtensor::{Device, Tensor, Trace};

use crate::kit::{TWO_DEVICES, by_name, entries, tensors};

const MINILM_REPOSITORY: &str = "Xenova/all-MiniLM-L6-v2";

#[derive(Clone, Copy)]
struct Expected {
    name: &'static str,
    is_quantized: bool,
    /// How often each of these ops is launched.
    ops: &'static [(&'static str, RangeInclusive<usize>)],
    /// The most launches in all. A rewrite that was missed would add one for each layer.
    launches: usize,
}

const MINILM: Expected = Expected {
    name: "minilm",
    is_quantized: false,
    ops: &[("attention", 6..=6), ("layer_norm", 13..=13), ("matmul", 24..=24), ("softmax", 0..=0)],
    launches: 50,
};
const QUANTIZED_MINILM: Expected = Expected {
    name: "minilm-quantized",
    is_quantized: true,
    ops: &[("attention", 6..=6), ("layer_norm", 13..=13), ("softmax", 0..=0)],
    launches: 385,
};
const RESNET: Expected = Expected { name: "resnet50", is_quantized: false, ops: &[("conv", 53..=53)], launches: 72 };
const GPT2: Expected = Expected {
    name: "distilgpt2",
    is_quantized: false,
    // The vocabulary's weight is 147 MiB, which under a binding limit of 128 may be multiplied in three parts.
    ops: &[("attention", 6..=6), ("layer_norm", 13..=13), ("matmul", 25..=27), ("softmax", 0..=0)],
    launches: 63,
};

pub fn register(suite: &mut Suite) {
    let mut exported = Vec::new();
    for (expected, file) in [(MINILM, "onnx/model.onnx"), (QUANTIZED_MINILM, "onnx/model_quantized.onnx")] {
        let name = format!("real_models::{}_matches_stored_outputs_of_onnx_runtime", expected.name);
        suite.test_on(&name, TWO_DEVICES, move |target| {
            let cases = repository("tests/onnx/expected").join(expected.name);
            expected.check(&model_folder(MINILM_REPOSITORY, &[file])?.join(file), &cases, target)
        });
        exported.push((expected, expected.name.to_owned()));
    }
    for expected in [RESNET, GPT2] {
        exported.extend(["torchscript", "dynamo"].map(|exporter| (expected, format!("{}-{exporter}", expected.name))));
    }
    for (expected, name) in exported.into_iter().filter(|_| is_full_run()) {
        suite.test_on(&format!("real_models::{name}_matches_onnx_runtime"), TWO_DEVICES, move |target| {
            let Some(root) = std::env::var_os("WGTENSOR_TEST_ONNX_MODELS") else {
                return skip("WGTENSOR_TEST_ONNX_MODELS does not name a folder that make_models.py wrote");
            };
            let folder = Path::new(&root).join(&name);
            expected.check(&folder.join("model.onnx"), &folder, target)
        });
    }
}

fn cosine(a: &Tensor, b: &Tensor) -> Outcome<f64> {
    assert_eq!(a.shape(), b.shape());
    let (a, b) = (a.to_vec::<f32>()?, b.to_vec::<f32>()?);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    Ok(dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt())
}

/// The least cosine with ONNX Runtime's output. It is 0.999, except for two cases that fall short of that.
///
/// If an activation is within rounding error of the midpoint of two 8-bit values, two correct runtimes may round it
/// differently, and the later layers spread the difference. ONNX Runtime differs from itself in the same way: on the
/// larger case, its outputs with and without optimisations have a cosine of 0.9932.
fn least_cosine(case: &Path) -> f64 {
    if case.ends_with("2x5") || case.ends_with("3x37") { 0.99 } else { 0.999 }
}

impl Expected {
    /// Runs one loaded model on each size of input in `cases`.
    fn check(self, model: &Path, cases: &Path, target: Target) -> Outcome {
        let device = strict_device(target)?;
        let model = Model::load(model, &device)?;
        let cases: Vec<PathBuf> = entries(cases)?.into_iter().filter(|path| path.is_dir()).collect();
        assert!(cases.len() >= 2);
        for case in cases {
            let inputs = tensors(&case.join("inputs"), &device)?;
            let downloaded = device.stats().bytes_downloaded;
            let (outputs, trace) = device.trace(|| model.run(&by_name(&inputs)))?;
            assert_eq!(device.stats().bytes_downloaded, downloaded, "the run read from the device");

            let wanted = tensors(&case.join("outputs"), &Device::cpu())?;
            assert_eq!(wanted.len(), outputs.len());
            for (name, wanted) in wanted {
                match self.is_quantized {
                    true => {
                        let cosine = cosine(&outputs[&name], &wanted)?;
                        assert!(cosine >= least_cosine(&case), "the cosine of {} is {cosine}", case.display());
                    }
                    false => check_close(&outputs[&name], &wanted, 0.0, 1e-3)?,
                }
            }
            self.check_trace(&trace);
        }
        assert_eq!(device.stats().fallbacks, 0);
        Ok(())
    }

    fn check_trace(self, trace: &Trace) {
        for (op, expected) in self.ops {
            let count = trace.events.iter().filter(|event| event.op == *op).count();
            assert!(expected.contains(&count), "{op} ran {count} times, not {expected:?}:\n{trace}");
        }
        assert!(trace.events.len() <= self.launches, "{} launches:\n{trace}", trace.events.len());
    }
}
