//! Tests deferred elementwise ops: a chain of them runs as one launch, keeps the rounding of separate ops, and does not
//! make the counts of shaders or the memory in `stats()` grow.

use test_support::{Outcome, Suite, Target, fail, is_full_run, tests_on};
use wgtensor::testing::check_close;
use wgtensor::{DType, Tensor};

use crate::kit::{DTypeRules, assert_values, ones, vector};
use crate::unary::{UNARY, Unary};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        a_chain_is_one_launch_however_often_it_is_read,
        halves_are_rounded_after_each_op_of_a_chain,
        a_chain_is_compiled_without_fast_math,
        a_chain_of_any_length_or_sharing_runs,
        evaluation_frees_a_chains_inputs,
        racing_threads_read_one_chain_alike,
        new_shapes_and_scalars_soon_need_no_compilation,
        a_steady_loop_reserves_no_more_memory,
    );
    tests_on!(suite, Target::CPUS; a_chain_keeps_the_memory_order_of_its_inputs);
    tests_on!(suite, [Target::CpuUntuned, Target::Vulkan]; each_float_op_gives_the_same_bits_straight_after_another);
}

/// A driver may compile an op wrongly only when its operand is in a register, and not loaded from memory.
fn each_float_op_gives_the_same_bits_straight_after_another(target: Target) -> Outcome {
    let values = [0.1_f32, -0.5, 1.0, 2.0, -3.0, 0.7, 1.5, 4.0, 0.3, -0.9, 0.02, -0.2, 0.95, -1.2, 2.5, 0.5];
    let x = vector(&values, &target.open()?)?;
    let keeps_floats = |row: &&Unary| (row.op)(&x).is_ok_and(|y| y.dtype() == DType::F32);
    let rows = UNARY.iter().filter(keeps_floats);
    for first in rows.clone().filter(|row| is_full_run() || ["cosh", "erf"].contains(&row.name)) {
        let evaluated = (first.op)(&x)?.eval()?;
        for second in rows.clone() {
            let comparison = check_close(&(second.op)(&(first.op)(&x)?)?, &(second.op)(&evaluated)?, 0.0, 0.0);
            comparison.or_else(|error| fail(format!("{} of {}: {error}", second.name, first.name)))?;
        }
    }
    Ok(())
}

fn a_chain_is_one_launch_however_often_it_is_read(target: Target) -> Outcome {
    let device = target.open()?;
    let x = Tensor::from_slice(&[1.0_f32, -2.0, 3.0, -4.0], [2, 2], &device)?;
    let (scale, before) = (vector(&[2.0_f32, 3.0], &device)?, device.stats().launches);
    let y = x.mul(&scale)?.add(x.transpose(0, 1)?)?.relu()?;
    let y = y.gt(0)?.where_cond(&y, -1)?.cast(DType::I32)?;
    assert_eq!(device.stats().launches, before);
    for _ in 0..2 {
        assert_eq!(y.to_vec::<i32>()?, [3, -1, 4, -1]);
        assert_eq!(device.stats().launches, before + 1);
    }
    Ok(())
}

fn a_chain_keeps_the_memory_order_of_its_inputs(target: Target) -> Outcome {
    let device = target.open()?;
    let pixels = Tensor::arange(-60, 60, 1, DType::F32, &device)?.reshape([2, 3, 4, 5])?;
    let (image, scale) = (pixels.permute([0, 3, 1, 2])?, vector(&[1.0_f32, 2.0, 3.0, 4.0, 5.0], &device)?);
    let (per_channel, before) = (scale.reshape([5, 1, 1])?, device.stats().launches);
    let result = per_channel.mul(&image)?.add(&image)?.relu()?.eval()?;
    // The result kept the channels-last order, so this permutation is contiguous and reading it launches no copy.
    let values = result.permute([0, 2, 3, 1])?.to_vec::<f32>()?;
    assert_eq!(device.stats().launches, before + 1);
    assert_eq!(values, Vec::from_iter((0..120).map(|at| ((at - 60) * (at % 5 + 2)).max(0) as f32)));

    let mixed = image.add(image.contiguous()?)?.eval()?;
    let before = device.stats().launches;
    assert_eq!(mixed.to_vec::<f32>()?[..3], [-120.0, -110.0, -100.0]);
    assert_eq!(device.stats().launches, before);
    Ok(())
}

