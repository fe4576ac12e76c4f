//! Shows on the mock driver that the tile kernels are taken, in each form and tile, and give the CPU's answers.

use ndarray::s;

use super::source::{KernelFile, Specialisation};
use super::tests::{FLOATS, SHADER, check, layer, on_cuda, random};
use super::tile_shapes::{Arithmetic, Form, Loads};
use super::tiles::TileKernel;
use crate::DType::{BF16, F16, F32};
use crate::backend::adapter::GpuOptions;
use crate::backend::cuda::mock::{calls_of, with_mock};
use crate::backend::cuda::{Cuda, adapters};
use crate::op::tuning::{CudaTuning, MatrixUnits};
use crate::op::{Epilogue, Function, WindowAxis};
use crate::tests::is_full_run;
use crate::{Conv, Device, Result, Tensor};

const MATMUL: &str = "matmul_tiles";
const CONV: &str = "conv_tiles";

/// [`check`], after a first run in which the kernel may have its trial launch.
#[track_caller]
fn check_again(
    device: &Device,
    inputs: &[&Tensor],
    expected: &[&str],
    op: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    let _ = op(&inputs.iter().map(|input| input.to_device(device)).collect::<Result<Vec<_>>>()?)?;
    check(device, inputs, expected, op)
}

/// A view of `[batch, spatial.., channels]` as a channels-last image.
fn image(pixels: &Tensor) -> Result<Tensor> {
    (1..pixels.rank() as isize - 1).rev().try_fold(pixels.clone(), |x, axis| x.transpose(axis, axis + 1))
}

