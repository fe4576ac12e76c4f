//! Regression tests from the field: small inputs of the kinds that have caused bugs in other tensor libraries.
//!
//! The inputs that real GPUs get wrong are among the cases of `wgtensor check`, which `check.rs` runs.

use std::process::Command;

use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::half::f16;
use wgtensor::ndarray::s;
use wgtensor::{Attention, Conv, DType, Device, ErrorKind, Pool, Resize, Result, Tensor};

use crate::kit::{assert_values, ones, refuses, vector};

const NAN: f32 = f32::NAN;
const INF: f32 = f32::INFINITY;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        a_bool_is_whatever_is_not_zero,
        i64_keeps_its_high_word,
        a_launch_of_more_than_65535_workgroups_reaches_every_element,
        a_buffer_past_the_binding_limit_is_read_to_its_end,
        empty_tensors_pass_through,
        an_empty_product_clears_a_dirty_buffer,
        an_upload_never_overtakes_queued_work,
        max_is_right_when_every_element_is_very_negative,
        argmax_gives_nan_and_ties_to_the_first_index,
        variance_does_not_cancel,
        half_types_accumulate_in_f32,
        softmax_survives_whole_tiles_of_minus_infinity,
        attention_has_no_finite_substitute_for_minus_infinity,
        average_pooling_in_ceil_mode_clips_its_windows,
        a_grouped_convolution_keeps_its_groups_apart,
        byte_lengths_need_not_be_multiples_of_four,
        one_buffer_can_be_two_operands,
        long_loops_run_to_their_end,
        rows_of_257_sum_to_257,
        resize_samples_at_pixel_centres,
    );
    tests_on!(suite, Target::VULKANS; rows_sum_alike_at_every_subgroup_size);
}

fn floats(values: &[f32], device: &Device) -> Result<Tensor> {
    vector(values, device)
}

fn a_bool_is_whatever_is_not_zero(target: Target) -> Outcome {
    let device = &target.open()?;
    assert_eq!(floats(&[2.0, 0.0, -1.0], device)?.gt(0)?.cast(DType::I32)?.to_vec::<i32>()?, [1, 0, 0]);
    assert_eq!(floats(&[0.5, -0.0, NAN], device)?.cast(DType::Bool)?.to_vec::<bool>()?, [true, false, true]);
    assert_eq!(vector(&[256], device)?.cast(DType::Bool)?.to_vec::<bool>()?, [true]);
    Ok(())
}

fn i64_keeps_its_high_word(target: Target) -> Outcome {
    let device = &target.open()?;
    assert_eq!(vector(&[4294967296_i64, -1], device)?.sub(1)?.to_vec::<i64>()?, [4294967295, -2]);
    assert_eq!(vector(&[0_i64], device)?.add(9007199254740993_i64)?.to_vec::<i64>()?, [9007199254740993]);
    let selected = floats(&[5.0, 6.0], device)?.index_select(0, &vector(&[4294967297_i64], device)?);
    refuses(selected.and_then(|x| x.to_vec::<f32>()), ErrorKind::Index, "index_select", &["4294967297"]);
    Ok(())
}

fn a_launch_of_more_than_65535_workgroups_reaches_every_element(target: Target) -> Outcome {
    let device = &target.open()?;
    let twos = |x: Tensor| x.to_vec::<f32>().map(|all| all.iter().filter(|&&x| x == 2.0).count());
    // One grid axis holds 65,535 workgroups. This is one element more than that many workgroups of 256.
    assert_eq!(twos(ones(&[16776961], device)?.add(1)?)?, 16776961);
    assert_eq!(twos(ones(&[65537, 1, 2], device)?.matmul(&ones(&[65537, 2, 1], device)?)?)?, 65537);
    assert_eq!(device.stats().fallbacks, 0);
    Ok(())
}

fn a_buffer_past_the_binding_limit_is_read_to_its_end(target: Target) -> Outcome {
    let device = &target.open()?;
    // One F32 more than WebGPU's default binding limit of 128 MiB.
    let mut long = ones(&[33554433], device)?;
    assert_values(&long.max(..)?, &[1.0], 0.0)?;
    long.assign(s![-1..], &floats(&[2.0], device)?)?;
    assert_values(&long.max(..)?, &[2.0], 0.0)?;
    drop(long);
    let last_row = ones(&[65537, 512], device)?.index_select(0, &vector(&[65536_u32], device)?)?;
    assert_values(&last_row, &[1.0; 512], 0.0)
}

