//! Shows on the mock driver that each tuned path is taken, gives the CPU's answer, and gives the same bits again.

use ndarray::s;

use crate::DType::{self, BF16, F16, F32, F64};
use crate::backend::cuda::mock::{calls_of, with_mock};
use crate::op::{Epilogue, Function};
use crate::testing::check_close;
use crate::{Attention, Device, Result, Tensor};

pub(super) const FLOATS: [DType; 3] = [F32, F16, BF16];
pub(super) const SHADER: &str = "wgtensor_main";
type SliceView = fn(&Tensor) -> Result<Tensor>;

const GEMM: &str = "cublasLtMatmul ";

pub(super) fn on_cuda(has_cublas: bool, test: impl FnOnce(&Device) -> Result<()>) {
    with_mock(has_cublas, &[], || test(&Device::open("cuda:0")?));
}

pub(super) fn random(shape: &[usize], dtype: DType) -> Result<Tensor> {
    let seed = shape.iter().fold(1, |seed, &size| seed * 31 + size as u64);
    Tensor::randn(shape, seed, &Device::cpu())?.cast(dtype)
}

/// Runs `op` on the device's copies of `inputs`, and checks it against the CPU. It must make one launch or cuBLAS call
/// for each of `expected`, whose line in the mock's log contains that text.
#[track_caller]
pub(super) fn check(
    device: &Device,
    inputs: &[&Tensor],
    expected: &[&str],
    op: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    let on = |device: &Device| -> Result<Vec<Tensor>> { inputs.iter().map(|input| input.to_device(device)).collect() };
    let (copies, cpu) = (on(device)?, Device::cpu());
    let (actual, calls) = calls_of(|| op(&copies)?.to_device(&cpu))?;
    let matches = calls.len() == expected.len() && calls.iter().zip(expected).all(|(call, text)| call.contains(text));
    assert!(matches, "{calls:#?} are not {expected:?}");
    let wanted = op(&on(&cpu)?)?;
    // The tolerance allows one rounding of the result, and the error of an F32 sum of values as large as the largest.
    let rtol = match wanted.dtype() {
        F16 => 1e-3,
        BF16 => 8e-3,
        _ => 1e-6,
    };
    let values = wanted.cast(F32)?.to_vec::<f32>()?;
    let largest = values.iter().filter(|value| value.is_finite()).fold(0.0_f32, |most, value| most.max(value.abs()));
    let atol = if expected.iter().any(|text| text.contains("tf32")) { 2e-3 } else { 3e-6 } * f64::from(largest);
    check_close(&actual, &wanted, rtol, atol)?;
    check_close(&op(&copies)?, &actual, 0.0, 0.0)
}

/// `x[0]` times `x[1]`, with a whole epilogue: the bias `x[2]`, GELU, and the transpose of `x[3]` as the residual.
pub(super) fn layer(x: &[Tensor], activates_last: bool) -> Result<Tensor> {
    let (residual, activation) = (x[3].transpose(-1, -2)?, Some(Function::find("gelu", F32)?));
    x[0].product("matmul", &x[1], Epilogue { bias: Some(&x[2]), activation, residual: Some(&residual), activates_last })
}

/// Checks a [`layer`] with its activation before the residual, and after it.
fn check_layer(device: &Device, [m, k, n]: [usize; 3], [a, b]: [DType; 2], expected: &[&str]) -> Result<()> {
    let inputs = [random(&[2, m, k], a)?, random(&[2, k, n], b)?, random(&[n], b)?, random(&[2, n, m], a)?];
    [false, true].into_iter().try_for_each(|last| check(device, &inputs.each_ref(), expected, |x| layer(x, last)))
}

