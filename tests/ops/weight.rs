//! `Weight`, which must act as the matrix that it was made from while it holds only its device's form of it.

use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::ndarray::s;
use wgtensor::testing::check_close;
use wgtensor::{DType, Device, ErrorKind, Result, Tensor, Weight};

use crate::kit::{refuses, vector};

const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        a_weight_multiplies_as_its_matrix_does,
        a_weight_gives_back_its_rows_and_its_matrix_exactly,
        a_weight_refuses_what_does_not_fit,
        short_matrices_that_share_a_weight_become_one_product,
    );
    tests_on!(suite, [Target::Cpu, Target::Vulkan, Target::Cuda];
        a_weight_is_held_once_whatever_is_asked_of_it,
        a_weight_moves_between_devices,
    );
    tests_on!(suite, [Target::Cpu];
        a_weight_is_packed_at_once_and_its_ops_are_tuned,
        a_weight_with_no_room_to_pack_stays_plain,
    );
}

/// Whole numbers from -4 to 4, so that every sum in these tests is exact in F32, whatever its order.
fn integers(shape: impl AsRef<[usize]>, seed: u64, dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::rand(shape, seed, &Device::cpu())?.mul(9)?.floor()?.sub(4)?.cast(dtype)?.to_device(device)
}

/// Matrices of `[out, in]`: dense, transposed, a strided part of a larger one, too narrow to pack, and empty.
fn matrices(dtype: DType, device: &Device) -> Result<[Tensor; 6]> {
    let make = |shape: [usize; 2]| integers(shape, 1, dtype, device);
    Ok([
        make([83, 45])?,
        make([45, 16])?.transpose(0, 1)?,
        make([70, 90])?.slice(s![3..;2, ..;-2])?,
        make([5, 45])?,
        make([20, 0])?,
        make([0, 45])?,
    ])
}

fn a_weight_multiplies_as_its_matrix_does(target: Target) -> Outcome {
    let (device, reference) = (target.open()?, Device::cpu());
    for dtype in DTYPES {
        for matrix in matrices(dtype, &device)? {
            let weight = Weight::new(matrix.clone())?;
            let [outputs, inputs] = weight.shape();
            assert_eq!(([outputs, inputs].as_slice(), weight.dtype()), (matrix.shape(), dtype));
            let bias = integers([outputs], 2, dtype, &device)?;
            let wide = |tensor: &Tensor| tensor.to_device(&reference)?.cast(DType::F64);
            for (leading, x_dtype) in [(&[][..], DType::F32), (&[3], dtype), (&[2, 19], DType::F32), (&[13], dtype)] {
                let x = integers([leading, &[inputs]].concat(), 3, x_dtype, &device)?;
                let expected = wide(&x)?.matmul(&wide(&matrix)?.transpose(0, 1)?)?;
                check_close(&weight.linear(&x, None)?, &expected.cast(x_dtype)?, 0.0, 0.0)?;
                check_close(&weight.linear(&x, Some(&bias))?, &expected.add(wide(&bias)?)?.cast(x_dtype)?, 0.0, 0.0)?;
            }
        }
    }
    Ok(())
}

fn short_matrices_that_share_a_weight_become_one_product(target: Target) -> Outcome {
    let device = target.open()?;
    let weight = Weight::new(integers([130, 128], 1, DType::F32, &device)?)?;
    let x = integers([2, 9, 128], 2, DType::F32, &device)?.transpose(0, 1)?;
    let (result, trace) = device.trace(|| weight.linear(&x, None))?;
    assert_eq!(Vec::from_iter(trace.events.iter().map(|event| &*event.op)), ["copy", "linear"]);
    Ok(check_close(&result, &weight.linear(&x.contiguous()?, None)?, 0.0, 0.0)?)
}

fn a_weight_gives_back_its_rows_and_its_matrix_exactly(target: Target) -> Outcome {
    let device = target.open()?;
    for dtype in DTYPES {
        let random = Tensor::randn([150, 33], 4, &device)?.cast(dtype)?;
        for matrix in [random].into_iter().chain(matrices(dtype, &device)?) {
            let (weight, expected) = (Weight::new(matrix.clone())?, matrix.cast(DType::F32)?);
            check_close(&weight.to_tensor()?, &expected, 0.0, 0.0)?;
            let rows = weight.shape()[0] as i64;
            if rows > 0 {
                let indices = vector(&[0, -1, rows / 2, rows - 1, -rows, 1], &device)?.reshape([2, 3])?;
                for indices in [indices.transpose(0, 1)?, indices.cast(DType::I32)?, indices.slice(s![0, 2])?] {
                    check_close(&weight.rows(&indices)?, &expected.index_select(0, &indices)?, 0.0, 0.0)?;
                }
            }
        }
    }
    Ok(())
}

