//! Shows on the mock driver that each attention kernel is taken, and gives the CPU's answer. The mock GPU has four
//! multiprocessors.

use ndarray::s;

use super::super::tests::{SHADER, on_cuda, random};
use crate::DType::{self, BF16, F16, F32};
use crate::backend::cuda::mock::{calls_of, with_mock};
use crate::op::{Attention, UndefinedRows};
use crate::testing::check_close;
use crate::{Device, Result, Tensor};

const MMA: &str = "attention_mma";
const WGMMA: &str = "attention_wgmma";
const TILES: &str = "attention_tiles";
const DECODE: &str = "attention_decode";
const MERGE: &str = "attention_merge";

/// Queries, keys and values, for a batch, heads, key heads, queries, keys, a head size and a value size.
fn operands(
    dtype: DType,
    [batch, heads, key_heads, queries, keys, size, value_size]: [usize; 7],
) -> Result<Vec<Tensor>> {
    Ok(vec![
        random(&[batch, heads, queries, size], dtype)?,
        random(&[batch, key_heads, keys, size], dtype)?.neg()?,
        random(&[batch, key_heads, keys, value_size], dtype)?.flip(2)?.contiguous()?,
    ])
}

fn attend(x: &[Tensor], family: Attention) -> Result<Tensor> {
    x[0].attend(&x[1], &x[2], &Vec::from_iter(&x[3..]), family)
}

fn plain(x: &[Tensor]) -> Result<Tensor> {
    attend(x, Attention::new(false, 0.2))
}

fn causal(x: &[Tensor]) -> Result<Tensor> {
    attend(x, Attention::new(true, 0.2))
}

/// Checks `op` against the CPU, to within the rounding of `precision`. Apart from any trial, it must make one launch for
/// each of `expected`, whose line in the mock's log contains that text. It must give the same bits each time.
#[track_caller]
fn check_in(
    precision: DType,
    device: &Device,
    inputs: &[Tensor],
    expected: &[&str],
    op: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    let copies: Vec<Tensor> = inputs.iter().map(|input| input.to_device(device)).collect::<Result<_>>()?;
    let first = op(&copies)?.to_device(&Device::cpu())?;
    let (second, calls) = calls_of(|| op(&copies).and_then(|result| device.synchronize().map(|()| result)))?;
    let matches = calls.len() == expected.len() && calls.iter().zip(expected).all(|(call, text)| call.contains(text));
    assert!(matches, "{calls:#?} are not {expected:?}");
    let epsilon = match precision {
        F16 => 1e-3,
        BF16 => 8e-3,
        _ => 3e-6,
    };
    check_close(&first, &op(inputs)?, epsilon, epsilon)?;
    check_close(&second, &first, 0.0, 0.0)
}

#[track_caller]
fn check(
    device: &Device,
    inputs: &[Tensor],
    expected: &[&str],
    op: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    check_in(inputs[0].dtype(), device, inputs, expected, op)
}

#[test]
fn each_shape_takes_its_kernel_and_its_tile() {
    on_cuda(false, |device| {
        let cases: [(_, _, &[&str]); 14] = [
            (F16, [1, 4, 2, 131, 150, 128, 128], &["attention_mma grid=6,"]),
            (BF16, [1, 1, 1, 70, 33, 64, 40], &["attention_mma grid=2,"]),
            (F16, [2, 2, 2, 9, 75, 80, 96], &["attention_mma grid=4,1,1 block=32,"]),
            (F16, [1, 1, 1, 40, 40, 200, 256], &[MMA]),
            (BF16, [1, 2, 1, 20, 1030, 7, 30], &[MMA, MERGE]),
            (F16, [1, 8, 2, 1, 1000, 128, 128], &[MMA, MERGE]),
            (F32, [2, 3, 3, 70, 75, 32, 32], &["attention_tiles grid=12,"]),
            (F32, [1, 4, 1, 67, 90, 128, 104], &[TILES]),
            (F32, [1, 1, 1, 20, 600, 61, 3], &[TILES, MERGE]),
            (F32, [1, 1, 1, 20, 20, 256, 256], &[TILES]),
            (F32, [1, 3, 1, 1, 130, 64, 64], &["attention_decode grid=3,"]),
            (F16, [1, 6, 2, 4, 2, 72, 128], &["attention_decode grid=6,"]),
            (BF16, [1, 1, 1, 1, 2000, 7, 30], &[DECODE, MERGE]),
            (F32, [1, 6, 2, 1, 600, 256, 136], &["attention_decode grid=8,", MERGE]),
        ];
        for (dtype, sizes, expected) in cases {
            let x = operands(dtype, sizes)?;
            check(device, &x, expected, plain)?;
            check(device, &x, expected, causal)?;
        }
        check(device, &operands(F32, [1, 1, 1, 2, 2, 260, 4])?, &[SHADER], plain)
    });
}