/// Checks each operand row-major and transposed, from an aligned start and from an unaligned one.
fn check_layouts(
    device: &Device,
    [m, k, n]: [usize; 3],
    dtype: DType,
    expected: impl Fn([bool; 2]) -> &'static str,
) -> Result<()> {
    let side = (m.max(k).max(n) + 8).next_multiple_of(8);
    let (a, b) = (random(&[side, side], dtype)?, random(&[side + 1, side], dtype)?);
    for (transposed, start) in [[false, false], [false, true], [true, false], [true, true]]
        .into_iter()
        .flat_map(|transposed| [(transposed, 0), (transposed, 1)])
    {
        let view = |x: &Tensor, transposed: bool, rows: usize, columns: usize| {
            x.transpose(0, isize::from(transposed))?.narrow(0, start, rows)?.narrow(1, start, columns)
        };
        check(device, &[&a, &b], &[expected(transposed)], |x| {
            view(&x[0], transposed[0], m, k)?.matmul(&view(&x[1], transposed[1], k, n)?)
        })?;
    }
    Ok(())
}

#[test]
fn without_cublas_a_thin_matmul_takes_a_gemv() {
    on_cuda(false, |device| {
        let along = |is_along: bool| {
            if is_along { "gemv_along" } else { "gemv_across" }
        };
        for dtype in FLOATS {
            check_layouts(device, [1, 301, 270], dtype, |transposed| along(transposed[1]))?;
            check_layouts(device, [270, 301, 3], dtype, |transposed| along(!transposed[0]))?;
        }
        check_layer(device, [2, 40, 13], [F32, F16], &["gemv_across"])?;
        check_layer(device, [2, 9000, 13], [F32, F32], &["gemv_across", SHADER])?;
        // A few short lines take one launch, although they leave multiprocessors idle.
        check_layer(device, [13, 1536, 1], [BF16, BF16], &["gemv_along"])?;
        check_layer(device, [3, 40_000, 1], [F32, F32], &["gemv_along", SHADER])
    });
}

#[test]
fn one_vector_along_lines_takes_our_gemv_although_there_is_cublas() {
    on_cuda(true, |device| {
        let (x, weight) = (random(&[2, 576], F32)?, random(&[576, 576], F32)?);
        check(device, &[&x, &weight], &["gemv_along"], |x| x[0].narrow(0, 0, 1)?.linear(&x[1], None))?;
        check(device, &[&x, &weight], &[GEMM], |x| x[0].narrow(0, 0, 1)?.matmul(&x[1]))?;
        check(device, &[&x, &weight], &[GEMM], |x| x[0].linear(&x[1], None))
    });
}

#[test]
fn cublas_reads_operands_in_place_and_sums_in_f32() {
    with_mock(true, &[("WGTENSOR_TUNING", "cuda-gemv=cublas")], || {
        let device = &Device::open("cuda:0")?;
        let calls = [
            (F32, "type=f32 output=f32 compute=f32"),
            (F16, "type=f16 output=f16 compute=f32"),
            (BF16, "type=bf16 output=bf16 compute=f32"),
            (F64, "compute=f64"),
        ];
        for (dtype, call) in calls {
            for sizes in [[20, 300, 9], [1, 7, 5], [5, 7, 1], [5, 1, 7]] {
                check_layouts(device, sizes, dtype, |_| call)?;
            }
        }
        Ok(())
    });
}

#[test]
fn cublas_gives_the_epilogue_unrounded_sums() {
    on_cuda(true, |device| {
        FLOATS.into_iter().try_for_each(|dtype| check_layer(device, [9, 20, 13], [dtype; 2], &["output=f32", SHADER]))
    });
}

#[test]
fn cublas_adds_a_bias_and_a_residual_itself() {
    with_mock(true, &[("WGTENSOR_TUNING", "cuda-fused-inner=0")], || {
        let device = &Device::open("cuda:0")?;
        for dtype in FLOATS {
            let shapes: [&[usize]; 4] = [&[2, 24, 304], &[2, 304, 16], &[40], &[3, 24, 32]];
            let inputs = shapes.into_iter().map(|shape| random(shape, dtype)).collect::<Result<Vec<_>>>()?;
            let check = |bias: Option<SliceView>, residual: Option<SliceView>, expected: &[&str]| {
                check(device, &Vec::from_iter(&inputs), expected, |x| {
                    let bias = bias.map(|view| view(&x[2])).transpose()?;
                    let residual = residual.map(|view| view(&x[3])).transpose()?;
                    let epilogue = Epilogue { bias: bias.as_ref(), residual: residual.as_ref(), ..Epilogue::NONE };
                    x[0].product("matmul", &x[1], epilogue)
                })
            };
            let (bias, residual): (SliceView, SliceView) = (|x| x.slice(s![8..24]), |x| x.slice(s![1.., .., 8..24]));
            check(Some(bias), None, &["epilogue=bias"])?;
            check(None, Some(residual), &["epilogue=residual"])?;
            check(Some(bias), Some(|x| x.slice(s![2.., .., ..16])), &["epilogue=bias+residual"])?;
            // cuBLAS cannot read a strided bias, or a residual that is broadcast along rows or reversed.
            check(Some(|x| x.slice(s![..32;2])), Some(residual), &["epilogue=none", SHADER])?;
            check(Some(bias), Some(|x| x.slice(s![1.., ..1, ..16])), &["epilogue=none", SHADER])?;
            check(None, Some(|x| x.slice(s![1..;-1, .., ..16])), &["epilogue=none", SHADER])?;
        }
        Ok(())
    });
}