fn empty_tensors_pass_through(target: Target) -> Outcome {
    let device = &target.open()?;
    let empty = Tensor::zeros([0, 3], DType::F32, device)?;
    assert_values(&empty.exp()?, &[], 0.0)?;
    let joined = Tensor::concat(&[&empty, &ones(&[1, 3], device)?], 0)?;
    assert_eq!(joined.shape(), [1, 3]);
    assert_values(&joined, &[1.0; 3], 0.0)?;
    refuses(empty.max(0), ErrorKind::Shape, "max", &["[0, 3]"]);
    assert_values(&empty.sum(0)?, &[0.0; 3], 0.0)
}

fn an_empty_product_clears_a_dirty_buffer(target: Target) -> Outcome {
    let device = &target.open()?;
    let (a, b) = (Tensor::zeros([2, 0], DType::F32, device)?, Tensor::zeros([0, 3], DType::F32, device)?);
    assert_values(&Tensor::full([2, 3], 7, DType::F32, device)?, &[7.0; 6], 0.0)?;
    assert_values(&a.matmul(&b)?, &[0.0; 6], 0.0)
}

fn an_upload_never_overtakes_queued_work(target: Target) -> Outcome {
    let device = &target.open()?;
    let x = floats(&[1.0; 1000], device)?;
    let total = x.sum(..)?;
    drop(x);
    let other = floats(&[5.0; 1000], device)?;
    assert_values(&total, &[1000.0], 0.0)?;
    assert_values(&other, &[5.0; 1000], 0.0)
}

fn max_is_right_when_every_element_is_very_negative(target: Target) -> Outcome {
    let device = &target.open()?;
    assert_eq!(floats(&[-9e4, -5e4], device)?.max(0)?.to_scalar::<f32>()?, -50000.0);
    assert_eq!(floats(&[-INF, -INF], device)?.max(0)?.to_scalar::<f32>()?, -INF);
    assert_eq!(floats(&[-INF, -INF], device)?.argmax(0)?.to_scalar::<u32>()?, 0);
    assert_eq!(vector(&[i32::MIN], device)?.max(0)?.to_scalar::<i32>()?, i32::MIN);
    Ok(())
}

fn argmax_gives_nan_and_ties_to_the_first_index(target: Target) -> Outcome {
    let device = &target.open()?;
    let argmax = |values: &[f32]| floats(values, device)?.argmax(0)?.to_scalar::<u32>();
    let mut long = vec![0.0; 70_000];
    (long[300], long[69_000]) = (1.0, 1.0);
    assert_eq!([argmax(&[NAN, 5.0, NAN])?, argmax(&[-0.0, 0.0])?, argmax(&long)?], [0, 0, 300]);
    Ok(())
}

fn variance_does_not_cancel(target: Target) -> Outcome {
    let device = &target.open()?;
    let x = floats(&[20000.0, 20001.0, 20002.0], device)?;
    assert_values(&x.layer_norm(&ones(&[3], device)?, None, 1e-5)?, &[-1.22474, 0.0, 1.22474], 1e-5)?;
    assert_values(&x.var(0, 0)?, &[0.666667], 1e-6)
}

fn half_types_accumulate_in_f32(target: Target) -> Outcome {
    let device = &target.open()?;
    let x = vector(&[800.0, -800.0].map(f16::from_f32), device)?;
    assert_values(&x.rms_norm(&Tensor::ones([2], DType::F16, device)?, 1e-6)?, &[1.0, -1.0], 0.0)?;
    assert_values(&Tensor::ones([70000], DType::F16, device)?.mean(0)?, &[1.0], 0.0)
}

fn softmax_survives_whole_tiles_of_minus_infinity(target: Target) -> Outcome {
    let (mut logits, mut expected) = (vec![-INF; 5000], vec![0.0; 5000]);
    (logits[4500], expected[4500]) = (3.0, 1.0);
    assert_values(&floats(&logits, &target.open()?)?.softmax(0)?, &expected, 0.0)
}

fn attention_has_no_finite_substitute_for_minus_infinity(target: Target) -> Outcome {
    let device = &target.open()?;
    let column = |values: &[f32]| Tensor::from_slice(values, [1, 1, values.len(), 1], device);
    let (q, k, v) = (column(&[1.0])?, column(&[-1e6, -1e6])?, column(&[2.0, 4.0])?);
    assert_values(&q.attention(&k, &v, Attention::default().scale(1.0))?, &[3.0], 0.0)?;
    for hidden in [vector(&[false, false], device)?, floats(&[-INF, -INF], device)?] {
        assert_values(&q.attention(&k, &v, Attention::default().scale(1.0).mask(&hidden))?, &[0.0], 0.0)?;
    }
    Ok(())
}

