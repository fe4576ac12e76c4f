//! `Model::load`, and a run of what loads on inputs of the shapes that it declares.

#![no_main]

use std::sync::atomic::{AtomicBool, Ordering};

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use wgtensor::onnx::{Dim, Model, Run, ValueInfo};
use wgtensor::{ErrorKind, Result, Tensor};
use wgtensor_fuzz::{DEVICE, file, protobuf};

/// A run is cancelled after this many steps, since a valid `Loop` may run for ever.
const MAX_STEPS: usize = 300;
/// Models with larger inputs are loaded but not run, since size would only slow the fuzzer down.
const MAX_ELEMENTS: usize = 1 << 14;
const VALUES: [&[f32]; 3] =
    [&[1.0, 0.0], &[2.5, -1.0, 0.0, 3.0, 1.0], &[f32::NAN, f32::MIN, -1.0, f32::INFINITY, 1e-40]];

fuzz_target!(
    init: {
        file("weights.bin", &[1; 256]);
    },
    |data: &[u8]| {
        if let Err(error) = Model::load(file("model.onnx", data), &DEVICE).and_then(|model| run(&model, data.len())) {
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

/// `variant` picks the inputs' values and layouts.
fn run(model: &Model, variant: usize) -> Result<()> {
    let Some(tensors) = model.inputs().iter().map(|info| input(info, variant)).collect::<Option<Vec<_>>>() else {
        return Ok(());
    };
    let inputs: Vec<_> = model.inputs().iter().map(|info| info.name.as_str()).zip(&tensors).collect();
    let (stop, mut steps) = (AtomicBool::new(false), 0);
    let options = Run::default().cancel(&stop).progress(|_, _| {
        steps += 1;
        stop.store(steps > MAX_STEPS, Ordering::Relaxed);
    });
    model.run_with(&inputs, options)?.values().try_for_each(|output| output.contiguous().map(drop))
}

fn input(info: &ValueInfo, variant: usize) -> Option<Tensor> {
    let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { 2 };
    let shape: Vec<usize> = info.shape.iter().flatten().map(size).collect();
    let len = shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size)).filter(|&len| len <= MAX_ELEMENTS)?;
    let values = VALUES[variant % VALUES.len()].iter().copied().cycle().take(len).collect();
    let laid_out = |x: Tensor| match variant / VALUES.len() % 3 {
        0 if shape.len() > 1 => x
            .reshape(shape.iter().rev().copied().collect::<Vec<_>>())?
            .permute((0..shape.len() as isize).rev().collect::<Vec<_>>()),
        1 if !shape.is_empty() => x.reshape(&shape)?.flip(-1),
        _ => x.reshape(&shape),
    };
    Tensor::from_vec(values, [len], &DEVICE).and_then(|x| laid_out(x.cast(info.dtype)?.eval()?)).ok()
}
