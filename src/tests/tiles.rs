//! Checks that each size of the wide tiles and of the tiles of matrices is chosen for a shape that suits it, and is right.

use super::candidates::{Order, Subject, exact_values, forcing, matrices};
use super::test_device::TestDevice;
use super::windows::{self, CASE, Case};
use crate::DType::{self, BF16, F16, F32};
use crate::op::tuning::{Class, Features, Tuning};
use crate::op::{CooperativeMatrices, Epilogue, Function, Limits, Matmul, Spec};
use crate::{Conv, Device, Result, Tensor};

/// A GPU's matrices, and its workgroup memory.
pub(super) type Gpu = (Option<CooperativeMatrices>, u32);

const HALVES: CooperativeMatrices = CooperativeMatrices::of_halves(16);
pub(super) const NVIDIA: Gpu = (Some(HALVES), 48 << 10);
const AMD: Gpu = (Some(CooperativeMatrices { subgroup: 64, ..HALVES }), 64 << 10);
pub(super) const APPLE: Gpu =
    (Some(CooperativeMatrices { side: 8, f32: true, vec4_arrays: false, ..HALVES }), 32 << 10);
const WITHOUT_MATRICES: Gpu = (None, 32 << 10);

const WIDE: &str = "fn stage_block";
const MATRICES: &str = "fn add_step";

/// Gives a device a GPU's limits and wgpu's orders in memory.
fn posing_as(device: TestDevice, (matrices, workgroup_bytes): Gpu, tuning: Tuning) -> TestDevice {
    device.ordering_as_wgpu().limits(|limits| *limits = Limits { matrices, workgroup_bytes, tuning, ..*limits })
}

/// A device that lowers ops as a GPU would, and runs nothing.
pub(super) fn lowering(gpu: Gpu, tuning: Tuning) -> TestDevice {
    posing_as(TestDevice::idle(), gpu, tuning)
}

/// A device that four workgroups keep busy, so that small products take large tiles.
fn checked(gpu: Gpu, kernel: &str, changes: &str) -> Subject {
    let tuning = Tuning::PLAIN.with(&format!("{},groups=4,matrices=32,{changes}", forcing(kernel))).unwrap();
    Subject::new(posing_as(TestDevice::checked(), gpu, tuning), false)
}

fn product([m, k, n]: [usize; 3], orders: [Order; 2], dtypes: [DType; 2], device: &Device) -> Result<Tensor> {
    let a = matrices([1, m, k], orders[0], dtypes[0], device)?;
    let b = matrices([1, k, n], orders[1], dtypes[1], device)?;
    let bias = exact_values(&[n], 5, 1.0, dtypes[0], device)?;
    let residual = matrices([1, m, n], orders[0], dtypes[0], device)?;
    let activation = Some(Function::known("abs", F32));
    a.product("matmul", &b, Epilogue { bias: Some(&bias), activation, residual: Some(&residual), ..Epilogue::NONE })
}

/// Checks a matmul and a convolution of `rows`, which is a multiple of 25, and asserts that both take the tile of `size`.
fn check_tile(subject: &Subject, [rows, columns]: [usize; 2], dtype: DType, file: &str, size: [usize; 2]) {
    use Order::{Columns, Rows, Scattered};
    let products = [
        ([rows, 92, columns], [Rows, Columns]),
        ([rows - 2, 91, columns - 1], [Columns, Rows]),
        ([rows, 93, columns - 3], [Scattered, Scattered]),
    ];
    let is_full = super::is_full_run();
    for case @ &(sizes, orders) in &products[..if is_full { 3 } else { 2 }] {
        subject.check(&format!("{size:?}: {case:?}"), 0.0, |device| product(sizes, orders, [dtype; 2], device));
    }
    let window = &[[2, 1, 1, 1], windows::SAME];
    Case { x: &[rows / 25, 16, 5, 6], outputs: columns, window, dtype, ..CASE }.check(subject);
    if is_full {
        Case { x: &[rows / 25, 15, 5, 6], outputs: columns - 1, window, dtype, ..CASE }.check(subject);
    }
    let [rows, columns] = [format!("TILE_ROWS = {}u", size[0]), format!("TILE_COLUMNS = {}u", size[1])];
    subject.assert_compiled(&["fn matmul_tiles", file, &rows, &columns, "fn store_vec4"]);
    subject.assert_compiled(&["fn matmul_tiles", file, &rows, &columns, "fn store_each"]);
    subject.assert_compiled(&["fn conv_tiles", file, &rows, &columns, "fn channel_vectors"]);
}

#[test]
fn each_wide_tile_is_chosen_and_passes_checked_mode() {
    for (kernel, slabs, shape, size) in [
        ("wide128", 2, [250, 60], [128, 64]),
        ("wide64", 1, [50, 124], [64, 64]),
        ("wide32", 2, [250, 60], [128, 32]),
        ("wide32", 1, [25, 60], [32, 32]),
        ("wide32", 2, [25, 60], [32, 32]),
    ] {
        let subject = checked(WITHOUT_MATRICES, kernel, &format!("slabs={slabs}"));
        check_tile(&subject, shape, F32, WIDE, size);
        subject.assert_compiled(&[&format!("BUFFERS = {slabs}u")]);
    }
}