/// The sum 2049 is not an F16, so a library that rounds it before the bias of -2048 is added gives 0.
#[test]
fn a_half_precision_product_is_rounded_only_after_its_bias() {
    on_cuda(true, |device| {
        for (inner, columns) in [(8, 16), (8, 17), (7, 16)] {
            let term = |at: usize| [2048.0_f32, 1.0].get(at % inner).copied().unwrap_or(0.0);
            let x = Tensor::from_vec((0..24 * inner).map(term).collect(), [24, inner], device)?.cast(F16)?;
            let (weight, bias) =
                (Tensor::ones([columns, inner], F16, device)?, Tensor::full([columns], -2048, F16, device)?);
            assert_eq!(x.linear(&weight, Some(&bias))?.cast(F32)?.to_vec::<f32>()?, vec![1.0; 24 * columns]);
        }
        Ok(())
    });
}

#[test]
fn cublas_takes_batches_by_their_strides() {
    on_cuda(true, |device| {
        let (a, b, weight) = (random(&[2, 5, 3, 8], F32)?, random(&[2, 6, 3, 8], F32)?, random(&[4, 8], F32)?);
        let heads = |x: &[Tensor]| x[0].permute([0, 2, 1, 3])?.matmul(&x[1].permute([0, 2, 3, 1])?);
        check(device, &[&a, &b], &["k=8 batches=3"; 2], heads)?;
        check(device, &[&a, &weight], &["m=4 n=30 k=8 batches=1"], |x| x[0].linear(&x[1], None))?;
        check(device, &[&weight, &b], &["batches=12"], |x| x[0].matmul(&x[1].transpose(2, 3)?))
    });
}

#[test]
fn tf32_is_used_only_when_asked_for() {
    on_cuda(true, |device| {
        let (x, fast) = (random(&[16, 16], F32)?, Device::builder().tf32(true).open("cuda:0")?);
        check(&fast, &[&x], &["compute=tf32"], |x| x[0].matmul(&x[0]))?;
        check(&Device::builder().bf16(true).open("cuda:0")?, &[&x], &["compute=tf32"], |x| x[0].matmul(&x[0]))?;
        check(device, &[&x], &["compute=f32"], |x| x[0].matmul(&x[0]))
    });
}

#[test]
fn what_cublas_cannot_take_goes_to_our_kernels() {
    on_cuda(true, |device| {
        let (x, narrow) = (random(&[16, 16], F32)?, random(&[16, 16], F16)?);
        check(device, &[&x], &["matmul_tiles"], |x| x[0].flip(0)?.matmul(&x[0]))?;
        check(device, &[&x], &["matmul_tiles"], |x| x[0].matmul(&x[0].slice(s![.., ..;2])?))?;
        check(device, &[&x, &narrow], &["matmul_tiles"], |x| x[0].linear(&x[1], None))?;
        check(device, &[&x.cast(DType::I32)?], &[SHADER], |x| x[0].matmul(&x[0]))
    });
}