#[test]
fn masks_of_each_dtype_and_any_scale_reach_each_kernel() {
    on_cuda(false, |device| {
        // With an even number of keys, the matrix units' kernel loads the masks in pairs.
        for (dtype, queries, keys, kernel) in
            [(F16, 70, 75, MMA), (F16, 70, 74, MMA), (F32, 70, 75, TILES), (BF16, 2, 75, DECODE)]
        {
            let x = operands(dtype, [2, 4, 2, queries, keys, 32, 32])?;
            let added = random(&[4, queries, keys], dtype)?;
            // The last head has nothing to attend to.
            let mut keep = added.gt(0)?;
            keep.assign(s![3, .., ..], &Tensor::zeros([1], DType::Bool, &Device::cpu())?)?;
            // Models pad with the lowest finite number, and a row that is all padding gives the mean of the values.
            let mut padding = random(&[2, 1, 1, keys], F32)?;
            padding.assign(s![1, .., .., ..], &Tensor::full([1], f32::MIN, F32, &Device::cpu())?)?;
            for masks in [vec![padding], vec![keep.clone()], vec![keep, added]] {
                check(device, &[x.clone(), masks].concat(), &[kernel], causal)?;
            }
            check(device, &x, &[kernel], |x| attend(x, Attention::new(false, -0.2)))?;
        }
        Ok(())
    });
}

#[test]
fn views_are_read_in_place_and_the_result_has_the_order_of_the_queries() {
    on_cuda(false, |device| {
        for (dtype, length, kernel) in [(F16, 40, MMA), (F32, 40, TILES), (F32, 3, DECODE)] {
            let x = [random(&[2, length, 3, 4, 32], dtype)?];
            let heads = |x: &Tensor, part: usize| x.slice(s![.., .., part, .., ..])?.transpose(1, 2);
            check(device, &x, &[kernel], |x| {
                let (k, v) = (heads(&x[0], 1)?.narrow(1, 1, 2)?, heads(&x[0], 2)?.narrow(1, 0, 2)?.flip(2)?);
                causal(&[heads(&x[0], 0)?, k, v])?.transpose(1, 2)?.reshape([2, length, 4 * 32])?.contiguous()
            })?;
            check(device, &x, &[kernel], |x| {
                let (q, k) = (heads(&x[0], 0)?.narrow(3, 1, 16)?, heads(&x[0], 1)?.slice(s![..1, .., .., ..;2])?);
                plain(&[q, k, heads(&x[0], 2)?.narrow(0, 1, 1)?.flip(3)?])
            })?;
        }
        // A lone key is aligned whatever its stride.
        let x = operands(F16, [1, 1, 1, 9, 3, 36, 36])?;
        check(device, &[x[0].narrow(3, 0, 32)?.contiguous()?, x[1].clone()], &[MMA], |x| {
            let key = x[1].narrow(2, 0, 1)?.narrow(3, 0, 32)?;
            plain(&[x[0].clone(), key.clone(), key])
        })
    });
}

#[test]
fn numbers_that_are_not_finite_follow_each_rule_for_undefined_rows() {
    on_cuda(false, |device| {
        let cases: [(_, _, _, &[&str]); 5] = [
            (F16, 20, 70, &[MMA]),
            (F16, 20, 520, &[MMA, MERGE]),
            (F32, 20, 70, &[TILES]),
            (F32, 4, 70, &[DECODE]),
            (F32, 4, 520, &[DECODE, MERGE]),
        ];
        for (dtype, queries, keys, expected) in cases {
            let cell = |value: f32| Tensor::full([1], value, dtype, &Device::cpu());
            let mut x = operands(dtype, [1, 2, 2, queries, keys, 32, 32])?;
            // The first head has two values that are not finite, and the second a key that is NaN.
            x[2].assign(s![0, 0, 5, 1..2], &cell(f32::NAN)?)?;
            x[2].assign(s![0, 0, -1, 30..31], &cell(f32::INFINITY)?)?;
            x[1].assign(s![0, 1, 6, ..1], &cell(f32::NAN)?)?;
            // The first query sees no key, and the second none of those three.
            let mut keep = Tensor::ones([queries, keys], DType::Bool, &Device::cpu())?;
            let hidden = Tensor::zeros([1], DType::Bool, &Device::cpu())?;
            [s![0, ..], s![1, 5..7], s![1, -1..]].into_iter().try_for_each(|part| keep.assign(part, &hidden))?;
            x.push(keep);
            for undefined_rows in [UndefinedRows::ZerosIfHidden, UndefinedRows::Nan, UndefinedRows::ZeroWeights] {
                check(device, &x, expected, |x| attend(x, Attention { undefined_rows, ..Attention::new(false, 0.2) }))?;
            }
        }
        Ok(())
    });
}