#[test]
fn a_matmul_reads_each_order_of_operands_aligned_or_not() {
    on_cuda(false, |device| {
        for dtype in FLOATS {
            let (a, b) = (random(&[96, 96], dtype)?, random(&[97, 96], dtype)?);
            for (turns, start) in [([0, 0], 0), ([1, 1], 0), ([0, 1], 1), ([1, 0], 1)] {
                let view = |x: &Tensor, turn: isize, [rows, columns]: [usize; 2]| {
                    x.transpose(0, turn)?.narrow(0, start, rows - start)?.narrow(1, start, columns - start)
                };
                check_again(device, &[&a, &b], &[MATMUL], |x| {
                    view(&x[0], turns[0], [72, 88])?.matmul(&view(&x[1], turns[1], [88, 56])?)
                })?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_matmul_applies_its_epilogue_after_it_adds_up_its_splits() {
    on_cuda(false, |device| {
        for ([m, k, n], [a, b], launch) in
            [([9, 20, 13], [F32, BF16], "grid=2,"), ([9, 2050, 13], [F16, F16], "grid=8,")]
        {
            let inputs = [random(&[2, m, k], a)?, random(&[2, k, n], b)?, random(&[n], b)?, random(&[2, n, m], b)?];
            for activates_last in [false, true] {
                check_again(device, &inputs.each_ref(), &[launch], |x| layer(x, activates_last))?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_convolution_takes_any_geometry() {
    on_cuda(false, |device| {
        let axis = |kernel, stride, dilation, padding| WindowAxis { kernel, stride, dilation, padding };
        let (same, odd, long) = (axis(3, 1, 1, [1, 1]), axis(2, 3, 2, [0, 3]), axis(40, 2, 1, [45, 0]));
        // The input as `[batch, spatial.., channels]`, the filters, the groups and the window.
        let cases: [(&[usize], usize, usize, &[WindowAxis]); 5] = [
            (&[2, 7, 9, 16], 24, 1, &[same, odd]),
            (&[2, 6, 5, 24], 21, 3, &[odd, same]),
            (&[3, 50, 8], 8, 1, &[long]),
            (&[1, 4, 5, 6, 16], 16, 2, &[same, odd, same]),
            (&[2, 9, 9, 3], 8, 1, &[same, same]),
        ];
        for ((pixels, filters, groups, window), dtype) in cases.into_iter().flat_map(|case| [(case, F32), (case, F16)])
        {
            let (taps, channels) = (window.iter().map(|axis| axis.kernel), pixels[pixels.len() - 1] / groups);
            let weight = random(&Vec::from_iter([filters].into_iter().chain(taps).chain([channels])), dtype)?;
            let (x, bias) = (random(pixels, dtype)?, random(&[filters], dtype)?);
            let convolve = |x: &[Tensor], epilogue: Epilogue<&Tensor>| {
                image(&x[0])?.flip(2)?.conv_general("conv", &image(&x[1])?, window, groups, None, epilogue)
            };
            let mut shape = convolve(&[x.clone(), weight.clone()], Epilogue::NONE)?.shape().to_vec();
            shape[1..].rotate_left(1);
            check_again(device, &[&x, &weight, &bias, &random(&shape, dtype)?], &[CONV], |x| {
                let (bias, residual, activation) = (x[2].flip(0)?, image(&x[3])?, Some(Function::find("relu", F32)?));
                let epilogue =
                    Epilogue { bias: Some(&bias), activation, residual: Some(&residual), activates_last: true };
                let y = convolve(x, epilogue)?;
                // Reading the result in its own order takes no launch.
                (1..y.rank() as isize - 1).try_fold(y, |y, axis| y.transpose(axis, axis + 1))
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_convolution_copies_operands_to_channels_last_and_keeps_the_filters() {
    on_cuda(false, |device| {
        let launches = |x: &Tensor, weight: &Tensor| {
            let (_, calls) = calls_of(|| x.conv2d(weight, None, Conv::default()))?;
            assert!(calls.last().is_some_and(|call| call.contains(CONV)), "{calls:?}");
            Ok::<_, crate::Error>(calls.iter().filter(|call| call.contains(SHADER)).count())
        };
        let (x, weight) =
            (random(&[1, 8, 8, 8], F32)?.to_device(device)?, random(&[8, 8, 3, 3], F32)?.to_device(device)?);
        let pixels = image(&x)?;
        assert_eq!([launches(&pixels, &weight)?, launches(&pixels, &weight)?, launches(&pixels, &weight)?], [1, 1, 0]);
        assert_eq!(launches(&x, &weight)?, 1);
        // Three channels are gathered in place, in the order of the filters.
        assert_eq!(launches(&x.slice(s![.., ..3, .., ..])?, &random(&[8, 3, 3, 3], F32)?.to_device(device)?)?, 0);
        Ok(())
    });
}

#[test]
fn matrix_units_that_fail_their_trial_are_not_used() {
    with_mock(false, &[("MOCK_FAIL", "mma=1")], || {
        let (x, device) = (random(&[40, 64], F16)?, Device::open("cuda:0")?);
        check_again(&device, &[&x], &[MATMUL], |x| x[0].linear(&x[0], None))
    });
}

#[test]
fn f32_factors_are_rounded_only_under_an_option() {
    on_cuda(false, |exact| {
        // TF32 keeps the first of the two fractions, and BF16 neither.
        let (coarse, fine) = (2.0_f32.powi(-9), 2.0_f32.powi(-14));
        let (tf32, bf16) = (Device::builder().tf32(true).open("cuda:0")?, Device::builder().bf16(true).open("cuda:0")?);
        for (device, kept) in [(exact, coarse + fine), (&tf32, coarse), (&bf16, 0.0)] {
            let x = Tensor::full([8, 8, 8], 1.0 + coarse + fine, F32, device)?;
            let ones = |shape: &[usize], dtype| Tensor::ones(shape, dtype, device);
            let convolved = x.conv1d(&ones(&[8, 8, 1], F32)?, None, Conv::default())?;
            for y in [x.matmul(&ones(&[8, 8], F32)?)?, x.linear(&ones(&[8, 8], F16)?, None)?, convolved] {
                assert_eq!(y.to_vec::<f32>()?, [8.0 * (1.0 + kept); 512]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_short_product_with_an_activation_leaves_cublas_to_save_a_launch() {
    on_cuda(true, |device| {
        let layer_of = |inner: usize, expected: &[&str]| {
            let inputs =
                [random(&[8, inner], F32)?, random(&[inner, 8], F32)?, random(&[8], F32)?, random(&[8, 8], F32)?];
            check(device, &inputs.each_ref(), expected, |x| layer(x, false))
        };
        layer_of(512, &[MATMUL])?;
        layer_of(516, &["cublas", SHADER])
    });
}

#[test]
fn the_splits_of_a_tile_stay_in_one_launch() {
    with_mock(false, &[("WGTENSOR_WORK_BUDGET", "10000")], || {
        let (a, b) = (random(&[2, 16, 4096], F32)?, random(&[2, 4096, 16], F32)?);
        check(&Device::open("cuda:0")?, &[&a, &b], &["grid=4,"; 2], |x| x[0].matmul(&x[1]))
    });
}

#[test]
fn no_convolution_of_resnet_50_leaves_half_of_132_multiprocessors_idle() {
    with_mock(false, &[("MOCK_DEVICES", "cc=9.0,sms=132"), ("MOCK_MOST_BLOCKS", "1")], || {
        let device = Device::open("cuda:0")?;
        // The image's side, its channels, the filters, the kernel's side and the stride.
        let mut layers = vec![[224, 3, 64, 7, 2], [56, 64, 64, 1, 1]];
        for (side, width) in [(56, 64), (28, 128), (14, 256), (7, 512)] {
            layers.extend([[side, width, width, 3, 1], [side, width, 4 * width, 1, 1], [side, 4 * width, width, 1, 1]]);
            if width > 64 {
                let first = [(2 * width, width, 1, 1), (width, width, 3, 2), (2 * width, 4 * width, 1, 2)];
                layers.extend(
                    first.map(|(channels, filters, kernel, stride)| [2 * side, channels, filters, kernel, stride]),
                );
            }
        }
        for (layer, dtype) in layers.into_iter().flat_map(|layer| [(layer, F32), (layer, F16)]) {
            let [side, channels, filters, kernel, stride] = layer;
            let zeros = |shape: [usize; 4]| image(&Tensor::zeros(shape, dtype, &device)?);
            let (x, weight) = (zeros([1, side, side, channels])?, zeros([filters, kernel, kernel, channels])?);
            let (_, calls) = calls_of(|| x.conv2d(&weight, None, Conv::default().stride(stride).padding(kernel / 2)))?;
            let grid = calls.last().and_then(|call| call.split_once("conv_tiles grid=")?.1.split_once(','));
            assert!(grid.is_some_and(|grid| grid.0.parse::<usize>().unwrap() >= 66), "{layer:?} in {dtype}: {calls:?}");
        }
        Ok(())
    });
}

/// Each kernel of sm_75 or sm_90, with its arithmetic: every tile, dtype and way of loading.
fn tile_kernels(architecture: i32) -> Vec<(Arithmetic, TileKernel)> {
    let (mut all, gelu) = (Vec::new(), Some(Function::known("gelu", F32)));
    let max_shared_bytes = if architecture == 75 { 64 << 10 } else { 227 << 10 };
    for dtypes in [[F16, F16], [BF16, BF16], [F32, F32], [F32, F16], [F32, BF16]] {
        let units = if dtypes[0] == F32 { &[F32, BF16][..] } else { &dtypes[..1] };
        let allowed = units.iter().flat_map(|&unit| Arithmetic::allowed(architecture, MatrixUnits::Wgmma, Some(unit)));
        let forms = allowed.filter(|&arithmetic| arithmetic != Arithmetic::FMA).chain([Arithmetic::FMA]);
        for (arithmetic, bits) in forms.flat_map(|arithmetic| (0..16).map(move |bits| (arithmetic, bits))) {
            let loads =
                [0, 1].map(|at| Loads { dtype: dtypes[at], along: bits >> at & 1 == 0, aligned: bits >> at & 4 == 0 });
            let files =
                [KernelFile::MatmulTiles, KernelFile::ConvTiles].into_iter().take(if bits % 4 == 0 { 2 } else { 1 });
            for (file, shape) in
                files.flat_map(|file| arithmetic.shapes(file, loads).iter().map(move |shape| (file, shape)))
            {
                let activation = gelu.filter(|_| file == KernelFile::MatmulTiles);
                all.extend(
                    TileKernel::new(file, arithmetic, shape, loads, activation, max_shared_bytes)
                        .map(|kernel| (arithmetic, kernel)),
                );
            }
        }
    }
    all
}

/// Some of an architecture's kernels for each tile, with their other choices spread out. A full run takes eight, and
/// any other run one.
fn sample(architecture: i32) -> Vec<(Arithmetic, TileKernel)> {
    let mut all = tile_kernels(architecture);
    let tile_of = |kernel: &(Arithmetic, TileKernel)| std::ptr::from_ref(kernel.1.shape);
    let tiles = Vec::from_iter(all.iter().map(tile_of));
    all.sort_by_cached_key(|kernel| tiles.iter().position(|&tile| tile == tile_of(kernel)));
    let count = if is_full_run() { 8 } else { 1 };
    let groups = all.chunk_by(|one, other| tile_of(one) == tile_of(other)).enumerate();
    // No group's length is a multiple of 37, so the steps do not repeat a kernel.
    groups
        .flat_map(|(at, group)| (0..count.min(group.len())).map(move |turn| group[(at + turn) * 37 % group.len()]))
        .collect()
}

/// The kernels for the real compiler to check, which include both files.
pub(in crate::backend::cuda) fn sampled_kernels(architecture: i32) -> Vec<(Form, Specialisation)> {
    Vec::from_iter(sample(architecture).into_iter().map(|(arithmetic, tiles)| (arithmetic.form, tiles.kernel)))
}

#[test]
fn each_tile_computes_a_product_with_ragged_edges_and_two_splits() {
    with_mock(false, &[("MOCK_DEVICES", "cc=9.0;cc=7.5")], || {
        // What differs on sm_75 is how halves reach the matrix units, so a short run tries only that.
        let is_new = |(arithmetic, kernel): &(Arithmetic, TileKernel)| {
            is_full_run() || arithmetic.form == Form::Mma && kernel.loads.iter().all(|loads| loads.aligned)
        };
        for (adapter, kernels) in adapters()?.iter().zip([sample(90), sample(75).into_iter().filter(is_new).collect()])
        {
            let cuda = Cuda::open(adapter, GpuOptions::default())?;
            assert!(!kernels.is_empty());
            for (_, kernel @ TileKernel { shape, .. }) in kernels {
                let sizes = [shape.rows + 8, 2 * shape.stages * shape.depth + 8, shape.columns - 8];
                assert!(kernel.passes_trial(&cuda, &CudaTuning::DEFAULT, sizes, 2)?, "{kernel:?}");
            }
        }
        Ok(())
    });
}
