//! Tests products and convolutions that are large enough for a real NVIDIA GPU to take each size of tile, and split-K.

use test_support::{Outcome, Suite, Target, cuda, tests_on};
use wgtensor::testing::check_close;
use wgtensor::{Conv, DType, Device, Result, Tensor};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, [Target::CudaNoCublas]; tiles_of_each_size_sum_small_integers_exactly);
}

/// Random values of -1, 0 and 1. Their sums here stay far below 256, so every dtype and matrix unit holds them exactly.
fn small_integers(shape: &[usize], seed: u64) -> Result<Tensor> {
    Tensor::randn(shape, seed, &Device::cpu())?.clamp(-1.0, 1.0)?.round()
}

/// A batch repeats one image, so the CPU computes only that. No tile's side divides the image's pixels.
fn tiles_of_each_size_sum_small_integers_exactly(target: Target) -> Outcome {
    let (side, batches) = if cuda::is_mock() { (3, &[2][..]) } else { (13, &[1, 8, 300][..]) };
    let convolve = |x: &Tensor, weight: &Tensor| x.conv2d(weight, None, Conv::default().padding(1));
    let multiply = |x: &Tensor, weight: &Tensor| x.linear(weight, None);
    type Product<'a> = &'a dyn Fn(&Tensor, &Tensor) -> Result<Tensor>;
    let cases: [(&[usize], &[usize], Product); 4] = [
        (&[1, 72, side, side], &[248, 72, 3, 3], &convolve),
        (&[1, 16, side, side], &[56, 16, 3, 3], &convolve),
        (&[1, 3, side, side], &[56, 3, 3, 3], &convolve),
        (&[1, side * side, 1096], &[248, 1096], &multiply),
    ];
    let (exact, tf32, bf16) =
        (target.open()?, target.open_with(|it| it.tf32(true))?, target.open_with(|it| it.bf16(true))?);
    let forms =
        [(&exact, DType::F32), (&exact, DType::F16), (&exact, DType::BF16), (&tf32, DType::F32), (&bf16, DType::F32)];
    for (input, weight, product) in cases {
        let (x, weight) = (small_integers(input, 1)?, small_integers(weight, 2)?);
        // The CPU may use Winograd's method, which is not exact.
        let one = product(&x, &weight)?.round()?;
        for ((device, dtype), &batch) in
            forms.into_iter().flat_map(|form| batches.iter().map(move |batch| (form, batch)))
        {
            let repeated = |one: &Tensor| one.broadcast_to([&[batch], &one.shape()[1..]].concat());
            let on_device = |operand: &Tensor| operand.cast(dtype)?.to_device(device);
            let actual = product(&repeated(&on_device(&x)?)?.contiguous()?, &on_device(&weight)?)?;
            check_close(&actual, &repeated(&one.cast(dtype)?)?, 0.0, 0.0)?;
        }
    }
    Ok(())
}
