//! Tests when a user's cooperative matrices are multiplied on the matrix units.

use test_support::Outcome;
use test_support::cuda_machine::cuda;
use wgtensor::{DType, Device, Kernel, Tensor};

/// Adds 16 products of 1.5 to 2²⁴, and returns how much that grew. The matrix units round once, and give 24. Plain
/// arithmetic rounds each term up to 2, and gives 32.
fn growth() -> Outcome<f32> {
    let source = "enable f16, wgpu_cooperative_matrix;
        @group(0) @binding(0) var<storage> x: array<f16>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        @compute @workgroup_size(32) fn main() {
            let a = coopLoad<coop_mat16x16<f16, A>>(&x[0]) * 1.5h;
            let b = coopLoad<coop_mat16x16<f16, B>>(&x[0]);
            coopStore(coopMultiplyAdd(a, b, coopLoad<coop_mat16x16<f32, C>>(&y[0])), &y[0]);
        }";
    let (device, start) = (Device::open("cuda:0")?, 16_777_216.0);
    let (x, mut y) = (Tensor::ones([256], DType::F16, &device)?, Tensor::full([256], start, DType::F32, &device)?);
    Kernel::from_wgsl(source, "main")?.launch(&device).input("x", &x).update("y", &mut y).run([1, 1, 1])?;
    assert_eq!(device.stats().fallbacks, 0);
    Ok(y.to_vec::<f32>()?[255] - start)
}

pub fn a_kernel_takes_the_matrix_units_only_where_they_pass_their_trial() -> Outcome {
    for (variable, value, expected) in
        [("MOCK_DEVICES", "cc=7.5", 24.0), ("MOCK_DEVICES", "cc=7.0", 32.0), ("MOCK_FAIL", "mma=1", 32.0)]
    {
        cuda()?.with(variable, value).run(|| {
            assert_eq!(growth()?, expected, "{value}");
            Ok(())
        })?;
    }
    Ok(())
}