fn a_weight_refuses_what_does_not_fit(target: Target) -> Outcome {
    let device = target.open()?;
    let ones = |shape: &[usize], dtype| Tensor::ones(shape, dtype, &device);
    refuses(Weight::new(ones(&[2, 3, 4], DType::F32)?), ErrorKind::Shape, "Weight::new", &["[2, 3, 4]"]);
    refuses(Weight::new(ones(&[2, 3], DType::I32)?), ErrorKind::DType, "Weight::new", &["I32"]);
    let weight = Weight::new(ones(&[32, 3], DType::F32)?)?;
    refuses(weight.linear(&ones(&[2, 4], DType::F32)?, None), ErrorKind::Shape, "linear", &["[32, 3]", "[2, 4]"]);
    refuses(weight.linear(&ones(&[2, 3], DType::F16)?, None), ErrorKind::DType, "linear", &["F16"]);
    // The second index is computed on the device, so the host has not seen it.
    for indices in [vector(&[0, 32], &device)?, vector(&[0, 16], &device)?.mul(2)?] {
        let read = weight.rows(&indices).and_then(|rows| rows.to_vec::<f32>());
        assert_eq!(read.map_err(|error| error.kind()), Err(ErrorKind::Index));
    }
    Ok(())
}

fn a_weight_is_held_once_whatever_is_asked_of_it(target: Target) -> Outcome {
    let device = target.open()?;
    for dtype in DTYPES {
        // The weight is half of a larger buffer, which it must not keep alive.
        let weight = Weight::new(integers([512, 256], 1, dtype, &device)?.narrow(0, 256, 256)?)?;
        assert_eq!(weight.bytes(), 256 * 256 * dtype.size() as u64);
        for rows in [1, 40, 40] {
            drop(weight.linear(&integers([rows, 256], 2, DType::F32, &device)?, None)?);
        }
        drop((weight.to_tensor()?, weight.rows(&vector(&[7], &device)?)?.eval()?));
        assert_eq!(device.stats().bytes_in_use, weight.bytes());
    }
    Ok(())
}

fn a_weight_moves_between_devices(target: Target) -> Outcome {
    let (device, other) = (target.open()?, Target::Cpu.open()?);
    for matrix in matrices(DType::BF16, &device)? {
        let moved = Weight::new(matrix.clone())?.to_device(&other)?;
        let back = moved.to_device(&device)?;
        assert_eq!((moved.device(), back.device(), back.dtype()), (&other, &device, DType::BF16));
        check_close(&back.to_tensor()?, &matrix.cast(DType::F32)?, 0.0, 0.0)?;
    }
    Ok(())
}

fn a_weight_is_packed_at_once_and_its_ops_are_tuned(target: Target) -> Outcome {
    for dtype in DTYPES {
        let device = target.open()?;
        let weight = Weight::new(integers([1000, 256], 1, dtype, &device)?)?;
        // The plain matrix has been freed, not pooled, and the padding shows that the weight is packed.
        assert_eq!([weight.bytes(), device.stats().bytes_reserved], [1008 * 256 * dtype.size() as u64; 2]);
        let (x, indices) = (integers([9, 256], 2, dtype, &device)?, vector(&[999, 3], &device)?);
        let (_, trace) = device.trace(|| {
            drop((weight.linear(&x, None)?, weight.linear(&x.narrow(0, 0, 1)?.cast(DType::F32)?, None)?));
            weight.rows(&indices)
        })?;
        let ops = Vec::from_iter(trace.events.iter().filter(|event| event.tuned).map(|event| &*event.op));
        assert!(ops.iter().filter(|&&op| op == "linear").count() == 2 && ops.contains(&"index_select"), "{trace}");
        // An op that could not read the packed form would have unpacked the weight beside it.
        assert!(device.stats().bytes_reserved < weight.bytes() * 5 / 4);
    }
    Ok(())
}

fn a_weight_with_no_room_to_pack_stays_plain(target: Target) -> Outcome {
    let bytes = 1000 * 256 * 4;
    let device = target.open_with(|builder| builder.memory_limit(bytes * 3 / 2))?;
    let (matrix, x) = (integers([1000, 256], 1, DType::F32, &device)?, integers([9, 256], 2, DType::F32, &device)?);
    let expected = x.linear(&matrix, None)?;
    let weight = Weight::new(matrix)?;
    assert_eq!(weight.bytes(), bytes);
    Ok(check_close(&weight.linear(&x, None)?, &expected, 0.0, 0.0)?)
}