#[test]
fn a_product_that_cublas_fails_is_computed_by_our_kernel() {
    with_mock(true, &[("MOCK_FAIL", "cublasLtMatmul=15")], || {
        let (x, device) = (random(&[16, 16], F32)?, Device::open("cuda:0")?);
        let copy = x.to_device(&device)?;
        let (actual, calls) = calls_of(|| copy.matmul(&copy))?;
        assert!(calls.last().is_some_and(|call| call.contains("matmul_tiles")), "{calls:?}");
        check_close(&actual, &x.matmul(&x)?, 1e-6, 1e-5)
    });
}

#[test]
fn work_past_the_budget_is_cut_into_launches() {
    with_mock(true, &[("WGTENSOR_WORK_BUDGET", "10000")], || {
        let device = &Device::open("cuda:0")?;
        check_layer(device, [9, 50, 40], [F16, F16], &[GEMM, SHADER].repeat(4))?;
        check_layer(device, [9, 250, 8], [F32, F32], &[GEMM, SHADER].repeat(4))?;
        check_layer(device, [9, 50, 40], [F32, F16], &["matmul_tiles"; 4])?;
        check(device, &[&random(&[3, 2000], F32)?], &["softmax_rows"; 2], |x| x[0].softmax(1))
    });
}

#[test]
fn scratch_memory_counts_in_the_stats_and_toward_the_memory_limit() {
    on_cuda(false, |unlimited| {
        // The one operand takes 32 KiB, the result 1 KiB, and the two splits' partial tiles 8 KiB.
        let (x, operand) = (random(&[16, 512], F32)?, 32 << 10);
        let multiply = |x: &[Tensor]| x[0].linear(&x[0], None);
        check(unlimited, &[&x], &["matmul_tiles grid=2,"], multiply)?;
        let peak_within = |limit: u64| {
            let device = Device::builder().memory_limit(limit).open("cuda:0")?;
            let (_, calls) = calls_of(|| multiply(&[x.to_device(&device)?]))?;
            Ok::<_, crate::Error>((device.stats().peak_bytes, calls[0].contains("grid=2,")))
        };
        assert_eq!(peak_within(1 << 20)?, (operand + (9 << 10), true));
        // With no room for the partial results, the product is not split.
        assert_eq!(peak_within(operand + (2 << 10))?, (operand + (1 << 10), false));
        Ok(())
    });
}

#[test]
fn each_cell_of_the_tuning_row_changes_the_launches() {
    const CELLS: &str = "cuda-tile=64,cuda-tile-blocks=4,cuda-gemv-vectors=1,cuda-gemv-blocks=16,cuda-gemv-threads=256,\
        cuda-split=512,cuda-max-splits=16,cuda-cublas-calls=1,cuda-decode-queries=16,cuda-row-threads=512,team=1,\
        cuda-gemv-share=4,cuda-row-share=8";
    with_mock(true, &[("WGTENSOR_TUNING", CELLS)], || {
        let device = &Device::open("cuda:0")?;
        // cuBLAS declines F16 weights with F32 activations. The mock GPU has four multiprocessors.
        let linear = |[m, k, n]: [usize; 3], expected: &[&str]| {
            check(device, &[&random(&[m, k], F32)?, &random(&[n, k], F16)?], expected, |x| x[0].linear(&x[1], None))
        };
        linear([256, 8, 256], &["matmul_tiles grid=16,"])?;
        linear([2, 4096, 9], &["matmul_tiles grid=8,"])?;
        linear([1, 65_536, 9], &["gemv_along grid=63,1,1 block=256,", SHADER])?;

        let x = random(&[2, 7, 3, 8], F32)?;
        let heads = |x: &[Tensor]| x[0].permute([0, 2, 1, 3])?.matmul(&x[0].permute([0, 2, 3, 1])?);
        check(device, &[&x], &["matmul_tiles"], heads)?;
        let attend = |x: &[Tensor]| x[0].attention(&x[0], &x[0], Attention::default());
        check(device, &[&x.transpose(1, 2)?], &["attention_decode"], attend)?;
        let rows = random(&[300, 256], F32)?;
        check(device, &[&rows], &["softmax_rows grid=19,1,1 block=512,"], |x| x[0].softmax(1))?;
        check(device, &[&rows], &["reduce_rows grid=19,1,1 block=512,"], |x| x[0].sum(1))?;
        // A translated shader reads the row too: with teams of one, a single workgroup takes all 100 rows.
        check(device, &[&random(&[100, 100], F64)?], &["wgtensor_main grid=1,"], |x| x[0].softmax(1))
    });
}

