//! `Model::load`, and a run of what loads on inputs of the shapes that it declares.

#![no_main]

use std::sync::atomic::{AtomicBool, Ordering};

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use wgtensor::onnx::{Dim, Model, Run, ValueInfo};
use wgtensor::{ErrorKind, Result, Tensor};
use wgtensor_fuzz::{DEVICE, file, protobuf};

/// A `Loop` may rightly run for ever.
const MAX_STEPS: usize = 300;
/// Larger inputs only take longer.
const MAX_ELEMENTS: usize = 4096;

fuzz_target!(
    init: {
        file("weights.bin", &[1; 256]);
    },
    |data: &[u8]| {
        if let Err(error) = Model::load(file("model.onnx", data), &DEVICE).and_then(|model| run(&model)) {
            assert_ne!(error.kind(), ErrorKind::Kernel, "the library is at fault: {error}");
        }
    }
);

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut random = fastrand::Rng::with_seed(seed.into());
    let keeps_structure = random.u8(..8) > 0;
    match keeps_structure.then(|| protobuf::mutate(&data[..size], &mut random)).flatten() {
        Some(message) if message.len() <= max_size => {
            data[..message.len()].copy_from_slice(&message);
            message.len()
        }
        _ => fuzzer_mutate(data, size, max_size),
    }
});

fn run(model: &Model) -> Result<()> {
    let Some(tensors) = model.inputs().iter().map(input).collect::<Option<Vec<_>>>() else { return Ok(()) };
    let inputs: Vec<_> = model.inputs().iter().map(|info| info.name.as_str()).zip(&tensors).collect();
    let (stop, mut steps) = (AtomicBool::new(false), 0);
    let options = Run::default().cancel(&stop).progress(|_, _| {
        steps += 1;
        stop.store(steps > MAX_STEPS, Ordering::Relaxed);
    });
    model.run_with(&inputs, options)?.values().try_for_each(|output| output.contiguous().map(drop))
}

fn input(info: &ValueInfo) -> Option<Tensor> {
    let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { 2 };
    let shape: Vec<usize> = info.shape.iter().flatten().map(size).collect();
    let len = shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size)).filter(|&len| len <= MAX_ELEMENTS)?;
    let values: Vec<f32> = [1.0, 0.0, 2.5, -1.0, 3.0].into_iter().cycle().take(len).collect();
    Tensor::from_vec(values, shape, &DEVICE).and_then(|values| values.cast(info.dtype)?.eval()).ok()
}
