//! Ops that are cut to fit a device's binding limit or work budget give the same results as uncut ones. The limits here
//! are tiny, so that the tensors are small enough for checked mode.

use ndarray::s;

use super::test_device::TestDevice;
use crate::op::{Epilogue, Function, QuantizationParams};
use crate::testing::check_close;
use crate::{Attention, Conv, DType, Device, ErrorKind, Result, Tensor};

type Work = fn(&Device, DType) -> Result<Tensor>;

/// Small whole numbers, so that every sum is exact.
fn numbers(shape: impl AsRef<[usize]>, dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::rand(shape, 5, &Device::cpu())?.mul(3)?.floor()?.cast(dtype)?.to_device(device)
}

fn indices(shape: impl AsRef<[usize]>, size: usize, device: &Device) -> Result<Tensor> {
    Tensor::rand(shape, 6, &Device::cpu())?.sub(0.5)?.mul(2 * size)?.floor()?.cast(DType::I64)?.to_device(device)
}

fn assert_same_as_whole(device: &Device, dtypes: &[DType], cases: &[Work]) {
    for (number, work) in cases.iter().enumerate() {
        for &dtype in dtypes {
            let outcome =
                work(device, dtype).and_then(|cut| check_close(&cut, &work(&Device::cpu(), dtype)?, 1e-5, 0.0));
            outcome.unwrap_or_else(|error| panic!("case {number} in {dtype}: {error}"));
        }
    }
}

fn with_small_bindings() -> Device {
    TestDevice::checked().limits(|limits| limits.max_binding_bytes = 2048).open()
}

#[test]
fn copies_chains_and_gathers_are_cut_to_fit_the_binding_limit() {
    let cases: [Work; 8] = [
        |device, dtype| numbers([9001], dtype, device)?.flip(0)?.add(1),
        |device, dtype| numbers([71, 93], dtype, device)?.transpose(0, 1)?.contiguous(),
        |device, dtype| numbers([71, 93], dtype, device)?.gt(numbers([93], dtype, device)?),
        |device, dtype| {
            let mut target = numbers([71, 93], dtype, device)?;
            target.assign(s![3..;2, 1..4], &numbers([3], dtype, device)?).map(|()| target)
        },
        |device, dtype| numbers([501, 13], dtype, device)?.index_select(0, &indices([7, 40], 501, device)?),
        |device, dtype| numbers([61, 5, 23], dtype, device)?.index_select(1, &indices([2, 3], 5, device)?),
        |device, dtype| numbers([3, 2500], dtype, device)?.index_select(0, &indices([], 3, device)?),
        |device, dtype| numbers([90, 70], dtype, device)?.gather(1, &indices([80, 9], 70, device)?),
    ];
    assert_same_as_whole(&with_small_bindings(), &[DType::F32, DType::U8, DType::F16, DType::I64], &cases);
}

#[test]
fn products_are_cut_to_fit_the_binding_limit() {
    let cases: [Work; 7] = [
        |device, dtype| numbers([3, 21], dtype, device)?.matmul(&numbers([21, 701], dtype, device)?),
        |device, dtype| numbers([41, 70], dtype, device)?.transpose(0, 1)?.matmul(&numbers([41, 3], dtype, device)?),
        |device, dtype| {
            let (bias, residual) = (numbers([70], dtype, device)?.mul(-40)?, numbers([2, 3, 70], dtype, device)?);
            let activation = Some(Function::known("relu", dtype));
            let epilogue = Epilogue { bias: Some(&bias), activation, residual: Some(&residual), activates_last: false };
            numbers([2, 3, 41], dtype, device)?.product("matmul", &numbers([41, 70], dtype, device)?, epilogue)
        },
        |device, dtype| numbers([301, 9], dtype, device)?.matmul(&numbers([9, 7], dtype, device)?),
        |device, dtype| numbers([37, 9, 8], dtype, device)?.matmul(&numbers([37, 8, 7], dtype, device)?),
        |device, dtype| {
            numbers([6, 12], dtype, device)?
                .linear(&numbers([1101, 12], dtype, device)?, Some(&numbers([1101], dtype, device)?))
        },
        |device, dtype| numbers([12], dtype, device)?.linear(&numbers([301, 12], dtype, device)?, None),
    ];
    assert_same_as_whole(&with_small_bindings(), &[DType::F32, DType::BF16], &cases);
}