fn average_pooling_in_ceil_mode_clips_its_windows(target: Target) -> Outcome {
    let x = ones(&[1, 1, 3, 3], &target.open()?)?;
    let pool = || Pool::new(2).stride(2).ceil_mode(true);
    assert_values(&x.avg_pool2d(pool())?, &[1.0; 4], 0.0)?;
    assert_values(&x.avg_pool2d(pool().padding(1))?, &[0.25, 0.5, 0.5, 1.0], 0.0)
}

fn a_grouped_convolution_keeps_its_groups_apart(target: Target) -> Outcome {
    let device = &target.open()?;
    let x = floats(&[1.0, 10.0], device)?.reshape([1, 2, 1, 1])?;
    let weight = floats(&[1.0, 2.0, 3.0, 4.0], device)?.reshape([4, 1, 1, 1])?;
    assert_values(&x.conv2d(&weight, None, Conv::default().groups(2))?, &[1.0, 2.0, 30.0, 40.0], 0.0)
}

fn byte_lengths_need_not_be_multiples_of_four(target: Target) -> Outcome {
    let device = &target.open()?;
    assert_eq!(vector(&[1_u8, 2, 3, 4, 5], device)?.narrow(0, 1, 3)?.to_vec::<u8>()?, [2, 3, 4]);
    let joined = Tensor::concat(&[vector(&[1_u8], device)?, vector(&[2_u8, 3], device)?], 0)?;
    assert_eq!(joined.to_vec::<u8>()?, [1, 2, 3]);
    let mut halves = vector(&[1.0, 2.0, 3.0].map(f16::from_f32), device)?;
    halves.assign(s![1..2], &vector(&[f16::from_f32(9.0)], device)?)?;
    assert_values(&halves, &[1.0, 9.0, 3.0], 0.0)
}

fn one_buffer_can_be_two_operands(target: Target) -> Outcome {
    let mut x = floats(&[1.0, 2.0, 3.0, 4.0], &target.open()?)?;
    assert_values(&x.mul(&x)?, &[1.0, 4.0, 9.0, 16.0], 0.0)?;
    let view = x.narrow(0, 0, 3)?;
    x.assign(s![1..], &view)?;
    assert_values(&x, &[1.0, 1.0, 2.0, 3.0], 0.0)?;
    assert_values(&view, &[1.0, 2.0, 3.0], 0.0)
}

/// Lavapipe silently ends a shader's loop after 65,535 iterations.
fn long_loops_run_to_their_end(target: Target) -> Outcome {
    let device = &target.open()?;
    assert_values(&ones(&[1, 200000], device)?.matmul(&ones(&[200000, 1], device)?)?, &[200000.0], 0.0)?;
    assert_values(&ones(&[200000], device)?.cumsum(0)?.slice(s![-1])?, &[200000.0], 0.0)
}

fn rows_of_257_sum_to_257(target: Target) -> Outcome {
    let device = &target.open()?;
    for dtype in [DType::F32, DType::F16, DType::F64, DType::I32, DType::I64, DType::U8] {
        let x = Tensor::ones([3, 257], dtype, device)?;
        assert_values(&x.sum(-1)?, &[257.0; 3], 0.0)?;
        assert_values(&x.transpose(0, 1)?.contiguous()?.sum(0)?, &[257.0; 3], 0.0)?;
    }
    Ok(())
}

/// Lavapipe fixes its subgroup size when it loads, so each size needs a process.
fn rows_sum_alike_at_every_subgroup_size(target: Target) -> Outcome {
    target.open()?;
    let test = format!("{}@{target}", Suite::name_of(&rows_of_257_sum_to_257));
    for bits in ["128", "256"] {
        let mut child = Command::new(std::env::current_exe()?);
        let output = child.args(["--exact", &test]).env("LP_NATIVE_VECTOR_WIDTH", bits).output()?;
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains(" 1 passed"), "{bits} bits: {report}");
    }
    Ok(())
}

fn resize_samples_at_pixel_centres(target: Target) -> Outcome {
    let device = &target.open()?;
    let row = |values: &[f32]| Tensor::from_slice(values, [1, 1, 1, values.len()], device);
    assert_values(&row(&[0.0, 3.0])?.resize([1, 4], Resize::bilinear())?, &[0.0, 0.75, 2.25, 3.0], 0.0)?;
    assert_values(&row(&[0.0, 1.0, 2.0])?.resize([1, 5], Resize::nearest())?, &[0.0, 0.0, 1.0, 1.0, 2.0], 0.0)
}
