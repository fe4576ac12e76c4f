//! Tests the ResNet-18 example against timm: its logits, and its preprocessing (resize, crop and normalise).

use example_models::resnet::{FILES, REPOSITORY, ResNet};
use test_support::pretrained::{OrFail, model_folder, strict_device};
use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::ndarray::{Array3, s};
use wgtensor::testing::check_close;
use wgtensor::{DType, Device, Tensor};

use crate::expected::expected_tensor;

/// The expected images hold only every 13th row and column, to keep the file small. `make_expected.py` has the same
/// number.
const PIXEL_STEP: isize = 13;
/// The largest change that one 8-bit level makes after normalisation. 0.224 is the smallest of ImageNet's three
/// standard deviations.
const ONE_LEVEL: f64 = 1.0 / 255.0 / 0.224;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, [Target::Cpu, Target::CpuUntuned, Target::Vulkan];
        logits_match_pytorch,
        photos_are_prepared_as_timm_prepares_them,
    );
}

/// A synthetic `[height, width, 3]` photo, the same as `pattern` in `make_expected.py`.
fn pattern(height: usize, width: usize, device: &Device) -> Outcome<Tensor> {
    let photo = Array3::from_shape_fn((height, width, 3), |(y, x, channel)| {
        ((x * x + 2 * y * y) / (48 + 16 * channel) + (x / 20 + y / 30) % 2 * 90) as u8
    });
    Ok(Tensor::from_ndarray(&photo, device)?)
}

fn logits_match_pytorch(target: Target) -> Outcome {
    let device = strict_device(target)?;
    let model = ResNet::load(&model_folder(REPOSITORY, FILES)?, &device).or_fail()?;
    let pixels = pattern(224, 224, &device)?.permute([2, 0, 1])?;
    let images = pixels.unsqueeze(0)?.cast(DType::F32)?.sub(128)?.div(64)?;
    let expected = expected_tensor("resnet", "logits")?;
    // The second run may use weights that the first left packed.
    for _ in 0..2 {
        check_close(&model.logits(&images).or_fail()?, &expected, 0.0, 1e-3)?;
    }
    Ok(())
}

fn photos_are_prepared_as_timm_prepares_them(target: Target) -> Outcome {
    let device = strict_device(target)?;
    let model = ResNet::load(&model_folder(REPOSITORY, FILES)?, &device).or_fail()?;
    for (name, height, width) in [("landscape", 375, 500), ("small_portrait", 150, 97)] {
        let prepared = model.prepare(&pattern(height, width, &device)?).or_fail()?;
        assert_eq!(prepared.shape(), [1, 3, 224, 224]);
        let sampled = prepared.slice(s![.., .., ..;PIXEL_STEP, ..;PIXEL_STEP])?;
        // Pillow's fixed-point weights may round a pixel the other way.
        let expected = expected_tensor("resnet", name)?;
        check_close(&sampled, &expected, 0.0, ONE_LEVEL + 1e-5)?;
    }
    Ok(())
}