#[test]
fn a_module_whose_kernel_is_not_found_is_unloaded() {
    with_mock(false, &[("MOCK_FAIL", "cuModuleGetFunction=500")], || {
        assert!(Device::open("cuda:0").is_err_and(|fault| fault.to_string().contains("CUDA error 500")));
        let log = std::fs::read_to_string(std::env::var_os("MOCK_LOG").unwrap()).unwrap();
        let count = |call: &str| log.lines().filter(|line| line.starts_with(call)).count();
        assert!(count("cuModuleLoadData") > 0 && count("cuModuleLoadData") == count("cuModuleUnload"), "{log}");
        Ok(())
    });
}

/// Rows for each size of team. Some hold a NaN or an infinity, and one holds only -inf.
fn awkward_rows(dtype: DType) -> Result<Vec<Tensor>> {
    let row_of = |len: usize| {
        let mut x = random(&[6, len], dtype)?;
        let cell = |value: f32| Tensor::full([1], value, dtype, &Device::cpu());
        for (row, value) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().enumerate() {
            x.assign(s![row, -1..], &cell(value)?)?;
        }
        x.assign(s![3, ..], &cell(f32::NEG_INFINITY)?)?;
        Ok(x)
    };
    [3, 40, 384, 1001, 5000, 8192].into_iter().map(row_of).collect()
}

#[test]
fn softmax_and_norms_along_adjacent_elements_take_their_kernels() {
    on_cuda(false, |device| {
        for dtype in FLOATS {
            // The last rows are too long to stay in registers.
            for x in awkward_rows(dtype)?.into_iter().chain([random(&[2, 33_000], dtype)?]) {
                let affine = random(&[2, x.shape()[1]], dtype)?;
                let row = |x: &Tensor, row: usize| x.slice(s![row, ..]);
                check(device, &[&x], &["softmax_rows"], |x| x[0].softmax(1))?;
                check(device, &[&x], &["softmax_rows"], |x| x[0].slice(s![..;-1, 1..])?.log_softmax(1))?;
                check(device, &[&x, &affine], &["norm_rows"], |x| x[0].rms_norm(&row(&x[1], 0)?.flip(0)?, 1e-5))?;
                check(device, &[&x, &affine], &["norm_rows"], |x| {
                    x[0].layer_norm(&row(&x[1], 0)?, Some(&row(&x[1], 1)?), 1e-5)
                })?;
            }
        }
        check(device, &[&random(&[5, 7], F32)?], &[SHADER], |x| x[0].softmax(0))
    });
}

#[test]
fn reductions_along_adjacent_elements_take_their_kernel() {
    on_cuda(false, |device| {
        let reductions: [fn(&Tensor) -> Result<Tensor>; 4] = [|x| x.sum(1), |x| x.mean(1), |x| x.min(1), |x| x.max(1)];
        for dtype in FLOATS {
            for (x, reduce) in awkward_rows(dtype)?.iter().flat_map(|x| reductions.map(|reduce| (x, reduce))) {
                check(device, &[x], &["reduce_rows"], |x| reduce(&x[0]))?;
            }
            check(device, &[&random(&[4, 9], dtype)?], &["reduce_rows"], |x| x[0].prod(1))?;
            check(device, &[&random(&[3, 40_001], dtype)?], &["reduce_rows"; 2], |x| x[0].mean(1))?;
        }
        let zeros = Tensor::from_slice(&[0.0_f32, -0.0, -0.0, 0.0, -0.0, -0.0], [3, 2], device)?;
        let signs = |x: Tensor| {
            Ok::<_, crate::Error>(x.to_vec::<f32>()?.iter().map(|zero| zero.is_sign_negative()).collect::<Vec<_>>())
        };
        assert_eq!(signs(zeros.min(1)?)?, [true; 3]);
        assert_eq!(signs(zeros.max(1)?)?, [false, false, true]);
        check(device, &[&random(&[5, 7], F32)?], &[SHADER], |x| x[0].sum(0))
    });
}
