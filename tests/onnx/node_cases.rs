//! ONNX's node cases: a folder each, with `model.onnx`, `input_N.npy` and `output_N.npy`.

use std::path::{Path, PathBuf};

use wgtensor::onnx::Model;
use wgtensor::testing::check_close;
use wgtensor::{DType, Device, Tensor, io};

use crate::support::{Outcome, Suite, Target, fail, is_full_run, skip};

const VARIABLE: &str = "WGTENSOR_TEST_ONNX_NODE";

pub fn register(suite: &mut Suite) {
    let cases = match case_folders() {
        Ok(cases) => cases,
        Err(stop) => return suite.test("node_cases", || Err(stop)),
    };
    let targets: &[Target] =
        if is_full_run() { &Target::ALL } else { &[Target::Cpu, Target::CpuLoose, Target::Vulkan] };
    for folder in cases {
        let name = format!("node_cases::{}", folder.file_name().unwrap().display());
        suite.test_on(&name, targets, move |target| gives_the_expected_outputs(&folder, target));
    }
}

fn case_folders() -> Outcome<Vec<PathBuf>> {
    let Some(root) = std::env::var_os(VARIABLE) else {
        return skip(format!("{VARIABLE} does not name the folder of ONNX's node cases"));
    };
    let mut cases = std::fs::read_dir(&root)?.map(|entry| Ok(entry?.path())).collect::<Outcome<Vec<_>>>()?;
    cases.retain(|path| path.is_dir());
    cases.sort();
    if cases.is_empty() { fail(format!("{} holds no cases", root.display())) } else { Ok(cases) }
}

fn numbered(folder: &Path, stem: &str, device: &Device) -> Outcome<Vec<Tensor>> {
    let paths = (0..).map(|index| folder.join(format!("{stem}_{index}.npy")));
    paths.take_while(|path| path.exists()).map(|path| Ok(io::load_npy(path, device)?)).collect()
}

fn gives_the_expected_outputs(folder: &Path, target: Target) -> Outcome {
    let device = target.open()?;
    let model = Model::load(folder.join("model.onnx"), &device)?;
    let (inputs, expected) = (numbered(folder, "input", &device)?, numbered(folder, "output", &Device::cpu())?);
    assert_eq!((inputs.len(), expected.len()), (model.inputs().len(), model.outputs().len()));

    let named: Vec<(&str, &Tensor)> = model.inputs().iter().map(|info| info.name.as_str()).zip(&inputs).collect();
    let ((), trace) = device.trace(|| {
        let outputs = model.run(&named)?;
        model.outputs().iter().zip(&expected).try_for_each(|(info, expected)| {
            let (rtol, atol) = match expected.dtype() {
                DType::F16 => (1e-2, 1e-3),
                dtype if dtype.is_float() => (1e-3, 1e-5),
                _ => (0.0, 0.0),
            };
            check_close(&outputs[&info.name], expected, rtol, atol)
        })
    })?;
    let reasons = trace.events.iter().filter_map(|event| event.fallback.as_deref());
    let avoidable: Vec<&str> = reasons.filter(|reason| !reason.to_lowercase().contains("f64")).collect();
    assert!(avoidable.is_empty(), "fell back: {avoidable:?}");
    Ok(())
}