#[test]
fn each_tile_of_matrices_is_chosen_and_passes_checked_mode() {
    let tiles = [
        (NVIDIA, "matrices=64", F16, [500, 124], [256, 128]),
        (NVIDIA, "slabs=2", F16, [50, 124], [64, 64]),
        (APPLE, "slabs=2", F32, [50, 124], [64, 64]),
        (AMD, "slabs=2", F16, [250, 60], [128, 64]),
        (NVIDIA, "matrices=32", F16, [250, 124], [128, 128]),
        (NVIDIA, "slabs=2", F16, [250, 60], [128, 64]),
        (AMD, "matrices=64", F16, [250, 124], [128, 128]),
        (AMD, "matrices=32", F16, [50, 124], [64, 64]),
        (APPLE, "slabs=1", F16, [250, 60], [128, 64]),
        (APPLE, "slabs=1", BF16, [250, 60], [128, 64]),
    ];
    for &(gpu, changes, dtype, shape, size) in &tiles[..if super::is_full_run() { tiles.len() } else { 4 }] {
        check_tile(&checked(gpu, "wide128", changes), shape, dtype, MATRICES, size);
    }
}

/// Checks split-K, operands that are not finite, and a transposed convolution, whose tile skips no term by itself.
fn check_special_cases(subject: &Subject, dtype: DType, file: &str) {
    subject.check("split-K", 0.0, |device| product([60, 4100, 60], [Order::Rows; 2], [dtype; 2], device));
    subject.assert_compiled(&["fn product_sum"]);
    Case { x: &[1, 472, 8, 9], outputs: 60, dtype, ..CASE }.check(subject);
    // A quotient of these values is now and then infinite or NaN.
    let spoiled = |shape: &[usize], device: &Device| {
        let divisors = exact_values(shape, 1, 1.0, dtype, device)?
            .abs()?
            .add(exact_values(shape, 90, 1.0, dtype, device)?.abs()?)?;
        exact_values(shape, 2, 0.25, dtype, device)?.div(divisors.minimum(1)?)
    };
    subject.check("not finite", 0.0, |device| spoiled(&[125, 11], device)?.linear(&spoiled(&[124, 11], device)?, None));
    for channels in [8, 7] {
        subject.check("transposed", 0.0, |device| {
            let x = exact_values(&[2, 4, 4, channels], 1, 0.25, dtype, device)?.permute([0, 3, 1, 2])?;
            let weight = spoiled(&[124, 3, 3, channels], device)?.permute([3, 0, 1, 2])?;
            x.conv_transpose2d(&weight, None, Conv::default().stride(2).padding(1))
        });
    }
    subject.assert_compiled(&["TRANSPOSED = true", "fn channel_vectors", file]);
}

#[test]
fn split_k_and_values_that_are_not_finite_pass_checked_mode() {
    check_special_cases(&checked(WITHOUT_MATRICES, "wide128", "groups=16"), F32, WIDE);
    check_special_cases(&checked(NVIDIA, "wide128", ""), F16, MATRICES);
}

/// A device with the built-in row of its class, which only lowers ops.
fn with_row(class: Class, gpu: Gpu) -> Subject {
    let tuning = Tuning::of(class, Features { subgroup: 32, f16: true, matrices: gpu.0 }, "").unwrap();
    Subject::new(lowering(gpu, tuning), false)
}

#[test]
fn matrices_are_used_only_where_they_lose_no_precision() {
    for dtypes in [[F16, F16], [F32, F16], [F32, F32], [BF16, BF16]] {
        for (gpu, is_exact) in [(NVIDIA, dtypes == [F16; 2]), (APPLE, true), (WITHOUT_MATRICES, false)] {
            let subject = with_row(Class::Discrete, gpu);
            let [a, b] = dtypes.map(|dtype| Tensor::zeros([2048, 256], dtype, &subject.device).unwrap());
            drop(a.linear(&b, None).unwrap());
            assert_eq!(subject.has_compiled(&[MATRICES]), is_exact, "{dtypes:?} on {gpu:?}");
            assert_eq!(subject.has_compiled(&["Factor = f16"]), is_exact && dtypes == [F16; 2]);
        }
    }
}

#[test]
fn no_tile_needs_more_than_the_device_has() {
    for matrices in [NVIDIA.0, AMD.0, APPLE.0, None] {
        for bytes in [Limits::MIN_WORKGROUP_BYTES, 32 << 10, 48 << 10] {
            let subject = with_row(Class::Discrete, (matrices, bytes));
            for (size, dtype) in [100, 700, 2048].into_iter().flat_map(|size| [(size, F32), (size, F16)]) {
                let a = Tensor::zeros([size, 256], dtype, &subject.device).unwrap();
                drop(a.linear(&a, None).unwrap());
            }
            for shader in subject.compiled.lock().unwrap().iter() {
                assert!(shader.workgroup_bytes() <= bytes.into() && shader.invocations() <= 256, "{matrices:?}");
            }
        }
    }
}

