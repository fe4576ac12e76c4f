//! The export suite: small networks as PyTorch exports them, and a language model in F16, compared with ONNX Runtime.
//! `make_exports.py` writes the files into the folder that `WGTENSOR_TEST_ONNX_EXPORTS` names.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use test_support::pretrained::strict_device;
use test_support::{Outcome, Stop, Suite, Target, is_full_run, skip, tests};
use wgtensor::onnx::Model;
use wgtensor::testing::check_close;
use wgtensor::{DType, Device, Tensor, io};

use crate::kit::{TWO_DEVICES, by_name, entries, tensors};

/// The tolerances, as fractions of the largest output. The F16 one is 20 ulps, because ONNX Runtime computes
/// consecutive F16 nodes in F32, whereas we round after most of them.
const F32_TOLERANCE: f64 = 1e-4;
const F16_TOLERANCE: f64 = 2e-2;

/// Each network has a file for each of two exporters, two kinds of batch size and two dtypes.
const FILES_PER_NETWORK: usize = 8;

pub fn register(suite: &mut Suite) {
    if !is_full_run() {
        return;
    }
    tests!(suite; forty_networks_have_all_their_files, smollm2_in_f16_writes_the_tokens_of_onnx_runtime);
    // If there are no files, the test registered above reports why.
    for folder in files().unwrap_or_default() {
        suite.test_on(&format!("exports::{}", name_of(&folder)), TWO_DEVICES, move |target| {
            matches_onnx_runtime(&folder, target)
        });
    }
}

fn root() -> Outcome<PathBuf> {
    match std::env::var_os("WGTENSOR_TEST_ONNX_EXPORTS") {
        Some(root) => Ok(root.into()),
        None => skip("WGTENSOR_TEST_ONNX_EXPORTS does not name a folder that make_exports.py wrote"),
    }
}

/// A folder for each file, named `NETWORK-EXPORTER-BATCH-DTYPE`.
fn files() -> Outcome<Vec<PathBuf>> {
    entries(&root()?.join("networks"))
}

fn name_of(folder: &Path) -> String {
    folder.file_name().unwrap().display().to_string()
}

/// Why the exporter could not make a file, or ONNX Runtime could not run it.
fn why_not_made(folder: &Path) -> Option<String> {
    fs::read_to_string(folder.join("not-made.txt")).ok()
}

/// A new release of PyTorch must not empty the suite unnoticed.
fn forty_networks_have_all_their_files() -> Outcome {
    let network = |folder: &PathBuf| name_of(folder).split('-').next().unwrap().to_owned();
    let made: Vec<String> = files()?.iter().filter(|folder| why_not_made(folder).is_none()).map(network).collect();
    let is_complete = |name: &&String| made.iter().filter(|other| other == name).count() == FILES_PER_NETWORK;
    let complete: BTreeSet<&str> = made.iter().filter(is_complete).map(String::as_str).collect();
    assert!(complete.len() >= 40, "only {} networks have all their files: {complete:?}", complete.len());
    for name in ["torchvision_swin", "timm_tf_efficientnet_lite0", "transformers_mobilenet_v2"] {
        assert!(complete.contains(name), "{name} lacks some of its files");
    }
    Ok(())
}

fn matches_onnx_runtime(folder: &Path, target: Target) -> Outcome {
    if let Some(reason) = why_not_made(folder) {
        return Err(Stop::NotBuilt(reason));
    }
    let device = strict_device(target)?;
    let model = Model::load(folder.join("model.onnx"), &device)?;
    let tolerance = if name_of(folder).ends_with("f16") { F16_TOLERANCE } else { F32_TOLERANCE };
    let cases: Vec<PathBuf> = entries(folder)?.into_iter().filter(|path| path.is_dir()).collect();
    assert!(!cases.is_empty());
    for case in cases {
        let outputs = model.run(&by_name(&tensors(&case.join("inputs"), &device)?))?;
        let wanted = tensors(&case.join("outputs"), &Device::cpu())?;
        assert_eq!(wanted.len(), outputs.len());
        for (name, wanted) in wanted {
            let largest = f64::from(wanted.abs()?.max(..)?.to_scalar::<f32>()?);
            check_close(&outputs[&name], &wanted, 0.0, tolerance * largest)?;
        }
    }
    Ok(())
}

fn smollm2_in_f16_writes_the_tokens_of_onnx_runtime() -> Outcome {
    let (folder, device) = (root()?.join("smollm2-f16"), Device::cpu());
    let read = |name: &str| io::load_npy(folder.join(name), &device)?.to_vec::<i64>();
    let (prompt, wanted) = (read("prompt.npy")?, read("tokens.npy")?);
    let (model, mut tokens) = (Model::load(folder.join("model.onnx"), &device)?, prompt.clone());
    for _ in 0..24 {
        let ids = Tensor::from_slice(&tokens, [1, tokens.len()], &device)?;
        let mask = Tensor::ones(ids.shape(), DType::I64, &device)?;
        let outputs = model.run(&[("input_ids", &ids), ("attention_mask", &mask)])?;
        tokens.push(outputs["logits"].argmax(-1)?.to_scalar::<u32>()?.into());
    }
    assert_eq!(tokens[prompt.len()..], wanted);
    Ok(())
}