#[test]
fn quantized_products_are_cut_to_fit_the_binding_limit() {
    fn product(device: &Device, dtype: DType, [m, k, n]: [usize; 3]) -> Result<Tensor> {
        let (left, right) = (numbers([2, m, k], dtype, device)?, numbers([k, n], dtype, device)?);
        let zeros = [numbers([2, m, 1], dtype, device)?, numbers([n], dtype, device)?];
        let (scale, residual) = (numbers([n], DType::F32, device)?, numbers([m, n], DType::F32, device)?);
        let quantization = QuantizationParams { zeros: zeros.each_ref().map(Some), scale: Some(&scale) };
        let epilogue = Epilogue { bias: Some(&scale), residual: Some(&residual), ..Epilogue::NONE };
        left.quantized_product(&right, quantization, epilogue)
    }
    // In turn, the widened right side, the widened left side and the result are too large to bind.
    let cases: [Work; 3] = [
        |device, dtype| product(device, dtype, [3, 41, 70]),
        |device, dtype| product(device, dtype, [30, 41, 3]),
        |device, dtype| product(device, dtype, [40, 2, 50]),
    ];
    assert_same_as_whole(&with_small_bindings(), &[DType::U8, DType::I8], &cases);
}

#[test]
fn any_op_takes_a_small_view_of_a_large_buffer() {
    let cases: [Work; 2] = [
        |device, dtype| numbers([900, 9], dtype, device)?.narrow(0, 811, 5)?.sum(0),
        |device, dtype| numbers([900, 9], dtype, device)?.slice(s![500..507;-1, ..])?.cumsum(0),
    ];
    assert_same_as_whole(&with_small_bindings(), &[DType::F32, DType::I8], &cases);
}

#[test]
fn a_bad_index_is_found_in_any_binding_range() {
    let device = with_small_bindings();
    let computed = Tensor::from_slice(&[3, 500], [2], &device).unwrap().add(1).unwrap();
    let error = numbers([501, 13], DType::F32, &device).unwrap().index_select(0, &computed).unwrap_err();
    assert!(error.kind() == ErrorKind::Index && error.to_string().contains("index 501"), "{error}");
}

#[test]
fn launches_split_by_the_work_budget_cover_their_output_once() {
    let cases: [Work; 9] = [
        |device, dtype| numbers([5, 300], dtype, device)?.add(numbers([300], dtype, device)?),
        |device, dtype| numbers([70, 9], dtype, device)?.matmul(&numbers([9, 70], dtype, device)?),
        |device, dtype| numbers([70, 50], dtype, device)?.transpose(0, 1)?.contiguous()?.sum(1),
        |device, dtype| numbers([3, 3000], dtype, device)?.cumsum(1),
        |device, dtype| Ok(numbers([2, 1100], dtype, device)?.sort(1, true)?.1),
        |device, dtype| {
            numbers([9], dtype, device)?.scatter_add(0, &indices([700], 9, device)?, &numbers([700], dtype, device)?)
        },
        |device, dtype| {
            numbers([2, 2, 9, 9], dtype, device)?.conv2d(&numbers([5, 2, 3, 3], dtype, device)?, None, Conv::default())
        },
        |device, _| Tensor::rand([3000], 1, device),
        |device, dtype| {
            let x = numbers([1, 2, 40, 4], dtype, device)?;
            x.attention(&x, &x, Attention::default())
        },
    ];
    for case in cases {
        let [split, whole] = [1, u64::MAX].map(|budget| {
            let device = TestDevice::checked().limits(|limits| limits.work_budget = budget).open();
            assert_same_as_whole(&device, &[DType::F32], &[case]);
            device.stats().launches
        });
        assert!(split > whole, "{split} launches, and {whole} with no budget");
    }
}