/// The shapes are MiniLM's products and ResNet-50's convolutions, as rows, inner size and columns.
#[test]
fn small_products_of_models_fill_half_of_a_large_card() {
    const MULTIPROCESSORS: u32 = 132;
    let minilm = [[128, 384, 1152], [128, 384, 1536], [128, 1536, 384], [8192, 384, 384]];
    let stages = [[3136, 64], [784, 128], [196, 256], [49, 512]];
    let resnet =
        stages.map(|[rows, width]| [[rows, 4 * width, width], [rows, 9 * width, width], [rows, width, 4 * width]]);
    let (matrices, workgroup_bytes) = NVIDIA;
    let tuning = Tuning::of(Class::Discrete, Features { subgroup: 32, f16: true, matrices }, "").unwrap();
    let limits = Limits { matrices, workgroup_bytes, tuning, ..Limits::NONE };
    for [m, k, n] in minilm.into_iter().chain(resnet.into_iter().flatten()) {
        let [a, b] = [[m, k], [k, n]].map(|shape| Spec::dense(F32, shape.into_iter().collect()));
        let plan = Matmul::op("matmul", &a, &b, Epilogue::NONE).unwrap().lower(&limits);
        let groups: u32 = plan.launches[0].dispatches(u64::MAX).map(|dispatch| dispatch.grid[0]).sum();
        assert!(2 * groups >= MULTIPROCESSORS, "{groups} workgroups for {:?}", [m, k, n]);
    }
}

#[cfg(feature = "wgpu")]
#[test]
fn the_tiles_of_matrices_are_right_on_an_adapter() {
    use crate::backend::adapter::GpuOptions;
    use crate::backend::wgpu::{Wgpu, adapters};

    let Some(adapter) = adapters().into_iter().next() else { return super::skip("no GPU adapter") };
    let tuning = &format!("{},groups=4,matrices=32", forcing("wide128"));
    // Most adapters have no matrices, and so refuse that cell.
    let backend = match Wgpu::open(&adapter, GpuOptions { tuning, ..GpuOptions::default() }) {
        Err(error) if error.kind() == crate::ErrorKind::Unsupported => return,
        backend => backend.unwrap(),
    };
    let subject = Subject::new(TestDevice::on(Box::new(backend)).ordering_as_wgpu(), false);
    check_tile(&subject, [50, 124], F16, MATRICES, [64, 64]);
    if super::is_full_run() {
        check_special_cases(&subject, F16, MATRICES);
    }
}

/// `.ci/full radv` gives what this test dumps to AMD's compiler, which counts the registers.
#[test]
fn the_integrated_row_reaches_each_wide_tile() {
    let subject = with_row(Class::Integrated, WITHOUT_MATRICES);
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, &subject.device).unwrap();
    for (rows, columns) in [(16_384, 128), (64, 4096), (8192, 32), (64, 64)] {
        for dtype in [F32, F16] {
            let (bias, residual) = (zeros(&[columns], dtype), zeros(&[rows, columns], dtype));
            let activation = Some(Function::known("gelu", F32));
            let epilogue = Epilogue { bias: Some(&bias), activation, residual: Some(&residual), ..Epilogue::NONE };
            drop(zeros(&[rows, 256], dtype).product("matmul", &zeros(&[256, columns], dtype), epilogue).unwrap());
            for channels in [32, 31] {
                let x = zeros(&[rows / 64, 8, 8, channels], dtype).permute([0, 3, 1, 2]).unwrap();
                let weight = zeros(&[columns, 3, 3, channels], dtype).permute([0, 3, 1, 2]).unwrap();
                drop(x.conv2d(&weight, Some(&bias), Conv::default().padding(1)).unwrap());
            }
        }
    }
    drop(zeros(&[64, 8, 8], F32).matmul(&zeros(&[64, 8, 8], F32)).unwrap());
    for (rows, columns) in [(128, 64), (64, 64), (128, 32), (32, 32)] {
        for entry in ["fn matmul_tiles", "fn conv_tiles"] {
            subject.assert_compiled(&[entry, &format!("TILE_ROWS = {rows}u"), &format!("TILE_COLUMNS = {columns}u")]);
        }
    }
    for shader in subject.compiled.lock().unwrap().iter().filter(|shader| shader.source.name().ends_with("_tiles")) {
        // As on a device, the library's shaders run without naga's checks.
        let options = naga::back::spv::Options {
            lang_version: (1, 3),
            zero_initialize_workgroup_memory: naga::back::spv::ZeroInitializeWorkgroupMemoryMode::None,
            force_loop_bounding: false,
            ..Default::default()
        };
        let words = naga::back::spv::write_vec(&shader.module, &shader.info, &options, None).unwrap();
        crate::kernel::dump(shader.source.name(), "spv", bytemuck::cast_slice::<u32, u8>(&words));
    }
}