#[test]
fn huge_products_neither_overflow_nor_lose_their_maximum() {
    on_cuda(false, |device| {
        for (dtype, queries, kernel) in [(BF16, 20, MMA), (F32, 20, TILES), (F32, 1, DECODE)] {
            let x = operands(dtype, [1, 1, 1, queries, 70, 32, 32])?;
            let times = |factor: f64| Ok::<_, crate::Error>([x[0].mul(factor)?, x[1].mul(factor)?, x[2].clone()]);
            check(device, &times(1e10)?, &[kernel], plain)?;
            // These products overflow unless the queries are scaled first.
            let family = Attention { query_scale: 1e-10, ..Attention::new(false, 1.0) };
            let [q, k, v] = times(1e20)?;
            let all_negative = [q.abs()?, k.abs()?.neg()?, v.clone()];
            for x in [[q, k, v], all_negative] {
                check(device, &x, &[kernel], |x| attend(x, family))?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_weight_below_the_range_of_f16_still_counts() {
    on_cuda(false, |device| {
        let column = |values: [f32; 2]| Tensor::from_slice(&values, [1, 1, 2, 1], &Device::cpu())?.cast(F16);
        // The second key's weight is e^-18, a quarter of the least subnormal.
        let x = [Tensor::ones([1, 1, 5, 1], F16, device)?, column([0.0, -18.0])?, column([0.0, 60_000.0])?];
        let x = [x[0].clone(), x[1].to_device(device)?, x[2].to_device(device)?];
        let (result, calls) = calls_of(|| attend(&x, Attention::new(false, 1.0))?.to_device(&Device::cpu()))?;
        assert!(calls.iter().all(|call| call.contains(MMA)), "{calls:?}");
        check_close(&result, &Tensor::full([1, 1, 5, 1], 6e4 * (-18.0_f64).exp(), F16, &Device::cpu())?, 2e-3, 0.0)
    });
}

#[test]
fn f32_takes_the_matrix_units_only_when_asked_to() {
    on_cuda(false, |device| {
        let (x, builder) = (operands(F32, [1, 2, 1, 40, 70, 64, 64])?, Device::builder);
        check(device, &x, &[TILES], causal)?;
        // TF32 has the precision of F16. Its rounded queries and keys add to the error.
        let x = [x[0].mul(0.25)?, x[1].clone(), x[2].mul(0.5)?];
        check_in(F16, &builder().tf32(true).open("cuda:0")?, &x, &[MMA], causal)?;
        check_in(BF16, &builder().bf16(true).open("cuda:0")?, &x, &[MMA], causal)
    });
}

#[test]
fn older_gpus_take_what_their_matrix_units_and_shared_memory_allow() {
    with_mock(false, &[("MOCK_DEVICES", "cc=7.5;cc=6.1,pci=0000:41:00.0")], || {
        let (turing, pascal) = (Device::open("cuda:0")?, Device::open("cuda:1")?);
        let sizes = [1, 4, 4, 130, 40, 128, 128];
        check(&turing, &operands(F16, sizes)?, &[MMA], causal)?;
        check(&turing, &operands(BF16, sizes)?, &[TILES], causal)?;
        check(&pascal, &operands(F16, sizes)?, &[TILES], causal)
    });
}

#[test]
fn a_kernel_that_fails_its_trial_is_not_used_and_is_named_by_the_diagnosis() {
    with_mock(false, &[("MOCK_DEVICES", "cc=9.0,sms=2"), ("MOCK_FAIL", "mma=1")], || {
        let (device, x) = (Device::open("cuda:0")?, operands(F16, [1, 2, 1, 70, 130, 64, 64])?);
        check(&device, &x, &[TILES], causal)?;
        check(&device, &operands(F16, [1, 4, 1, 1, 600, 64, 64])?, &[DECODE, MERGE], plain)?;
        let details = Vec::from_iter(crate::diagnose().apis.into_iter().flat_map(|api| api.details));
        for failure in [MMA, WGMMA].map(|kernel| format!("{kernel} failed its trial launch")) {
            assert!(details.iter().any(|(_, text)| text.contains(&failure)), "{details:?}");
        }
        Ok(())
    });
}

#[test]
fn a_gpu_tries_a_kernel_once_and_outside_the_stats() {
    on_cuda(false, |device| {
        let launches = |device: &Device| {
            let x = Tensor::from_vec(vec![half::f16::ONE; 20 * 32], [1, 1, 20, 32], device)?;
            let (_, calls) = calls_of(|| plain(&[x.clone(), x.clone(), x])?.to_device(&Device::cpu()))?;
            Ok::<_, crate::Error>((calls.len(), device.stats().launches, device.stats().peak_bytes))
        };
        let (first, second) = (launches(device)?, launches(&Device::builder().open("cuda:0")?)?);
        assert_eq!((first.0, second.0), (2, 1));
        assert_eq!((first.1, first.2), (second.1, second.2));
        Ok(())
    });
}

#[test]
fn with_no_room_for_partial_results_the_keys_are_not_split() {
    on_cuda(false, |_| {
        // The keys and the values take 64 KiB each, and the partial results would take more than 4 KiB.
        let (x, limit) = (operands(F32, [1, 4, 1, 1, 2048, 8, 8])?, (128 << 10) + (4 << 10));
        check(&Device::builder().memory_limit(limit).open("cuda:0")?, &x, &["attention_decode grid=1,"], plain)
    });
}

#[test]
fn each_of_attentions_columns_changes_the_launches() {
    const CELLS: &str = "cuda-unsplit-keys=256,cuda-decode-blocks=1,cuda-attention-rows=64,cuda-attention-stages=2";
    with_mock(false, &[("WGTENSOR_TUNING", CELLS)], || {
        let device = &Device::open("cuda:0")?;
        check(device, &operands(F32, [1, 2, 2, 1, 300, 32, 32])?, &["attention_decode grid=4,", MERGE], plain)?;
        check(device, &operands(F16, [1, 4, 4, 128, 200, 32, 32])?, &["attention_mma grid=8,"], causal)?;
        check(device, &operands(F32, [1, 4, 4, 128, 200, 32, 32])?, &["attention_tiles grid=8,"], causal)
    });
}

#[test]
fn hopper_takes_wgmma_where_it_suits() {
    with_mock(false, &[("MOCK_DEVICES", "cc=9.0,sms=2")], || {
        let device = &Device::open("cuda:0")?;
        let mut x = operands(F16, [1, 2, 1, 70, 300, 128, 104])?;
        check(device, &x, &[WGMMA], plain)?;
        // Only the last query sees this value, and the scores of the later keys raise the maxima.
        x[2].assign(s![0, 0, -1, ..1], &Tensor::full([1], f32::NAN, F16, &Device::cpu())?)?;
        let raised = x[1].slice(s![.., .., 200.., ..])?.mul(3)?.eval()?;
        x[1].assign(s![.., .., 200.., ..], &raised)?;
        check(device, &x, &[WGMMA], causal)?;
        // The first block's queries see no key at all.
        check(device, &operands(BF16, [1, 1, 1, 270, 135, 64, 64])?, &[WGMMA], causal)?;
        check(device, &operands(BF16, [1, 1, 1, 130, 1030, 64, 64])?, &[WGMMA, MERGE], causal)?;
        x.push(random(&[300], F16)?);
        check(device, &x, &[MMA], plain)
    });
}

#[test]
fn the_largest_tiles_for_f32_are_taken_where_shared_memory_allows() {
    with_mock(false, &[("MOCK_DEVICES", "cc=9.0,sms=2")], || {
        let x = operands(F32, [1, 2, 1, 70, 75, 128, 128])?;
        check(&Device::open("cuda:0")?, &x, &["attention_tiles grid=2,1,1 block=256,"], causal)?;
        let x = [x[0].mul(0.125)?, x[1].clone(), x[2].mul(0.5)?];
        check_in(F16, &Device::builder().tf32(true).open("cuda:0")?, &x, &["attention_mma grid=2,"], causal)
    });
}