fn halves_are_rounded_after_each_op_of_a_chain(target: Target) -> Outcome {
    let device = target.open()?;
    let x = Tensor::full([3], 2048, DType::F16, &device)?;
    assert_values(&x.add(1)?.add(1)?, &[2048.0; 3], 0.0)?;
    assert_values(&x.mul(&x)?.div(&x)?, &[f64::INFINITY; 3], 0.0)?;
    assert_values(&x.cast(DType::BF16)?.add(7)?.sub(2048)?, &[0.0; 3], 0.0)
}

fn a_chain_is_compiled_without_fast_math(target: Target) -> Outcome {
    let device = target.open()?;
    for dtype in [DType::F32, DType::F64] {
        let of = |values: &[f64]| vector(values, &device)?.cast(dtype)?.eval();
        let x = of(&[f64::INFINITY, f64::NAN, 0.0])?;
        assert_values(&x.sub(&x)?, &[f64::NAN, f64::NAN, 0.0], 0.0)?;
        assert_values(&x.div(&x)?, &[f64::NAN; 3], 0.0)?;
        let (one, large) = (of(&[1.0])?, of(&[1e20])?);
        assert_values(&one.add(&large)?.sub(&large)?, &[0.0], 0.0)?;
        // The product rounds to 1. If the compiler contracted it into a fused multiply-add, the result would be
        // -epsilon².
        let epsilon = dtype.ulp(1.0);
        let (above, below) = (of(&[1.0 + epsilon])?, of(&[1.0 - epsilon])?);
        assert_values(&above.mul(&below)?.sub(&one)?, &[0.0], 0.0)?;
    }
    let there_and_back = vector(&[16_777_217], &device)?.cast(DType::F32)?.cast(DType::I32)?;
    assert_values(&there_and_back, &[16_777_216.0], 0.0)
}

fn a_chain_of_any_length_or_sharing_runs(target: Target) -> Outcome {
    let x = vector(&[1_i64], &target.open()?)?;
    let long = (0..20_000).try_fold(x.clone(), |y, _| y.add(1))?;
    assert_eq!(long.to_vec::<i64>()?, [20_001]);
    // As a tree, this would have 2^62 leaves.
    let doubled = (0..62).try_fold(x, |y, _| y.add(&y))?;
    assert_eq!(doubled.to_vec::<i64>()?, [1 << 62]);
    Ok(())
}

fn evaluation_frees_a_chains_inputs(target: Target) -> Outcome {
    let device = target.open()?;
    let y = ones(&[1 << 16], &device)?.add(ones(&[1 << 16], &device)?)?;
    drop(y.eval()?);
    device.synchronize()?;
    assert!(device.stats().bytes_in_use < 2 * (4 << 16), "{:?}", device.stats());
    assert_values(&y, &vec![2.0; 1 << 16], 0.0)
}

fn racing_threads_read_one_chain_alike(target: Target) -> Outcome {
    let x = vector(&[1_i32; 5000], &target.open()?)?;
    for round in 0..20 {
        let y = x.mul(round)?.add(1)?;
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert_eq!(y.to_vec::<i32>().expect("a read"), [round + 1; 5000]));
            }
        });
    }
    Ok(())
}

/// An attention-like computation in which both the shapes and a scalar operand depend on `length`. It checks its own
/// result.
fn workload(length: usize, device: &wgtensor::Device) -> Outcome {
    let x = ones(&[length, 24], device)?.mul(length)?.add(0.5)?;
    let shares = x.matmul(&ones(&[24, length], device)?)?.softmax(-1)?;
    assert_values(&shares.sum(..)?, &[length as f64], 1e-3)
}

fn new_shapes_and_scalars_soon_need_no_compilation(target: Target) -> Outcome {
    let device = target.open()?;
    (1..=72).try_for_each(|length| workload(length, &device))?;
    let compiled = device.stats().compilations;
    assert!(compiled < 40, "{compiled} shaders for 72 shapes");
    (73..=88).try_for_each(|length| workload(length, &device))?;
    assert_eq!(device.stats().compilations, compiled);
    Ok(())
}

fn a_steady_loop_reserves_no_more_memory(target: Target) -> Outcome {
    let device = target.open()?;
    (0..5).try_for_each(|_| workload(50, &device))?;
    let reserved = device.stats().bytes_reserved;
    assert!(reserved > 0);
    (0..50).try_for_each(|_| workload(50, &device))?;
    assert_eq!(device.stats().bytes_reserved, reserved);
    Ok(())
}
