//! Runs ONNX's node cases. Each is a folder with `model.onnx`, `input_N.npy` and `output_N.npy`.

use std::path::{Path, PathBuf};

use test_support::{Outcome, Suite, Target, fail, is_full_run, skip};
use wgtensor::onnx::Model;
use wgtensor::testing::check_close;
use wgtensor::{DType, Device, Tensor, io};

use crate::kit::entries;

const VARIABLE: &str = "WGTENSOR_TEST_ONNX_NODE";

/// ONNX Runtime's answers for the cases whose stored answers are disputed.
///
/// The two of `Resize` place the samples by the output size before it is rounded, which neither the specification's text
/// nor PyTorch does. That of `MaxUnpool` counts its indices in a smaller shape than the output's, so it would not undo
/// a `MaxPool`.
const CORRECTED: [(&str, &[f32]); 3] = [
    (
        "test_maxunpool_export_with_output_shape",
        &[0., 0., 0., 0., 0., 5., 0., 6., 0., 0., 0., 0., 0., 7., 0., 8., 0., 0., 0., 0., 0., 0., 0., 0., 0.],
    ),
    ("test_resize_downsample_scales_linear_align_corners", &[1., 4.]),
    ("test_resize_downsample_scales_cubic_align_corners", &[1., 2.5, 4., 7., 8.5, 10., 13., 14.5, 16.]),
];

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
    let mut cases = entries(root.as_ref())?;
    cases.retain(|path| path.is_dir());
    if cases.is_empty() { fail(format!("{} holds no cases", root.display())) } else { Ok(cases) }
}

fn numbered(folder: &Path, stem: &str, device: &Device) -> Outcome<Vec<Tensor>> {
    let paths = (0..).map(|index| folder.join(format!("{stem}_{index}.npy")));
    paths.take_while(|path| path.exists()).map(|path| Ok(io::load_npy(path, device)?)).collect()
}

fn gives_the_expected_outputs(folder: &Path, target: Target) -> Outcome {
    let device = target.open()?;
    let model = Model::load(folder.join("model.onnx"), &device)?;
    let (inputs, mut expected) = (numbered(folder, "input", &device)?, numbered(folder, "output", &Device::cpu())?);
    assert_eq!((inputs.len(), expected.len()), (model.inputs().len(), model.outputs().len()));
    if let Some((_, answer)) = CORRECTED.iter().find(|(name, _)| folder.ends_with(name)) {
        expected[0] = Tensor::from_slice(answer, expected[0].shape(), &Device::cpu())?;
    }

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
